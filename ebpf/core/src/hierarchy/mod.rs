//! Groups: how their children share a rate.
//!
//! A child sends on its own guarantee first, and its ancestors are charged whatever their level.
//! Beyond that it borrows, and its *virtual time* moves on by the size over its weight. The parent has a
//! virtual clock for each priority. A child whose virtual time is behind the clock is owed its share, and
//! may empty the parent's bucket. One that is ahead must push the clock, which takes a fuller
//! bucket, and every push owes the siblings as much. So greedy children stay level with the clock,
//! which shares the spare rate by weight, and the clock runs as fast as there is rate to spare.
//!
//! Worse priorities need a fuller bucket still. While a better one is being refused, they get only
//! what would otherwise spill. `docs/groups-design.md` has an example and the invariants.

pub mod backlog;

use crate::{
    error::Result,
    maps::{
        Tables,
        class::{ClassParams, ClassState, Funding, MAX_DEPTH, PRIORITIES, ParentState},
        context::PacketContext,
        rule::{Rule, RuleState},
    },
    meter::bucket::{Cost, Supply},
    word::Word,
};

/// A virtual time moves on by this much in a second at the child's own weight.
pub const TICKS_PER_S: u64 = 1 << 44;
/// The whole of a bucket's depth, as a [`ClassParams`] counts parts of it.
pub const FULL_DEPTH: u64 = 1 << 16;
/// About an eighth of a second.
const PERIOD_LOG2_NS: u32 = 27;
/// Long enough for a TCP sender to come back from a timeout.
const OUTRANKING_PERIODS: u64 = 8;

impl ClassParams {
    /// How far `virtual_time` is behind its clock; negative if it is ahead.
    #[inline(always)]
    fn lag_ticks(&self, parent_state: &ParentState, virtual_time: &Word) -> i64 {
        (self.clock(parent_state).get().wrapping_sub(virtual_time.get()) as i64).min(self.credit_ticks as i64)
    }

    #[inline(always)]
    fn clock<'l>(&self, parent_state: &'l ParentState) -> &'l Word {
        &parent_state.virtual_clocks[self.priority as usize % PRIORITIES]
    }

    #[inline(always)]
    fn is_outranked(&self, parent_state: &ParentState, now_ns: u64) -> bool {
        let refusal = parent_state.refusal.get();
        refusal >> 8 > now_ns >> PERIOD_LOG2_NS && refusal & 0xff < self.priority.into()
    }

    /// A flood of refusals writes once a period.
    #[inline(always)]
    fn note_refusal(&self, parent_state: &ParentState, now_ns: u64) {
        let refusal = ((now_ns >> PERIOD_LOG2_NS) + OUTRANKING_PERIODS) << 8 | u64::from(self.priority);
        if self.can_outrank != 0 && parent_state.refusal.get() != refusal && !self.is_outranked(parent_state, now_ns) {
            parent_state.refusal.set(refusal);
        }
    }

    /// Books a loan. Before it, the clock is pushed until the virtual time lags by `wanted_lag_ticks`.
    #[inline(always)]
    fn book(&self, parent_state: &ParentState, virtual_time: &Word, tokens: i64, wanted_lag_ticks: i64) {
        let (clock, lag_ticks) = (self.clock(parent_state), self.lag_ticks(parent_state, virtual_time));
        if lag_ticks < wanted_lag_ticks {
            clock.set(virtual_time.get().wrapping_add_signed(wanted_lag_ticks));
        } else if lag_ticks == self.credit_ticks as i64 {
            virtual_time.set(clock.get().wrapping_sub(self.credit_ticks));
        }
        virtual_time.add(tokens.wrapping_mul(self.ticks_per_token as i64));
    }
}

/// What it takes to lend to a child: for each level that borrows, the lag that its virtual time must have.
#[derive(Default)]
struct Loans {
    /// How many ancestors were asked.
    levels: usize,
    wanted_lag_ticks: [i64; MAX_DEPTH],
}

/// Runs `$body` for each ancestor, nearest first, until it returns. Spelled out, so that the
/// verifier can remove the levels that no group has.
macro_rules! for_each_level {
    ($tables:ident, |$level:ident| $body:block) => {
        const { assert!(MAX_DEPTH == 4) };
        for_each_level!(@ $tables, $level, $body, 0 1 2 3)
    };
    (@ $tables:ident, $level:ident, $body:block, $($number:literal)*) => {$(if $tables.features().group_depth > $number {
        let $level: usize = $number;
        $body
    })*};
}

/// Charges every ancestor with the tokens that the context's `funding` names, or none. Tells which.
#[inline(always)]
pub fn charge_ancestors(tables: &impl Tables, context: &PacketContext) -> Result<bool> {
    let rule = tables.rule(context.rule_index)?;
    // A shaper may leave a debt. If its tokens had to fit, a child with small packets would always come first.
    let cost = match context.funding {
        Funding::Guaranteed => Cost { needed: 0, charged: context.pending.guaranteed },
        Funding::IfSpare => Cost { needed: 0, charged: context.pending.borrowed },
        Funding::GuaranteeFirst => context.cost(rule),
    };
    let child = Child {
        counters_id: rule.counters_id,
        params: context.class(tables, rule)?,
        state: context.class_state(tables, rule)?,
    };
    let is_guaranteed = match context.funding {
        Funding::Guaranteed => true,
        Funding::GuaranteeFirst => rule.profiles.guarantee.at(context.now_ns).take(&child.state.guarantee, cost),
        Funding::IfSpare => false,
    };
    let mut loans = Loans::default();
    if !is_guaranteed && !find_spare(tables, child, cost, context.now_ns, &mut loans)? {
        note_refusal(tables, child.params, loans.levels, context.now_ns)?;
        return Ok(false);
    }
    charge(tables, child, &loans, cost.charged, context.now_ns)?;
    Ok(true)
}

#[derive(Clone, Copy)]
struct Child<'t> {
    counters_id: u32,
    params: &'t ClassParams,
    state: &'t ClassState,
}

impl<'t> Child<'t> {
    #[inline(always)]
    fn of_group(group: &'t Rule, state: &'t RuleState) -> Self {
        Self { counters_id: group.counters_id, params: &group.class, state: &state.class_state }
    }
}

/// Walks up until an ancestor has the tokens of its own, and tells whether one has.
#[inline(always)]
#[allow(unused_assignments, reason = "the last level has no next")]
fn find_spare<'t>(
    tables: &'t impl Tables,
    mut child: Child<'t>,
    cost: Cost,
    now_ns: u64,
    loans: &mut Loans,
) -> Result<bool> {
    // What a child must leave of its parent's tokens, the parent must leave of those that it is owed.
    let mut reserve = 0;
    let mut steps = 0;
    let mut is_outranked = false;
    for_each_level!(tables, |level| {
        let params = child.params;
        let group = tables.rule(params.parent)?;
        let state = tables.rule_state(group.buckets_id)?;
        loans.levels = level + 1;
        loans.wanted_lag_ticks[level] = (params.credit_ticks / FULL_DEPTH * reserve) as i64;

        // A child that has saved up its share goes first, then one that is owed any, then one that pushes.
        let lag_ticks = params.lag_ticks(&state.parent_state, &child.state.virtual_time);
        let must_push = lag_ticks < loans.wanted_lag_ticks[level];
        let has_saved_up = lag_ticks >= (params.credit_ticks / 4 * 3) as i64;
        steps = if must_push { steps.max(1) + 1 } else { u64::from(!has_saved_up) };
        is_outranked = (must_push && is_outranked) || params.is_outranked(&state.parent_state, now_ns);
        reserve = u64::from(if is_outranked { params.outranked_reserve } else { params.reserve })
            + steps * u64::from(params.reserve_step);

        let has_spare = |supply: Supply, bucket: &Word| {
            let above_packet = (supply.burst() - cost.needed).max(0) as u64;
            supply.level(bucket) >= cost.needed + (above_packet * reserve / FULL_DEPTH) as i64
        };
        if !has_spare(group.profiles.committed.at(now_ns), state.shared.committed()) {
            return Ok(false);
        }
        if !group.class.has_parent() || has_spare(group.profiles.guarantee.at(now_ns), &state.class_state.guarantee) {
            return Ok(true);
        }
        child = Child::of_group(group, state);
    });
    Ok(false)
}

#[inline(always)]
#[allow(unused_assignments, reason = "the last level has no next")]
fn note_refusal<'t>(tables: &'t impl Tables, mut params: &'t ClassParams, levels: usize, now_ns: u64) -> Result<()> {
    for_each_level!(tables, |level| {
        if level >= levels {
            return Ok(());
        }
        let group = tables.rule(params.parent)?;
        params.note_refusal(&tables.rule_state(group.buckets_id)?.parent_state, now_ns);
        params = &group.class;
    });
    Ok(())
}

#[inline(always)]
#[allow(unused_assignments, reason = "the last level has no next")]
fn charge<'t>(tables: &'t impl Tables, mut child: Child<'t>, loans: &Loans, tokens: i64, now_ns: u64) -> Result<()> {
    for_each_level!(tables, |level| {
        let group = tables.rule(child.params.parent)?;
        let state = tables.rule_state(group.buckets_id)?;
        if level < loans.levels {
            child.params.book(&state.parent_state, &child.state.virtual_time, tokens, loans.wanted_lag_ticks[level]);
            tables.count(child.counters_id, |counters| counters.borrowed_bits += tokens as u64);
        }
        tables.count(group.counters_id, |counters| counters.carried_bits += tokens as u64);
        group.profiles.committed.at(now_ns).charge(state.shared.committed(), tokens);
        if !group.class.has_parent() {
            return Ok(());
        }
        if level + 1 >= loans.levels {
            group.profiles.guarantee.at(now_ns).charge(&state.class_state.guarantee, tokens);
        }
        child = Child::of_group(group, state);
    });
    Ok(())
}
