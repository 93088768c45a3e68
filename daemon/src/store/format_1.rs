//! What format 1 kept in other places: the counters in `subscribers.json`, and the overrides in the state folder.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    Folder, Saved, Store,
    accounts::{AccountRecord, UNDATED},
};
use crate::api::counters::Balance;

#[derive(Serialize, Deserialize)]
struct Balances {
    subscribers: BTreeMap<String, Balance>,
}

impl Saved for Balances {
    const NAME: &str = "subscribers";
    const FOLDER: Folder = Folder::State;
    const FORMAT: u32 = 1;
}

impl Store {
    /// Each file with its entries. Today's data folder may have been the state folder then.
    pub(super) fn format_1_counters(&self) -> Vec<(PathBuf, Vec<AccountRecord>)> {
        let read = |path: PathBuf| {
            let Balances { subscribers } = self.load_from(&path)?;
            let entries =
                subscribers.into_iter().map(|(id, balance)| AccountRecord { id, opened_unix_ns: UNDATED, balance });
            Some((path, entries.collect()))
        };
        self.state_dir.folders().map(|folder| folder.join("subscribers.json")).filter_map(read).collect()
    }

    /// Where format 1 had a file that is now in the data folder. It is read until the new one is written.
    pub(super) fn format_1_path(&self, folder: Folder, name: &str) -> Option<PathBuf> {
        Some(self.file(Folder::State, name)).filter(|old| *old != self.file(folder, name) && old.exists())
    }

    pub fn migrate_to_data_dir<T: Saved>(&self) {
        if let Some(contents) = self.format_1_path(T::FOLDER, T::NAME).and_then(|_| self.load::<T>()) {
            self.save(&contents);
        }
    }
}
