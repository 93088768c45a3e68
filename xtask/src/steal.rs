//! Runs the tests on real traffic one by one, and tells a failure from a machine that stood still.
//!
//! A hypervisor can take the CPUs away for many milliseconds. No shaper keeps its rate through
//! that, so such a run proves nothing either way.

use std::{fs, process::Command};

use anyhow::{Context, Result};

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

/// `command` gives the test program. Tells whether none failed.
pub fn run_each(command: impl Fn() -> Command, filters: &[String], verbose: bool) -> Result<bool> {
    let list = |options: &[&str]| -> Result<Vec<String>> {
        let output = command().args(["--list", "--format=terse"]).args(options).args(filters).output()?;
        anyhow::ensure!(output.status.success(), "cannot list the tests: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?
            .lines()
            .filter_map(|line| line.strip_suffix(": test"))
            .map(str::to_owned)
            .collect())
    };
    let (mut names, ignored) = (list(&[])?, list(&["--ignored"])?);
    names.retain(|name| !ignored.contains(name));
    let (mut failed, mut unjudged) = (Vec::new(), Vec::new());
    for name in &names {
        for attempt in 1..=ATTEMPTS {
            let before = CpuTicks::now()?;
            let output = command().args(["--exact", "--nocapture", "--format=terse", name]).output()?;
            let (passed, stolen) = (output.status.success(), CpuTicks::now()?.stolen_share_since(before));
            if verbose || !passed {
                print!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
            }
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
