//! `cargo xtask test`.

mod background;
mod guests;
mod marks;
mod native;
mod runner;
mod steal;

use std::{
    panic,
    path::Path,
    process::Command,
    thread::{self, ScopedJoinHandle},
    time::Instant,
};

use anyhow::{Result, ensure};
use sluis_lab::daemon::BINARY_VARIABLE;

use crate::{
    build::{self, Executable},
    root, tools,
    unpack::output,
    vm::{Kernel, Machine},
};

const NEEDED: &[tools::Tool] =
    &[tools::IP, tools::IPERF3, tools::NFT, tools::NSENTER, tools::OPENSSL, tools::PING, tools::SETPRIV, tools::TMUX];

#[derive(clap::Args)]
pub struct Arguments {
    /// Run the kernel tests on this stock Debian kernel, in QEMU; several run side by side
    #[arg(long)]
    kernel: Vec<Kernel>,
    /// In QEMU, run every test and every case
    #[arg(long)]
    thorough: bool,
    /// Show what passing tests measured
    #[arg(long)]
    verbose: bool,
    /// Run only the tests with one of these in their name
    filters: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let executables = build::with_tests()?;
    let sluis = build::sluis_among(&executables)?;
    tools::install_missing(NEEDED)?;
    tools::provide_redis()?;
    tools::provide_promtool()?;
    if arguments.kernel.is_empty() {
        return run_on(None, &executables, &sluis, arguments);
    }
    let machines = arguments.kernel.iter().map(|&kernel| Machine::prepare(kernel)).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        all_of(machines.iter().map(|machine| scope.spawn(|| run_on(Some(machine), &executables, &sluis, arguments))))
    })
}

fn run_on(machine: Option<&Machine>, executables: &[Executable], sluis: &Path, arguments: &Arguments) -> Result<()> {
    let (mut failed, mut causes) = (Vec::new(), Vec::new());
    let filters: Vec<_> = arguments.filters.iter().map(String::as_str).collect();
    for Executable { name, path, .. } in executables.iter().filter(|executable| executable.is_test) {
        let needs_kernel = ["datapath", "wire"].contains(&name.as_str());
        if machine.is_some() && !needs_kernel {
            continue;
        }
        let options = filters.iter().copied().chain(arguments.verbose.then_some("--nocapture"));
        println!("== {name}");
        let start = Instant::now();
        let passed = match machine {
            Some(machine) => guests::run(machine, path, name == "wire", sluis, arguments)
                .map_err(|error| causes.push(format!("\n{error:#}")))
                .is_ok(),
            None if name == "wire" => native::run(path, sluis, &filters, arguments.verbose)?,
            None if needs_kernel => {
                // Tests that race must have the CPUs to themselves.
                let _paused = background::pause();
                root::isolated(path, sluis).args(options).arg("--test-threads=1").status()?.success()
            }
            None => Command::new(path).env(BINARY_VARIABLE, sluis).args(options).status()?.success(),
        };
        println!("== {name}: {} in {:.0?}\n", if passed { "passed" } else { "FAILED" }, start.elapsed());
        failed.extend((!passed).then_some(name.as_str()));
    }
    match machine {
        Some(_) => {
            println!(
                "NOT RUN here: the tests named `{}`. `cargo xtask test` runs them.",
                guests::NATIVE_ONLY.join("`, `")
            );
            if !arguments.thorough {
                println!(
                    "NOT RUN here: some tests that run natively or on the other kernel, and half the cases of the longest. --thorough runs them."
                );
            }
        }
        None => println!(
            "NOT RUN here: the ignored tests, which need a stock kernel. `cargo xtask test --kernel 6.12` runs them."
        ),
    }
    ensure!(failed.is_empty(), "tests failed in: {}{}", failed.join(", "), causes.concat());
    Ok(())
}

/// Starts all of `runs`, waits for them, and reports each that failed.
fn all_of<'scope>(runs: impl Iterator<Item = ScopedJoinHandle<'scope, Result<()>>>) -> Result<()> {
    let started: Vec<_> = runs.collect();
    let outcomes = started.into_iter().map(|run| run.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
    let failures: Vec<_> = outcomes.filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// The names of the tests that `program` would run with these options.
fn list(program: &Path, options: &[&str]) -> Result<Vec<String>> {
    let listing = output(Command::new(program).args(options).args(["--list", "--format=terse"]))?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}
