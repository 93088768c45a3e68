//! Shaping: a packet may take tokens that the bucket does not have yet, and waits until it has. That moment is
//! its earliest departure time (EDT).
//!
//! The kernel holds the packets, in arrival order. But each packet's wait is known before it is
//! queued, so active queue management (AQM) happens here: a flow that keeps the queue long is signalled
//! ([`codel`]), and a light flow goes ahead of the others.

mod codel;
mod flow;
pub mod htb;

use crate::{
    error::Result,
    hierarchy::backlog,
    maps::{
        Tables,
        context::{AqmVerdict, Decision, PacketContext},
        shaper::Shaping,
    },
    meter::{
        Color,
        bucket::{Cost, refund, wait_for},
    },
    packet::{protocol, remark::is_ecn_capable},
    police,
};

/// A flow is light if it uses at most this share of what the typical flow in its queue does.
const LIGHT_SHARE_OF_TYPICAL: u64 = 8;
/// With no queue, a flow is light if it uses at most this share of the rate.
const LIGHT_SHARE_OF_RATE: u64 = 16;
/// Between two signals to a TCP flow, its bucket mints this many times what one costs, which can be a whole
/// aggregate. BBR mistakes a loss of a fifth for a policer, and then stays under the rate.
const MINTED_PER_SIGNALLED: i64 = 8;
/// A 64 kB aggregate, with the headers of its segments.
const AGGREGATE_BITS: u64 = 8 * 72_000;

#[inline(always)]
pub fn shape(tables: &impl Tables, context: &PacketContext) -> Result<Decision> {
    let (rule, now_ns) = (tables.rule(context.rule_index)?, context.now_ns);
    let shaping = &rule.shaping;
    let state = context.limit_state(tables, rule)?.of_shaper();
    let Cost { needed: frame_tokens, charged: tokens } = context.cost(rule);

    // Charge first and refund on a drop: then CPUs that race each get a place of their own.
    let cir = rule.profiles.committed.clock.tokens_per_s();
    let mut wait_ns = wait_for(rule.profiles.committed.at(now_ns).charge(&state.bucket, tokens), cir);
    wait_ns = wait_ns.max(context.position.wait_ns);
    if police::has_total(tables, rule) {
        let (total, bucket) = police::total(tables, rule)?;
        wait_ns = wait_ns.max(wait_for(total.at(now_ns).charge(bucket, tokens), total.clock.tokens_per_s()));
    }

    let typical_usage = state.typical_usage.get().min(4 * shaping.window_tokens);
    let flow = flow::find(tables, context)?;
    let usage = flow.usage_with(tokens as u64, shaping, now_ns);
    let is_light = if wait_ns == 0 {
        usage <= shaping.window_tokens / LIGHT_SHARE_OF_RATE
    } else {
        usage <= typical_usage / LIGHT_SHARE_OF_TYPICAL
    };
    // It never passes a packet of its own.
    let is_sparse = is_light && !flow.may_have_waiting(now_ns);

    // Signalling the heavy flows only is what makes the shares even. But TCP keeps two frames in
    // flight whatever it is told, and a lone one waits 40 ms for its acknowledgement.
    let own_backlog =
        ((usage >> 10) * (wait_ns.min(shaping.max_delay_ns) >> 10)) >> (shaping.window_log2_ns.wrapping_sub(20) & 63);
    let can_yield = usage >= typical_usage - typical_usage / 8 && own_backlog >= frame_tokens as u64 * 7 / 4;
    // Senders on this machine stop growing once they have a few aggregates queued. That can leave
    // the queue just under the target for good, with shares that are uneven.
    let target_ns = shaping.target_ns >> u32::from(usage > typical_usage + typical_usage / 8);
    // TCP takes up to two round trips to show that it has yielded. More signals would only be losses,
    // and BBR, which ignores them, would time out.
    let rounds_x4 = (own_backlog / (frame_tokens as u64).max(1)).min(8);
    let rest_ns = can_yield.then_some(match context.packet.protocol {
        protocol::TCP => (wait_ns * rounds_x4 / 4).max(wait_for(-tokens * MINTED_PER_SIGNALLED, cir)),
        _ => 0,
    });
    // A sparse packet does not wait, so it may run up more debt: neither a full queue nor the debt
    // of one aggregate at a low rate locks it out.
    let headroom_ns = shaping.max_delay_ns + wait_for(-(typical_usage.min(AGGREGATE_BITS) as i64), cir);
    let aqm = match wait_ns > shaping.max_delay_ns + if is_sparse { headroom_ns } else { 0 } {
        true => AqmVerdict::Drop,
        false if !flow.is_signalled(wait_ns, target_ns, rest_ns, now_ns) => AqmVerdict::Queue,
        false if is_ecn_capable(&context.packet) => AqmVerdict::Mark,
        false => AqmVerdict::Drop,
    };
    let color = if wait_ns == 0 { Color::Green } else { Color::Yellow };
    if aqm == AqmVerdict::Drop {
        refund(&state.bucket, tokens);
        if police::has_total(tables, rule) {
            refund(police::total(tables, rule)?.1, tokens);
        }
        if context.has_parent(tables, rule)? {
            backlog::leave(tables, rule, context, tokens)?;
        }
        return Ok(Decision { color, aqm, is_sparse, delay_ns: 0 });
    }
    if context.has_parent(tables, rule)? {
        backlog::stay(tables, rule, context)?;
    }
    state.typical_usage.set(if wait_ns == 0 {
        usage
    } else {
        moved_towards(typical_usage, usage, tokens as u64, shaping)
    });
    let delay_ns = flow.note_queued(usage, now_ns, (!is_sparse).then_some(wait_ns));
    Ok(Decision { color, aqm, is_sparse, delay_ns })
}

/// One step of a moving average in which each packet weighs as much as its size.
#[inline(always)]
fn moved_towards(average: u64, sample: u64, tokens: u64, shaping: &Shaping) -> u64 {
    let steps = (shaping.window_tokens / 4 / tokens.max(1)).max(1);
    average - average / steps + sample / steps
}
