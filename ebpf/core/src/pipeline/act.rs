//! Carries out a rule's decision, and counts it.

use super::{Stage, Stages, Verdict};
use crate::{
    error::Result,
    maps::{
        Tables,
        context::{AqmVerdict, Decision, Matched, PacketContext, SHARED_SLOT},
        hook::HookParams,
        rule::{ActionKind, Rule, RuleKind},
    },
    meter::Color,
    packet::{Packet, frame::Frame, remark},
    shape::htb::band_minor,
    verifier::index,
};

/// Tells whether the packet goes on. Every packet that a rule takes is counted here.
#[inline(always)]
pub fn act(tables: &impl Tables, frame: &mut impl Frame, matched: Matched, context: &PacketContext) -> bool {
    let Matched { rule, subscriber } = matched;
    let PacketContext { size, decision, .. } = context;
    // Nearly every packet ends here.
    if matches!(decision, Decision { color: Color::Green, aqm: AqmVerdict::Queue, delay_ns: 0, .. })
        && rule.conform.kind == ActionKind::Pass
    {
        tables.count(rule.counters_id, |counters| counters.conform.count(*size));
        if let Some(subscriber) = subscriber {
            subscriber.passed.count(*size);
        }
        return true;
    }

    let action = match index(decision.color as u8) {
        0 => &rule.conform,
        1 => &rule.exceed,
        _ => &rule.violate,
    };
    let kind = match decision.aqm {
        AqmVerdict::Queue => action.kind,
        AqmVerdict::Mark => ActionKind::Ecn,
        AqmVerdict::Drop => ActionKind::Drop,
    };
    let passes = match kind {
        ActionKind::Pass => true,
        ActionKind::Drop => false,
        _ if !tables.features().can_remark => false,
        ActionKind::Ecn if !remark::is_ecn_capable(&context.packet) => false,
        _ if rule.observes => true,
        _ => {
            let outcome = rewrite(frame, &context.packet, kind, action.value);
            outcome.inspect_err(|&error| tables.count_error(error, *size)).is_ok()
        }
    };

    tables.count(rule.counters_id, |counters| {
        match index(decision.color as u8) {
            0 => counters.conform.count(*size),
            1 => counters.exceed.count(*size),
            _ => counters.violate.count(*size),
        }
        match (passes, rule.observes) {
            (false, false) => counters.dropped.count(*size),
            (false, true) => counters.spared.count(*size),
            (true, false) if kind == ActionKind::Ecn => counters.ecn_marked.count(*size),
            (true, _) => {}
        }
        if decision.delay_ns != 0 {
            counters.delayed.count(*size);
            counters.delay_ns = counters.delay_ns.wrapping_add(decision.delay_ns * u64::from(size.frames));
        }
    });
    let goes_on = passes || rule.observes;
    if let Some(subscriber) = subscriber {
        (if goes_on { &subscriber.passed } else { &subscriber.dropped }).count(*size);
    }
    goes_on
}

#[inline(always)]
fn rewrite(frame: &mut impl Frame, packet: &Packet, kind: ActionKind, value: u32) -> Result<()> {
    match kind {
        ActionKind::Ecn => remark::set_congestion_experienced(frame, packet)?,
        ActionKind::Dscp => remark::set_dscp(frame, packet, value as u8)?,
        ActionKind::Mark => frame.set_mark(value),
        ActionKind::Pass | ActionKind::Drop => {}
    }
    Ok(())
}

/// The verdict for a packet that goes on.
#[inline(always)]
pub fn forward(tables: &impl Stages, hook: &HookParams, rule: &Rule, context: &mut PacketContext) -> Result<Verdict> {
    if !tables.features().has_shaped_rules || rule.observes {
        return Ok(Verdict::Pass);
    }
    let is_subscriber = context.is_subscriber(tables);
    let first_minor = match is_subscriber {
        true => tables.subscriber_class(context.subscriber_class)?.first_minor,
        false => rule.shaping.first_minor,
    };
    let is_on_htb = hook.queue.htb_handle != 0;
    let has_htb_classes = is_on_htb && first_minor != 0;
    let minor = match rule.kind {
        RuleKind::Shape if !is_on_htb => 0,
        _ if !has_htb_classes => return Ok(Verdict::Pass),
        RuleKind::Shape if is_subscriber => {
            tables.call(Stage::FindHtbSlot, context)?;
            band_minor(first_minor, context.slot, context.decision.is_sparse || context.slot == SHARED_SLOT)
        }
        RuleKind::Shape => band_minor(first_minor, context.slot, context.decision.is_sparse),
        // A policed packet in a group goes through HTB too, without a wait, so that HTB knows what is left.
        _ => band_minor(first_minor, SHARED_SLOT, true),
    };
    Ok(Verdict::Enqueue { queue: hook.queue, departure_ns: context.now_ns + context.decision.delay_ns, minor })
}
