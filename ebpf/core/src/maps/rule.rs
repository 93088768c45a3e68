//! A compiled rule, and the buckets that outlive it.

use bytemuck::{NoUninit, Pod, Zeroable};

use super::{
    class::{ClassParams, ClassState, ParentState},
    shaper::Shaping,
};
use crate::{
    flows::{Keying, LimitState},
    meter::{
        Algorithm, Meter, Unit,
        bucket::{Profile, Supply},
    },
    word::{Word, Words},
};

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
    /// See [`early_loss`](crate::fair::early_loss).
    pub loses_early: bool,
    /// See [`taper`](crate::fair::taper).
    pub tapers_bursts: bool,
    /// It answers each new TCP connection with a reset.
    pub rejects: bool,
    pub padding: u8,
    /// The index of the rule whose `total` it draws on: itself, unless it is for a named key.
    pub total_holder: u32,
    pub conform: Action,
    pub exceed: Action,
    pub violate: Action,
    /// Roughly what the rule lets through. It only ranks rules by strictness.
    pub allowance_bps: u64,
    /// It stays the same for as long as its clocks count on.
    pub clock_epoch: u64,
    pub profiles: Profiles,
    pub keying: Keying,
    pub shaping: Shaping,
    pub class: ClassParams,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Profiles {
    /// In a group, this runs at the ceiling; with `per`, `total` does.
    pub committed: Profile,
    pub second: Profile,
    pub total: Profile,
    pub guarantee: Profile,
}

impl Profiles {
    pub fn from_array([committed, second, total, guarantee]: [Profile; 4]) -> Self {
        Self { committed, second, total, guarantee }
    }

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
    pub shared: LimitState,
    pub total: Word,
    pub neighbor_discovery: Word,
    pub class_state: ClassState,
    pub parent_state: ParentState,
    padding: [Word; 5],
}

// SAFETY: it is `repr(C)`, and all its fields are made of words.
unsafe impl Words for RuleState {}
