//! How busy the host is, from `/proc`.

use std::fs;

use anyhow::{Context, Result};

/// The time that all CPUs have spent busy, and all their time, in one unit.
pub fn cpu_time() -> Result<(f64, f64)> {
    first_line("/proc/stat", |numbers| {
        let [user, nice, system, idle, io_wait, irq, soft_irq, steal] = *numbers.first_chunk()?;
        let busy = user + nice + system + irq + soft_irq + steal;
        Some((busy, busy + idle + io_wait))
    })
}

/// Over the last minute.
pub fn load_average() -> Result<f64> {
    first_line("/proc/loadavg", |numbers| numbers.first().copied())
}

/// How long some task has been stalled for `resource`, which is `cpu`, `memory` or `io`.
pub fn stalled_us(resource: &str) -> Result<f64> {
    first_line(&format!("/proc/pressure/{resource}"), |numbers| numbers.last().copied())
}

fn first_line<T>(path: &str, pick: impl Fn(&[f64]) -> Option<T>) -> Result<T> {
    let trouble = || format!("this kernel gives no {path}");
    let text = fs::read_to_string(path).with_context(trouble)?;
    let words = text.lines().next().unwrap_or("").split([' ', '=']);
    pick(&words.filter_map(|word| word.parse().ok()).collect::<Vec<_>>()).with_context(trouble)
}
