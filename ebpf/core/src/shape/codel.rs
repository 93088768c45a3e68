//! The control law of CoDel (RFC 8289), for one flow, applied as packets join the queue.

use crate::maps::shaper::Codel;

/// About a round trip, so that a sender can react before the next signal.
const INTERVAL_NS: u64 = 100_000_000;

impl Codel {
    #[inline(always)]
    pub(super) fn reset(&self) {
        self.next_signal_ns.set(0);
        self.count.set(0);
    }

    #[inline(always)]
    pub(super) fn last_signal_ns(&self) -> u64 {
        self.last_signal_ns.get()
    }

    /// Whether to drop or mark this packet. A signal that is due waits until `may_signal`.
    #[inline(always)]
    pub(super) fn signals(&self, wait_ns: u64, target_ns: u64, may_signal: bool, now_ns: u64) -> bool {
        if wait_ns <= target_ns {
            self.next_signal_ns.set(0);
            return false;
        }
        let next_signal_ns = self.next_signal_ns.get();
        if next_signal_ns == 0 {
            // Go on near the pace that last controlled the queue, if that was not long ago.
            let is_recent = now_ns.saturating_sub(self.last_signal_ns.get()) < 16 * INTERVAL_NS;
            let count = if is_recent { self.count.get() * 3 / 4 } else { 0 };
            self.count.set(count);
            self.next_signal_ns.set(now_ns + target_ns + gap_ns(count));
            return false;
        }
        if now_ns < next_signal_ns || !may_signal {
            return false;
        }
        // RFC 8289 adds 1, and takes seconds to undo a slow start. Near the target this is the same.
        let count = (self.count.get() + wait_ns / target_ns.max(1)).min(u16::MAX.into());
        self.count.set(count);
        self.last_signal_ns.set(now_ns);
        self.next_signal_ns.set(now_ns + gap_ns(count));
        true
    }
}

#[inline(always)]
fn gap_ns(count: u64) -> u64 {
    16 * INTERVAL_NS / square_root(256 * count).max(16)
}

/// For values under 2^24. The standard one can panic, as far as the verifier can tell.
#[inline(always)]
fn square_root(value: u64) -> u64 {
    (0..10).fold(256, |root: u64, _| (root + value / root.max(1)) / 2)
}
