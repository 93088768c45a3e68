//! What the stages of a packet's path hand to each other.

use crate::{
    bucket::Cost,
    meter::Color,
    packet::Packet,
    share::backlog::Turn,
    size::Size,
    subscriber::Side,
    tables::{Rule, Tables},
};

/// A packet with all that is known about it so far.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Case {
    pub packet: Packet,
    pub size: Size,
    pub ifindex: u32,
    pub link_index: u32,
    pub rule_index: u32,
    /// 0 until [`Case::read_clock`].
    pub now_ns: u64,
    /// Of the packet's key in the rule's flow table, or [`SHARED_SLOT`].
    pub slot: u32,
    /// Of its subscriber, for its direction; 0 if a rule took it.
    pub cohort: u32,
    pub account: u32,
    /// Of its [`Seat`](crate::share::Seat) once the lease has ended, and else 0.
    pub surcharge: u32,
    /// Of a packet that is shaped in a group.
    pub turn: Turn,
}

/// What has taken a packet.
#[derive(Clone, Copy)]
pub struct Taker<'t> {
    /// Or a plan.
    pub rule: &'t Rule,
    /// With a plan, that of the subscriber.
    pub side: Option<&'t Side>,
}

/// A surcharge is counted in parts of a cost that has this many.
pub const SURCHARGE_PARTS: u64 = 256;

impl Case {
    /// Unless that has been done.
    #[inline(always)]
    pub fn read_clock(&mut self, tables: &impl Tables) {
        if self.now_ns == 0 {
            self.now_ns = tables.now_ns();
        }
    }

    #[inline(always)]
    pub fn cost(&self, rule: &Rule) -> Cost {
        let cost = self.size.cost(rule.unit, rule.overhead_bytes);
        Cost {
            charged: cost.charged + (cost.charged as u64 * u64::from(self.surcharge) / SURCHARGE_PARTS) as i64,
            ..cost
        }
    }

    #[inline(always)]
    pub fn taker<'t>(&self, tables: &'t impl Tables) -> Option<Taker<'t>> {
        Some(Taker { rule: tables.rule(self.rule_index)?, side: self.side(tables) })
    }
}

/// The packet uses the rule's own buckets: the rule has no `per`, or its table has no room.
pub const SHARED_SLOT: u32 = u32::MAX;

/// What a rule makes of a packet.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Ruling {
    pub color: Color,
    /// The rest is for a shaped packet.
    pub fate: Fate,
    /// It may pass the packets of other flows that wait.
    pub is_sparse: bool,
    pub delay_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Fate {
    #[default]
    Queue,
    /// Queue it with Congestion Experienced set.
    Mark,
    Drop,
}
