//! `cargo xtask bench`: sluis beside its peers, in one run on one machine.

mod changes;
mod cluster;
mod contender;
mod control;
mod cost;
mod cpus;
mod memory;
mod plot;
mod qdiscs;
mod saving;
mod shaping;
mod spread;
mod subscribers;
pub mod table;
mod tcp;
mod test_run;

use std::{env, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    build::{self, Profile},
    root, tools,
    vm::{Clock, Kernel, Machine},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// All of them if none is named
    sections: Vec<Section>,
    /// Of `cost`, only the cases with this in their title
    #[arg(long, default_value = "")]
    only: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Section {
    /// The time for each packet, beside nftables, hashlimit, HTB and TBF
    Cost,
    /// Two CPUs against one
    Cpus,
    /// Memory, and the idle daemon
    Memory,
    /// How long a change takes to be in force
    Control,
    /// Small changes beside a million subscribers or a thousand interfaces, and many blocks at once
    Changes,
    /// Setting qdiscs up, changing and removing them; fq on Linux 6.12 in QEMU
    Qdiscs,
    /// Time and memory for 100,000 and 1,000,000 subscribers
    Subscribers,
    /// What saving the counters of a million subscribers costs
    Saving,
    /// The load on Redis and the settling time, for up to 500 simulated nodes
    Cluster,
    /// The share of CIR that policed BBR gets, with the tail of many runs
    Tcp,
    /// Rate, fairness and delay beside cake, HTB with fq_codel, and TBF; on Linux 6.12 in QEMU
    Shaping,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let sections = if arguments.sections.is_empty() { Section::value_variants() } else { &arguments.sections };
    if root::is_in_lab() {
        return sections.iter().try_for_each(|section| section.measure(&arguments.only));
    }
    let (this, sluis) = (env::current_exe()?, build::sluis(Profile::Release)?);
    tools::install_missing(&[tools::IP, tools::IPERF3, tools::PING, tools::NFT, tools::IPTABLES, tools::ETHTOOL])?;
    tools::provide_redis()?;
    std::fs::create_dir_all(results_folder())?;
    for &section in sections {
        let name = section.to_possible_value().context("the section has no name")?;
        let words = ["bench", name.get_name(), "--only", &arguments.only];
        match section {
            // Minimal kernels have neither the peers nor netem.
            Section::Shaping => Machine::prepare(Kernel::Linux6_12)?.run(&this, &words, &[], &sluis, Clock::Counted)?,
            _ => ensure!(root::isolated(&this, &sluis).args(words).status()?.success(), "{} failed", name.get_name()),
        }
        // Its part on fq needs two CPUs: one sends while the other sets the qdiscs up.
        if section == Section::Qdiscs {
            Machine::prepare(Kernel::Linux6_12)?.run(&this, &words, &[], &sluis, Clock::Real)?;
        }
    }
    Ok(())
}

fn results_folder() -> PathBuf {
    build::repository().join("target/bench")
}

impl Section {
    fn measure(self, only: &str) -> Result<()> {
        match self {
            Self::Cost => cost::run(&results_folder(), only)?,
            Self::Cpus => cpus::run(),
            Self::Memory => memory::run(),
            Self::Control => control::run(),
            Self::Changes => changes::run(),
            Self::Qdiscs => qdiscs::run(),
            Self::Subscribers => subscribers::run(),
            Self::Saving => saving::run(),
            Self::Cluster => cluster::run(),
            Self::Tcp => tcp::run(),
            Self::Shaping => shaping::run(),
        }
        Ok(())
    }
}
