//! The journal as `kernel.json` spells it. None of the data path's types is written directly.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sluis_core::{
    flows::{Columns, Key, Keying},
    hash::Seeds,
    maps::rule::Profiles,
    meter::{
        Unit,
        bucket::Profile,
        clock::{Clock, NS_PER_S},
    },
    packet::Value128,
};

use super::{Allocation, Journal, OwnedQdisc};
use crate::{
    api,
    policy::EntryId,
    store::{Folder, Saved, clocks::Clocks},
    sys::{
        hooks::{Hook, HookKind},
        system::Network,
    },
};

#[derive(Serialize, Deserialize)]
pub struct JournalFile {
    network: Network,
    seeds: [[u64; 2]; 6],
    filter_handle: u32,
    /// By the encoded id of each entry.
    rules: BTreeMap<String, SavedAllocation>,
    classes: BTreeMap<String, (u32, u32)>,
    hooks: Vec<SavedHook>,
    clsact_owned: BTreeSet<u32>,
    qdiscs: BTreeMap<u32, OwnedQdisc>,
    #[serde(rename = "ifbs")]
    devices: BTreeSet<String>,
    #[serde(default)]
    origin_slots: BTreeMap<u32, u16>,
}

impl Saved for JournalFile {
    const NAME: &str = "kernel";
    const FOLDER: Folder = Folder::State;
    const FORMAT: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct SavedAllocation {
    counters_id: u32,
    buckets_id: u32,
    unit: SavedUnit,
    keying: SavedKeying,
    #[serde(rename = "lineage")]
    clock_epoch: u64,
    /// Only sluis 0.1 wrote the clocks here.
    #[serde(default, skip_serializing)]
    profiles: Option<OldProfiles>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SavedUnit {
    Bits,
    Packets,
}

#[derive(Serialize, Deserialize)]
struct SavedKeying {
    slots: u32,
    #[serde(rename = "cells_per_slot")]
    columns: u32,
    masks: [SavedKey; 2],
}

#[derive(Serialize, Deserialize)]
struct SavedKey {
    src: SavedAddress,
    dst: SavedAddress,
    src_port: u16,
    dst_port: u16,
    protocol_and_vlans: u32,
    ifindex: u32,
    mark: u32,
}

#[derive(Serialize, Deserialize)]
struct SavedAddress {
    high: u64,
    low: u64,
}

#[derive(Serialize, Deserialize)]
struct SavedHook {
    ifindex: u32,
    direction: api::Direction,
    kind: SavedHookKind,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum SavedHookKind {
    Tcx,
    Clsact,
    Xdp,
    XdpGeneric,
}

#[derive(Deserialize)]
struct OldProfiles {
    committed: OldProfile,
    second: OldProfile,
    total: OldProfile,
    guarantee: OldProfile,
}

#[derive(Deserialize)]
struct OldProfile {
    burst_tokens: u64,
    clock: OldClock,
}

#[derive(Deserialize)]
struct OldClock {
    start_ns: u64,
    minted_at_start: u64,
    whole_per_ns: u64,
    billionths_per_ns: u64,
    lot_tokens: u64,
}

impl JournalFile {
    pub fn clocks(&self) -> Clocks {
        let profile = |OldProfile { burst_tokens, clock }: &OldProfile| {
            let tokens_per_s = clock.whole_per_ns.wrapping_mul(NS_PER_S).wrapping_add(clock.billionths_per_ns);
            Profile::new(
                Clock::resumed(clock.start_ns, clock.minted_at_start, tokens_per_s, clock.lot_tokens),
                *burst_tokens,
            )
        };
        let of_entry = |saved: &SavedAllocation| {
            let OldProfiles { committed, second, total, guarantee } = saved.profiles.as_ref()?;
            Some((saved.clock_epoch, Profiles::from_array([committed, second, total, guarantee].map(profile))))
        };
        self.rules.values().filter_map(of_entry).collect()
    }
}

impl From<&Journal> for JournalFile {
    fn from(journal: &Journal) -> Self {
        let journal = journal.clone();
        Self {
            network: journal.network,
            seeds: journal.seeds.0,
            filter_handle: journal.filter_handle,
            rules: journal.allocations.into_iter().map(|(id, allocation)| (id.encode(), allocation.into())).collect(),
            classes: journal.classes,
            hooks: journal.hooks.into_iter().map(SavedHook::from).collect(),
            clsact_owned: journal.clsact_owned,
            qdiscs: journal.qdiscs,
            devices: journal.devices,
            origin_slots: journal.origin_slots,
        }
    }
}

impl From<JournalFile> for Journal {
    fn from(file: JournalFile) -> Self {
        let allocation = |(id, saved): (String, SavedAllocation)| Some((EntryId::decode(&id)?, saved.into()));
        Self {
            network: file.network,
            seeds: Seeds(file.seeds),
            filter_handle: file.filter_handle,
            allocations: file.rules.into_iter().filter_map(allocation).collect(),
            classes: file.classes,
            hooks: file.hooks.into_iter().map(Hook::from).collect(),
            clsact_owned: file.clsact_owned,
            qdiscs: file.qdiscs,
            devices: file.devices,
            origin_slots: file.origin_slots,
        }
    }
}

impl From<Allocation> for SavedAllocation {
    fn from(Allocation { counters_id, buckets_id, unit, keying, clock_epoch }: Allocation) -> Self {
        let unit = if unit == Unit::Bits { SavedUnit::Bits } else { SavedUnit::Packets };
        let address = |Value128 { high, low }| SavedAddress { high, low };
        let masks = keying.masks.map(|Key { src, dst, src_port, dst_port, protocol_and_vlans, ifindex, mark }| {
            SavedKey { src: address(src), dst: address(dst), src_port, dst_port, protocol_and_vlans, ifindex, mark }
        });
        let keying = SavedKeying { slots: keying.slots, columns: keying.columns as u32, masks };
        Self { counters_id, buckets_id, unit, keying, clock_epoch, profiles: None }
    }
}

impl From<SavedAllocation> for Allocation {
    fn from(SavedAllocation { counters_id, buckets_id, unit, keying, clock_epoch, .. }: SavedAllocation) -> Self {
        let unit = if matches!(unit, SavedUnit::Bits) { Unit::Bits } else { Unit::Packets };
        let address = |SavedAddress { high, low }| Value128 { high, low };
        let masks = keying.masks.map(|SavedKey { src, dst, src_port, dst_port, protocol_and_vlans, ifindex, mark }| {
            Key { src: address(src), dst: address(dst), src_port, dst_port, protocol_and_vlans, ifindex, mark }
        });
        let known = [Columns::Addresses, Columns::WholeKey, Columns::Watch];
        let columns = known.into_iter().find(|&columns| columns as u32 == keying.columns).unwrap_or_default();
        Self { counters_id, buckets_id, unit, keying: Keying { slots: keying.slots, columns, masks }, clock_epoch }
    }
}

impl From<Hook> for SavedHook {
    fn from(Hook { ifindex, direction, kind }: Hook) -> Self {
        let kind = match kind {
            HookKind::Tcx => SavedHookKind::Tcx,
            HookKind::Clsact => SavedHookKind::Clsact,
            HookKind::Xdp => SavedHookKind::Xdp,
            HookKind::XdpGeneric => SavedHookKind::XdpGeneric,
        };
        Self { ifindex, direction: direction.into(), kind }
    }
}

impl From<SavedHook> for Hook {
    fn from(SavedHook { ifindex, direction, kind }: SavedHook) -> Self {
        let kind = match kind {
            SavedHookKind::Tcx => HookKind::Tcx,
            SavedHookKind::Clsact => HookKind::Clsact,
            SavedHookKind::Xdp => HookKind::Xdp,
            SavedHookKind::XdpGeneric => HookKind::XdpGeneric,
        };
        Self { ifindex, direction: direction.into(), kind }
    }
}
