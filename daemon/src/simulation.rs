//! The data path on the host: the same core as in the kernel, over vectors, on a clock that is set by hand.

use std::cell::{Cell, RefCell};

use sluis_core::{
    Verdict,
    counters::{RuleCounters, Totals},
    flows::{self, Cells},
    fragments::FRAGMENT_SLOTS,
    frame::{Frame, Segmentation},
    hash::{Seeds, mix},
    shape::flow::{FlowEntry, QUEUED_FLOW_SLOTS},
    tables::{Direction, Layout, Link, Rule, RuleState, Tables},
    word::Word,
};

use crate::{
    compile::{Compiled, Index, Machine, compile, queues::Sites},
    interface::Interface,
    policy::Policy,
};

pub struct Simulation {
    pub compiled: Compiled,
    states: Vec<RuleState>,
    flow_tables: Vec<Vec<flows::Cell>>,
    fragments: Vec<Word>,
    queued_flows: Vec<FlowEntry>,
    counters: RefCell<Vec<RuleCounters>>,
    totals: RefCell<Totals>,
    now_ns: Cell<u64>,
}

impl Simulation {
    /// Time starts at 0, with full buckets. The seeds are fixed, so that a run can be repeated.
    pub fn new(policy: &Policy, interfaces: &[Interface]) -> Self {
        let seeds = Seeds(std::array::from_fn(|word| [1, 2].map(|half| mix(2 * word as u64 + half) | 1)));
        let compiled =
            compile(policy, Index::new(&policy.rules), &Machine { interfaces, sites: &Sites::new(), seeds, now_ns: 0 });
        let flow_table = |rule: &Rule| bytemuck::zeroed_vec(rule.keying.cell_count() as usize);
        Self {
            states: bytemuck::zeroed_vec(compiled.rules.len()),
            flow_tables: compiled.rules.iter().map(flow_table).collect(),
            fragments: bytemuck::zeroed_vec(FRAGMENT_SLOTS as usize),
            queued_flows: bytemuck::zeroed_vec(QUEUED_FLOW_SLOTS as usize),
            counters: RefCell::new(bytemuck::zeroed_vec(compiled.rules.len())),
            totals: RefCell::default(),
            now_ns: Cell::new(0),
            compiled,
        }
    }

    pub fn decide(&self, frame: &mut HostFrame, direction: Direction, now_ns: u64) -> Verdict {
        self.now_ns.set(now_ns);
        sluis_core::decide(self, frame, direction)
    }

    /// By the rule's position in the policy.
    pub fn counters(&self, position: usize) -> RuleCounters {
        self.counters.borrow()[position]
    }

    pub fn totals(&self) -> Totals {
        *self.totals.borrow()
    }
}

impl Tables for Simulation {
    fn layout(&self) -> &Layout {
        &self.compiled.layout
    }

    fn word(&self, index: u32) -> Option<u64> {
        self.compiled.words.get(index as usize).copied()
    }

    fn link(&self, index: u32) -> Option<&Link> {
        self.compiled.links.get(index as usize)
    }

    fn rule(&self, index: u32) -> Option<&Rule> {
        self.compiled.rules.get(index as usize)
    }

    fn rule_state(&self, id: u32) -> Option<&RuleState> {
        self.states.get(id as usize)
    }

    fn flow_table(&self, id: u32) -> Option<impl Cells<'_>> {
        self.flow_tables.get(id as usize).map(Vec::as_slice)
    }

    fn fragment(&self, index: u32) -> Option<&Word> {
        self.fragments.get(index as usize)
    }

    fn queued_flow(&self, index: u32) -> Option<&FlowEntry> {
        self.queued_flows.get(index as usize)
    }

    fn count(&self, id: u32, update: impl FnOnce(&mut RuleCounters)) {
        update(&mut self.counters.borrow_mut()[id as usize]);
    }

    fn count_total(&self, update: impl FnOnce(&mut Totals)) {
        update(&mut self.totals.borrow_mut());
    }

    fn now_ns(&self) -> u64 {
        self.now_ns.get()
    }
}

/// A packet with what a hook would know beside its bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostFrame {
    pub bytes: Vec<u8>,
    /// More than the bytes at hand if a capture cut the packet short.
    pub length_bytes: u32,
    pub ifindex: u32,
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

    fn write(&mut self, offset: u32, bytes: [u8; 2]) -> bool {
        let target = self.bytes.get_mut(offset as usize..).and_then(<[u8]>::first_chunk_mut);
        target.map(|target| *target = bytes).is_some()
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
