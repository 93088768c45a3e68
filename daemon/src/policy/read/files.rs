//! Finds a policy's files and reads them as text.

use std::{
    cell::RefCell,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{policy::diagnostics::Source, problem::Problem};

pub const MAX_POLICY_BYTES: u64 = 32 << 20;
/// The parser needs memory for each. A list of a million addresses, each on its line, has four million.
pub const MAX_POLICY_TOKENS: usize = 5 << 20;
pub const MAX_LIST_BYTES: u64 = 128 << 20;
pub const MAX_SUBSCRIBERS_BYTES: u64 = 256 << 20;

/// The text of every file of a policy. It is enough to read that policy again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub toml: Vec<Arc<Source>>,
    /// The lists and the subscribers.
    pub named: Vec<Arc<Source>>,
}

/// All that the reader needs of the machine.
pub trait Environment {
    /// `None` if it is no folder.
    fn list_folder(&self, path: &Path) -> Option<io::Result<Vec<PathBuf>>>;
    /// No more than the first `most_bytes`.
    fn read_file(&self, path: &Path, most_bytes: u64) -> io::Result<Vec<u8>>;
    fn host_name(&self) -> String;
}

/// The files that a policy names, each read once.
pub struct NamedFiles<'e> {
    pub environment: &'e dyn Environment,
    pub known: RefCell<Vec<Arc<Source>>>,
}

impl NamedFiles<'_> {
    pub fn open(&self, path: &Path, max_bytes: u64) -> Result<Arc<Source>, Problem> {
        let (mut known, name) = (self.known.borrow_mut(), path.display().to_string());
        if let Some(source) = known.iter().find(|source| source.path == name) {
            return Ok(source.clone());
        }
        let source = Arc::new(read_text(self.environment, path, max_bytes)?);
        known.push(source.clone());
        Ok(source)
    }
}

/// `path` itself, or the `*.toml` in it in name order.
pub fn policy_files(environment: &dyn Environment, path: &Path) -> Result<Vec<PathBuf>, Problem> {
    let Some(entries) = environment.list_folder(path) else { return Ok(vec![path.to_owned()]) };
    let mut files: Vec<PathBuf> = entries.map_err(|error| unreadable(path, &error))?;
    // Editors and macOS leave hidden files with the same ending.
    let is_hidden = |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    files.retain(|file| file.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")) && !is_hidden(file));
    files.sort();
    if files.is_empty() {
        return Err(Problem::new(
            format!("{} holds no *.toml file", path.display()),
            "name a policy file or its folder",
        ));
    }
    Ok(files)
}

pub fn read_text(environment: &dyn Environment, path: &Path, max_bytes: u64) -> Result<Source, Problem> {
    let bytes = environment.read_file(path, max_bytes + 1).map_err(|error| unreadable(path, &error))?;
    if bytes.len() as u64 > max_bytes {
        let cause = format!("{} is larger than {} MiB", path.display(), max_bytes >> 20);
        return Err(Problem::new(cause, "check that it is the right file"));
    }
    Ok(Source { path: path.display().to_string(), text: encoding_rs::UTF_8.decode(&bytes).0.into_owned() })
}

fn unreadable(path: &Path, error: &io::Error) -> Problem {
    Problem::new(format!("cannot read {}: {error}", path.display()), "check the path and its permissions")
}
