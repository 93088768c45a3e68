//! `cargo xtask fuzz`: the fuzz tests, for longer and from another seed.

use std::{process::Command, time::SystemTime};

use anyhow::{Context, Result, ensure};
use sluis_lab::FUZZ_VARIABLE;

use crate::build;

#[derive(clap::Args)]
pub struct Arguments {
    /// For each target
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// To repeat a run
    #[arg(long)]
    seed: Option<u64>,
    /// packets, units, policies or subscribers; all if left out
    target: Option<String>,
}

pub fn run(Arguments { seconds, seed, target }: &Arguments) -> Result<()> {
    let executables = build::with_tests()?;
    let program =
        executables.iter().find(|executable| executable.name == "fuzz").context("cargo built no fuzz tests")?;
    let seed = seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    println!("Fuzzing from --seed {seed}.");
    let status = Command::new(&program.path)
        .env(FUZZ_VARIABLE, format!("{seed} {seconds}"))
        .arg("--nocapture")
        .args(target)
        .status()?;
    ensure!(status.success(), "the input above is a finding; make it a test");
    Ok(())
}
