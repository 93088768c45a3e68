//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};

use crate::{
    api::explain::{HookChoice, Question},
    store::state_dir::DEFAULT_STATE_DIR,
};

/// A packet policer and shaper for Linux, on eBPF. With no command, shows the status.
#[derive(Parser)]
#[command(name = "sluis", version)]
pub struct Arguments {
    /// Holds the control socket and the pins; each instance has its own
    #[arg(long, global = true, value_name = "DIR", env = "SLUIS_STATE_DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
    /// Holds what outlives a reboot [default: /var/lib/sluis, or the state folder if one is given]
    #[arg(long, global = true, value_name = "DIR", env = "SLUIS_DATA_DIR")]
    pub data_dir: Option<PathBuf>,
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
        /// Go ahead even if most subscribers would be dropped, or a file is empty
        #[arg(long)]
        force: bool,
    },
    /// Limit a whole interface, with no policy file
    Limit(LimitArguments),
    /// Validate a policy and show each rule's CIR, Bc and Tc (needs no root)
    Check {
        /// A TOML file, or a folder of them
        policy: PathBuf,
    },
    /// Apply a policy, and show what changes
    Apply(ApplyArguments),
    /// Keep a policy that was applied with --confirm
    Confirm,
    /// Show the rules in force, with their rates and counters
    Status {
        /// Show this subscriber instead, by id or address
        subscriber: Option<String>,
    },
    /// Print the counters of every subscriber, as CSV
    Subscribers,
    /// Watch the rules and their heaviest flows
    Top {
        /// Watch this subscriber instead, by id or address
        subscriber: Option<String>,
    },
    /// Show a rule's heaviest keys and their buckets
    Flows {
        /// A rule, or a plan
        rule: String,
        /// For a plan: down, which is the default, or up
        #[arg(long)]
        direction: Option<String>,
        /// How many keys to show
        #[arg(short = 'n', long, default_value_t = 20)]
        count: usize,
    },
    /// Show which rule takes a packet, and why the earlier ones do not
    Explain {
        /// Without it, the policy in force. With it, no root is needed
        policy: Option<PathBuf>,
        #[command(flatten)]
        question: Box<Question>,
    },
    /// Show what a policy would do to a capture (needs no root)
    Replay(ReplayArguments),
    /// Give a rule, a group or a subscriber another rate
    Set {
        /// A name, or a subscriber's id or address
        rule: String,
        /// For a subscriber: down or up; both if left out
        #[arg(long)]
        direction: Option<String>,
        /// Such as 50mbit
        #[arg(long, value_name = "RATE")]
        cir: String,
        #[command(flatten)]
        term: Term,
    },
    /// Switch a rule on
    Enable(RuleOverride),
    /// Switch a rule off
    Disable(RuleOverride),
    /// Drop all that comes from or goes to an address, ahead of every rule
    Block(AddressOverride),
    /// Pass all that comes from or goes to an address, ahead of every rule
    Allow(AddressOverride),
    /// Undo set, enable, disable, block, allow or limit
    #[command(group(ArgGroup::new("which").required(true)))]
    Unset {
        /// A rule, an address, or the interface of a limit
        #[arg(group = "which")]
        target: Option<String>,
        /// Remove every override
        #[arg(long, group = "which")]
        all: bool,
    },
    /// List the keys that are banned for exceeding
    Bans,
    /// Lift a ban
    #[command(group(ArgGroup::new("which").required(true)))]
    Unban {
        /// A key as `sluis bans` lists it, or an address or a prefix
        #[arg(group = "which")]
        key: Option<String>,
        /// Lift every ban
        #[arg(long, group = "which")]
        all: bool,
        /// Only in this rule
        #[arg(long)]
        rule: Option<String>,
    },
    /// Stop keeping a share of the cluster's rates for a node that is gone for good
    Forget { node: String },
    /// Give this node's share back to the cluster for two minutes, ahead of a shutdown
    Leave,
    /// Show what this kernel and these interfaces support, and who else is attached
    Doctor,
    /// Stop the daemon, if one runs, and remove every limit and override; for one interface, use unset
    Off,
    /// Print the JSON Schema of a policy, for editors
    Schema,
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages, for packages
    #[command(hide = true)]
    Man { folder: PathBuf },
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
    #[command(flatten)]
    pub term: Term,
}

#[derive(Args)]
pub struct Term {
    /// End by itself after this long, such as 90s or 2h
    #[arg(long = "for", value_name = "TIME")]
    pub duration: Option<String>,
}

#[derive(Args)]
pub struct RuleOverride {
    pub rule: String,
    #[command(flatten)]
    pub term: Term,
}

#[derive(Args)]
pub struct AddressOverride {
    /// An address or a prefix
    pub address: String,
    #[command(flatten)]
    pub term: Term,
}

#[derive(Args)]
pub struct ApplyArguments {
    /// A TOML file, or a folder of them; without it, the one in force is read again
    pub policy: Option<PathBuf>,
    /// Only show what would change
    #[arg(long)]
    pub dry_run: bool,
    /// Go ahead even if most subscribers would be dropped, or a file is empty
    #[arg(long)]
    pub force: bool,
    /// Roll back after this long, such as 60s, unless `sluis confirm` follows
    #[arg(long, value_name = "TIME", conflicts_with = "dry_run")]
    pub confirm: Option<String>,
}

#[derive(Args)]
pub struct ReplayArguments {
    /// A TOML file, or a folder of them
    pub policy: PathBuf,
    /// A pcap or pcapng file, or - for standard input
    pub capture: PathBuf,
    #[command(flatten)]
    pub hook: HookChoice,
    /// Count a longer TCP or UDP packet as the frames that offloading merged into it
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u32).range(68..=65_535))]
    pub mtu: Option<u32>,
    /// Draw the offered and the passed rate over time
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}
