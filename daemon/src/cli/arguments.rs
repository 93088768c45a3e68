//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};

/// A packet policer and shaper for Linux, on eBPF. With no command, shows the status.
#[derive(Parser)]
#[command(name = "sluis", version)]
pub struct Arguments {
    /// Holds the control socket and the pins; each instance has its own
    #[arg(long, global = true, value_name = "DIR", env = "SLUIS_STATE_DIR", default_value = "/run/sluis")]
    pub state_dir: PathBuf,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Enforce a policy, in the foreground
    Run {
        /// A TOML file, or a folder of them
        policy: PathBuf,
    },
    /// Limit a whole interface, with no policy file
    Limit(LimitArguments),
    /// Validate a policy and show each rule's CIR, Bc and Tc (needs no root)
    Check {
        /// A TOML file, or a folder of them
        policy: PathBuf,
    },
    /// Show the rules in force, with their rates and counters
    Status,
    /// Stop the daemon, if one runs, and remove every limit
    Off,
    /// The daemon that `limit` starts
    #[command(hide = true)]
    Background,
}

#[derive(Args)]
#[command(group(ArgGroup::new("rate").required(true).multiple(true)))]
pub struct LimitArguments {
    /// A name such as eth0, or a glob
    pub interface: String,
    /// What the interface may receive, such as 100mbit
    #[arg(long, group = "rate", value_name = "RATE")]
    pub ingress: Option<String>,
    /// What the interface may send
    #[arg(long, group = "rate", value_name = "RATE")]
    pub egress: Option<String>,
    /// Delay what is over the rate instead of dropping it
    #[arg(long)]
    pub shape: bool,
}
