//! Token clocks: how many tokens a rate has minted by a given time.
//!
//! The count is computed from the time alone and never accumulated, so nothing is rounded per
//! packet and nothing drifts. It wraps at 2^64; only differences between counts mean anything.

use core::hint::cold_path;

use bytemuck::{Pod, Zeroable};

pub const NS_PER_S: u64 = 1_000_000_000;

/// No real debt takes a bucket this far from full. One that seems to has wrapped round during a long idle time.
pub(super) const MAX_DEFICIT_LOG2_TOKENS: u32 = 49;

/// Where a new clock starts: so far ahead of a zeroed bucket that the bucket is full.
const FIRST_COUNT: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Clock {
    pub start_ns: u64,
    minted_at_start: u64,
    /// The rate is `whole_per_ns + billionths_per_ns / 10^9` tokens a nanosecond.
    whole_per_ns: u64,
    billionths_per_ns: u64,
    /// What those billionths come to in 2^32 ns: whole tokens, and billionths again.
    whole_per_span: u64,
    billionths_per_span: u64,
    /// Tokens arrive in lots of this size; 0 for continuous refill.
    lot_tokens: u64,
}

impl Clock {
    #[inline(always)]
    pub const fn new(start_ns: u64, tokens_per_s: u64, lot_tokens: u64) -> Self {
        Self {
            start_ns,
            minted_at_start: FIRST_COUNT,
            whole_per_ns: tokens_per_s / NS_PER_S,
            billionths_per_ns: tokens_per_s % NS_PER_S,
            whole_per_span: ((tokens_per_s % NS_PER_S) << 32) / NS_PER_S,
            billionths_per_span: ((tokens_per_s % NS_PER_S) << 32) % NS_PER_S,
            lot_tokens,
        }
    }

    /// Moves a new clock to one of 2,048 counts that lie further apart than any debt. So a bucket that was charged
    /// against another clock is full, and not in a debt as long as that clock's age.
    pub fn scattered(self, random: u64) -> Self {
        Self { minted_at_start: FIRST_COUNT + ((random % 2048) << (MAX_DEFICIT_LOG2_TOKENS + 1)), ..self }
    }

    /// This clock's rate, carrying on from the count of `running`: every bucket keeps its level.
    pub fn continuing(&self, running: &Self, start_ns: u64) -> Self {
        Self { start_ns, minted_at_start: running.minted(start_ns), ..*self }
    }

    /// A clock that had counted `minted_at_start` by `start_ns`.
    pub fn resumed(start_ns: u64, minted_at_start: u64, tokens_per_s: u64, lot_tokens: u64) -> Self {
        Self { minted_at_start, ..Self::new(start_ns, tokens_per_s, lot_tokens) }
    }

    pub fn lot_tokens(&self) -> u64 {
        self.lot_tokens
    }

    pub fn keeps_pace_with(&self, other: &Self) -> bool {
        self.tokens_per_s() == other.tokens_per_s() && self.lot_tokens == other.lot_tokens
    }

    #[inline(always)]
    pub fn tokens_per_s(&self) -> u64 {
        self.whole_per_ns * NS_PER_S + self.billionths_per_ns
    }

    #[inline(always)]
    pub fn minted(&self, now_ns: u64) -> u64 {
        self.minted_after(now_ns.saturating_sub(self.start_ns))
    }

    /// `floor(elapsed * rate / 10^9)` past the starting count, exactly, with one division and no
    /// 128-bit product.
    #[inline(always)]
    pub fn minted_after(&self, elapsed_ns: u64) -> u64 {
        let (spans, rest_ns) = (elapsed_ns >> 32, elapsed_ns & 0xffff_ffff);
        let mut earned = elapsed_ns
            .wrapping_mul(self.whole_per_ns)
            .wrapping_add(spans * self.whole_per_span)
            .wrapping_add((spans * self.billionths_per_span + rest_ns * self.billionths_per_ns) / NS_PER_S);
        if self.lot_tokens != 0 {
            cold_path();
            earned -= earned % self.lot_tokens;
        }
        self.minted_at_start.wrapping_add(earned)
    }
}
