//! A packet's path: parse, classify, police or shape, act, count.

mod act;
mod stacking;
mod stages;
mod watch;

use core::hint::cold_path;

use self::act::act;
pub use self::stages::{Stage, Stages};
use crate::{
    classify::{fragments, own_flows, rules, subscribers, tree},
    error::{Error, Result},
    maps::{
        Tables,
        class::Funding,
        context::{AclVerdict, AqmVerdict, Decision, Matched, PacketContext, SHARED_SLOT},
        hook::{HookParams, NO_RULE, Queue},
        roots::{NO_HOOK, WordTable},
        rule::{Rule, RuleKind},
    },
    meter::{Color, Unit, bucket::Profile, clock::Clock},
    packet::{
        Depth, Direction, Packet, Value128,
        frame::Frame,
        parse::{PLAIN_IP_OFFSET, read_plain_ipv4, read_plain_ipv6},
        size::Size,
    },
    police,
};

/// IPv6 neighbour discovery does for IPv6 what ARP does for IPv4, so a rule must not starve it.
/// But anyone can dress data up as it, so only this much goes round each rule: 64 kbit/s.
const NEIGHBOR_DISCOVERY_ALLOWANCE: Profile = Profile::new(Clock::new(0, 64_000, 0), 64_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Drop,
    /// Hand it to the qdisc of `queue`: fq sends it at `departure_ns`, and HTB when the class `minor` allows.
    Enqueue {
        queue: Queue,
        departure_ns: u64,
        minor: u32,
    },
}

/// Decides on any packet. `context` is overwritten, and then tells what became of the packet.
#[inline(always)]
pub fn decide(
    tables: &impl Stages,
    frame: &mut impl Frame,
    direction: Direction,
    context: &mut PacketContext,
) -> Verdict {
    *context = new_context(tables, direction);
    match try_decide(tables, frame, context) {
        Ok(verdict) => verdict,
        Err(error) => fail(tables, error, Size::of_single_frame(frame)),
    }
}

/// A short cut through [`decide`], for a [flat](crate::maps::features::Features::is_flat) policy with no ACL and a
/// [plain](crate::packet::parse::parse_plain) packet that is no aggregate. The compiler can then remove all that
/// such a packet cannot need. On `None` it has charged nothing, and [`decide`] must take the packet. That also
/// names an error, which here would cost every packet some time.
#[inline(always)]
pub fn decide_fast_path(tables: &impl Stages, frame: &mut impl Frame, direction: Direction) -> Option<Verdict> {
    let mut context = new_context(tables, direction);
    let Ok(Some(hook)) = find_hook(tables, frame, &mut context) else { return None };
    let is_plain = hook.has_ethernet_header && Size::is_surely_single(frame, PLAIN_IP_OFFSET, hook.mtu_bytes);
    if !is_plain || tables.roots().has_acl || is_skipped(hook, frame) {
        return None;
    }
    context.size = Size::of_single_frame(frame);
    context.packet.is_local = direction == Direction::Egress && frame.is_local();

    // Each family gets a copy of the rest, in which its constants fold. Neither reads the VLAN ids or
    // the mark, which no flat policy looks at.
    let (mut ipv4, mut ipv6) = (context, context);
    let outcome = if read_plain_ipv4(&frame.linear(), &mut ipv4.packet) {
        decide_by_rules(tables, frame, hook, &mut ipv4)
    } else if read_plain_ipv6(&frame.linear(), &mut ipv6.packet) {
        decide_by_rules(tables, frame, hook, &mut ipv6)
    } else {
        return None;
    };
    outcome.ok()
}

#[inline(always)]
fn fail(tables: &impl Tables, error: Error, size: Size) -> Verdict {
    cold_path();
    tables.count_error(error, size);
    if error.drops_packet() { Verdict::Drop } else { Verdict::Pass }
}

#[inline(always)]
fn new_context(tables: &impl Tables, direction: Direction) -> PacketContext {
    let bank = tables.roots().bank;
    PacketContext { direction, bank, rule_index: NO_RULE, slot: SHARED_SLOT, ..PacketContext::default() }
}

#[inline(always)]
fn try_decide(tables: &impl Stages, frame: &mut impl Frame, context: &mut PacketContext) -> Result<Verdict> {
    let Some(hook) = find_hook(tables, frame, context)? else {
        return Ok(pass_unmatched(tables, Size::of_single_frame(frame)));
    };
    if is_skipped(hook, frame) {
        return Ok(Verdict::Pass);
    }

    if !(hook.has_ethernet_header && frame.parse_plain(&mut context.packet)) {
        context.packet = Packet::default();
        if !frame.parse(hook.has_ethernet_header, &mut context.packet) {
            return Ok(pass_unmatched(tables, Size::of_single_frame(frame)));
        }
        fragments::track(tables, &mut context.packet)?;
    }
    context.packet.is_local = context.direction == Direction::Egress && frame.is_local();
    context.size = Size::of(frame, &context.packet, hook.mtu_bytes);
    if context.packet.depth != Depth::Complete {
        tables.count_total(|totals| totals.unparsable.count(context.size));
    }

    if tables.features().has_own_flows && own_flows::contains(tables, &context.packet)? {
        return Ok(pass_unmatched(tables, context.size));
    }
    if tables.roots().has_acl && tables.call(Stage::Acl, context)? {
        if context.acl == AclVerdict::Blocked {
            tables.count_total(|totals| totals.blocked.count(context.size));
            return Ok(Verdict::Drop);
        }
        tables.count_total(|totals| totals.allowed.count(context.size));
        return Ok(Verdict::Pass);
    }
    decide_by_rules(tables, frame, hook, context)
}

/// `None` if the policy has no rule there.
#[inline(always)]
fn find_hook<'t>(
    tables: &'t impl Tables,
    frame: &impl Frame,
    context: &mut PacketContext,
) -> Result<Option<&'t HookParams>> {
    let key = context.direction.hook_key(frame.ifindex());
    let roots = tables.roots();
    let (index, hook) = match roots.first_hook_keys {
        [first, _] if first == key => (0, &roots.first_hook),
        [_, second] if second == key => (1, &roots.second_hook),
        _ => {
            cold_path();
            let height = tables.features().hook_height;
            let index = tree::find(tables, WordTable::General, roots.hook_tree, height, Value128::narrow(key))?;
            if index == NO_HOOK {
                return Ok(None);
            }
            (index as u32, tables.hook(index as u32)?)
        }
    };
    context.hook_index = index;
    context.ifindex = hook.ifindex;
    Ok(Some(hook))
}

#[inline(always)]
fn is_skipped<F: Frame>(hook: &HookParams, _frame: &F) -> bool {
    if F::IS_AT_XDP { hook.skips_xdp } else { hook.skips_tc }
}

#[inline(always)]
fn decide_by_rules<T: Stages>(
    tables: &T,
    frame: &mut impl Frame,
    hook: &HookParams,
    context: &mut PacketContext,
) -> Result<Verdict> {
    if T::INLINES_POLICING {
        context.rule_index = rules::find(tables, hook, &context.packet)?;
    } else {
        tables.call(Stage::Classify, context)?;
    }
    let matched = if context.rule_index != NO_RULE {
        Matched { rule: tables.rule(context.rule_index)?, subscriber: None }
    } else if find_subscriber(tables, hook, context)? {
        let matched = context.matched(tables)?;
        if let Some(subscriber) = matched.subscriber {
            subscriber.reset_if_plan_changed(matched.rule);
        }
        matched
    } else {
        return Ok(pass_unmatched(tables, context.size));
    };
    let rule = matched.rule;

    if tables.features().has_stacked_devices && stacking::is_charged_elsewhere(tables, frame, hook, rule, context)? {
        return Ok(Verdict::Pass);
    }
    if context.packet.is_neighbor_discovery && is_within_discovery_allowance(tables, rule, context)? {
        return Ok(pass_unmatched(tables, context.size));
    }

    limit(tables, matched, context)?;
    if !act(tables, frame, matched, context) {
        if is_rejected(tables, rule, context) {
            frame.reset_connection(&context.packet, hook.has_ethernet_header, context.direction);
        }
        return Ok(Verdict::Drop);
    }
    act::forward(tables, hook, rule, context)
}

#[inline(always)]
fn pass_unmatched(tables: &impl Tables, size: Size) -> Verdict {
    tables.count_total(|totals| totals.unmatched.count(size));
    Verdict::Pass
}

#[inline(always)]
fn find_subscriber<T: Stages>(tables: &T, hook: &HookParams, context: &mut PacketContext) -> Result<bool> {
    if !tables.features().has_subscribers || !hook.faces_subscribers || context.packet.depth < Depth::Addresses {
        return Ok(false);
    }
    if T::INLINES_POLICING { subscribers::find(tables, context) } else { tables.call(Stage::FindSubscriber, context) }
}

#[inline(always)]
fn is_within_discovery_allowance(tables: &impl Tables, rule: &Rule, context: &PacketContext) -> Result<bool> {
    let allowance = NEIGHBOR_DISCOVERY_ALLOWANCE.at(tables.now_ns());
    let bucket = &tables.rule_state(rule.buckets_id)?.neighbor_discovery;
    Ok(allowance.take(bucket, context.size.cost(Unit::Bits, 0)))
}

/// Fills in the context's `decision`, which starts out as green.
#[inline(always)]
fn limit(tables: &impl Stages, matched: Matched, context: &mut PacketContext) -> Result<()> {
    const REFUSED: Decision = Decision { color: Color::Yellow, aqm: AqmVerdict::Drop, is_sparse: false, delay_ns: 0 };
    let features = tables.features();
    let rule = matched.rule;
    match rule.kind {
        RuleKind::Allow => return Ok(()),
        RuleKind::Deny => {
            context.decision.color = Color::Yellow;
            return Ok(());
        }
        RuleKind::Police | RuleKind::Shape => {}
    }
    if is_rejected(tables, rule, context) {
        tables.count(rule.counters_id, |counters| counters.rejected.count(context.size));
        context.decision = REFUSED;
        return Ok(());
    }

    let is_watched = features.has_watched_keys && rule.keying.is_watched();
    let shapes = features.has_shaped_rules && rule.kind == RuleKind::Shape;
    // Otherwise the policer reads it, while it waits for its bucket.
    if is_watched || features.has_leases || shapes {
        context.read_clock(tables);
    }
    if is_watched && tables.call(Stage::FindSlot, context)? && tables.call(Stage::FindBan, context)? {
        tables.count(rule.counters_id, |counters| counters.banned.count(context.size));
        context.decision = REFUSED;
        return Ok(());
    }
    if features.has_leases && context.now_ns >= tables.lease_ends_ns() {
        context.surcharge = context.class(tables, rule)?.lapse_surcharge;
    }

    if shapes {
        shape(tables, rule, context)?;
    } else {
        police(tables, matched, context)?;
    }

    if police::is_keyed(tables, rule) && context.slot == SHARED_SLOT {
        tables.count(rule.counters_id, |counters| counters.overflow.count(context.size));
    } else if is_watched {
        tables.call(Stage::RecordUsage, context)?;
    }
    Ok(())
}

#[inline(always)]
fn is_rejected(tables: &impl Tables, rule: &Rule, context: &PacketContext) -> bool {
    tables.features().can_reject && rule.rejects && context.packet.opens_connection
}

#[inline(always)]
fn police<T: Stages>(tables: &T, matched: Matched, context: &mut PacketContext) -> Result<()> {
    if T::INLINES_POLICING {
        context.decision.color = police::police(tables, matched, context)?;
    } else {
        tables.call(Stage::Police, context)?;
    }
    let worst = police::algorithm(tables, matched.rule).worst_color();
    if context.has_parent(tables, matched.rule)? && context.decision.color != worst {
        context.funding = Funding::GuaranteeFirst;
        if !tables.call(Stage::ChargeAncestors, context)? {
            tables.call(Stage::Refund, context)?;
            context.decision.color = worst;
        }
    }
    Ok(())
}

#[inline(always)]
fn shape(tables: &impl Stages, rule: &Rule, context: &mut PacketContext) -> Result<()> {
    if tables.features().key_words != 0 {
        tables.call(Stage::FindSlot, context)?;
    }
    if context.has_parent(tables, rule)? {
        tables.call(Stage::FindPendingCharge, context)?;
        // The loan first: the guarantee of a child with large aggregates would always have just emptied the parent.
        context.funding = Funding::IfSpare;
        if context.pending.borrowed <= 0 || !tables.call(Stage::ChargeAncestors, context)? {
            context.pending.borrowed = 0;
        }
        context.funding = Funding::Guaranteed;
        if context.pending.guaranteed <= 0 || !tables.call(Stage::ChargeAncestors, context)? {
            context.pending.guaranteed = 0;
        }
        tables.call(Stage::EnqueueInGroup, context)?;
    }
    tables.call(Stage::Shape, context)?;
    Ok(())
}
