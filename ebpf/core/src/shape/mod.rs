//! Shaping: a packet may take tokens that the bucket does not have yet, and waits until it has.
//!
//! The kernel holds the packets, in arrival order. But each packet's wait is known before it is
//! queued, so the queue is managed here: a flow that keeps the queue long is signalled
//! ([`codel`]), and a light flow goes ahead of the others.

mod codel;
pub mod flow;

use bytemuck::{Pod, Zeroable};

use crate::{
    bucket::{Cost, refund},
    case::{Case, Fate, Ruling, SHARED_SLOT},
    clock::NS_PER_S,
    meter::Color,
    packet::protocol,
    police,
    remark::is_ecn_capable,
    share::backlog,
    tables::Tables,
};

/// A rule's parameters for its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Shaping {
    pub max_delay_ns: u64,
    /// The delay that bulk flows are held to.
    pub target_ns: u64,
    /// What CIR mints in the window over which a flow's usage is measured.
    pub window_tokens: u64,
    pub window_log2_ns: u32,
    /// The rule's HTB classes start here; see [`key_class`].
    pub first_class: u32,
}

/// Each key has a class that holds its rate, and under that a bulk lane and a sparse lane.
pub const CLASSES_PER_KEY: u32 = 3;

/// The first class is for the rule's total, and the next three for its shared bucket.
#[inline(always)]
pub fn key_class(first_class: u32, slot: u32) -> u32 {
    const { assert!(SHARED_SLOT.wrapping_add(1) == 0) };
    first_class + 1 + CLASSES_PER_KEY * slot.wrapping_add(1)
}

#[inline(always)]
pub fn lane_class(first_class: u32, slot: u32, is_sparse: bool) -> u32 {
    key_class(first_class, slot) + 1 + u32::from(is_sparse)
}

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
pub fn shape(tables: &impl Tables, case: &Case) -> Option<Ruling> {
    let (rule, now_ns) = (tables.rule(case.rule_index)?, case.now_ns);
    let (state, shaping) = (tables.rule_state(rule.buckets_id)?, &rule.shaping);
    let buckets = police::buckets(tables, rule, state, case);
    let Cost { needed: frame_tokens, charged: tokens } = case.cost(rule);

    // Charge first and refund on a drop: then CPUs that race each get a place of their own.
    let cir = rule.profiles.committed.clock.tokens_per_s();
    let mut wait_ns = wait_for(rule.profiles.committed.at(now_ns).charge(&buckets.committed, tokens), cir);
    wait_ns = wait_ns.max(case.turn.wait_ns);
    if let Some((total, bucket)) = police::total(tables, rule) {
        wait_ns = wait_ns.max(wait_for(total.at(now_ns).charge(bucket, tokens), total.clock.tokens_per_s()));
    }

    // A shaper has no second bucket. That word holds the usage of the flow that the typical byte belongs to.
    let typical_usage = buckets.second.get().min(4 * shaping.window_tokens);
    let flow = flow::find(tables, case)?;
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
    let rest_ns = can_yield.then_some(match case.packet.protocol {
        protocol::TCP => (wait_ns * rounds_x4 / 4).max(wait_for(-tokens * MINTED_PER_SIGNALLED, cir)),
        _ => 0,
    });
    // A sparse packet does not wait, so it may run up more debt: neither a full queue nor the debt
    // of one aggregate at a low rate locks it out.
    let headroom_ns = shaping.max_delay_ns + wait_for(-(typical_usage.min(AGGREGATE_BITS) as i64), cir);
    let fate = match wait_ns > shaping.max_delay_ns + if is_sparse { headroom_ns } else { 0 } {
        true => Fate::Drop,
        false if !flow.is_signalled(wait_ns, target_ns, rest_ns, now_ns) => Fate::Queue,
        false if is_ecn_capable(&case.packet) => Fate::Mark,
        false => Fate::Drop,
    };
    let color = if wait_ns == 0 { Color::Green } else { Color::Yellow };
    if fate == Fate::Drop {
        refund(&buckets.committed, tokens);
        if let Some((_, bucket)) = police::total(tables, rule) {
            refund(bucket, tokens);
        }
        if case.has_parent(tables, rule) {
            backlog::leave(tables, rule, case, tokens);
        }
        return Some(Ruling { color, fate, is_sparse, delay_ns: 0 });
    }
    if case.has_parent(tables, rule) {
        backlog::stay(tables, rule, case);
    }
    buckets.second.set(if wait_ns == 0 { usage } else { moved_towards(typical_usage, usage, tokens as u64, shaping) });
    let delay_ns = flow.note_queued(usage, now_ns, (!is_sparse).then_some(wait_ns));
    Some(Ruling { color, fate, is_sparse, delay_ns })
}

/// How long a bucket at `level` takes to pay its debt off.
#[inline(always)]
pub fn wait_for(level: i64, tokens_per_s: u64) -> u64 {
    let debt = level.min(0).unsigned_abs();
    match debt >> 34 {
        0 => debt * NS_PER_S / tokens_per_s.max(1),
        // The product would overflow. Only a high rate runs up such a debt, so this is as good.
        _ => debt * 1000 / (tokens_per_s / 1_000_000).max(1),
    }
}

/// What is left of `amount` after `silent_ns`, if all of it leaks away in one window.
#[inline(always)]
pub(crate) fn leaked(amount: u64, silent_ns: u64, window_log2_ns: u32) -> u64 {
    const PRECISION_BITS: u32 = 20;
    let share_gone = (silent_ns >> (window_log2_ns.wrapping_sub(PRECISION_BITS) & 63)).min(1 << PRECISION_BITS);
    amount - ((amount * share_gone) >> PRECISION_BITS)
}

/// One step of a moving average in which each packet weighs as much as its size.
#[inline(always)]
fn moved_towards(average: u64, sample: u64, tokens: u64, shaping: &Shaping) -> u64 {
    let steps = (shaping.window_tokens / 4 / tokens.max(1)).max(1);
    average - average / steps + sample / steps
}
