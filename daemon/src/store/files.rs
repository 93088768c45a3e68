//! The JSON files.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Store,
    state_dir::{create_folder, remove_if_present},
};
use crate::{api::status::FaultKind, sys::bpffs};

/// Of a pin that holds the bytes that a file should have. No bytes mean that the file should be gone.
pub const UNSAVED_PREFIX: &str = "unsaved-";
const SET_ASIDE_MARK: &str = ".set-aside-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folder {
    State,
    Data,
}

/// The contents of the file `NAME.json`.
pub trait Saved: Serialize + DeserializeOwned {
    const NAME: &str;
    const FOLDER: Folder;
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

pub fn encode<T: Saved>(contents: &T) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { format: T::FORMAT, contents })?)
}

pub fn decode<T: Saved>(bytes: &[u8]) -> Result<T> {
    let Version { format } = serde_json::from_slice(bytes).context("it is damaged")?;
    ensure!(format == T::FORMAT, "it has format {format}, and this sluis reads format {}", T::FORMAT);
    serde_json::from_slice(bytes).context("it is damaged")
}

impl Store {
    /// `None` if there is none, or if it could not be read and has been set aside.
    pub fn load<T: Saved>(&self) -> Option<T> {
        match bpffs::read(&self.unsaved_pin(T::FOLDER, T::NAME)) {
            Ok(Some(unsaved)) => decode(&unsaved).ok(),
            _ => self.load_from(&self.format_1_path(T::FOLDER, T::NAME).unwrap_or(self.path::<T>())),
        }
    }

    pub(super) fn load_from<T: Saved>(&self, path: &Path) -> Option<T> {
        if !path.exists() {
            return None;
        }
        let contents = fs::read(path).context("cannot read it").and_then(|bytes| decode(&bytes));
        contents.inspect_err(|cause| drop(self.set_aside(path, cause))).ok()
    }

    /// That of the file, whether or not this sluis reads it.
    pub fn format_of<T: Saved>(&self) -> Option<u32> {
        serde_json::from_slice(&fs::read(self.path::<T>()).ok()?).ok().map(|Version { format }| format)
    }

    pub fn path<T: Saved>(&self) -> PathBuf {
        self.file(T::FOLDER, T::NAME)
    }

    /// A crash or a power cut leaves the old file or the new one, whole.
    pub fn save<T: Saved>(&self, contents: &T) {
        match encode(contents) {
            Ok(bytes) => drop(self.put(T::FOLDER, T::NAME, &bytes)),
            Err(error) => {
                self.faults.set(FaultKind::Storage, T::NAME, Some(format!("cannot save {}: {error}", T::NAME)))
            }
        }
    }

    pub fn remove<T: Saved>(&self) {
        let _ = self.put(T::FOLDER, T::NAME, &[]);
    }

    pub fn save_or_remove<T: Saved>(&self, contents: Option<&T>) {
        contents.map_or_else(|| self.remove::<T>(), |contents| self.save(contents));
    }

    /// Writes what waits among the pins. An error tells of the first file that still cannot be written.
    pub fn flush(&self) -> Result<()> {
        self.report_set_aside();
        let mut outcome = Ok(());
        for pin in bpffs::names(&self.state_dir.pins()) {
            for folder in [Folder::State, Folder::Data] {
                let Some(name) = pin.strip_prefix(&unsaved_prefix(folder)) else { continue };
                let Some(bytes) = bpffs::read(&self.unsaved_pin(folder, name))? else { continue };
                outcome = outcome.and(self.put(folder, name, &bytes));
            }
        }
        outcome
    }

    /// A failure is also noted as a fault.
    pub(super) fn put(&self, folder: Folder, name: &str, bytes: &[u8]) -> Result<()> {
        let (path, pin) = (self.file(folder, name), self.unsaved_pin(folder, name));
        let outcome = match write_or_remove(&path, bytes, folder) {
            Ok(()) => {
                self.format_1_path(folder, name).into_iter().chain([pin]).try_for_each(|old| remove_if_present(&old))
            }
            Err(error) => match bpffs::write(&pin, bytes) {
                Ok(()) => {
                    Err(error.context(format!("the last change to {name}.json is unsaved, and a reboot undoes it")))
                }
                Err(_) => Err(error),
            },
        };
        self.faults.note(FaultKind::Storage, name, &outcome);
        outcome
    }

    /// Nothing is deleted for being unreadable: a person, or a later sluis, may yet read it.
    pub(super) fn set_aside(&self, path: &Path, cause: &anyhow::Error) -> Result<()> {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let mut new_path = path.as_os_str().to_owned();
        new_path.push(format!("{SET_ASIDE_MARK}{unix_ms}"));
        let outcome = fs::rename(path, new_path)
            .with_context(|| format!("cannot use {} ({cause:#}), nor set it aside", path.display()));
        if outcome.is_ok() {
            log::warn!("cannot use {}: {cause:#}", path.display());
        }
        self.faults.note(FaultKind::Storage, &path.display().to_string(), &outcome);
        self.report_set_aside();
        outcome
    }

    /// Each is a fault for as long as it lies there.
    fn report_set_aside(&self) {
        let entries = self.state_dir.folders().flat_map(fs::read_dir).flatten().flatten();
        let set_aside = entries.filter(|entry| entry.file_name().to_string_lossy().contains(SET_ASIDE_MARK));
        let describe = |path: PathBuf| {
            format!(
                "{} was set aside as unreadable, so what it holds is missing; mend it or move it away",
                path.display()
            )
        };
        self.faults.set_all(FaultKind::Storage, SET_ASIDE_MARK, set_aside.map(|entry| describe(entry.path())));
    }

    pub(super) fn file(&self, folder: Folder, name: &str) -> PathBuf {
        let folder = if folder == Folder::State { self.state_dir.path() } else { self.state_dir.data_dir() };
        folder.join(format!("{name}.json"))
    }

    fn unsaved_pin(&self, folder: Folder, name: &str) -> PathBuf {
        self.state_dir.pins().join(unsaved_prefix(folder) + name)
    }
}

fn unsaved_prefix(folder: Folder) -> String {
    format!("{UNSAVED_PREFIX}{folder:?}-").to_lowercase()
}

fn write_or_remove(path: &Path, bytes: &[u8], kind: Folder) -> Result<()> {
    // One fixed name, so that crashes cannot pile drafts up.
    let (draft, folder) = (path.with_extension("json.new"), path.parent().context("the file has no folder")?);
    if bytes.is_empty() {
        return remove_if_present(&draft).and(remove_if_present(path));
    }
    let write = || -> io::Result<()> {
        create_folder(folder)?;
        let mut file = File::create(&draft)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(&draft, path)?;
        if kind == Folder::Data { File::open(folder)?.sync_all() } else { Ok(()) }
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).with_context(|| format!("cannot write {}", path.display()))
}
