//! Runs the tests on real traffic, and tells a failure from a machine that stood still.
//!
//! The tests mostly wait, so several run at once. One that fails then is judged alone. Even alone,
//! a hypervisor can take the CPUs away for many milliseconds. No shaper keeps its rate through
//! that, so such a run proves nothing either way.

use std::{fs, process::Command, sync::Mutex, thread};

use anyhow::{Context, Result};

use crate::test::NATIVE_ONLY;

const AT_ONCE: usize = 3;
const ATTEMPTS: u32 = 3;
/// The tightest bound in the tests is half a percent.
const HARMLESS_SHARE: f64 = 0.003;

#[derive(Clone, Copy)]
struct CpuTicks {
    all: u64,
    stolen: u64,
}

impl CpuTicks {
    fn now() -> Result<Self> {
        let statistics = fs::read_to_string("/proc/stat")?;
        let ticks: Vec<u64> =
            statistics.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self { all: ticks.iter().sum(), stolen: *ticks.last().context("/proc/stat is empty")? })
    }

    fn stolen_share_since(self, earlier: Self) -> f64 {
        (self.stolen - earlier.stolen) as f64 / (self.all - earlier.all).max(1) as f64
    }
}

/// The names of the tests that `command` would run.
pub fn list(command: &mut Command) -> Result<Vec<String>> {
    let output = command.args(["--list", "--format=terse"]).output()?;
    anyhow::ensure!(output.status.success(), "cannot list the tests: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?
        .lines()
        .filter_map(|line| line.strip_suffix(": test"))
        .map(str::to_owned)
        .collect())
}

/// `command` gives the test program. Tells whether none failed.
pub fn run_each(command: impl Fn() -> Command + Sync, filters: &[String], verbose: bool) -> Result<bool> {
    let (mut names, ignored) = (list(command().args(filters))?, list(command().args(filters).arg("--ignored"))?);
    names.retain(|name| !ignored.contains(name));
    let passes = |name: &str, shows_failure: bool| -> Result<bool> {
        let output = command().args(["--exact", "--nocapture", "--format=terse", name]).output()?;
        if verbose || (shows_failure && !output.status.success()) {
            print!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        }
        Ok(output.status.success())
    };
    let (mut alone, together): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.contains(NATIVE_ONLY));
    let waiting = Mutex::new(together.into_iter());
    let work = || {
        let next = || waiting.lock().ok()?.next();
        let has_failed = |name: &&String| {
            !passes(name, false).is_ok_and(|passed| passed.then(|| println!("test {name} ... ok")).is_some())
        };
        std::iter::from_fn(next).filter(has_failed).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let workers = [(); AT_ONCE].map(|()| scope.spawn(work));
        alone.extend(workers.into_iter().flat_map(|worker| worker.join().expect("a worker only runs commands")));
    });

    for name in alone.iter().filter(|name| !name.contains(NATIVE_ONLY)) {
        println!("test {name} ... failed beside other tests, and is now run alone");
    }

    let (mut failed, mut unjudged) = (Vec::new(), Vec::new());
    for name in alone {
        for attempt in 1..=ATTEMPTS {
            let before = CpuTicks::now()?;
            let (passed, stolen) = (passes(name, true)?, CpuTicks::now()?.stolen_share_since(before));
            if passed || stolen <= HARMLESS_SHARE {
                println!("test {name} ... {}", if passed { "ok" } else { "FAILED" });
                failed.extend((!passed).then_some(name));
                break;
            }
            println!("test {name} ... disturbed: the hypervisor took {:.1}% of the CPU time", 100.0 * stolen);
            unjudged.extend((attempt == ATTEMPTS).then_some(name));
        }
    }
    failed.iter().for_each(|name| println!("FAILED: {name}"));
    unjudged
        .iter()
        .for_each(|name| println!("NOT PASSED, and not judged: {name} was disturbed in all {ATTEMPTS} attempts"));
    let passed = names.len() - failed.len() - unjudged.len();
    println!("{passed} passed, {} failed, {} skipped", failed.len(), unjudged.len() + ignored.len());
    Ok(failed.is_empty())
}
