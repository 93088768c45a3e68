//! The folder that holds one instance's socket, pins and saved files.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

/// Held by whoever may change the instance. The kernel releases it when the holder dies.
pub struct Lock {
    _folder: File,
}

/// A JSON file in the state folder.
pub trait Saved: Serialize + DeserializeOwned {
    const FILE_NAME: &str;
    /// Raise it, and migrate the older ones, when the meaning of the contents changes.
    const FORMAT: u32;
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

impl StateDir {
    pub fn new(path: &Path) -> io::Result<Self> {
        std::path::absolute(path).map(Self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    pub fn pins(&self) -> PathBuf {
        self.0.join("bpf")
    }

    /// Of a daemon that runs in the background.
    pub fn log(&self) -> PathBuf {
        self.0.join("daemon.log")
    }

    /// Creates the folder if need be. `None` if someone else holds the lock.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let folder = DirBuilder::new().recursive(true).mode(0o700).create(&self.0).and_then(|()| File::open(&self.0));
        let folder = folder.with_context(|| format!("cannot use {} as the state folder", self.0.display()))?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Lock { _folder: folder })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", self.0.display())),
        }
    }

    pub fn load<T: Saved>(&self) -> Result<Option<T>> {
        let path = self.0.join(T::FILE_NAME);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let damaged = || format!("{} is damaged; `sluis off` removes it", path.display());
        let Version { format } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(
            format == T::FORMAT,
            "{} has format {format}, and this sluis reads format {}; use the sluis that wrote it, or `sluis off`",
            path.display(),
            T::FORMAT
        );
        serde_json::from_slice(&bytes).map(Some).with_context(damaged)
    }

    /// A crash leaves the old file or the new one, whole.
    pub fn save<T: Saved>(&self, contents: &T) -> Result<()> {
        let (path, draft) = (self.0.join(T::FILE_NAME), self.draft::<T>());
        let bytes = serde_json::to_vec(&Versioned { format: T::FORMAT, contents })?;
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&bytes)?;
            file.sync_data()?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn remove<T: Saved>(&self) -> Result<()> {
        remove_if_present(&self.draft::<T>())?;
        remove_if_present(&self.0.join(T::FILE_NAME))
    }

    /// One fixed name, so that crashes cannot pile drafts up.
    fn draft<T: Saved>(&self) -> PathBuf {
        self.0.join(format!("{}.new", T::FILE_NAME))
    }
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}
