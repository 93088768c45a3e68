//! Shaping in a group.
//!
//! A child's queue is a debt in its guarantee, which pays it off at CIR. Each new packet settles
//! with the ancestors what the guarantee has paid meanwhile, and tries to borrow some of the rest.
//! So the shares are those of the policer. The packets leave at the pace at which the debt has
//! lately been paid, corrected so that the queue holds just what is still unpaid.

use crate::{
    error::Result,
    maps::{
        Tables,
        class::{PendingCharge, QueuePosition},
        context::PacketContext,
        rule::Rule,
    },
    meter::{
        bucket::{leaked, refund, wait_for},
        clock::NS_PER_S,
    },
};

/// The program holds part of a group's burst back, and HTB must not run ahead of it. So HTB's is this much smaller.
pub const HTB_BURST_DIVISOR: u64 = 4;

#[inline(always)]
pub fn pending_charge(tables: &impl Tables, context: &PacketContext) -> Result<PendingCharge> {
    let rule = tables.rule(context.rule_index)?;
    let class_state = context.class_state(tables, rule)?;
    let debt = -rule.profiles.guarantee.at(context.now_ns).level(&class_state.guarantee).min(0);
    // In small steps while packets keep coming, so that the pace changes smoothly.
    let silent_ns = context.now_ns.saturating_sub(class_state.backlog.seen_ns.get());
    let overdue = debt - leaked(debt as u64, silent_ns, window_log2_ns(rule)) as i64;
    let step = 2 * context.cost(rule).charged;
    Ok(PendingCharge {
        debt,
        guaranteed: class_state.backlog.unsettled.get() as i64 - debt,
        borrowed: debt.min(step + overdue),
    })
}

/// The pace is measured over half the window of the shaper.
#[inline(always)]
fn window_log2_ns(rule: &Rule) -> u32 {
    rule.shaping.window_log2_ns.wrapping_sub(1)
}

/// Books what has been settled, and the packet. [`stay`] or [`leave`] follows.
#[inline(always)]
pub fn enqueue(tables: &impl Tables, context: &PacketContext) -> Result<QueuePosition> {
    let rule = tables.rule(context.rule_index)?;
    let PacketContext { now_ns, pending: PendingCharge { debt, guaranteed, borrowed }, .. } = *context;
    let (params, class_state) = (context.class(tables, rule)?, context.class_state(tables, rule)?);
    let (backlog, cost) = (&class_state.backlog, context.cost(rule));
    let (silent_ns, window_log2_ns) = (now_ns.saturating_sub(backlog.seen_ns.get()), window_log2_ns(rule));

    // Only time spent in debt tells of the pace. Else a sender that paused would come back to a crawl.
    let paid = leaked(backlog.paid.get(), if borrowed < debt { silent_ns } else { 0 }, window_log2_ns);
    let most_paid = ((ceil_bps(rule) >> 4) << (window_log2_ns.wrapping_sub(16) & 63)) / (NS_PER_S >> 20);
    let paid = (paid + (guaranteed + borrowed) as u64).min(most_paid);
    backlog.paid.set(paid);
    backlog.seen_ns.set(now_ns);
    refund(&class_state.guarantee, borrowed);
    rule.profiles.guarantee.at(now_ns).charge(&class_state.guarantee, cost.charged);
    backlog.unsettled.add(cost.charged - guaranteed - borrowed);

    let pace_bps = ((paid * (NS_PER_S >> 9)) >> (window_log2_ns.wrapping_sub(9) & 63)).max(params.floor_bps);
    let (parent, queued_ns) = (tables.rule(params.parent)?, backlog.tail_ns.get().saturating_sub(now_ns));
    // HTB sets the pace by itself.
    if tables.hook(context.hook_index)?.queue.htb_handle != 0 {
        let wait_ns = wait_for(borrowed - debt, pace_bps);
        if ceil_bps(parent) >= ceil_bps(rule) {
            return Ok(QueuePosition { wait_ns, next_wait_ns: 0 });
        }
        // What it has borrowed may still be queued, which its own bucket, being faster than the parent, does not show.
        let next_wait_ns = queued_ns + wait_for(-cost.charged, ceil_bps(parent));
        let burst_ns =
            wait_for(-((parent.profiles.committed.burst_tokens / HTB_BURST_DIVISOR) as i64), ceil_bps(parent));
        return Ok(QueuePosition { wait_ns: wait_ns.max(queued_ns.saturating_sub(burst_ns)), next_wait_ns });
    }
    // What it is owed will come as fast as its ceiling allows.
    let parent_state = &tables.rule_state(parent.buckets_id)?.parent_state;
    let owed_ticks = if params.is_outranked(parent_state, now_ns) {
        0
    } else {
        params.lag_ticks(parent_state, &class_state.virtual_time).max(0)
    };
    let payoff_ns = wait_for((owed_ticks as u64 / params.ticks_per_token.max(1)) as i64 + borrowed - debt, pace_bps);
    Ok(paced_position(rule, cost.charged, pace_bps, queued_ns, payoff_ns))
}

/// `payoff_ns` is how long the debt takes to pay at `pace_bps`.
#[inline(always)]
fn paced_position(rule: &Rule, tokens: i64, pace_bps: u64, wait_ns: u64, payoff_ns: u64) -> QueuePosition {
    let guarantee_bps = rule.profiles.guarantee.clock.tokens_per_s();
    if wait_ns == 0 && payoff_ns == 0 {
        return QueuePosition::default();
    }
    // Any pace at all would take a child with no guarantee ever further past its parent's rate.
    if guarantee_bps == 0 && payoff_ns > 2 * rule.shaping.max_delay_ns + wait_for(-2 * tokens, pace_bps) {
        return QueuePosition { wait_ns: payoff_ns, next_wait_ns: 0 };
    }
    let even_gap_ns = wait_for(-tokens, pace_bps);
    let stretch = (payoff_ns.min(1 << 50) * 256 / wait_ns.max(even_gap_ns).max(1)).min(2 * 256);
    let gap_ns = (even_gap_ns * stretch / 256).min(wait_for(-tokens, guarantee_bps));
    QueuePosition { wait_ns, next_wait_ns: wait_ns + gap_ns.max(wait_for(-tokens, ceil_bps(rule))) }
}

#[inline(always)]
fn ceil_bps(rule: &Rule) -> u64 {
    (if rule.has_total { &rule.profiles.total } else { &rule.profiles.committed }).clock.tokens_per_s()
}

/// For a packet that is queued.
#[inline(always)]
pub(crate) fn stay(tables: &impl Tables, rule: &Rule, context: &PacketContext) -> Result<()> {
    if context.position.next_wait_ns != 0 {
        context.class_state(tables, rule)?.backlog.tail_ns.set(context.now_ns + context.position.next_wait_ns);
    }
    Ok(())
}

/// For a packet that is dropped after all.
#[inline(always)]
pub(crate) fn leave(tables: &impl Tables, rule: &Rule, context: &PacketContext, tokens: i64) -> Result<()> {
    let state = context.class_state(tables, rule)?;
    refund(&state.guarantee, tokens);
    state.backlog.unsettled.add(-tokens);
    Ok(())
}
