//! The maps that outlive a program and the daemon: buckets, flow tables, accounts and counters.

use std::{collections::HashMap, ops::Range, os::fd::AsFd, path::Path};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, IterableMap, Map, MapData, MapInfo, PerCpuArray, PerCpuValues},
};
use aya_obj::generated::{BPF_F_INNER_MAP, BPF_F_MMAPABLE};
use bytemuck::Pod;
use sluis_core::{
    error::Error,
    flows::{Block, FlowTable, Keying},
    maps::{
        RULE_IDS,
        counters::{RuleCounters, Tally, Totals},
        rule::RuleState,
        subscriber::{ACCOUNT_PAGES, ACCOUNTS_PER_PAGE, Account},
    },
    word::Word,
};

use super::{
    map_of_maps::{MapIds, MapOfMaps},
    mapped::Mapped,
    programs::OBJECT,
};

/// Each map with the name of its pin, which is part of the stored format.
const PINNED: [(&str, &str); 14] = [
    ("BUCKETS", "BUCKETS"),
    ("ACCOUNTS", "ACCOUNTS"),
    ("ACCOUNT_IDS", "ACCOUNT_IDS"),
    ("HTB_SLOTS", "LANES"),
    ("SHAPER_FLOWS", "QUEUED_FLOWS"),
    ("FLOW_TABLES", "FLOW_TABLES"),
    ("FLOW_TABLE_IDS", "FLOW_TABLE_IDS"),
    ("FRAGMENTS", "FRAGMENTS"),
    ("TOTALS", "TOTALS"),
    ("ERRORS", "ERRORS"),
    ("OWN_FLOWS", "OWN_FLOWS"),
    ("ORIGINS", "ORIGINS"),
    ("TC_PROGRAMS", "TC_PROGRAMS"),
    ("XDP_PROGRAMS", "XDP_PROGRAMS"),
];

/// The rules' counters take memory for every possible CPU, so their map grows with the policy. A smaller one
/// stays pinned with what it has counted, and a count is the sum over all of them.
const COUNTERS_CAPACITIES: [u32; 5] = [16, 64, 256, 1024, RULE_IDS];

/// Lets aya copy a plain struct to and from a map.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Plain<T>(T);

// SAFETY: aya asks for a type that any bytes are valid for, which is what `bytemuck::Pod` promises.
unsafe impl<T: Pod> aya::Pod for Plain<T> {}

pub struct StateMaps {
    by_name: HashMap<&'static str, Map>,
    /// Each with its capacity.
    counters: Vec<(u32, Map)>,
}

fn counters_pin(capacity: u32) -> String {
    if capacity == RULE_IDS { "COUNTERS".to_owned() } else { format!("COUNTERS-{capacity}") }
}

fn pinned_counters(pins: Option<&Path>) -> impl Iterator<Item = u32> {
    let is_pinned = move |&capacity: &u32| pins.is_some_and(|pins| pins.join(counters_pin(capacity)).exists());
    COUNTERS_CAPACITIES.into_iter().filter(is_pinned)
}

/// That of the map to count in: the largest so far, or one that holds `needed`.
pub(super) fn counters_capacity(needed: u32, pins: Option<&Path>) -> u32 {
    let least = COUNTERS_CAPACITIES.into_iter().find(|&capacity| capacity >= needed).unwrap_or(RULE_IDS);
    pinned_counters(pins).fold(least, u32::max)
}

pub(super) fn configure(loader: &mut EbpfLoader, pins: Option<&Path>, counters_capacity: u32) {
    loader.map_max_entries("COUNTERS", counters_capacity);
    let Some(pins) = pins else { return };
    loader.map_pin_path("COUNTERS", pins.join(counters_pin(counters_capacity)));
    for (name, pin) in PINNED {
        loader.map_pin_path(name, pins.join(pin));
    }
}

/// Fails unless each map in `pins` is of the kind and size that these programs expect.
pub fn check_pins(pins: &Path) -> Result<()> {
    let object = aya_obj::Object::parse(OBJECT)?;
    let fixed = PINNED.map(|(name, pin)| (name, pin.to_owned(), object.maps[name].max_entries()));
    let counters = COUNTERS_CAPACITIES.map(|capacity| ("COUNTERS", counters_pin(capacity), capacity));
    for (name, pin, entries) in fixed.into_iter().chain(counters).filter(|(_, pin, _)| pins.join(pin).exists()) {
        let found = MapInfo::from_pin(pins.join(&pin))?;
        let wanted = &object.maps[name];
        // An array of maps states no size for its elements.
        let has_wanted_elements = wanted.inner().is_some() || found.value_size() == wanted.value_size();
        let is_alike = found.map_type()? as u32 == wanted.map_type() && found.max_entries() == entries;
        ensure!(is_alike && has_wanted_elements, "its map {pin} has another layout");
    }
    Ok(())
}

/// Whether any account has been pinned there.
pub fn has_accounts(pins: &Path) -> bool {
    pins.join("ACCOUNT_IDS").exists()
}

/// Those of an instance that has no policy loaded, in order.
pub fn pinned_account_pages(pins: &Path) -> Result<Vec<Mapped<Account>>> {
    if !has_accounts(pins) {
        return Ok(Vec::new());
    }
    account_pages(&MapIds::new(&MapData::from_pin(pins.join("ACCOUNT_IDS"))?)?)
}

/// The ids of the programs that belong to the instance with these pins.
pub fn programs_of(pins: &Path) -> Vec<u32> {
    let ours: Vec<_> = ["TC_PROGRAMS", "TOTALS"]
        .iter()
        .flat_map(|pin| MapInfo::from_pin(pins.join(pin)))
        .map(|map| map.id())
        .collect();
    let uses_ours = |ids: Option<Vec<u32>>| ids.is_some_and(|ids| ids.iter().any(|id| ours.contains(id)));
    let programs = aya::programs::loaded_programs().flatten();
    programs.filter(|program| program.map_ids().is_ok_and(uses_ours)).map(|program| program.id()).collect()
}

impl StateMaps {
    pub(super) fn new(ebpf: &Ebpf, pins: Option<&Path>) -> Result<Self> {
        let share = |name: &str| reopen(ebpf.map(name).with_context(|| format!("no map {name}"))?);
        let own = share("COUNTERS")?;
        let capacity = data(&own)?.info()?.max_entries();
        let mut counters = vec![(capacity, own)];
        if let Some(folder) = pins {
            for smaller in pinned_counters(pins).filter(|&other| other < capacity) {
                counters.push((smaller, Map::PerCpuArray(MapData::from_pin(folder.join(counters_pin(smaller)))?)));
            }
        }
        let by_name = PINNED.iter().map(|&(name, _)| Ok((name, share(name)?))).collect::<Result<_>>()?;
        Ok(Self { by_name, counters })
    }

    /// Returns once every program that was running has ended.
    pub fn wait_for_packets_in_flight(&self) -> Result<()> {
        // The kernel does that after any change to an array of maps, and no rule has this place.
        self.create_flow_tables(&[(RULE_IDS, 1)])
    }

    pub fn rule_states(&self) -> Result<Mapped<RuleState>> {
        Ok(Mapped::new(self.map("BUCKETS")?)?)
    }

    pub fn own_flows(&self) -> Result<Mapped<Word>> {
        Ok(Mapped::new(self.map("OWN_FLOWS")?)?)
    }

    pub fn htb_slots(&self) -> Result<Mapped<Word>> {
        Ok(Mapped::new(self.map("HTB_SLOTS")?)?)
    }

    /// Those that there are, in order.
    pub fn account_pages(&self) -> Result<Vec<Mapped<Account>>> {
        account_pages(&self.accounts()?.ids)
    }

    pub fn add_account_pages(&self, numbers: Range<u32>) -> Result<()> {
        let create = |_| Array::<_, [u64; size_of::<Account>() / 8]>::create(ACCOUNTS_PER_PAGE, BPF_F_MMAPABLE);
        let pages: Result<Vec<_>, _> = numbers.clone().map(create).collect();
        let pages = pages.context("the kernel has no memory for the subscribers")?;
        let entries: Vec<_> = numbers.zip(&pages).map(|(number, page)| (number, page.map())).collect();
        self.accounts()?.insert(&entries).context("cannot install the subscribers' accounts")
    }

    /// Makes an empty table for each pair of a `buckets_id` and a count of blocks.
    pub fn create_flow_tables(&self, tables: &[(u32, u32)]) -> Result<()> {
        // Each table of a batch holds a file descriptor open.
        for batch in tables.chunks(256) {
            let create = |&(_, blocks): &(u32, u32)| {
                Array::<_, [u64; size_of::<Block>() / 8]>::create(blocks, BPF_F_MMAPABLE | BPF_F_INNER_MAP)
            };
            let maps: Result<Vec<_>, _> = batch.iter().map(create).collect();
            let maps = maps.context("the kernel has no memory for a flow table; lower `max-flows`")?;
            let entries: Vec<_> = batch.iter().zip(&maps).map(|(&(id, _), map)| (id, map.map())).collect();
            self.flow_tables()?.insert(&entries).context("cannot install the flow tables")?;
        }
        Ok(())
    }

    pub fn flow_table(&self, buckets_id: u32, keying: Keying) -> Result<MappedFlowTable> {
        let table = self.flow_tables()?.ids.open(buckets_id)?.context("a flow table is missing")?;
        Ok(MappedFlowTable { keying, blocks: Mapped::new(&table)? })
    }

    pub fn has_flow_table(&self, buckets_id: u32) -> Result<bool> {
        Ok(self.flow_tables()?.ids.open(buckets_id)?.is_some())
    }

    /// Ids that have no table are passed over. No new packet can reach the others.
    pub fn remove_flow_tables(&self, buckets_ids: impl Iterator<Item = u32>) -> Result<()> {
        let tables = self.flow_tables()?;
        let taken: Vec<_> = buckets_ids.filter(|&id| tables.ids.is_taken(id)).collect();
        if !taken.is_empty() {
            self.wait_for_packets_in_flight()?;
        }
        tables.remove(&taken)
    }

    pub fn counters(&self, counters_id: u32) -> Result<RuleCounters> {
        let maps = self.counters.iter().filter(|(capacity, _)| counters_id < *capacity);
        sum(maps.map(|(_, map)| map), counters_id)
    }

    pub fn totals(&self) -> Result<Totals> {
        sum([&self.by_name["TOTALS"]], 0)
    }

    /// The packets that have met it.
    pub fn errors(&self, error: Error) -> Result<Tally> {
        sum([&self.by_name["ERRORS"]], error as u32)
    }

    pub fn clear_counters(&self, counters_ids: &[u32]) -> Result<()> {
        if counters_ids.is_empty() {
            return Ok(());
        }
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        for (capacity, map) in &self.counters {
            let mut counters = PerCpuArray::try_from(reopen(map)?)?;
            for &id in counters_ids.iter().filter(|id| *id < capacity) {
                counters.set(id, PerCpuValues::try_from(vec![Plain(RuleCounters::default()); cpus])?, 0)?;
            }
        }
        Ok(())
    }

    fn flow_tables(&self) -> Result<MapOfMaps<'_>> {
        Ok(MapOfMaps { maps: self.map("FLOW_TABLES")?.fd().as_fd(), ids: MapIds::new(self.map("FLOW_TABLE_IDS")?)? })
    }

    fn accounts(&self) -> Result<MapOfMaps<'_>> {
        Ok(MapOfMaps { maps: self.map("ACCOUNTS")?.fd().as_fd(), ids: MapIds::new(self.map("ACCOUNT_IDS")?)? })
    }

    fn map(&self, name: &str) -> Result<&MapData> {
        data(&self.by_name[name])
    }
}

/// A rule's flow table, as plain memory.
pub struct MappedFlowTable {
    keying: Keying,
    blocks: Mapped<Block>,
}

impl MappedFlowTable {
    pub fn view(&self) -> FlowTable<'_, &[Block]> {
        FlowTable::new(&self.keying, &*self.blocks)
    }
}

fn data(map: &Map) -> Result<&MapData> {
    match map {
        Map::Array(data) | Map::ArrayOfMaps(data) | Map::PerCpuArray(data) | Map::ProgramArray(data) => Ok(data),
        _ => bail!("a map is of an unexpected kind"),
    }
}

/// Another handle on the same map.
fn reopen(map: &Map) -> Result<Map> {
    Ok(Map::from_map_data(MapData::from_fd(data(map)?.fd().as_fd().try_clone_to_owned()?)?)?)
}

/// Over all CPUs of all `maps`. `T` is made of `u64` counters.
fn sum<'m, T: Pod>(maps: impl IntoIterator<Item = &'m Map>, index: u32) -> Result<T> {
    let mut total = [T::zeroed()];
    for map in maps {
        for Plain(one_cpu) in PerCpuArray::<_, Plain<T>>::try_from(map)?.get(&index, 0)?.iter() {
            let counts: &[u64] = bytemuck::cast_slice(std::slice::from_ref(one_cpu));
            for (sum, count) in bytemuck::cast_slice_mut::<_, u64>(&mut total).iter_mut().zip(counts) {
                *sum = sum.wrapping_add(*count);
            }
        }
    }
    Ok(total[0])
}

fn account_pages(ids: &MapIds) -> Result<Vec<Mapped<Account>>> {
    (0..ACCOUNT_PAGES).map_while(|number| ids.open(number).transpose()).map(|page| Ok(Mapped::new(&page?)?)).collect()
}
