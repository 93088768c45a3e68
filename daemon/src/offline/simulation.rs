//! The data path on the host: the same core as in the kernel, over vectors, on a clock that is set by hand.

use std::cell::{Cell, RefCell};

use sluis_core::{
    classify::fragments::FRAGMENT_SLOTS,
    error::{self, Error},
    flows::{Block, Blocks, FlowTable},
    hash::{Seeds, mix},
    maps::{
        Tables,
        context::PacketContext,
        counters::{RuleCounters, Tally, Totals},
        features::Features,
        hook::{HookParams, NO_RULE},
        roots::{Roots, WordTable},
        rule::{Rule, RuleState},
        shaper::{SHAPER_FLOW_SLOTS, ShaperFlow},
        subscriber::{Account, SubscriberClass},
    },
    packet::{
        Direction, Packet,
        frame::{Frame, Segmentation},
        reset,
        size::Size,
    },
    pipeline::{self, Stages, Verdict},
    word::Word,
};

use crate::{
    api::explain::HookChoice,
    compile::{Compiled, Indexes, Machine, compile, queues::QdiscLocations},
    interface::Interface,
    policy::{Policy, names},
    problem::Problem,
};

impl HookChoice {
    pub fn resolve(&self, policy: &Policy) -> Result<(String, Direction), Problem> {
        let interface = match (&self.interface, &policy.interface_patterns()[..]) {
            (Some(name), _) => name.clone(),
            (None, [only]) if !only.is_glob() => only.as_str().to_owned(),
            _ => return Err(Problem::new("the policy does not settle the interface", "name it with --interface")),
        };
        let is_used = |direction| {
            policy.traffic_entries().any(|rule| rule.direction() == direction && rule.covers_name(&interface))
        };
        let direction = match (&self.direction, is_used(Direction::Ingress), is_used(Direction::Egress)) {
            (Some(word), ..) => names::find(names::DIRECTIONS, word).or(names::find(names::WAYS, word)),
            (None, true, true) => None,
            (None, _, is_egress) => Some(if is_egress { Direction::Egress } else { Direction::Ingress }),
        };
        let unclear = || Problem::new("the direction is not clear", "give --direction ingress or --direction egress");
        Ok((interface, direction.ok_or_else(unclear)?))
    }
}

pub struct Simulation {
    pub compiled: Compiled,
    states: Vec<RuleState>,
    flow_tables: Vec<Vec<Block>>,
    /// In the order of the subscribers.
    pub accounts: Vec<Account>,
    fragments: Vec<Word>,
    shaper_flows: Vec<ShaperFlow>,
    counters: RefCell<Vec<RuleCounters>>,
    totals: RefCell<Totals>,
    errors: RefCell<[Tally; Error::MAX_COUNT]>,
    pub lease_ends_ns: u64,
    now_ns: Cell<u64>,
    last_context: Cell<PacketContext>,
}

impl Simulation {
    /// Time starts at 0, with full buckets. The seeds are fixed, so that a run can be repeated.
    pub fn new(policy: &Policy, interfaces: &[Interface]) -> Self {
        let seeds = Seeds(std::array::from_fn(|word| [1, 2].map(|half| mix(2 * word as u64 + half) | 1)));
        let accounts: Vec<_> = (0..policy.subscribers.list.len() as u32).collect();
        let machine = Machine {
            interfaces,
            locations: &QdiscLocations::new(),
            account_indexes: &accounts,
            seeds,
            now_ns: 0,
            has_ipsec: false,
        };
        let compiled = compile(policy, &Indexes::new(policy, &accounts, None), &machine);
        let flow_table = |rule: &Rule| bytemuck::zeroed_vec(rule.keying.blocks() as usize);
        Self {
            states: bytemuck::zeroed_vec(compiled.rules.len()),
            flow_tables: compiled.rules.iter().map(flow_table).collect(),
            accounts: bytemuck::zeroed_vec(accounts.len()),
            fragments: bytemuck::zeroed_vec(FRAGMENT_SLOTS as usize),
            shaper_flows: bytemuck::zeroed_vec(SHAPER_FLOW_SLOTS as usize),
            counters: RefCell::new(bytemuck::zeroed_vec(compiled.rules.len())),
            totals: RefCell::default(),
            errors: RefCell::new([Tally::default(); _]),
            lease_ends_ns: 0,
            now_ns: Cell::new(0),
            last_context: Cell::new(PacketContext { rule_index: NO_RULE, ..PacketContext::default() }),
            compiled,
        }
    }

    pub fn decide(&self, frame: &mut impl Frame, direction: Direction, now_ns: u64) -> Verdict {
        self.now_ns.set(now_ns);
        let mut context = PacketContext::default();
        let verdict = pipeline::decide(self, frame, direction, &mut context);
        self.last_context.set(context);
        verdict
    }

    /// The last packet, if a rule or a subscriber's plan matched it.
    pub fn last_match(&self) -> Option<PacketContext> {
        Some(self.last_context.get()).filter(|context| context.rule_index != NO_RULE)
    }

    /// By the rule's position in the policy.
    pub fn counters(&self, position: usize) -> RuleCounters {
        self.counters.borrow()[position]
    }

    pub fn errors(&self, error: Error) -> Tally {
        self.errors.borrow()[error as usize]
    }

    pub fn totals(&self) -> Totals {
        *self.totals.borrow()
    }
}

impl Stages for Simulation {}

impl Tables for Simulation {
    fn features(&self) -> Features {
        self.compiled.features
    }

    fn roots(&self) -> &Roots {
        &self.compiled.roots
    }

    fn word(&self, table: WordTable, index: u32) -> error::Result<u64> {
        self.compiled.words[table as usize].get(index as usize).copied().ok_or(Error::MissingWord)
    }

    fn hook(&self, index: u32) -> error::Result<&HookParams> {
        self.compiled.hooks.get(index as usize).ok_or(Error::MissingHook)
    }

    fn rule(&self, index: u32) -> error::Result<&Rule> {
        self.compiled.rules.get(index as usize).ok_or(Error::MissingRule)
    }

    fn subscriber_class(&self, index: u32) -> error::Result<&SubscriberClass> {
        self.compiled.classes.get(index as usize).ok_or(Error::MissingSubscriberClass)
    }

    fn rule_state(&self, id: u32) -> error::Result<&RuleState> {
        self.states.get(id as usize).ok_or(Error::MissingRuleState)
    }

    fn flow_table<'t>(&'t self, rule: &'t Rule) -> error::Result<FlowTable<'t, impl Blocks<'t>>> {
        let blocks = self.flow_tables.get(rule.buckets_id as usize).ok_or(Error::MissingFlowTable)?;
        Ok(FlowTable::new(&rule.keying, blocks.as_slice()))
    }

    fn account(&self, index: u32) -> error::Result<&Account> {
        self.accounts.get(index as usize).ok_or(Error::MissingAccount)
    }

    /// There is no HTB here.
    fn htb_slot(&self, _minor: u32) -> error::Result<&Word> {
        Err(Error::MissingHtbSlot)
    }

    fn fragment(&self, index: u32) -> error::Result<&Word> {
        self.fragments.get(index as usize).ok_or(Error::MissingFragment)
    }

    /// There is no daemon here, so every slot is free.
    fn own_flow(&self, _slot: u32) -> error::Result<&Word> {
        static FREE: Word = bytemuck::zeroed();
        Ok(&FREE)
    }

    fn shaper_flow(&self, index: u32) -> error::Result<&ShaperFlow> {
        self.shaper_flows.get(index as usize).ok_or(Error::MissingShaperFlow)
    }

    fn count(&self, id: u32, update: impl FnOnce(&mut RuleCounters)) {
        update(&mut self.counters.borrow_mut()[id as usize]);
    }

    fn count_total(&self, update: impl FnOnce(&mut Totals)) {
        update(&mut self.totals.borrow_mut());
    }

    fn count_error(&self, error: Error, size: Size) {
        self.errors.borrow_mut()[error as usize].count(size);
    }

    fn now_ns(&self) -> u64 {
        self.now_ns.get()
    }

    fn lease_ends_ns(&self) -> u64 {
        self.lease_ends_ns
    }
}

/// A packet with what a hook would know beside its bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostFrame {
    pub bytes: Vec<u8>,
    /// More than the bytes at hand if a capture cut the packet short.
    pub length_bytes: u32,
    pub ifindex: u32,
    pub is_local: bool,
    pub mark: u32,
    pub offloaded_tag: Option<u16>,
    pub segmentation: Segmentation,
}

impl HostFrame {
    pub fn new(bytes: Vec<u8>, ifindex: u32) -> Self {
        Self { length_bytes: bytes.len() as u32, bytes, ifindex, ..Self::default() }
    }
}

impl Frame for HostFrame {
    fn ifindex(&self) -> u32 {
        self.ifindex
    }

    fn length_bytes(&self) -> u32 {
        self.length_bytes
    }

    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.bytes.get(offset as usize..)?.first_chunk().copied()
    }

    fn write<const N: usize>(&mut self, offset: u32, bytes: [u8; N]) -> bool {
        let target = self.bytes.get_mut(offset as usize..).and_then(<[u8]>::first_chunk_mut);
        target.map(|target| *target = bytes).is_some()
    }

    fn reset_connection(&mut self, packet: &Packet, has_ethernet_header: bool, _direction: Direction) {
        // A capture may have cut the packet short, and nothing is sent from here anyway.
        let _ = reset::rewrite(self, packet, has_ethernet_header);
    }

    fn is_local(&self) -> bool {
        self.is_local
    }

    fn offloaded_tag(&self) -> Option<u16> {
        self.offloaded_tag
    }

    fn segmentation(&self) -> Segmentation {
        self.segmentation
    }

    fn mark(&self) -> u32 {
        self.mark
    }

    fn set_mark(&mut self, mark: u32) {
        self.mark = mark;
    }
}
