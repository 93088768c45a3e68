//! The token clocks that the buckets count against. A level means nothing without its clock.
//!
//! They are pinned just before a change of rate, both as they are and as they will be, with the generation that
//! makes the change. After a crash the kernel tells whether that generation came into force.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use sluis_core::{
    maps::rule::Profiles,
    meter::{bucket::Profile, clock::Clock},
};

use super::Store;
use crate::sys::{bpffs, programs::GenerationId};

const PIN_NAME: &str = "clocks";

/// By their `clock_epoch`.
pub type Clocks = BTreeMap<u64, Profiles>;

/// It is followed by `before_count` records, and then by those for after the change.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    generation: u64,
    map_id: u32,
    before_count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    clock_epoch: u64,
    profiles: [SavedProfile; 4],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SavedProfile {
    start_ns: u64,
    minted_at_start: u64,
    tokens_per_s: u64,
    lot_tokens: u64,
    burst_tokens: u64,
}

impl Store {
    /// `after` holds once `generation` is committed, and `before` until then.
    pub fn save_clocks(&self, before: &Clocks, after: &Clocks, generation: GenerationId) -> Result<()> {
        let header =
            Header { generation: generation.number, map_id: generation.map_id, before_count: before.len() as u32 };
        let record = |(&clock_epoch, profiles): (&u64, &Profiles)| Record {
            clock_epoch,
            profiles: profiles.each().map(|&Profile { clock, burst_tokens, .. }| SavedProfile {
                start_ns: clock.start_ns,
                minted_at_start: clock.minted(clock.start_ns),
                tokens_per_s: clock.tokens_per_s(),
                lot_tokens: clock.lot_tokens(),
                burst_tokens,
            }),
        };
        let records: Vec<_> = before.iter().chain(after).map(record).collect();
        let bytes = [bytemuck::bytes_of(&header), bytemuck::cast_slice(&records)].concat();
        bpffs::write(&self.state_dir.pins().join(PIN_NAME), &bytes).context("cannot pin the token clocks")
    }

    /// Those that run in the kernel; none if they are lost.
    pub fn load_clocks(&self) -> Clocks {
        let bytes = bpffs::read(&self.state_dir.pins().join(PIN_NAME)).ok().flatten().unwrap_or_default();
        let Some((header, records)) = bytes.split_at_checked(size_of::<Header>()) else { return Clocks::new() };
        let Header { generation, map_id, before_count } = bytemuck::pod_read_unaligned(header);
        let records: Vec<Record> =
            records.chunks_exact(size_of::<Record>()).map(bytemuck::pod_read_unaligned).collect();
        let (before, after) = records.split_at_checked(before_count as usize).unwrap_or_default();
        let in_force = if (GenerationId { map_id, number: generation }).was_committed() { after } else { before };
        let profile = |saved: SavedProfile| {
            let clock = Clock::resumed(saved.start_ns, saved.minted_at_start, saved.tokens_per_s, saved.lot_tokens);
            Profile::new(clock, saved.burst_tokens)
        };
        in_force.iter().map(|record| (record.clock_epoch, Profiles::from_array(record.profiles.map(profile)))).collect()
    }
}
