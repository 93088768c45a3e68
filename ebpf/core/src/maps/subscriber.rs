//! Subscribers: their accounts, which last, and their classes, which each policy makes anew.

use bytemuck::{Pod, Zeroable};

use super::{
    class::{ClassParams, ClassState},
    rule::Rule,
};
use crate::{flows::LimitState, packet::size::Size, word::Word};

pub const MAX_ID_BYTES: usize = 64;
pub const ACCOUNTS_PER_PAGE: u32 = 1 << 13;
pub const ACCOUNT_PAGES: u32 = 256;
/// One for each HTB class number.
pub const HTB_SLOT_WORDS: u32 = 1 << 16;

/// All that lasts of one subscriber.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Account {
    /// By [`Direction`](crate::packet::Direction).
    pub directions: [DirectionState; 2],
    /// Padded with zeros. Only the daemon reads it, to find the account again after a crash.
    pub id: [Word; MAX_ID_BYTES / 8],
}

/// Policing touches only its first cache line.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct DirectionState {
    pub state: LimitState,
    /// That of the plan whose clocks the buckets count against.
    pub clock_epoch: Word,
    pub passed: SharedTally,
    pub dropped: SharedTally,
    pub class_state: ClassState,
    /// See [`Account::opened_unix_ns`].
    opened_unix_ns: Word,
    padding: [u64; 2],
}

impl Account {
    /// When it started from zero. Only the daemon uses it.
    pub fn opened_unix_ns(&self) -> &Word {
        &self.directions[0].opened_unix_ns
    }
}

/// A [`Tally`](super::counters::Tally) for all CPUs: a million subscribers cannot have one for each.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct SharedTally {
    pub packets: Word,
    pub bytes: Word,
}

impl SharedTally {
    #[inline(always)]
    pub fn count(&self, size: Size) {
        self.packets.add(size.frames.into());
        self.bytes.add(size.bytes.into());
    }
}

/// One direction of the subscribers that have the same plan and group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SubscriberClass {
    pub params: ClassParams,
    /// Of the plan.
    pub rule_index: u32,
    /// Its HTB classes are laid out as a rule's, with a key for each [slot](crate::shape::htb).
    pub first_minor: u32,
    pub htb_slots: u32,
    pub padding: u32,
}

/// What the tree of addresses leads to. 0 is nobody, so the pairs of classes count from 1.
#[inline(always)]
pub fn leaf(account: u32, class_pair: u32) -> u64 {
    u64::from(class_pair) << 32 | u64::from(account)
}

impl DirectionState {
    /// A level means nothing against the clock of another plan, so after a change it starts full.
    #[inline(always)]
    pub fn reset_if_plan_changed(&self, plan: &Rule) {
        if self.clock_epoch.get() != plan.clock_epoch {
            self.state.of_meter().committed.set(0);
            self.state.of_meter().second.set(0);
            self.clock_epoch.set(plan.clock_epoch);
        }
    }
}
