//! What [groups](crate::hierarchy) keep for each *class*: a rule, a group or a subscriber that has a parent.

use bytemuck::{Pod, Zeroable};

use crate::word::Word;

pub const MAX_DEPTH: usize = 4;

pub const PRIORITIES: usize = 8;

/// A child's place in its parent. All zeros if it has none, but for the surcharge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ClassParams {
    /// The inverse of its weight.
    pub ticks_per_token: u64,
    /// How far behind the clock its virtual time may fall, which is how much it can be owed.
    pub credit_ticks: u64,
    /// The least that it gets when all its siblings are greedy.
    pub floor_bps: u64,
    /// The index of the group among the rules.
    pub parent: u32,
    pub priority: u32,
    /// The part of the parent's bucket that it must leave when it has saved up its share,
    pub reserve: u32,
    /// the same while it is outranked,
    pub outranked_reserve: u32,
    /// and how much more once it has not, and again for each clock that it has to push.
    pub reserve_step: u32,
    /// Whether any sibling has a worse priority.
    pub can_outrank: u32,
    /// What each packet costs more once the cluster's lease has ended. That brings the rate down to
    /// what the other nodes leave for this one, even if the daemon is dead.
    pub lapse_surcharge: u32,
    pub padding: u32,
}

/// The state of a child.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct ClassState {
    /// It moves on by what the child borrows, over its weight.
    pub virtual_time: Word,
    pub guarantee: Word,
    pub backlog: Backlog,
}

/// The state of a parent.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct ParentState {
    /// One for each priority.
    pub virtual_clocks: [Word; PRIORITIES],
    /// The best priority that was refused lately, under the period in which that stops counting.
    pub refusal: Word,
}

/// Which tokens a child asks of its ancestors, and on what terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Funding {
    /// The `guaranteed` part of a shaper's [`PendingCharge`].
    #[default]
    Guaranteed,
    /// Its `borrowed` part, if there is rate to spare.
    IfSpare,
    /// A policed packet: from the child's guarantee if that has the tokens, and else if there is rate to spare.
    GuaranteeFirst,
}

#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Backlog {
    /// Queued, and not yet charged to the ancestors.
    pub unsettled: Word,
    /// The tokens paid off lately, as of `seen_ns`.
    pub paid: Word,
    pub seen_ns: Word,
    /// When its next packet may leave.
    pub tail_ns: Word,
}

/// A packet's place in its child's queue.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QueuePosition {
    pub wait_ns: u64,
    /// From now until the next may leave; 0 if the child has no queue.
    pub next_wait_ns: u64,
}

/// What a child has to settle with its ancestors, in tokens.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PendingCharge {
    pub debt: i64,
    /// What its guarantee has paid since the last packet.
    pub guaranteed: i64,
    /// What it asks to borrow now, and then what it got.
    pub borrowed: i64,
}

impl ClassParams {
    #[inline(always)]
    pub fn has_parent(&self) -> bool {
        self.ticks_per_token != 0
    }
}
