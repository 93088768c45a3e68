//! The memory that the daemon and the data path share.
//!
//! A compiled policy (its [`Anchors`], words, [`Link`]s and [`Rule`]s) never changes while packets
//! can see it, and is swapped whole with its program. Buckets, flow tables and counters outlive it, under the
//! ids that each rule holds.

use bytemuck::{NoUninit, Pod, Zeroable};

use crate::{
    bucket::{Profile, Supply},
    case::{Case, Ruling, Taker},
    classify::{Classifier, Field, MAX_RULES, classify},
    counters::{RuleCounters, Totals},
    flows::{Cells, Keying},
    hash::Seeds,
    meter::{Algorithm, Buckets, Color, Meter},
    packet::{Depth, Packet},
    police::{find_slot, give_back, police},
    shape::{Shaping, flow::FlowEntry, shape},
    share::{
        self, Lender, Member, Request, Seat,
        backlog::{self, Dues},
    },
    size::Unit,
    subscriber::{self, Account, Cohort},
    tree::{AddressRoots, Branch},
    watch,
    word::Word,
};

/// While one policy replaces another, the rules, plans and groups of both hold an id.
pub const RULE_IDS: u32 = 2 * MAX_RULES as u32;

/// The word that holds the time when [`Layout::has_virtual_clock`] is set.
pub const VIRTUAL_CLOCK_WORD: u32 = 0;
/// The word that holds when the cluster's lease ends. The daemon moves it on while the policy runs.
pub const LEASE_END_WORD: u32 = 1;
pub const RESERVED_WORDS: u32 = 2;

/// An enum's value as an index. LLVM knows the enum's range and would drop the bounds check, which
/// the verifier then misses.
#[inline(always)]
pub(crate) fn index(discriminant: u8) -> usize {
    core::hint::black_box(usize::from(discriminant))
}

/// LLVM likes to add a field's offset to a pointer before it checks that for null. The verifier does not.
#[inline(always)]
pub(crate) fn checked<T>(element: Option<&T>) -> Option<&T> {
    element.map(core::hint::black_box)
}

/// BPF maps in the kernel, vectors on the host.
pub trait Tables: Sized {
    fn layout(&self) -> Layout;
    fn anchors(&self) -> &Anchors;
    /// The trees and rows of the classifier.
    fn word(&self, index: u32) -> Option<u64>;
    fn link(&self, index: u32) -> Option<&Link>;
    fn rule(&self, index: u32) -> Option<&Rule>;
    fn rule_state(&self, id: u32) -> Option<&RuleState>;
    fn flow_table(&self, id: u32) -> Option<impl Cells<'_>>;
    fn cohort(&self, index: u32) -> Option<&Cohort>;
    fn account(&self, index: u32) -> Option<&Account>;
    /// By the number of the lane's HTB class.
    fn lane(&self, class: u32) -> Option<&Word>;
    fn fragment(&self, index: u32) -> Option<&Word>;
    fn queued_flow(&self, index: u32) -> Option<&FlowEntry>;
    fn count(&self, id: u32, update: impl FnOnce(&mut RuleCounters));
    fn count_total(&self, update: impl FnOnce(&mut Totals));
    /// The monotonic clock.
    fn now_ns(&self) -> u64;

    // The larger stages are called through here, so that the kernel side can make each a function that
    // the verifier checks on its own. Such a function takes only the case, and looks the rest up again.

    #[inline(always)]
    fn classify(&self, link: &Link, case: &Case) -> Option<u32> {
        classify(self, link, &case.packet)
    }

    #[inline(always)]
    fn find_slot(&self, case: &mut Case) {
        find_slot(self, case);
    }

    #[inline(always)]
    fn police(&self, taker: Taker, case: &mut Case) -> Option<Color> {
        police(self, taker, case)
    }

    #[inline(always)]
    fn give_back(&self, case: &Case, color: Color) {
        give_back(self, case, color);
    }

    #[inline(always)]
    fn shape(&self, case: &Case) -> Option<Ruling> {
        shape(self, case)
    }

    #[inline(always)]
    fn find_subscriber(&self, case: &mut Case, direction: Direction) -> bool {
        subscriber::find(self, case, direction).is_some()
    }

    #[inline(always)]
    fn find_lane(&self, case: &Case, departure_ns: u64) -> Option<u32> {
        subscriber::lane(self, case, departure_ns)
    }

    #[inline(always)]
    fn draw(&self, case: &Case, request: &Request) -> bool {
        share::draw(self, case, request).is_some()
    }

    #[inline(always)]
    fn find_dues(&self, case: &Case, dues: &mut Dues) {
        *dues = backlog::dues(self, case).unwrap_or_default();
    }

    #[inline(always)]
    fn take_turn(&self, case: &mut Case, dues: &Dues) {
        case.turn = backlog::take_turn(self, case, dues).unwrap_or_default();
    }

    #[inline(always)]
    fn is_banned(&self, case: &Case) -> bool {
        watch::find_ban(self, case).is_some()
    }

    #[inline(always)]
    fn record(&self, case: &Case, ruling: &Ruling) {
        watch::record(self, case, ruling);
    }
}

/// What a policy asks of the program. The verifier sees these values, and removes the code that they
/// rule out. Policies with the same layout can use the same program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(C)]
pub struct Layout {
    pub seeds: Seeds,
    /// Of the tree of each [`Field`]; 0 if no rule names it.
    pub field_heights: [u32; Field::ALL.len()],
    /// The words in a row of the classifier, after its summary.
    pub row_words: u32,
    pub link_height: u32,
    pub screen_height: u32,
    /// The most entries in a chain of the [`screen`](crate::screen); 0 if there is none.
    pub screen_chain_length: u32,
    pub subscriber_height: u32,
    /// The bit set of the words of a [`Key`](crate::flows::Key) that any rule uses; not 0 if any has `per`.
    pub key_words: u8,
    pub has_three_color_rules: bool,
    pub has_totals: bool,
    pub has_shaped_rules: bool,
    /// For tests: the time comes from [`VIRTUAL_CLOCK_WORD`].
    pub has_virtual_clock: bool,
    pub has_subscribers: bool,
    /// Whether any cohort has HTB classes.
    pub has_lanes: bool,
    /// The most ancestors that any rule or subscriber has.
    pub group_depth: u8,
    /// The daemon's own probes leave with this priority, and meet no rule; 0 if there are none.
    pub probe_priority: u32,
    pub has_leases: bool,
    /// See [`watch`].
    pub has_watched_keys: bool,
    /// Whether any rule may come to reject connections.
    pub can_reject: bool,
    /// Whether any rule does more than pass and drop.
    pub can_remark: bool,
}

impl Layout {
    /// Whether the flat programs serve it: those that take a plain packet through with no stage to call.
    pub fn is_flat(&self) -> bool {
        /// The verifier walks every path through the classifier and on through the rest.
        const MAX_CLASSIFIER_STEPS: u32 = 16;
        *self == self.flattened() && self.field_heights.iter().sum::<u32>() <= MAX_CLASSIFIER_STEPS
    }

    /// Without what the flat programs lack.
    #[inline(always)]
    pub fn flattened(self) -> Self {
        const ADDRESS_WORDS: u8 = 0b1111;
        let [src, dst, protocol, src_port, dst_port, .., port] = self.field_heights;
        let field_heights = [src, dst, protocol, src_port, dst_port, 0, 0, 0, 0, 0, port];
        Self {
            field_heights,
            has_shaped_rules: false,
            has_lanes: false,
            has_totals: false,
            screen_chain_length: 0,
            group_depth: 0,
            probe_priority: 0,
            has_leases: false,
            has_watched_keys: false,
            can_reject: false,
            can_remark: false,
            has_three_color_rules: false,
            key_words: self.key_words & ADDRESS_WORDS,
            ..self
        }
    }
}

/// Where things start among a policy's words.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Anchors {
    /// From [`Direction::link_key`] to the index of a [`Link`].
    pub link_root: Branch,
    /// The keys of the first links, which need no search; 0 where there is none.
    pub first_link_keys: [u32; 2],
    pub screen: AddressRoots,
    /// They lead to a [`subscriber::leaf`].
    pub subscribers: AddressRoots,
    pub classifier: Classifier,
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
    pub faces_subscribers: bool,
    pub padding: [u8; 6],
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

/// The rules that match come first, then the plans, then the groups.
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
    /// It answers each new TCP connection with a reset.
    pub rejects: bool,
    pub padding: [u8; 2],
    /// The index of the rule whose `total` it draws on: itself, unless it is for a named key.
    pub total_holder: u32,
    pub conform: Action,
    pub exceed: Action,
    pub violate: Action,
    /// Roughly what the rule lets through. It only ranks rules by strictness.
    pub allowance_bps: u64,
    /// It stays the same for as long as its clocks count on.
    pub lineage: u64,
    pub profiles: Profiles,
    pub keying: Keying,
    pub shaping: Shaping,
    pub seat: Seat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Profiles {
    /// In a group, this runs at the ceiling; with `per`, `total` does.
    pub committed: Profile,
    pub second: Profile,
    pub total: Profile,
    pub guarantee: Profile,
}

impl Profiles {
    pub fn each(&self) -> [&Profile; 4] {
        [&self.committed, &self.second, &self.total, &self.guarantee]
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
            guarantee: self.guarantee.continuing(&running.guarantee, start_ns),
        }
    }

    #[inline(always)]
    pub fn meter(&self, algorithm: Algorithm, now_ns: u64) -> Meter {
        let second = if algorithm == Algorithm::TwoColor { Supply::zeroed() } else { self.second.at(now_ns) };
        Meter { algorithm, committed: self.committed.at(now_ns), second }
    }
}

/// The buckets that a rule has once. Whole cache lines, so that rules do not contend.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct RuleState {
    /// The rule's only meter or, with `per`, the one for keys that find no slot.
    pub shared: Buckets,
    pub total: Word,
    pub neighbor_discovery: Word,
    pub member: Member,
    pub lender: Lender,
    padding: [u64; 5],
}

impl RuleState {
    pub fn words(&self) -> impl Iterator<Item = &Word> {
        let Self { shared, total, neighbor_discovery, member, lender, .. } = self;
        let Member { tag, guarantee, backlog } = member;
        let own = [&shared.committed, &shared.second, total, neighbor_discovery, tag, guarantee, &lender.refusal];
        own.into_iter()
            .chain([&backlog.unsettled, &backlog.paid, &backlog.seen_ns, &backlog.tail_ns])
            .chain(&lender.clocks)
    }
}
