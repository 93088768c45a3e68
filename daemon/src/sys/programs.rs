//! The programs for one structure of policy, and the tables that give them their values.
//!
//! Verifying a program takes far longer than the rest of a change. So a policy that [fits](ProgramSpec::fits)
//! the loaded programs only gets a new *generation* of tables, which one write to the kernel puts in force.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel, include_bytes_aligned,
    maps::{Map, MapData, ProgramArray},
    programs::Program,
};
use bytemuck::{NoUninit, Zeroable};
use sluis_core::maps::{
    Live, TailCall,
    features::Features,
    hook::HookParams,
    roots::{BankStarts, ROOTS_BANKS, Roots, WordTable},
    rule::Rule,
    subscriber::SubscriberClass,
};

use super::{
    banks::{Banks, GracePeriod},
    mapped::Mapped,
    state_maps::{self, StateMaps},
};

pub(super) static OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/sluis.bpf.o"));

struct TableShape {
    map: &'static str,
    /// A table that changes often has more, so that a change need not wait for the packets of the one before.
    banks: u32,
    /// In elements.
    least_capacity: usize,
}

/// The tables of words come first, in the order of [`WordTable`].
const TABLES: [TableShape; 7] = [
    TableShape { map: "GENERAL", banks: ROOTS_BANKS, least_capacity: 4096 },
    TableShape { map: "CLASSIFIER", banks: 2, least_capacity: 4096 },
    TableShape { map: "SUBSCRIBERS", banks: 2, least_capacity: 4096 },
    TableShape { map: "ACL", banks: ROOTS_BANKS, least_capacity: 16_384 },
    TableShape { map: "HOOKS", banks: ROOTS_BANKS, least_capacity: 64 },
    TableShape { map: "RULES", banks: ROOTS_BANKS, least_capacity: 64 },
    TableShape { map: "CLASSES", banks: ROOTS_BANKS, least_capacity: 64 },
];
const HOOKS: usize = WordTable::COUNT;
const RULES: usize = HOOKS + 1;
const CLASSES: usize = RULES + 1;

/// In entries. `sluis set` on a subscriber takes two.
const ROOM_FOR_OWN_PLANS: u32 = 128;

/// A table that has shrunk to less than this part of its room gives the memory back.
const MOST_WASTE: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProgramKind {
    TcIngress,
    TcEgress,
    Xdp,
    /// These two run on the ends of the veth pair in which the packets of an ingress wait.
    DetourEntry,
    DetourExit,
}

impl ProgramKind {
    pub const ALL: [Self; 5] = [Self::DetourEntry, Self::DetourExit, Self::TcIngress, Self::TcEgress, Self::Xdp];

    pub fn is_of_detour(self) -> bool {
        matches!(self, Self::DetourEntry | Self::DetourExit)
    }

    fn flat_name(self) -> Option<&'static str> {
        match self {
            Self::TcIngress => Some("sluis_flat_in"),
            Self::TcEgress => Some("sluis_flat_out"),
            Self::Xdp => Some("sluis_flat_xdp"),
            Self::DetourEntry | Self::DetourExit => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::TcIngress => "sluis_staged_in",
            Self::TcEgress => "sluis_staged_out",
            Self::Xdp => "sluis_staged_xdp",
            Self::DetourEntry => "sluis_enter_detour",
            Self::DetourExit => "sluis_leave_detour",
        }
    }

    fn program_array(self) -> &'static str {
        if self == Self::Xdp { "XDP_PROGRAMS" } else { "TC_PROGRAMS" }
    }

    /// Where its dispatcher jumps to, and where its flat program does.
    fn tail_calls(self) -> (TailCall, Option<TailCall>) {
        match self {
            Self::TcIngress | Self::Xdp => (TailCall::Ingress, Some(TailCall::StagedIngress)),
            Self::TcEgress => (TailCall::Egress, Some(TailCall::StagedEgress)),
            Self::DetourEntry => (TailCall::DetourEntry, None),
            Self::DetourExit => (TailCall::DetourExit, None),
        }
    }
}

/// One generation.
#[derive(Clone, Copy)]
pub struct TableSet<'t> {
    pub features: Features,
    pub roots: &'t Roots,
    /// By [`WordTable`]. One that is in force already is not written again.
    pub words: &'t [Arc<[u64]>; WordTable::COUNT],
    pub hooks: &'t [HookParams],
    pub rules: &'t [Rule],
    pub classes: &'t [SubscriberClass],
}

impl TableSet<'_> {
    fn lengths(&self) -> [usize; TABLES.len()] {
        let [general, classifier, subscribers, acl] = self.words.each_ref().map(|words| words.len());
        [general, classifier, subscribers, acl, self.hooks.len(), self.rules.len(), self.classes.len()]
    }

    fn counters_needed(&self) -> u32 {
        self.rules.iter().map(|rule| rule.counters_id + 1).max().unwrap_or(0)
    }
}

/// All that a loaded program is bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProgramSpec {
    features: Features,
    /// Of one bank of each of [`TABLES`].
    capacities: [u32; TABLES.len()],
    counters: u32,
}

impl ProgramSpec {
    /// With room to grow.
    fn of(tables: &TableSet, pins: Option<&Path>) -> Self {
        let spare = if tables.features.has_subscribers { ROOM_FOR_OWN_PLANS } else { 0 };
        let mut lengths = tables.lengths();
        lengths[RULES] += spare as usize;
        lengths[CLASSES] += spare as usize;
        let capacities =
            std::array::from_fn(|table| (lengths[table] / 4 * 5 + 4).max(TABLES[table].least_capacity) as u32);
        let counters = state_maps::counters_capacity(tables.counters_needed() + spare, pins);
        Self { features: tables.features, capacities, counters }
    }

    pub fn fits(&self, tables: &TableSet) -> bool {
        let ideal = Self::of(tables, None);
        let lengths = tables.lengths();
        let has_right_size = |table: usize| {
            let capacity = self.capacities[table];
            lengths[table] <= capacity as usize && capacity <= MOST_WASTE * ideal.capacities[table]
        };
        self.features == tables.features
            && tables.counters_needed() <= self.counters
            && (0..TABLES.len()).all(has_right_size)
    }
}

pub struct Programs {
    ebpf: Ebpf,
    pub spec: ProgramSpec,
    pub maps: Arc<StateMaps>,
    roots_banks: Banks,
    banks: [Banks; TABLES.len()],
    words_in_force: Option<[Arc<[u64]>; WordTable::COUNT]>,
    /// The first is 0.
    next_generation: u64,
    live: Mapped<Live>,
    /// Those that the dispatchers jump to.
    pub installed: Vec<ProgramKind>,
}

/// Tables that are written, and that no packet sees yet. Dropping it forgets them.
pub struct PendingGeneration<'p> {
    programs: &'p mut Programs,
    words: [Arc<[u64]>; WordTable::COUNT],
    /// Those of [`TABLES`] that go to a new bank.
    moved: Vec<usize>,
}

/// Names a generation to a daemon that comes after this one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GenerationId {
    pub map_id: u32,
    pub number: u64,
}

impl GenerationId {
    /// Whether it has ever been in force. Its programs go only when those of a later one have taken over.
    pub fn was_committed(self) -> bool {
        let live = MapData::from_id(self.map_id).ok().and_then(|map| Mapped::<Live>::new(&map).ok());
        live.is_none_or(|live| live[0].generation.get() >= self.number)
    }
}

impl Programs {
    /// With `tables` in force, and no program loaded yet. The state maps are taken from `pins`, or are made and
    /// pinned there.
    pub fn new(tables: &TableSet, pins: Option<&Path>) -> Result<Self> {
        let spec = ProgramSpec::of(tables, pins);
        let mut loader = loader(&spec.features, pins, spec.counters);
        for (table, capacity) in TABLES.iter().zip(spec.capacities) {
            loader.map_max_entries(table.map, table.banks * capacity);
        }
        let ebpf = loader.load(OBJECT).context("the kernel refuses the BPF maps")?;
        let mut programs = Self {
            maps: Arc::new(StateMaps::new(&ebpf, pins)?),
            live: Mapped::new(array(&ebpf, "LIVE")?)?,
            ebpf,
            spec,
            roots_banks: Banks::new(ROOTS_BANKS, 1),
            banks: std::array::from_fn(|table| Banks::new(TABLES[table].banks, spec.capacities[table])),
            words_in_force: None,
            next_generation: 0,
            installed: Vec::new(),
        };
        programs.write_generation(tables)?.commit();
        Ok(programs)
    }

    /// `tables` fit these programs.
    pub fn write_generation(&mut self, tables: &TableSet) -> Result<PendingGeneration<'_>> {
        let is_in_force = |table: usize| {
            self.words_in_force.as_ref().is_some_and(|words| Arc::ptr_eq(&words[table], &tables.words[table]))
        };
        let mut moved: Vec<_> = (0..WordTable::COUNT).filter(|&table| !is_in_force(table)).collect();
        let mut word_starts = std::array::from_fn(|table| self.banks[table].start());
        for &table in &moved {
            word_starts[table] = self.write(table, &tables.words[table])?;
        }
        let starts = BankStarts {
            words: word_starts,
            hooks: self.write(HOOKS, tables.hooks)?,
            rules: self.write(RULES, tables.rules)?,
            subscriber_classes: self.write(CLASSES, tables.classes)?,
        };
        moved.extend([HOOKS, RULES, CLASSES]);
        let bank = self.roots_banks.next_start();
        self.live.as_mut_slice()[0].roots[bank as usize] = Roots { starts, bank: bank as u16, ..*tables.roots };
        Ok(PendingGeneration { programs: self, words: tables.words.clone(), moved })
    }

    /// Into the next bank. Returns where that starts.
    fn write<T: NoUninit + Zeroable>(&self, table: usize, values: &[T]) -> Result<u32> {
        let start = self.banks[table].next_start();
        let mut mapped = Mapped::new(array(&self.ebpf, TABLES[table].map)?)?;
        mapped.as_mut_slice()[start as usize..][..values.len()].copy_from_slice(values);
        Ok(start)
    }

    pub fn lease_ends_ns(&self) -> u64 {
        self.live[0].lease_ends_ns.get()
    }

    pub fn set_lease_end(&self, ends_ns: u64) {
        self.live[0].lease_ends_ns.set(ends_ns);
    }

    /// For programs that were compiled with a virtual clock.
    pub fn set_virtual_time(&self, now_ns: u64) {
        self.live[0].virtual_time_ns.set(now_ns);
    }

    /// Verifies and loads the programs of that kind, unless that has been done.
    pub fn load(&mut self, kind: ProgramKind) -> Result<()> {
        if self.program(kind).is_some() {
            return Ok(());
        }
        load_named(&mut self.ebpf, kind.name())?;
        // An old verifier may find the flat one too complex. The staged one decides the same.
        if let Some(name) = kind.flat_name().filter(|_| self.spec.features.is_flat())
            && let Err(error) = load_named(&mut self.ebpf, name)
        {
            log::debug!("using the slower program: {error:#}");
        }
        Ok(())
    }

    /// The one that a packet meets first; `None` unless it is loaded.
    pub fn program(&self, kind: ProgramKind) -> Option<&Program> {
        let names = kind.flat_name().into_iter().chain([kind.name()]);
        names.filter_map(|name| self.ebpf.program(name)).find(|program| program.fd().is_ok())
    }

    /// Makes the dispatcher of that kind jump to our program, if that is loaded. Each packet meets the old or the new.
    pub fn install(&mut self, kind: ProgramKind) -> Result<()> {
        let Some(program) = self.program(kind).filter(|_| !self.installed.contains(&kind)) else { return Ok(()) };
        let staged = self.ebpf.program(kind.name()).context("no such program")?;
        let (first, staged) = (program.fd()?.try_clone()?, staged.fd()?.try_clone()?);
        let mut array = ProgramArray::try_from(self.ebpf.map_mut(kind.program_array()).context("no program array")?)?;
        let (from_dispatcher, from_flat) = kind.tail_calls();
        for (slot, program) in from_flat.map(|slot| (slot, &staged)).into_iter().chain([(from_dispatcher, &first)]) {
            array.set(slot as u32, program, 0).context("cannot install a program")?;
        }
        self.installed.push(kind);
        Ok(())
    }

    /// For when other programs may have taken the places of ours.
    pub fn install_again(&mut self) -> Result<()> {
        std::mem::take(&mut self.installed).into_iter().try_for_each(|kind| self.install(kind))
    }
}

impl PendingGeneration<'_> {
    pub fn id(&self) -> Result<GenerationId> {
        let map_id = array(&self.programs.ebpf, "LIVE")?.info()?.id();
        Ok(GenerationId { map_id, number: self.programs.next_generation })
    }

    pub fn rewrite_rules(&self, rules: &[Rule]) -> Result<()> {
        self.programs.write(RULES, rules).map(drop)
    }

    /// Every packet that starts from now on sees the new tables.
    pub fn commit(self) {
        let Self { programs, words, moved } = self;
        programs.live[0].generation.set(programs.next_generation);

        let maps = programs.maps.clone();
        let is_first = programs.words_in_force.is_none();
        let retirement = (!is_first).then(|| GracePeriod::start(move || maps.wait_for_packets_in_flight()));
        programs.roots_banks.advance(retirement.clone());
        for table in moved {
            programs.banks[table].advance(retirement.clone());
        }
        programs.words_in_force = Some(words);
        programs.next_generation += 1;
    }
}

/// Makes the dispatchers pass everything, but for those of the `kept` kinds. A detour's programs stay for the
/// packets that wait in it.
pub fn uninstall(pins: &Path, kept: &[ProgramKind]) {
    for kind in ProgramKind::ALL.into_iter().filter(|kind| !kind.is_of_detour() && !kept.contains(kind)) {
        let open = || ProgramArray::try_from(Map::ProgramArray(MapData::from_pin(pins.join(kind.program_array()))?));
        let (from_dispatcher, from_flat) = kind.tail_calls();
        for slot in [from_dispatcher].into_iter().chain(from_flat) {
            // It fails only if no program is there.
            let _ = open().and_then(|mut array| array.clear_index(&(slot as u32)));
        }
    }
}

pub(super) fn loader<'a>(features: &'a Features, pins: Option<&Path>, counters: u32) -> EbpfLoader<'a> {
    let mut loader = EbpfLoader::new();
    loader.btf(None).verifier_log_level(VerifierLogLevel::STATS);
    loader.override_global("FEATURES", bytemuck::bytes_of(features), true);
    state_maps::configure(&mut loader, pins, counters);
    loader
}

fn array<'e>(ebpf: &'e Ebpf, name: &str) -> Result<&'e MapData> {
    match ebpf.map(name) {
        Some(Map::Array(map)) => Ok(map),
        _ => bail!("no map {name}"),
    }
}

pub(super) fn load_named(ebpf: &mut Ebpf, name: &str) -> Result<()> {
    let loaded = match ebpf.program_mut(name) {
        Some(Program::SchedClassifier(program)) => program.load(),
        Some(Program::Xdp(program)) => program.load(),
        _ => bail!("no program {name}"),
    };
    loaded.context("the kernel refuses the BPF program; sluis needs Linux 6.1 or later")
}
