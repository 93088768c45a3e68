//! `cargo xtask`: the demo, the tests and the benchmarks, each with all its own set-up.

mod bench;
mod build;
mod demo;
mod root;
mod steal;
mod test;
mod tools;
mod unpack;
mod vm;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Send real traffic through the real daemon on a veth pair, and show what arrives
    Demo,
    /// Run the tests
    Test(test::Arguments),
    /// Measure sluis beside its peers
    Bench(bench::Arguments),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => root::in_lab(build::Profile::Dev, &[tools::IP, tools::IPERF3, tools::PING], demo::run),
        Task::Test(arguments) => test::run(&arguments),
        Task::Bench(arguments) => bench::run(&arguments),
    }
}
