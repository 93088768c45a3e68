//! Turns samples of the host's CPU use, load average and pressure into readings.

use std::collections::{BTreeMap, BTreeSet};

use super::{adaptive::Reading, samples::HostSample};
use crate::policy::controls::Signal;

/// The kernel updates the load average this often, and forgets it over a minute.
const LOAD_PERIOD_NS: u64 = 4_900_000_000;
const LOAD_MEMORY_NS: f64 = 60e9;

/// The last sample of each.
#[derive(Default)]
pub struct Signals(BTreeMap<Signal, HostSample>);

impl Signals {
    /// Those of `followed` that can have moved since their last sample. It forgets all others.
    pub fn due(&mut self, mut followed: BTreeSet<Signal>, now_ns: u64) -> BTreeSet<Signal> {
        self.0.retain(|signal, _| followed.contains(signal));
        if self.0.get(&Signal::Load).is_some_and(|last| now_ns < last.taken_ns + LOAD_PERIOD_NS) {
            followed.remove(&Signal::Load);
        }
        followed
    }

    /// A signal's first sample gives no reading.
    pub fn note(&mut self, samples: BTreeMap<Signal, HostSample>) -> BTreeMap<Signal, Reading> {
        let mut readings = BTreeMap::new();
        for (signal, new) in samples {
            let Some(old) = self.0.insert(signal, new) else { continue };
            let growth = new.amount - old.amount;
            let reading = if signal == Signal::Load {
                let forgotten = 1.0 - (-((new.taken_ns - old.taken_ns) as f64) / LOAD_MEMORY_NS).exp();
                Reading { level: new.amount, heading: old.amount + growth / forgotten }
            } else {
                let percent = 100.0 * growth / (new.elapsed - old.elapsed).max(1.0);
                Reading { level: percent, heading: percent }
            };
            readings.insert(signal, reading);
        }
        readings
    }
}
