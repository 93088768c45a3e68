//! The data path's types as the API has them.

use sluis_core::{
    error::Error,
    maps::{
        counters,
        subscriber::{Account, DirectionState, SharedTally},
    },
    packet::Direction,
};

use crate::api::{
    self,
    counters::{Balance, RuleCounters, Tally, Totals, Usage},
};

impl From<Direction> for api::Direction {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Ingress => Self::Ingress,
            Direction::Egress => Self::Egress,
        }
    }
}

impl From<api::Direction> for Direction {
    fn from(direction: api::Direction) -> Self {
        match direction {
            api::Direction::Ingress => Self::Ingress,
            api::Direction::Egress => Self::Egress,
        }
    }
}

impl From<counters::Tally> for Tally {
    fn from(counters::Tally { packets, bytes }: counters::Tally) -> Self {
        Self { packets, bytes }
    }
}

impl From<counters::RuleCounters> for RuleCounters {
    fn from(counters: counters::RuleCounters) -> Self {
        Self {
            conform: counters.conform.into(),
            exceed: counters.exceed.into(),
            violate: counters.violate.into(),
            dropped: counters.dropped.into(),
            spared: counters.spared.into(),
            overflow: counters.overflow.into(),
            ecn_marked: counters.ecn_marked.into(),
            banned: counters.banned.into(),
            rejected: counters.rejected.into(),
            delayed: counters.delayed.into(),
            delay_ns: counters.delay_ns,
            borrowed_bits: counters.borrowed_bits,
        }
    }
}

impl From<counters::Totals> for Totals {
    fn from(totals: counters::Totals) -> Self {
        Self {
            unmatched: totals.unmatched.into(),
            unparsable: totals.unparsable.into(),
            blocked: totals.blocked.into(),
            allowed: totals.allowed.into(),
        }
    }
}

impl From<&DirectionState> for Usage {
    fn from(state: &DirectionState) -> Self {
        let read = |tally: &SharedTally| Tally { packets: tally.packets.get(), bytes: tally.bytes.get() };
        Self { passed: read(&state.passed), dropped: read(&state.dropped) }
    }
}

impl From<&Account> for Balance {
    fn from(account: &Account) -> Self {
        let [up, down] = account.directions.each_ref().map(Usage::from);
        Self { down, up }
    }
}

/// As `status` and the metrics call it.
pub fn error_name(error: Error) -> &'static str {
    match error {
        Error::MissingRoots => "missing-roots",
        Error::MissingWord => "missing-word",
        Error::MissingHook => "missing-hook",
        Error::MissingRule => "missing-rule",
        Error::MissingRuleState => "missing-rule-state",
        Error::MissingFlowTable => "missing-flow-table",
        Error::MissingSubscriberClass => "missing-subscriber-class",
        Error::MissingAccount => "missing-account",
        Error::MissingHtbSlot => "missing-htb-slot",
        Error::MissingShaperFlow => "missing-shaper-flow",
        Error::MissingFragment => "missing-fragment",
        Error::MissingOwnFlow => "missing-own-flow",
        Error::MissingContext => "missing-context",
        Error::RewriteFailed => "rewrite-failed",
        Error::DetourFailed => "detour-failed",
    }
}
