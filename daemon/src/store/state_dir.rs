//! The folders of one instance: its socket and pins are in the state folder, and what must outlive a
//! reboot is in the data folder.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf, absolute},
};

use anyhow::{Context, Result, ensure};

pub const DEFAULT_STATE_DIR: &str = "/run/sluis";
const DEFAULT_DATA_DIR: &str = "/var/lib/sluis";
/// Among the pins: a link to the data folder that their counters belong in.
pub const DATA_DIR_LINK: &str = "data-dir";

#[derive(Clone, Debug)]
pub struct StateDir {
    path: PathBuf,
    data_dir: PathBuf,
}

/// Held by whoever may change the instance. The kernel releases it when the holder dies.
pub struct Lock {
    /// It is released first, so that whoever gets the other finds it free.
    _data_dir: Option<File>,
    _folder: File,
}

impl StateDir {
    /// Without `data_dir`, it is that of the limits in force, or else the default for this state folder.
    pub fn new(path: &Path, data_dir: Option<&Path>) -> io::Result<Self> {
        let path = absolute(path)?;
        let default = if path == Path::new(DEFAULT_STATE_DIR) { DEFAULT_DATA_DIR.into() } else { path.clone() };
        let mut state_dir = Self { path, data_dir: default };
        let in_force = fs::read_link(state_dir.pins().join(DATA_DIR_LINK)).ok();
        if let Some(data_dir) = data_dir.map(absolute).transpose()?.or(in_force) {
            state_dir.data_dir = data_dir;
        }
        Ok(state_dir)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// Once if they are the same.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        [self.path(), self.data_dir()].into_iter().take(if self.path == self.data_dir { 1 } else { 2 })
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join("control.sock")
    }

    pub fn pins(&self) -> PathBuf {
        self.path.join("bpf")
    }

    /// Of a daemon that runs in the background.
    pub fn log(&self) -> PathBuf {
        self.path.join("daemon.log")
    }

    pub fn create_log(&self) -> Result<File> {
        File::create(self.log()).with_context(|| format!("cannot write {}", self.log().display()))
    }

    pub fn read_log(&self) -> io::Result<String> {
        fs::read_to_string(self.log())
    }

    pub fn is_present(&self) -> bool {
        self.folders().any(Path::exists)
    }

    /// After a stop that could not save, only the counters are still pinned.
    pub fn holds_limits(&self) -> bool {
        self.pins().join("BUCKETS").exists()
    }

    /// So that a later command finds the data folder with no `--data-dir`.
    pub fn link_data_dir(&self) -> Result<()> {
        let link = self.pins().join(DATA_DIR_LINK);
        remove_if_present(&link)?;
        symlink(&self.data_dir, &link).with_context(|| format!("cannot make {}", link.display()))
    }

    /// Creates the folder if need be. `None` if someone else holds the lock.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let folder = create_folder(&self.path).and_then(|()| File::open(&self.path));
        let folder = folder.with_context(|| format!("cannot use {} as the state folder", self.path.display()))?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Lock { _folder: folder, _data_dir: self.lock_data_dir()? })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", self.path.display()))
            }
        }
    }

    /// One that cannot be opened shows as a fault when something is to be saved.
    fn lock_data_dir(&self) -> Result<Option<File>> {
        let is_apart =
            create_folder(&self.data_dir).is_ok() && self.data_dir.canonicalize()? != self.path.canonicalize()?;
        let folder = is_apart.then(|| File::open(&self.data_dir).ok()).flatten();
        let is_taken = folder.as_ref().is_some_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock)));
        ensure!(!is_taken, "another instance uses {}; give another --data-dir", self.data_dir.display());
        Ok(folder)
    }
}

pub fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    // A read-only file system refuses even to remove what is not there.
    match path.symlink_metadata().and_then(|_| fs::remove_file(path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_goes_to_var_lib_only_beside_the_default_state_folder() {
        let data_dir =
            |state: &str, data: Option<&str>| StateDir::new(state.as_ref(), data.map(Path::new)).unwrap().data_dir;
        assert_eq!(data_dir("/run/sluis/", None), Path::new("/var/lib/sluis"));
        assert_eq!(data_dir("/run/other", None), Path::new("/run/other"));
        assert_eq!(data_dir("/run/sluis", Some("/srv/sluis")), Path::new("/srv/sluis"));
    }
}
