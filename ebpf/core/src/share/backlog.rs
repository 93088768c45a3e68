//! Shaping in a group.
//!
//! A child's queue is a debt in its guarantee, which pays it off at CIR. Each new packet settles
//! with the ancestors what the guarantee has paid meanwhile, and tries to borrow some of the rest.
//! So the shares are those of the policer. The packets leave at the pace at which the debt has
//! lately been paid, corrected so that the queue holds just what is still unpaid.

use bytemuck::Zeroable;

use super::{Request, Terms};
use crate::{
    bucket::{Cost, refund},
    case::Case,
    clock::NS_PER_S,
    shape::{leaked, wait_for},
    tables::{Rule, Tables},
    word::Word,
};

/// The program holds part of a group's burst back, and HTB must not run ahead of it. So HTB's is this much smaller.
pub const HTB_BURST_DIVISOR: u64 = 4;

#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Backlog {
    /// Queued, and not yet charged to the ancestors.
    pub unsettled: Word,
    /// The tokens paid off lately, as of `seen_ns`.
    pub paid: Word,
    pub seen_ns: Word,
    /// When its next packet may leave.
    pub tail_ns: Word,
}

/// A packet's place in its child's queue.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Turn {
    pub wait_ns: u64,
    /// From now until the next may leave; 0 if the child has no queue.
    next_wait_ns: u64,
}

/// What a child has to settle with its ancestors, in tokens.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Dues {
    debt: i64,
    /// What its guarantee has paid since the last packet.
    guaranteed: i64,
    /// What it asks to borrow now, and then what it got.
    borrowed: i64,
}

/// Puts the packet in its child's queue. [`stay`] or [`leave`] follows.
#[inline(always)]
pub(crate) fn join(tables: &impl Tables, case: &mut Case) {
    let mut dues = Dues::default();
    tables.find_dues(case, &mut dues);
    // The loan first: the guarantee of a child with large aggregates would always have just emptied the parent.
    for (tokens, terms) in [(&mut dues.borrowed, Terms::IfSpare), (&mut dues.guaranteed, Terms::Guaranteed)] {
        // It may leave a debt. If it had to fit, a child with small packets would always come first.
        let cost = Cost { needed: 0, charged: *tokens };
        if *tokens <= 0 || !tables.draw(case, &Request { cost, terms }) {
            *tokens = 0;
        }
    }
    tables.take_turn(case, &dues);
}

#[inline(always)]
pub fn dues(tables: &impl Tables, case: &Case) -> Option<Dues> {
    let rule = tables.rule(case.rule_index)?;
    let member = case.member(tables, rule)?;
    let debt = -rule.profiles.guarantee.at(case.now_ns).level(&member.guarantee).min(0);
    // In small steps while packets keep coming, so that the pace changes smoothly.
    let silent_ns = case.now_ns.saturating_sub(member.backlog.seen_ns.get());
    let overdue = debt - leaked(debt as u64, silent_ns, window_log2_ns(rule)) as i64;
    let step = 2 * case.cost(rule).charged;
    Some(Dues { debt, guaranteed: member.backlog.unsettled.get() as i64 - debt, borrowed: debt.min(step + overdue) })
}

/// The pace is measured over half the window of the shaper.
#[inline(always)]
fn window_log2_ns(rule: &Rule) -> u32 {
    rule.shaping.window_log2_ns.wrapping_sub(1)
}

/// Books what has been settled, and the packet.
#[inline(always)]
pub fn take_turn(tables: &impl Tables, case: &Case, dues: &Dues) -> Option<Turn> {
    let (rule, now_ns, Dues { debt, guaranteed, borrowed, .. }) = (tables.rule(case.rule_index)?, case.now_ns, *dues);
    let (seat, member) = (case.seat(tables, rule), case.member(tables, rule)?);
    let (backlog, cost) = (&member.backlog, case.cost(rule));
    let (silent_ns, window_log2_ns) = (now_ns.saturating_sub(backlog.seen_ns.get()), window_log2_ns(rule));

    // Only time spent in debt tells of the pace. Else a sender that paused would come back to a crawl.
    let paid = leaked(backlog.paid.get(), if borrowed < debt { silent_ns } else { 0 }, window_log2_ns);
    let most_paid = ((ceil_bps(rule) >> 4) << (window_log2_ns.wrapping_sub(16) & 63)) / (NS_PER_S >> 20);
    let paid = (paid + (guaranteed + borrowed) as u64).min(most_paid);
    backlog.paid.set(paid);
    backlog.seen_ns.set(now_ns);
    refund(&member.guarantee, borrowed);
    rule.profiles.guarantee.at(now_ns).charge(&member.guarantee, cost.charged);
    backlog.unsettled.add(cost.charged - guaranteed - borrowed);

    let pace_bps = ((paid * (NS_PER_S >> 9)) >> (window_log2_ns.wrapping_sub(9) & 63)).max(seat.floor_bps);
    let (parent, queued_ns) = (tables.rule(seat.parent)?, backlog.tail_ns.get().saturating_sub(now_ns));
    // HTB sets the pace by itself.
    if tables.link(case.link_index)?.queue.htb_handle != 0 {
        let wait_ns = wait_for(borrowed - debt, pace_bps);
        if ceil_bps(parent) >= ceil_bps(rule) {
            return Some(Turn { wait_ns, next_wait_ns: 0 });
        }
        // What it has borrowed may still be queued, which its own bucket, being faster than the parent, does not show.
        let next_wait_ns = queued_ns + wait_for(-cost.charged, ceil_bps(parent));
        let burst_ns =
            wait_for(-((parent.profiles.committed.burst_tokens / HTB_BURST_DIVISOR) as i64), ceil_bps(parent));
        return Some(Turn { wait_ns: wait_ns.max(queued_ns.saturating_sub(burst_ns)), next_wait_ns });
    }
    // What it is owed will come as fast as its ceiling allows.
    let lender = &tables.rule_state(parent.buckets_id)?.lender;
    let owed_ticks = if seat.is_outranked(lender, now_ns) { 0 } else { seat.lag_ticks(lender, &member.tag).max(0) };
    let payoff_ns = wait_for((owed_ticks as u64 / seat.ticks_per_token.max(1)) as i64 + borrowed - debt, pace_bps);
    Some(turn(rule, cost.charged, pace_bps, queued_ns, payoff_ns))
}

/// `payoff_ns` is how long the debt takes to pay at `pace_bps`.
#[inline(always)]
fn turn(rule: &Rule, tokens: i64, pace_bps: u64, wait_ns: u64, payoff_ns: u64) -> Turn {
    let guarantee_bps = rule.profiles.guarantee.clock.tokens_per_s();
    if wait_ns == 0 && payoff_ns == 0 {
        return Turn::default();
    }
    // Any pace at all would take a child with no guarantee ever further past its parent's rate.
    if guarantee_bps == 0 && payoff_ns > 2 * rule.shaping.max_delay_ns + wait_for(-2 * tokens, pace_bps) {
        return Turn { wait_ns: payoff_ns, next_wait_ns: 0 };
    }
    let even_gap_ns = wait_for(-tokens, pace_bps);
    let stretch = (payoff_ns.min(1 << 50) * 256 / wait_ns.max(even_gap_ns).max(1)).min(2 * 256);
    let gap_ns = (even_gap_ns * stretch / 256).min(wait_for(-tokens, guarantee_bps));
    Turn { wait_ns, next_wait_ns: wait_ns + gap_ns.max(wait_for(-tokens, ceil_bps(rule))) }
}

#[inline(always)]
fn ceil_bps(rule: &Rule) -> u64 {
    (if rule.has_total { &rule.profiles.total } else { &rule.profiles.committed }).clock.tokens_per_s()
}

/// For a packet that is queued.
#[inline(always)]
pub(crate) fn stay(tables: &impl Tables, rule: &Rule, case: &Case) -> Option<()> {
    (case.turn.next_wait_ns != 0).then_some(())?;
    case.member(tables, rule).map(|member| member.backlog.tail_ns.set(case.now_ns + case.turn.next_wait_ns))
}

/// For a packet that is dropped after all.
#[inline(always)]
pub(crate) fn leave(tables: &impl Tables, rule: &Rule, case: &Case, tokens: i64) -> Option<()> {
    let member = case.member(tables, rule)?;
    refund(&member.guarantee, tokens);
    member.backlog.unsettled.add(-tokens);
    Some(())
}
