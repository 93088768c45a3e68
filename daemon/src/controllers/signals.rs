//! The host's CPU use, load average and pressure, from `/proc`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use anyhow::{Context, Result};

use super::adaptive::Reading;
use crate::policy::{controls::Signal, names};

/// The kernel updates the load average this often, and forgets it over a minute.
const LOAD_PERIOD_NS: u64 = 4_900_000_000;
const LOAD_MEMORY_NS: f64 = 60e9;

#[derive(Clone, Copy)]
struct Sample {
    /// The load average, or the time that was spent busy or stalled.
    amount: f64,
    /// All time, in the same unit.
    elapsed: f64,
    taken_ns: u64,
}

#[derive(Default)]
pub struct Signals(BTreeMap<Signal, Sample>);

pub fn check(signal: Signal) -> Result<()> {
    sample(signal, 0).map(drop)
}

impl Signals {
    /// Those of `wanted` that have a new reading.
    pub fn read(&mut self, wanted: BTreeSet<Signal>, now_ns: u64) -> Result<BTreeMap<Signal, Reading>> {
        self.0.retain(|signal, _| wanted.contains(signal));
        let mut readings = BTreeMap::new();
        for signal in wanted {
            if signal == Signal::Load && self.0.get(&signal).is_some_and(|last| now_ns < last.taken_ns + LOAD_PERIOD_NS)
            {
                continue;
            }
            let new = sample(signal, now_ns)?;
            let Some(old) = self.0.insert(signal, new) else { continue };
            let growth = new.amount - old.amount;
            let (level, heading) = match signal {
                Signal::Load => (
                    new.amount,
                    old.amount + growth / (1.0 - (-((now_ns - old.taken_ns) as f64) / LOAD_MEMORY_NS).exp()),
                ),
                _ => [100.0 * growth / (new.elapsed - old.elapsed).max(1.0); 2].into(),
            };
            readings.insert(signal, Reading { level, heading });
        }
        Ok(readings)
    }
}

fn sample(signal: Signal, taken_ns: u64) -> Result<Sample> {
    let path = match signal {
        Signal::Cpu => "/proc/stat",
        Signal::Load => "/proc/loadavg",
        Signal::CpuPressure => "/proc/pressure/cpu",
        Signal::MemoryPressure => "/proc/pressure/memory",
        Signal::IoPressure => "/proc/pressure/io",
    };
    let trouble = || format!("cannot follow {}: this kernel gives no {path}", names::of(names::SIGNALS, signal));
    let text = fs::read_to_string(path).with_context(trouble)?;
    let numbers: Vec<f64> =
        text.lines().next().unwrap_or("").split([' ', '=']).filter_map(|word| word.parse().ok()).collect();
    let (amount, elapsed) = match (signal, &numbers[..]) {
        (Signal::Cpu, [user, nice, system, idle, io_wait, irq, soft_irq, steal, ..]) => {
            let busy = user + nice + system + irq + soft_irq + steal;
            Some((busy, busy + idle + io_wait))
        }
        (Signal::Cpu, _) | (_, []) => None,
        (Signal::Load, [last_minute, ..]) => Some((*last_minute, 0.0)),
        (_, [.., stalled_us]) => Some((*stalled_us, taken_ns as f64 / 1e3)),
    }
    .with_context(trouble)?;
    Ok(Sample { amount, elapsed, taken_ns })
}
