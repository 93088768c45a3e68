//! The memory that the daemon and the data path share.
//!
//! A compiled policy (the [`Layout`], the words, the [`Link`]s and the [`Rule`]s) never changes,
//! and is swapped whole with its program. Buckets, flow tables and counters outlive it, under the
//! ids that each rule holds.

use bytemuck::{NoUninit, Pod, Zeroable};

use crate::{
    bucket::{Profile, Supply},
    case::{Case, Ruling},
    classify::{Classifier, MAX_RULES, classify},
    counters::{RuleCounters, Totals},
    flows::{Cells, Keying},
    hash::Seeds,
    meter::{Algorithm, Buckets, Color, Meter},
    packet::{Depth, Packet},
    police::{find_slot, police},
    screen::Screen,
    shape::{Shaping, flow::FlowEntry, shape},
    size::Unit,
    tree::Branch,
    word::Word,
};

/// While one policy replaces another, the rules of both hold an id.
pub const RULE_IDS: u32 = 2 * MAX_RULES as u32;

/// The word that holds the time when [`Layout::has_virtual_clock`] is set.
pub const VIRTUAL_CLOCK_WORD: u32 = 0;

/// An enum's value as an index. LLVM knows the enum's range and would drop the bounds check, which
/// the verifier then misses.
#[inline(always)]
pub(crate) fn index(discriminant: u8) -> usize {
    core::hint::black_box(usize::from(discriminant))
}

/// BPF maps in the kernel, vectors on the host.
pub trait Tables: Sized {
    fn layout(&self) -> &Layout;
    /// The trees and rows of the classifier.
    fn word(&self, index: u32) -> Option<u64>;
    fn link(&self, index: u32) -> Option<&Link>;
    fn rule(&self, index: u32) -> Option<&Rule>;
    fn rule_state(&self, id: u32) -> Option<&RuleState>;
    fn flow_table(&self, id: u32) -> Option<impl Cells<'_>>;
    fn fragment(&self, index: u32) -> Option<&Word>;
    fn queued_flow(&self, index: u32) -> Option<&FlowEntry>;
    fn count(&self, id: u32, update: impl FnOnce(&mut RuleCounters));
    fn count_total(&self, update: impl FnOnce(&mut Totals));
    /// The monotonic clock.
    fn now_ns(&self) -> u64;

    // The larger stages are called through here, so that the kernel side can make each a function that
    // the verifier checks on its own.

    #[inline(always)]
    fn classify(&self, case: &Case) -> Option<u32> {
        classify(self, case)
    }

    #[inline(always)]
    fn find_slot(&self, case: &Case) -> Option<u32> {
        find_slot(self, case)
    }

    #[inline(always)]
    fn police(&self, case: &Case) -> Option<Color> {
        police(self, case)
    }

    #[inline(always)]
    fn shape(&self, case: &Case) -> Option<Ruling> {
        shape(self, case)
    }
}

/// Constants of one policy. The verifier sees their values, and removes the code that they rule out.
#[derive(Clone, Copy, Debug, NoUninit, Zeroable)]
#[repr(C)]
pub struct Layout {
    pub seeds: Seeds,
    pub classifier: Classifier,
    pub screen: Screen,
    /// From [`Direction::link_key`] to the index of a [`Link`].
    pub link_root: Branch,
    pub link_height: u32,
    pub has_keyed_rules: bool,
    pub has_three_color_rules: bool,
    pub has_totals: bool,
    pub has_shaped_rules: bool,
    /// For tests: the time comes from [`VIRTUAL_CLOCK_WORD`].
    pub has_virtual_clock: bool,
    pub padding: [u8; 7],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "lowercase"))]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    #[inline(always)]
    pub fn link_key(self, ifindex: u32) -> u32 {
        ifindex << 1 | self as u32
    }
}

/// One direction of one interface.
#[derive(Clone, Copy, Debug, NoUninit, Zeroable)]
#[repr(C)]
pub struct Link {
    /// Its rules: those for IPv4, for IPv6, and for a packet whose version is unreadable.
    pub rows: [u32; 3],
    pub mtu_bytes: u32,
    pub queue: Queue,
    pub has_ethernet_header: bool,
    pub padding: [u8; 7],
}

/// Where a link's shaped packets wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(C)]
pub struct Queue {
    /// The IFB device that holds them; 0 if the interface itself does.
    pub ifb_index: u32,
    /// The major number of the HTB qdisc; 0 if the qdisc is fq.
    pub htb_handle: u16,
    pub needs_ethernet_header: bool,
    pub padding: u8,
}

impl Link {
    #[inline(always)]
    pub fn row(&self, packet: &Packet) -> u32 {
        match (packet.depth, packet.is_ipv6) {
            (Depth::Link, _) => self.rows[2],
            (_, false) => self.rows[0],
            (_, true) => self.rows[1],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(u32)]
pub enum ActionKind {
    Pass = 0,
    Drop,
    /// Set Congestion Experienced, or drop a packet that is not ECN-capable.
    Ecn,
    Dscp,
    Mark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(C)]
pub struct Action {
    pub kind: ActionKind,
    /// The DSCP or the mark.
    pub value: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(u8)]
pub enum RuleKind {
    /// Everything conforms.
    Allow = 0,
    /// Everything exceeds.
    Deny,
    Police,
    Shape,
}

#[derive(Clone, Copy, Debug, NoUninit, Zeroable)]
#[repr(C)]
pub struct Rule {
    pub counters_id: u32,
    /// Of its [`RuleState`] and its flow table.
    pub buckets_id: u32,
    pub overhead_bytes: i16,
    pub kind: RuleKind,
    pub algorithm: Algorithm,
    pub unit: Unit,
    pub is_color_aware: bool,
    pub observes: bool,
    pub has_total: bool,
    /// See [`early_loss`](crate::early_loss).
    pub loses_early: bool,
    pub padding: [u8; 7],
    pub conform: Action,
    pub exceed: Action,
    pub violate: Action,
    /// Roughly what the rule lets through. It only ranks rules by strictness.
    pub allowance_bps: u64,
    pub profiles: Profiles,
    pub keying: Keying,
    pub shaping: Shaping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Profiles {
    pub committed: Profile,
    pub second: Profile,
    pub total: Profile,
}

impl Profiles {
    pub fn each(&self) -> [&Profile; 3] {
        [&self.committed, &self.second, &self.total]
    }

    pub fn keeps_pace_with(&self, other: &Self) -> bool {
        self.each().into_iter().zip(other.each()).all(|(ours, theirs)| ours.clock.keeps_pace_with(&theirs.clock))
    }

    /// See [`Profile::continuing`].
    pub fn continuing(&self, running: &Self, start_ns: u64) -> Self {
        Self {
            committed: self.committed.continuing(&running.committed, start_ns),
            second: self.second.continuing(&running.second, start_ns),
            total: self.total.continuing(&running.total, start_ns),
        }
    }

    #[inline(always)]
    pub fn meter(&self, algorithm: Algorithm, now_ns: u64) -> Meter {
        let second = if algorithm == Algorithm::TwoColor { Supply::zeroed() } else { self.second.at(now_ns) };
        Meter { algorithm, committed: self.committed.at(now_ns), second }
    }
}

/// The buckets that a rule has once. A cache line each, so that rules do not contend.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct RuleState {
    /// The rule's only meter or, with `per`, the one for keys that find no slot.
    pub shared: Buckets,
    pub total: Word,
    pub neighbor_discovery: Word,
    padding: [u64; 4],
}

impl RuleState {
    pub fn words(&self) -> [&Word; 4] {
        [&self.shared.committed, &self.shared.second, &self.total, &self.neighbor_discovery]
    }
}
