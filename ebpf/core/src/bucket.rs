//! The token bucket: one word, `spent`, whose level is `min(burst, minted - spent)`.

use bytemuck::{Pod, Zeroable};

use crate::{clock::Clock, word::Word};

pub const MAX_BURST_TOKENS: u64 = 1 << 46;

/// No real debt is this deep. A level below it has wrapped round during a long idle time.
const MAX_DEBT_TOKENS: i64 = 1 << 48;

/// A rate with its burst. It is shared by all the buckets that run at that rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Profile {
    pub burst_tokens: u64,
    pub clock: Clock,
    /// In force until `clock` starts. A change of rate is set a moment ahead, so that the old
    /// program and the new one count the same tokens while both run.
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
        let clock = if now_ns < self.clock.start_ns { &self.earlier_clock } else { &self.clock };
        Supply { minted: clock.minted(now_ns), burst: self.burst_tokens as i64 }
    }
}

/// What a packet asks of a bucket, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Cost {
    /// The level that lets it pass. For an aggregate this is its first segment alone.
    pub needed: i64,
    /// What passing takes out. What the bucket lacks stays as a debt.
    pub charged: i64,
}

/// A [`Profile`] at one instant.
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Supply {
    minted: u64,
    burst: i64,
}

impl Supply {
    /// The level if the bucket had no brim. It tells how long a full bucket has been idle.
    #[inline(always)]
    pub fn unspent(self, spent: u64) -> i64 {
        let unspent = self.minted.wrapping_sub(spent) as i64;
        if unspent < -MAX_DEBT_TOKENS { i64::MAX } else { unspent }
    }

    #[inline(always)]
    pub fn level(self, bucket: &Word) -> i64 {
        self.unspent(bucket.get()).min(self.burst)
    }

    #[inline(always)]
    pub fn burst(self) -> i64 {
        self.burst
    }

    #[inline(always)]
    pub fn is_full(self, bucket: &Word) -> bool {
        self.unspent(bucket.get()) >= self.burst
    }

    /// Charges the bucket if its level allows. A refusal writes nothing, so a flood of drops does
    /// not bounce the bucket's cache line between CPUs.
    #[inline(always)]
    pub fn take(self, bucket: &Word, cost: Cost) -> bool {
        if self.level(bucket) < cost.needed {
            return false;
        }
        if self.charge(bucket, cost.charged) >= cost.needed {
            return true;
        }
        // Another CPU took the last tokens in between.
        refund(bucket, cost.charged);
        false
    }

    /// Charges the bucket whatever its level, and returns the level before. It never waits: no
    /// amount of contention makes it fail.
    #[inline(always)]
    pub fn charge(self, bucket: &Word, tokens: i64) -> i64 {
        let mut spent = bucket.get();
        // Spill what is above the brim. Losing this race means that another CPU just did so; a
        // second try covers a winner whose time was stale.
        for _ in 0..2 {
            if self.unspent(spent) <= self.burst {
                break;
            }
            let found = bucket.compare_and_swap(spent, self.minted.wrapping_add_signed(tokens - self.burst));
            if found == spent {
                return self.burst;
            }
            spent = found;
        }
        self.unspent(bucket.add(tokens)).min(self.burst)
    }
}

#[inline(always)]
pub fn refund(bucket: &Word, tokens: i64) {
    bucket.add(-tokens);
}
