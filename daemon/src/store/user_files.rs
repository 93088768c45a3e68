//! The files that users name: policies with their lists, passwords, captures and plots.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    policy::{self, Environment, Loaded, Sources, diagnostics::Diagnostics},
    sys::system::host_name,
};

struct ThisMachine;

impl Environment for ThisMachine {
    fn list_folder(&self, path: &Path) -> Option<io::Result<Vec<PathBuf>>> {
        path.is_dir().then(|| fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect())
    }

    fn read_file(&self, path: &Path, most_bytes: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(most_bytes).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn host_name(&self) -> String {
        host_name()
    }
}

/// Reads a policy file, or a folder of them.
pub fn load_policy(path: &Path) -> Result<Loaded, Diagnostics> {
    policy::load(&ThisMachine, path)
}

/// Reads a policy that is in no file.
pub fn parse_policy(text: &str) -> Result<Loaded, Diagnostics> {
    policy::parse(&ThisMachine, text)
}

/// Reads a policy again, from the text that it had.
pub fn reread_policy(sources: Sources) -> Result<Loaded, Diagnostics> {
    policy::read_sources(&ThisMachine, sources)
}

/// Such as a pipe, which a read could wait on for ever.
pub fn is_special(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// The group of `path`, or of the nearest folder above it that can be seen.
pub fn group_id(path: &Path) -> Option<u32> {
    path.ancestors().find_map(|path| fs::metadata(path).ok()).map(|found| found.gid())
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    fs::read(path)
}

/// With its length. `-` is standard input.
pub fn open(path: &Path) -> io::Result<(impl Read + Send + use<>, u64)> {
    let file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path })?;
    let length_bytes = file.metadata()?.len();
    Ok((file, length_bytes))
}

pub fn write(path: &Path, text: &str) -> io::Result<()> {
    fs::write(path, text)
}
