//! `cargo xtask`: the demo, the tests and the benchmarks, each with all its own set-up.

mod bench;
mod build;
mod demo;
mod dist;
mod fuzz;
mod root;
mod shellcheck;
mod soak;
mod test;
mod tools;
mod unpack;
mod vm;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Send real traffic through the real daemon on a veth pair, and show what arrives
    Demo {
        #[arg(value_enum, default_value_t)]
        scene: demo::Scene,
    },
    /// Run the tests
    Test(test::Arguments),
    /// Measure sluis beside its peers
    Bench(bench::Arguments),
    /// Build a Debian package and a tarball
    Dist(dist::Arguments),
    /// Fetch QEMU and the kernels now, and not when a test first needs them
    FetchGuests,
    /// Fuzz the data path and the parsers with libFuzzer
    Fuzz(fuzz::Arguments),
    /// Lint the shell scripts
    Shellcheck,
    /// Run traffic through random reloads, kills, interface changes and Redis faults
    Soak(soak::Arguments),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { scene } => {
            (scene == demo::Scene::Cluster).then(tools::provide_redis).transpose()?;
            root::in_lab(build::Profile::Dev, &[tools::IP, tools::IPERF3, tools::PING], || demo::run(scene))
        }
        Task::Dist(arguments) => dist::run(&arguments),
        Task::FetchGuests => {
            vm::Kernel::value_variants().iter().try_for_each(|&kernel| vm::Machine::prepare(kernel).map(drop))
        }
        Task::Fuzz(arguments) => fuzz::run(&arguments),
        Task::Shellcheck => shellcheck::run(),
        Task::Soak(arguments) => {
            tools::provide_redis()?;
            root::in_lab(build::Profile::Dev, &[tools::IP], || soak::run(&arguments))
        }
        Task::Test(arguments) => test::run(&arguments),
        Task::Bench(arguments) => bench::run(&arguments),
    }
}
