//! Groups: how their children share a rate.
//!
//! A child sends on its own guarantee first, and its ancestors are charged whatever their level.
//! Beyond that it borrows, and its *tag* moves on by the size over its weight. The parent has a
//! virtual clock for each priority. A child whose tag is behind the clock is owed its share, and
//! may empty the parent's bucket. One that is ahead must push the clock, which takes a fuller
//! bucket, and every push owes the siblings as much. So greedy children stay level with the clock,
//! which shares the spare rate by weight, and the clock runs as fast as there is rate to spare.
//!
//! Worse priorities need a fuller bucket still. While a better one is being refused, they get only
//! what would otherwise spill.

pub mod backlog;

use bytemuck::{Pod, Zeroable};

use crate::{
    bucket::{Cost, Supply},
    case::Case,
    tables::Tables,
    word::Word,
};

pub const MAX_DEPTH: usize = 4;
pub const PRIORITIES: usize = 8;
/// A tag moves on by this much in a second at the child's own weight.
pub const TICKS_PER_S: u64 = 1 << 44;
/// The whole of a bucket's depth, as a [`Seat`] counts parts of it.
pub const WHOLE: u64 = 1 << 16;
/// About an eighth of a second.
const PERIOD_LOG2_NS: u32 = 27;
/// Long enough for a TCP sender to come back from a timeout.
const OUTRANKING_PERIODS: u64 = 8;

/// A child's place in its parent. All zeros if it has none, but for the surcharge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Seat {
    /// The inverse of its weight.
    pub ticks_per_token: u64,
    /// How far behind the clock its tag may fall, which is how much it can be owed.
    pub credit_ticks: u64,
    /// The least that it gets when all its siblings are greedy.
    pub floor_bps: u64,
    /// The index of the group among the rules.
    pub parent: u32,
    pub priority: u32,
    /// The part of the parent's bucket that it must leave when it has saved up its share,
    pub reserve: u32,
    /// the same while it is outranked,
    pub outranked_reserve: u32,
    /// and how much more once it has not, and again for each clock that it has to push.
    pub reserve_step: u32,
    /// Whether any sibling has a worse priority.
    pub can_outrank: u32,
    /// What each packet costs more once the cluster's lease has ended. That brings the rate down to
    /// what the other nodes leave for this one, even if the daemon is dead.
    pub lapse_surcharge: u32,
    pub padding: u32,
}

/// The state of a child.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Member {
    pub tag: Word,
    pub guarantee: Word,
    pub backlog: backlog::Backlog,
}

/// The state of a parent.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Lender {
    pub clocks: [Word; PRIORITIES],
    /// The best priority that was refused lately, under the period in which that stops counting.
    pub refusal: Word,
}

/// Tokens that a packet's rule or subscriber asks of its ancestors.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Request {
    pub cost: Cost,
    pub terms: Terms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Terms {
    /// The child's guarantee has covered them.
    Guaranteed,
    /// To borrow, if there is rate to spare.
    IfSpare,
    /// For a policed packet: from the child's guarantee if that has them, and else as `IfSpare`.
    GuaranteeFirst,
}

impl Seat {
    #[inline(always)]
    pub fn has_parent(&self) -> bool {
        self.ticks_per_token != 0
    }

    /// How far `tag` is behind its clock; negative if it is ahead.
    #[inline(always)]
    fn lag_ticks(&self, lender: &Lender, tag: &Word) -> i64 {
        (self.clock(lender).get().wrapping_sub(tag.get()) as i64).min(self.credit_ticks as i64)
    }

    #[inline(always)]
    fn clock<'l>(&self, lender: &'l Lender) -> &'l Word {
        &lender.clocks[self.priority as usize % PRIORITIES]
    }

    #[inline(always)]
    fn is_outranked(&self, lender: &Lender, now_ns: u64) -> bool {
        let refusal = lender.refusal.get();
        refusal >> 8 > now_ns >> PERIOD_LOG2_NS && refusal & 0xff < self.priority.into()
    }

    /// A flood of refusals writes once a period.
    #[inline(always)]
    fn note_refusal(&self, lender: &Lender, now_ns: u64) {
        let refusal = ((now_ns >> PERIOD_LOG2_NS) + OUTRANKING_PERIODS) << 8 | u64::from(self.priority);
        if self.can_outrank != 0 && lender.refusal.get() != refusal && !self.is_outranked(lender, now_ns) {
            lender.refusal.set(refusal);
        }
    }

    /// Books a loan. Before it, the clock is pushed until the tag lags by `wanted_lag_ticks`.
    #[inline(always)]
    fn book(&self, lender: &Lender, tag: &Word, tokens: i64, wanted_lag_ticks: i64) {
        let (clock, lag_ticks) = (self.clock(lender), self.lag_ticks(lender, tag));
        if lag_ticks < wanted_lag_ticks {
            clock.set(tag.get().wrapping_add_signed(wanted_lag_ticks));
        } else if lag_ticks == self.credit_ticks as i64 {
            tag.set(clock.get().wrapping_sub(self.credit_ticks));
        }
        tag.add(tokens.wrapping_mul(self.ticks_per_token as i64));
    }
}

/// What it takes to lend to a child: for each level that borrows, the lag that its tag must have.
#[derive(Default)]
struct Loans {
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
    (@ $tables:ident, $level:ident, $body:block, $($number:literal)*) => {$(if $tables.layout().group_depth > $number {
        let $level: usize = $number;
        $body
    })*};
}

/// Charges every ancestor, or none. `None` if it is refused.
#[inline(always)]
pub fn draw(tables: &impl Tables, case: &Case, request: &Request) -> Option<()> {
    let rule = tables.rule(case.rule_index)?;
    let (seat, member) = (case.seat(tables, rule), case.member(tables, rule)?);
    let loans = match request.terms {
        Terms::Guaranteed => Loans::default(),
        Terms::GuaranteeFirst if rule.profiles.guarantee.at(case.now_ns).take(&member.guarantee, request.cost) => {
            Loans::default()
        }
        Terms::IfSpare | Terms::GuaranteeFirst => match find_spare(tables, seat, member, request.cost, case.now_ns) {
            Ok(loans) => loans,
            Err(levels) => return note_refusal(tables, seat, levels, case.now_ns).and(None),
        },
    };
    charge(tables, Child { counters_id: rule.counters_id, seat, member }, &loans, request.cost.charged, case.now_ns);
    Some(())
}

/// Walks up until an ancestor has the tokens of its own. Else tells how many levels were asked.
#[inline(always)]
#[allow(unused_assignments, reason = "the last level has no next")]
fn find_spare<'t>(
    tables: &'t impl Tables,
    mut seat: &'t Seat,
    mut member: &'t Member,
    cost: Cost,
    now_ns: u64,
) -> Result<Loans, usize> {
    let mut loans = Loans::default();
    // What a child must leave of its parent's tokens, the parent must leave of those that it is owed.
    let (mut reserve, mut steps, mut is_outranked) = (0, 0, false);
    for_each_level!(tables, |level| {
        let group = tables.rule(seat.parent).ok_or(level)?;
        let state = tables.rule_state(group.buckets_id).ok_or(level)?;
        loans.wanted_lag_ticks[level] = (seat.credit_ticks / WHOLE * reserve) as i64;
        // A child that has saved up its share goes first, then one that is owed any, then one that pushes.
        let lag_ticks = seat.lag_ticks(&state.lender, &member.tag);
        let must_push = lag_ticks < loans.wanted_lag_ticks[level];
        steps = if must_push { steps.max(1) + 1 } else { u64::from(lag_ticks < (seat.credit_ticks / 4 * 3) as i64) };
        is_outranked = (must_push && is_outranked) || seat.is_outranked(&state.lender, now_ns);
        reserve = u64::from(if is_outranked { seat.outranked_reserve } else { seat.reserve })
            + steps * u64::from(seat.reserve_step);

        let has_spare = |supply: Supply, bucket: &Word| {
            let above_packet = (supply.burst() - cost.needed).max(0) as u64;
            supply.level(bucket) >= cost.needed + (above_packet * reserve / WHOLE) as i64
        };
        if !has_spare(group.profiles.committed.at(now_ns), &state.shared.committed) {
            return Err(level + 1);
        }
        if !group.seat.has_parent() || has_spare(group.profiles.guarantee.at(now_ns), &state.member.guarantee) {
            return Ok(Loans { levels: level + 1, ..loans });
        }
        (seat, member) = (&group.seat, &state.member);
    });
    Err(MAX_DEPTH)
}

#[inline(always)]
#[allow(unused_assignments, reason = "the last level has no next")]
fn note_refusal<'t>(tables: &'t impl Tables, mut seat: &'t Seat, levels: usize, now_ns: u64) -> Option<()> {
    for_each_level!(tables, |level| {
        let group = tables.rule(seat.parent).filter(|_| level < levels)?;
        seat.note_refusal(&tables.rule_state(group.buckets_id)?.lender, now_ns);
        seat = &group.seat;
    });
    Some(())
}

struct Child<'t> {
    counters_id: u32,
    seat: &'t Seat,
    member: &'t Member,
}

#[inline(always)]
#[allow(unused_assignments, reason = "the last level has no next")]
fn charge<'t>(tables: &'t impl Tables, mut child: Child<'t>, loans: &Loans, tokens: i64, now_ns: u64) -> Option<()> {
    for_each_level!(tables, |level| {
        let group = tables.rule(child.seat.parent)?;
        let state = tables.rule_state(group.buckets_id)?;
        if level < loans.levels {
            child.seat.book(&state.lender, &child.member.tag, tokens, loans.wanted_lag_ticks[level]);
            tables.count(child.counters_id, |counters| counters.borrowed_bits += tokens as u64);
        }
        tables.count(group.counters_id, |counters| counters.carried_bits += tokens as u64);
        group.profiles.committed.at(now_ns).charge(&state.shared.committed, tokens);
        group.seat.has_parent().then_some(())?;
        if level + 1 >= loans.levels {
            group.profiles.guarantee.at(now_ns).charge(&state.member.guarantee, tokens);
        }
        child = Child { counters_id: group.counters_id, seat: &group.seat, member: &state.member };
    });
    Some(())
}
