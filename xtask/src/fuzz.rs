//! `cargo xtask fuzz`: the targets of `tests/fuzz` under libFuzzer.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use sluis_lab::CORPUS_VARIABLE;

use crate::{
    build::{self, repository},
    tools,
};

const TARGETS: [&str; 6] = ["packets", "units", "policies", "subscribers", "lists", "captures"];

/// SanitizerCoverage, which unlike the sanitizers works on stable Rust.
const RUSTFLAGS: [&str; 6] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
    "-Clto=off",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// For each target
    // libFuzzer takes 0 for no limit.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// All if left out
    #[arg(value_parser = PossibleValuesParser::new(TARGETS))]
    targets: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    tools::install_missing(&[tools::CXX])?;
    let fuzzer = build::fuzzer(&RUSTFLAGS)?;
    let mut failed = Vec::new();
    for target in TARGETS {
        let is_chosen = arguments.targets.is_empty() || arguments.targets.iter().any(|name| name == target);
        if is_chosen && !fuzz(&fuzzer, target, arguments.seconds)? {
            failed.push(target);
        }
    }
    ensure!(failed.is_empty(), "findings in: {}. Keep each input in tests/fuzz/findings/TARGET", failed.join(", "));
    Ok(())
}

/// Tells whether the target held. Its corpus stays, so the next run goes on from there.
fn fuzz(fuzzer: &Path, target: &str, seconds: u32) -> Result<bool> {
    let folder = repository().join("target/fuzz");
    let corpus = folder.join(target);
    let log = folder.join(format!("{target}.log"));
    fs::create_dir_all(&corpus)?;

    let mut command = Command::new(fuzzer);
    command.arg(&corpus).env(CORPUS_VARIABLE, &corpus).stderr(File::create(&log)?);
    command.args([&format!("-max_total_time={seconds}"), "-timeout=10", "-max_len=4096"]);
    command.arg(format!("-artifact_prefix={}-", corpus.display()));
    if !["packets", "captures"].contains(&target) {
        command.arg(format!("-dict={}", repository().join("tests/fuzz/text.dict").display()));
    }
    println!("== {target}, for {seconds} s; the log is {}", log.display());
    let held = command.status()?.success();

    let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
    if held {
        // The coverage at the start and at the end.
        for line in text.lines().filter(|line| line.contains("\tINITED") || line.contains("\tDONE")) {
            println!("{line}");
        }
    } else {
        // All that follows the last line of progress.
        println!("{}", &text[text.rfind("\n#").map_or(0, |newline| newline + 1)..]);
    }
    Ok(held)
}
