//! What the stages of a packet's path hand to each other, and the state that it leads to.

use super::{
    Tables,
    class::{ClassParams, ClassState, Funding, PendingCharge, QueuePosition},
    rule::Rule,
    subscriber::DirectionState,
};
use crate::{
    error::Result,
    flows::LimitState,
    meter::{Color, bucket::Cost},
    packet::{Direction, Packet, Value128, size::Size},
    verifier::checked,
};

/// The packet uses the rule's own buckets: the rule has no `per`, or its table has no room.
pub const SHARED_SLOT: u32 = u32::MAX;

/// A surcharge is counted in parts of a cost that has this many.
pub const SURCHARGE_PARTS: u64 = 256;

/// A packet with all that is known about it so far.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PacketContext {
    pub packet: Packet,
    pub size: Size,
    pub direction: Direction,
    pub acl: AclVerdict,
    /// Of the [`Roots`](super::roots::Roots) that it started with.
    pub bank: u16,
    pub ifindex: u32,
    pub hook_index: u32,
    /// Of its rule or its subscriber's plan, or [`NO_RULE`](super::hook::NO_RULE).
    pub rule_index: u32,
    /// Of its key in the rule's flow table, or of its subscriber's HTB class; else [`SHARED_SLOT`].
    pub slot: u32,
    /// 0 until [`PacketContext::read_clock`].
    pub now_ns: u64,
    /// 0 unless it is a subscriber's.
    pub subscriber_class: u32,
    pub account: u32,
    /// The `lapse_surcharge` of its class once the lease has ended, and else 0.
    pub surcharge: u32,
    /// These three are for a packet in a group.
    pub funding: Funding,
    pub pending: PendingCharge,
    pub position: QueuePosition,
    pub decision: Decision,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum AclVerdict {
    #[default]
    Unlisted,
    Blocked,
    Allowed,
}

/// What a rule makes of a packet.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Decision {
    pub color: Color,
    /// The rest is for a shaped packet.
    pub aqm: AqmVerdict,
    /// It may pass the packets of other flows that wait.
    pub is_sparse: bool,
    pub delay_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum AqmVerdict {
    #[default]
    Queue,
    /// Queue it with Congestion Experienced set.
    Mark,
    Drop,
}

/// What has matched a packet.
#[derive(Clone, Copy)]
pub struct Matched<'t> {
    /// Or a plan.
    pub rule: &'t Rule,
    /// With a plan, the subscriber's state for the packet's direction.
    pub subscriber: Option<&'t DirectionState>,
}

impl PacketContext {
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
        let surcharge = cost.charged as u64 * u64::from(self.surcharge) / SURCHARGE_PARTS;
        Cost { charged: cost.charged + surcharge as i64, ..cost }
    }

    /// The far end: the source of what comes in, and the destination of what goes out.
    #[inline(always)]
    pub fn remote_address(&self) -> Value128 {
        if self.direction == Direction::Ingress { self.packet.src } else { self.packet.dst }
    }

    #[inline(always)]
    pub fn is_subscriber(&self, tables: &impl Tables) -> bool {
        tables.features().has_subscribers && self.subscriber_class != 0
    }

    #[inline(always)]
    pub fn matched<'t>(&self, tables: &'t impl Tables) -> Result<Matched<'t>> {
        let rule = tables.rule(self.rule_index)?;
        let subscriber = if self.is_subscriber(tables) { Some(self.subscriber(tables)?) } else { None };
        Ok(Matched { rule, subscriber })
    }

    #[inline(always)]
    fn subscriber<'t>(&self, tables: &'t impl Tables) -> Result<&'t DirectionState> {
        let [ingress, egress] = &checked(tables.account(self.account)?).directions;
        Ok(if self.direction == Direction::Ingress { ingress } else { egress })
    }

    /// That of its subscriber, or of its slot, or else the one that its rule shares out.
    #[inline(always)]
    pub fn limit_state<'t>(&self, tables: &'t impl Tables, rule: &'t Rule) -> Result<&'t LimitState> {
        if self.is_subscriber(tables) {
            return Ok(&self.subscriber(tables)?.state);
        }
        if tables.features().key_words != 0 && self.slot != SHARED_SLOT {
            return Ok(&tables.flow_table(rule)?.slot(self.slot)?.state);
        }
        Ok(&checked(tables.rule_state(rule.buckets_id)?).shared)
    }

    /// Of its subscriber or else of its rule, as is [`PacketContext::class_state`].
    #[inline(always)]
    pub fn class<'t>(&self, tables: &'t impl Tables, rule: &'t Rule) -> Result<&'t ClassParams> {
        if self.is_subscriber(tables) {
            return Ok(&checked(tables.subscriber_class(self.subscriber_class)?).params);
        }
        Ok(&rule.class)
    }

    #[inline(always)]
    pub fn class_state<'t>(&self, tables: &'t impl Tables, rule: &Rule) -> Result<&'t ClassState> {
        if self.is_subscriber(tables) {
            return Ok(&self.subscriber(tables)?.class_state);
        }
        Ok(&checked(tables.rule_state(rule.buckets_id)?).class_state)
    }

    #[inline(always)]
    pub fn has_parent(&self, tables: &impl Tables, rule: &Rule) -> Result<bool> {
        Ok(tables.features().group_depth != 0 && self.class(tables, rule)?.has_parent())
    }
}
