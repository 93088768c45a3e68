//! The journal: what this instance has in the kernel. It is saved before each change to the kernel, so that
//! after a crash at any moment the next daemon can adopt all of it, or `sluis off` remove it.
//!
//! It is pinned beside what it describes, where no disk can fail it. The copy in the state folder
//! serves when the pins have vanished with their mount namespace, and have left qdiscs behind.

mod format;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sluis_core::{flows::Keying, hash::Seeds, meter::Unit};

use self::format::JournalFile;
use super::{Saved, Store, clocks::Clocks, decode, encode};
use crate::{
    policy::EntryId,
    sys::{
        bpffs,
        displaced::Displaced,
        hooks::Hook,
        system::{self, Network},
    },
};

const PIN_NAME: &str = "record";

#[derive(Clone, Debug, PartialEq)]
pub struct Journal {
    pub network: Network,
    pub seeds: Seeds,
    pub filter_handle: u32,
    pub allocations: BTreeMap<EntryId, Allocation>,
    /// By the name of their block: where its HTB classes start and end.
    pub classes: BTreeMap<String, (u32, u32)>,
    /// Every hook that may hold a program of ours.
    pub hooks: BTreeSet<Hook>,
    /// The interfaces whose clsact qdisc we made.
    pub clsact_owned: BTreeSet<u32>,
    /// The devices whose root qdisc may be ours, by index.
    pub qdiscs: BTreeMap<u32, OwnedQdisc>,
    /// The names of the devices that we made.
    pub devices: BTreeSet<String>,
    /// By the index of an interface that has been shaped on ingress.
    pub origin_slots: BTreeMap<u32, u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnedQdisc {
    pub displaced: Displaced,
}

/// Where an entry's counters and buckets live, and how to read the buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub counters_id: u32,
    pub buckets_id: u32,
    pub unit: Unit,
    pub keying: Keying,
    /// Names the [clocks](super::clocks) that its buckets count against.
    pub clock_epoch: u64,
}

impl Journal {
    /// This also covers the layout of the pinned maps.
    pub const FORMAT: u32 = JournalFile::FORMAT;

    pub fn new(network: Network) -> Result<Self> {
        Ok(Self {
            network,
            seeds: system::random_seeds()?,
            filter_handle: system::random_number()? as u32 | 1,
            allocations: BTreeMap::new(),
            classes: BTreeMap::new(),
            hooks: BTreeSet::new(),
            clsact_owned: BTreeSet::new(),
            qdiscs: BTreeMap::new(),
            devices: BTreeSet::new(),
            origin_slots: BTreeMap::new(),
        })
    }

    /// With the clocks that it holds if sluis 0.1 wrote it.
    pub fn load(store: &Store) -> Option<(Self, Clocks)> {
        let pinned = bpffs::read(&store.state_dir.pins().join(PIN_NAME)).ok().flatten();
        let file: JournalFile = pinned.and_then(|bytes| decode(&bytes).ok()).or_else(|| store.load())?;
        let clocks = file.clocks();
        Some((file.into(), clocks))
    }

    /// Writes nothing if it is as `self` says already.
    pub fn save(&self, store: &Store) -> Result<()> {
        let (pin, file) = (store.state_dir.pins().join(PIN_NAME), JournalFile::from(self));
        let bytes = encode(&file)?;
        if bpffs::read(&pin)?.as_ref() != Some(&bytes) || !store.path::<JournalFile>().exists() {
            bpffs::write(&pin, &bytes).context("cannot pin the journal of what is in the kernel")?;
            store.save(&file);
        }
        Ok(())
    }

    /// That of the file, whether or not this sluis reads it.
    pub fn saved_format(store: &Store) -> Option<u32> {
        store.format_of::<JournalFile>()
    }

    pub fn remove(store: &Store) {
        store.remove::<JournalFile>();
    }
}
