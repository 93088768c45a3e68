//! The memory that the daemon and the data path share.
//!
//! A compiled policy is a *generation* of tables: its [`Roots`], words, [`HookParams`], [`Rule`]s and
//! [`SubscriberClass`]es. They never change while packets can see them. Buckets, flow tables, accounts and
//! counters outlive a generation, under the ids that each rule holds.

pub mod class;
pub mod context;
pub mod counters;
pub mod features;
pub mod hook;
pub mod roots;
pub mod rule;
pub mod shaper;
pub mod subscriber;

use bytemuck::Zeroable;

use self::{
    counters::{RuleCounters, Totals},
    features::Features,
    hook::HookParams,
    roots::{MAX_RULES, ROOTS_BANKS, Roots, WordTable},
    rule::{Rule, RuleState},
    shaper::ShaperFlow,
    subscriber::{Account, SubscriberClass},
};
use crate::{
    error::{Error, Result},
    flows::{Blocks, FlowTable},
    packet::size::Size,
    word::Word,
};

/// While one policy replaces another, the rules, plans and groups of both hold an id.
pub const RULE_IDS: u32 = 2 * MAX_RULES as u32;

/// One generation: BPF maps in the kernel, vectors on the host.
pub trait Tables: Sized {
    fn features(&self) -> Features;
    fn roots(&self) -> &Roots;
    fn word(&self, table: WordTable, index: u32) -> Result<u64>;
    fn hook(&self, index: u32) -> Result<&HookParams>;
    fn rule(&self, index: u32) -> Result<&Rule>;
    fn subscriber_class(&self, index: u32) -> Result<&SubscriberClass>;

    fn rule_state(&self, id: u32) -> Result<&RuleState>;
    fn flow_table<'t>(&'t self, rule: &'t Rule) -> Result<FlowTable<'t, impl Blocks<'t>>>;
    fn account(&self, index: u32) -> Result<&Account>;
    /// By the minor number of the slot's HTB class.
    fn htb_slot(&self, minor: u32) -> Result<&Word>;
    fn fragment(&self, index: u32) -> Result<&Word>;
    fn own_flow(&self, slot: u32) -> Result<&Word>;
    fn shaper_flow(&self, index: u32) -> Result<&ShaperFlow>;

    fn count(&self, id: u32, update: impl FnOnce(&mut RuleCounters));
    fn count_total(&self, update: impl FnOnce(&mut Totals));
    fn count_error(&self, error: Error, size: Size);

    /// The monotonic clock.
    fn now_ns(&self) -> u64;
    /// When the cluster's lease ends. The daemon moves it on within a generation.
    fn lease_ends_ns(&self) -> u64;
}

/// Where every packet starts. It is one element of one map, so that a packet finds it all in one page.
#[derive(Debug, Zeroable)]
#[repr(C)]
pub struct Live {
    /// Its remainder by [`ROOTS_BANKS`] is the bank of the roots in force.
    pub generation: Word,
    pub lease_ends_ns: Word,
    /// See [`Features::has_virtual_clock`].
    pub virtual_time_ns: Word,
    pub rest_of_cache_line: [u64; 5],
    pub roots: [Roots; ROOTS_BANKS as usize],
}

/// The places in the program arrays. That of XDP uses only those of the ingress.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum TailCall {
    Ingress,
    Egress,
    DetourEntry,
    DetourExit,
    /// A flat program hands the packets that are not for its fast path to these.
    StagedIngress,
    StagedEgress,
}

impl TailCall {
    pub const COUNT: usize = 6;
}
