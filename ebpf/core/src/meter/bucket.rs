//! The token bucket: one word, `spent`, whose level is `min(burst, minted - spent)`.

use core::hint::cold_path;

use bytemuck::{Pod, Zeroable};

use super::clock::{Clock, MAX_DEFICIT_LOG2_TOKENS, NS_PER_S};
use crate::word::Word;

pub const MAX_BURST_TOKENS: u64 = 1 << 46;

/// A rate with its burst. It is shared by all the buckets that run at that rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Profile {
    pub burst_tokens: u64,
    pub clock: Clock,
    /// In force until `clock` starts. A change of rate is set a moment ahead, so that packets
    /// under the old tables and the new ones count the same tokens.
    pub earlier_clock: Clock,
}

impl Profile {
    #[inline(always)]
    pub const fn new(clock: Clock, burst_tokens: u64) -> Self {
        Self { burst_tokens, clock, earlier_clock: clock }
    }

    /// This profile's rate and burst, from `start_ns` on, counting on from `running`.
    pub fn continuing(&self, running: &Self, start_ns: u64) -> Self {
        if self.clock.keeps_pace_with(&running.clock) {
            return Self { burst_tokens: self.burst_tokens, ..*running };
        }
        Self {
            burst_tokens: self.burst_tokens,
            clock: self.clock.continuing(&running.clock, start_ns),
            earlier_clock: running.clock,
        }
    }

    #[inline(always)]
    pub fn at(&self, now_ns: u64) -> Supply {
        let (clock, elapsed_ns) = if now_ns < self.clock.start_ns {
            cold_path();
            (&self.earlier_clock, now_ns.saturating_sub(self.earlier_clock.start_ns))
        } else {
            (&self.clock, now_ns - self.clock.start_ns)
        };
        Supply {
            spent_if_full: clock.minted_after(elapsed_ns).wrapping_sub(self.burst_tokens),
            burst: self.burst_tokens as i64,
        }
    }
}

/// What a packet asks of a bucket, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    /// The level that lets it pass. For an aggregate this is its first segment alone.
    pub needed: i64,
    /// What passing takes out. What the bucket lacks stays as a debt.
    pub charged: i64,
}

/// A [`Profile`] at one instant.
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Supply {
    /// `minted - burst`.
    spent_if_full: u64,
    burst: i64,
}

impl Supply {
    /// What has run over the brim, which tells how long the bucket has been idle. Negative unless it is full.
    #[inline(always)]
    pub fn spilled(self, bucket: &Word) -> i64 {
        let spilled = self.spent_if_full.wrapping_sub(bucket.get()) as i64;
        if spilled <= -1 << MAX_DEFICIT_LOG2_TOKENS { i64::MAX } else { spilled }
    }

    #[inline(always)]
    pub fn level(self, bucket: &Word) -> i64 {
        self.level_at(bucket.get())
    }

    #[inline(always)]
    fn level_at(self, spent: u64) -> i64 {
        if self.has_overflowed(spent) { self.burst } else { self.burst - spent.wrapping_sub(self.spent_if_full) as i64 }
    }

    /// Whether [`Supply::spilled`] is above 0, in one comparison.
    #[inline(always)]
    fn has_overflowed(self, spent: u64) -> bool {
        spent.wrapping_sub(self.spent_if_full) >> MAX_DEFICIT_LOG2_TOKENS != 0
    }

    #[inline(always)]
    pub fn burst(self) -> i64 {
        self.burst
    }

    #[inline(always)]
    pub fn is_full(self, bucket: &Word) -> bool {
        self.spilled(bucket) >= 0
    }

    /// Charges the bucket if its level allows. A refusal writes nothing, so a flood of drops does
    /// not bounce the bucket's cache line between CPUs.
    #[inline(always)]
    pub fn take(self, bucket: &Word, cost: Cost) -> bool {
        let spent = bucket.get();
        if self.level_at(spent) < cost.needed {
            return false;
        }
        if self.charge_at(bucket, spent, cost.charged) >= cost.needed {
            return true;
        }
        // Another CPU took the last tokens in between.
        cold_path();
        refund(bucket, cost.charged);
        false
    }

    /// Charges the bucket whatever its level, and returns the level before. It never waits: no
    /// amount of contention makes it fail.
    #[inline(always)]
    pub fn charge(self, bucket: &Word, tokens: i64) -> i64 {
        self.charge_at(bucket, bucket.get(), tokens)
    }

    /// `spent` is what the bucket was last seen to hold.
    #[inline(always)]
    fn charge_at(self, bucket: &Word, mut spent: u64, tokens: i64) -> i64 {
        // Spill what is above the brim. Losing this race means that another CPU just did so; a
        // second try covers a winner whose time was stale.
        for _ in 0..2 {
            if !self.has_overflowed(spent) {
                break;
            }
            let found = bucket.compare_and_swap(spent, self.spent_if_full.wrapping_add_signed(tokens));
            if found == spent {
                return self.burst;
            }
            cold_path();
            spent = found;
        }
        self.level_at(bucket.add(tokens))
    }
}

#[inline(always)]
pub fn refund(bucket: &Word, tokens: i64) {
    bucket.add(-tokens);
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
