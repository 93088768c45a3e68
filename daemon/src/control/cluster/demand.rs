//! How much of a rate a node asks for.

use std::collections::VecDeque;

use sluis_core::meter::clock::NS_PER_S;

use crate::{
    control::samples::Load,
    policy::throttle::{Parts, WHOLE},
    units::scale,
};

/// Longer than TCP stays silent after a loss.
const WINDOW_NS: u64 = 500_000_000;
const HEADROOM_PERCENT: u64 = 105;
/// While its demand lies between these shares of its usage, it stays as it is.
const STEADY_PERCENT: [u64; 2] = [102, 108];

#[derive(Clone, Copy, Debug, Default)]
pub struct Throughput {
    /// Since the start.
    pub passed_tokens: u64,
    /// The limit has bitten since the last reading.
    pub is_saturated: bool,
}

#[derive(Debug, Default)]
pub struct Demand {
    /// Oldest first: a time, and the tokens passed by then.
    readings: VecDeque<(u64, u64)>,
    saturated_until_ns: u64,
    share: Parts,
}

impl Demand {
    /// A sender that is being limited hides what it wants, so then it is everything.
    pub fn update(&mut self, usage: Throughput, full_tokens_per_s: u64, now_ns: u64) -> Parts {
        self.readings.push_back((now_ns, usage.passed_tokens));
        while self.readings.get(1).is_some_and(|&(time_ns, _)| time_ns + WINDOW_NS <= now_ns) {
            self.readings.pop_front();
        }
        if usage.is_saturated {
            self.saturated_until_ns = now_ns + WINDOW_NS;
        }
        let (start_ns, start_tokens) = self.readings[0];
        let tokens_per_s =
            scale(usage.passed_tokens.saturating_sub(start_tokens), NS_PER_S, (now_ns - start_ns).max(1));
        let used = scale(tokens_per_s, WHOLE, full_tokens_per_s).min(WHOLE);
        if !(used * STEADY_PERCENT[0] / 100..=used * STEADY_PERCENT[1] / 100).contains(&self.share) {
            self.share = used * HEADROOM_PERCENT / 100;
        }
        if now_ns < self.saturated_until_ns { WHOLE } else { self.share.min(WHOLE) }
    }
}

/// A shaper whose packets wait longer than this on average has a standing queue.
const STANDING_DELAY_NS: u64 = 2_000_000;

/// The last sample of a rate's load.
#[derive(Default)]
pub struct Gauge(Load);

impl Gauge {
    pub fn usage(&mut self, load: Load) -> Throughput {
        let earlier = std::mem::replace(&mut self.0, load);
        let packets = load.packets.saturating_sub(earlier.packets);
        let mean_delay_ns = load.delay_ns.wrapping_sub(earlier.delay_ns) / packets.max(1);
        let has_bitten = load.refusals > earlier.refusals || mean_delay_ns > STANDING_DELAY_NS;
        Throughput { passed_tokens: load.passed_tokens, is_saturated: has_bitten && !load.has_spare_tokens }
    }
}
