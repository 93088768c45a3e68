//! The BPF maps, seen as the core's [`Tables`].

use aya_ebpf::{
    bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE},
    btf_maps::{Array, ArrayOfMaps, PerCpuArray},
    helpers::bpf_ktime_get_ns,
    macros::btf_map,
};
use sluis_core::{
    classify::{fragments::FRAGMENT_SLOTS, own_flows::OWN_FLOW_SLOTS},
    error::{Error, Result},
    flows::{Block, Blocks, FlowTable},
    maps::{
        Live, RULE_IDS, Tables,
        counters::{RuleCounters, Tally, Totals},
        features::Features,
        hook::{HookParams, ORIGIN_SLOTS},
        roots::{ROOTS_BANKS, Roots, WordTable},
        rule::{Rule, RuleState},
        shaper::{SHAPER_FLOW_SLOTS, ShaperFlow},
        subscriber::{ACCOUNT_PAGES, ACCOUNTS_PER_PAGE, Account, HTB_SLOT_WORDS, SubscriberClass},
    },
    packet::size::Size,
    word::Word,
};

/// The daemon reads and writes these arrays as plain memory.
const MAPPED: usize = BPF_F_MMAPABLE as usize;
/// The size of an array that the daemon sets when it loads a program.
const SIZED_AT_LOAD: usize = 1;

/// Of [`Block`]s. Linux 6.1 takes the daemon's tables, which have no BTF, only if this is no struct.
type FlowTableMap = Array<[u64; size_of::<Block>() / 8], SIZED_AT_LOAD, { MAPPED | BPF_F_INNER_MAP as usize }>;
/// Of [`Account`]s, likewise.
type AccountPage = Array<[u64; size_of::<Account>() / 8], { ACCOUNTS_PER_PAGE as usize }, MAPPED>;

// The daemon fills this in before the load. `mut` only keeps the compiler from folding the zeros in.
#[unsafe(link_section = ".rodata.features")]
#[unsafe(no_mangle)]
static mut FEATURES: Features = bytemuck::zeroed();

// The tables of a policy. The daemon writes a bank only while no packet can reach it.
#[btf_map]
static LIVE: Array<Live, 1, MAPPED> = Array::new();
#[btf_map]
static HOOKS: Array<HookParams, SIZED_AT_LOAD, MAPPED> = Array::new();
#[btf_map]
static RULES: Array<Rule, SIZED_AT_LOAD, MAPPED> = Array::new();
#[btf_map]
static CLASSES: Array<SubscriberClass, SIZED_AT_LOAD, MAPPED> = Array::new();
#[btf_map]
static GENERAL: Array<u64, SIZED_AT_LOAD, MAPPED> = Array::new();
#[btf_map]
static CLASSIFIER: Array<u64, SIZED_AT_LOAD, MAPPED> = Array::new();
#[btf_map]
static SUBSCRIBERS: Array<u64, SIZED_AT_LOAD, MAPPED> = Array::new();
#[btf_map]
static ACL: Array<u64, SIZED_AT_LOAD, MAPPED> = Array::new();

// The state that outlives a program. It is pinned.
#[btf_map]
static ACCOUNTS: ArrayOfMaps<AccountPage, { ACCOUNT_PAGES as usize }> = ArrayOfMaps::new();
#[btf_map]
static HTB_SLOTS: Array<Word, { HTB_SLOT_WORDS as usize }, MAPPED> = Array::new();
#[btf_map]
static BUCKETS: Array<RuleState, { RULE_IDS as usize }, MAPPED> = Array::new();
/// The last place is no rule's. The daemon changes it to wait for the packets in flight.
#[btf_map]
static FLOW_TABLES: ArrayOfMaps<FlowTableMap, { RULE_IDS as usize + 1 }> = ArrayOfMaps::new();
#[btf_map]
static FRAGMENTS: Array<Word, { FRAGMENT_SLOTS as usize }> = Array::new();
#[btf_map]
static SHAPER_FLOWS: Array<ShaperFlow, { SHAPER_FLOW_SLOTS as usize }> = Array::new();
#[btf_map]
static COUNTERS: PerCpuArray<RuleCounters, SIZED_AT_LOAD> = PerCpuArray::new();
#[btf_map]
static TOTALS: PerCpuArray<Totals, 1> = PerCpuArray::new();
#[btf_map]
static ERRORS: PerCpuArray<Tally, { Error::MAX_COUNT }> = PerCpuArray::new();
#[btf_map]
static OWN_FLOWS: Array<Word, { OWN_FLOW_SLOTS as usize }, MAPPED> = Array::new();
#[btf_map]
pub static ORIGINS: Array<Origin, { ORIGIN_SLOTS as usize }> = Array::new();
// Only the daemon uses these: the ids of the maps in the two arrays of maps.
#[btf_map]
static ACCOUNT_IDS: Array<Word, { ACCOUNT_PAGES as usize }, MAPPED> = Array::new();
#[btf_map]
static FLOW_TABLE_IDS: Array<Word, { RULE_IDS as usize + 1 }, MAPPED> = Array::new();

/// An interface that a packet on a [`detour`](crate::detour) goes back to.
#[repr(C)]
pub struct Origin {
    pub interface: Word,
    /// How many of its packets have left the exit end and are not back yet.
    pub returning: Word,
}

/// One generation of the tables. `IS_FLAT` rules out what a [flat](Features::is_flat) policy lacks, and
/// inlines the stages that it has.
pub struct Maps<const IS_FLAT: bool> {
    roots: &'static Roots,
}

impl<const IS_FLAT: bool> Maps<IS_FLAT> {
    #[inline(always)]
    pub fn in_force() -> Result<Self> {
        let live = LIVE.get(0).ok_or(Error::MissingRoots)?;
        Ok(Self { roots: &live.roots[(live.generation.get() % u64::from(ROOTS_BANKS)) as usize] })
    }

    #[inline(always)]
    pub fn of_bank(bank: u32) -> Result<Self> {
        Ok(Self { roots: &LIVE.get(0).ok_or(Error::MissingRoots)?.roots[(bank % ROOTS_BANKS) as usize] })
    }
}

#[inline(always)]
pub fn features() -> Features {
    // SAFETY: the section is frozen before the program is loaded, so nothing writes to it.
    unsafe { FEATURES }
}

#[inline(always)]
pub fn count_error(error: Error, size: Size) {
    update_per_cpu(&ERRORS, error as u32, |tally| tally.count(size));
}

struct FlowBlocks(&'static FlowTableMap);

impl<'t> Blocks<'t> for FlowBlocks {
    #[inline(always)]
    fn block(&self, index: u32) -> Option<&'t Block> {
        // SAFETY: the element has the size and alignment of a `Block`, any bits are a valid one, and
        // it lives as long as the program runs.
        self.0.get_ptr(index).map(|element| unsafe { &*element.cast::<Block>() })
    }
}

impl<const IS_FLAT: bool> Tables for Maps<IS_FLAT> {
    #[inline(always)]
    fn features(&self) -> Features {
        if IS_FLAT { features().flattened() } else { features() }
    }

    #[inline(always)]
    fn roots(&self) -> &Roots {
        self.roots
    }

    #[inline(always)]
    fn word(&self, table: WordTable, index: u32) -> Result<u64> {
        let words = match table {
            WordTable::General => &GENERAL,
            WordTable::Classifier => &CLASSIFIER,
            WordTable::Subscribers => &SUBSCRIBERS,
            WordTable::Acl => &ACL,
        };
        words.get(self.roots.starts.words[table as usize] + index).copied().ok_or(Error::MissingWord)
    }

    #[inline(always)]
    fn hook(&self, index: u32) -> Result<&HookParams> {
        HOOKS.get(self.roots.starts.hooks + index).ok_or(Error::MissingHook)
    }

    #[inline(always)]
    fn rule(&self, index: u32) -> Result<&Rule> {
        RULES.get(self.roots.starts.rules + index).ok_or(Error::MissingRule)
    }

    #[inline(always)]
    fn subscriber_class(&self, index: u32) -> Result<&SubscriberClass> {
        CLASSES.get(self.roots.starts.subscriber_classes + index).ok_or(Error::MissingSubscriberClass)
    }

    #[inline(always)]
    fn rule_state(&self, id: u32) -> Result<&RuleState> {
        BUCKETS.get(id).ok_or(Error::MissingRuleState)
    }

    #[inline(always)]
    fn flow_table<'t>(&'t self, rule: &'t Rule) -> Result<FlowTable<'t, impl Blocks<'t>>> {
        let map = FLOW_TABLES.get(rule.buckets_id).ok_or(Error::MissingFlowTable)?;
        Ok(FlowTable::new(&rule.keying, FlowBlocks(map)))
    }

    #[inline(always)]
    fn account(&self, index: u32) -> Result<&Account> {
        let page = ACCOUNTS.get(index / ACCOUNTS_PER_PAGE).ok_or(Error::MissingAccount)?;
        let element = page.get_ptr(index % ACCOUNTS_PER_PAGE).ok_or(Error::MissingAccount)?;
        // SAFETY: the element has the size and alignment of an `Account`, any bits are a valid one,
        // and it lives as long as the program runs.
        Ok(unsafe { &*element.cast::<Account>() })
    }

    #[inline(always)]
    fn htb_slot(&self, minor: u32) -> Result<&Word> {
        HTB_SLOTS.get(minor).ok_or(Error::MissingHtbSlot)
    }

    #[inline(always)]
    fn fragment(&self, index: u32) -> Result<&Word> {
        FRAGMENTS.get(index).ok_or(Error::MissingFragment)
    }

    #[inline(always)]
    fn own_flow(&self, slot: u32) -> Result<&Word> {
        OWN_FLOWS.get(slot).ok_or(Error::MissingOwnFlow)
    }

    #[inline(always)]
    fn shaper_flow(&self, index: u32) -> Result<&ShaperFlow> {
        SHAPER_FLOWS.get(index).ok_or(Error::MissingShaperFlow)
    }

    #[inline(always)]
    fn count(&self, id: u32, update: impl FnOnce(&mut RuleCounters)) {
        update_per_cpu(&COUNTERS, id, update);
    }

    #[inline(always)]
    fn count_total(&self, update: impl FnOnce(&mut Totals)) {
        update_per_cpu(&TOTALS, 0, update);
    }

    #[inline(always)]
    fn count_error(&self, error: Error, size: Size) {
        count_error(error, size);
    }

    #[inline(always)]
    fn now_ns(&self) -> u64 {
        if features().has_virtual_clock {
            return LIVE.get(0).map_or(0, |live| live.virtual_time_ns.get());
        }
        // SAFETY: the helper takes no arguments and is open to every program type.
        unsafe { bpf_ktime_get_ns() }
    }

    #[inline(always)]
    fn lease_ends_ns(&self) -> u64 {
        LIVE.get(0).map_or(0, |live| live.lease_ends_ns.get())
    }
}

#[inline(always)]
fn update_per_cpu<T, const N: usize>(map: &PerCpuArray<T, N>, index: u32, update: impl FnOnce(&mut T)) {
    if let Some(value) = map.get_ptr_mut(index) {
        // SAFETY: the value is this CPU's own, and TC and XDP run with soft interrupts off, so no
        // other program reaches it until this one returns. Zeros are valid for all our maps' values.
        update(unsafe { &mut *value });
    }
}
