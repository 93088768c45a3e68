//! A laboratory for the tests, the demo and the benchmarks: network namespaces, the daemon in one
//! of them, and traffic. It never touches the machine's own interfaces.
//!
//! Everything here panics on failure, and cleans up when it is dropped.

pub mod blast;
pub mod captures;
pub mod daemon;
pub mod disk;
pub mod frames;
pub mod load;
pub mod namespace;
pub mod process;
pub mod raw;
pub mod redis;
pub mod tcp;
pub mod terminal;
pub mod topology;
pub mod udp;

use std::{
    env, thread,
    time::{Duration, Instant},
};

pub const MBIT: u64 = 1_000_000;

/// Set in the virtual machine, whose emulated CPU cannot carry more than about 50 Mbit/s.
pub const EMULATED_VARIABLE: &str = "SLUIS_LAB_EMULATED";

pub fn is_emulated() -> bool {
    env::var_os(EMULATED_VARIABLE).is_some()
}

/// Set in the virtual machine too, unless all was asked for.
pub const ABRIDGED_VARIABLE: &str = "SLUIS_LAB_ABRIDGED";

/// The fuzzer's corpus: a folder that has the name of the target.
pub const CORPUS_VARIABLE: &str = "SLUIS_LAB_CORPUS";

/// All of `cases`. In an abridged run every other one, from the first or the second as `turn` is even or odd.
pub fn sampled<T>(cases: impl IntoIterator<Item = T>, turn: usize) -> impl Iterator<Item = T> {
    let is_abridged = env::var_os(ABRIDGED_VARIABLE).is_some();
    cases.into_iter().zip(turn..).filter(move |(_, position)| !is_abridged || position % 2 == 0).map(|(case, _)| case)
}

const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `condition` holds, and returns how long that took.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    loop {
        // A condition that blocks for long has hung too, even if it then holds.
        let (holds, waited) = (condition(), start.elapsed());
        assert!(waited < PATIENCE, "gave up waiting until {what}");
        if holds {
            return waited;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_within(what: &str, measured: f64, expected: f64, tolerance: f64) {
    let error = measured / expected - 1.0;
    println!("{what}: {:+.2}%", 100.0 * error);
    assert!(error.abs() <= tolerance, "{what}: {measured} is not within {}% of {expected}", 100.0 * tolerance);
}

/// The value that `share` of `values` are at or under.
pub fn percentile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * share).ceil() as usize).saturating_sub(1)]
}
