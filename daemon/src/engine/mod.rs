//! Keeps the kernel in line with a policy.

mod attach;
mod buckets;
mod placement;
mod record;
mod switch;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
pub use attach::require_interface;
use sluis_core::tables::Rule;

use self::{
    attach::WantedHooks,
    record::{Placement, Record},
};
use crate::{
    interface::Interface,
    kernel::{bpffs, datapath::DataPath, hooks::HookKind, interfaces, netlink::Netlink, system::Network},
    policy::Policy,
    state_dir::{Lock, StateDir},
};

pub struct Engine {
    state_dir: StateDir,
    pins: PathBuf,
    netlink: Netlink,
    tc_kind: HookKind,
    record: Record,
    running: Option<Running>,
}

/// A policy in the kernel.
pub struct Running {
    pub policy: Arc<Policy>,
    pub interfaces: Vec<Interface>,
    pub hooks: WantedHooks,
    /// In the policy's order.
    pub rules: Vec<Rule>,
    pub datapath: DataPath,
}

impl Running {
    fn placements(&self) -> BTreeMap<String, Placement> {
        self.policy.rules.iter().map(|rule| rule.name.clone()).zip(self.rules.iter().map(Placement::of)).collect()
    }
}

impl Engine {
    /// Adopts what an earlier daemon left in force, if anything.
    pub fn open(state_dir: &StateDir, lock: &Lock) -> Result<Self> {
        let (network, pins) = (Network::current()?, state_dir.pins());
        if let Some(record) = state_dir.load::<Record>()?.filter(|_| bpffs::is_mounted(&pins)) {
            ensure!(
                record.network == network,
                "{} holds the limits of another network namespace; give another --state-dir, or run `sluis off`",
                state_dir.path().display()
            );
            return Self::new(state_dir, record);
        }
        Self::remove_all(state_dir, lock)?;
        let engine = Self::new(state_dir, Record::new(network)?)?;
        bpffs::mount(&pins)?;
        Ok(engine)
    }

    fn new(state_dir: &StateDir, record: Record) -> Result<Self> {
        let netlink = Netlink::connect().context("cannot open a netlink socket")?;
        Ok(Self {
            state_dir: state_dir.clone(),
            pins: state_dir.pins(),
            netlink,
            tc_kind: HookKind::for_tc(),
            record,
            running: None,
        })
    }

    /// Takes everything of this instance out of the kernel. Tells whether there was anything.
    pub fn remove_all(state_dir: &StateDir, _lock: &Lock) -> Result<bool> {
        let had_pins = bpffs::is_mounted(&state_dir.pins());
        match state_dir.load::<Record>() {
            Ok(Some(record)) if record.network == Network::current()? => {
                Self::new(state_dir, record)?.release_hooks(|_| false)?
            }
            // Links go with their pins. Filters and qdiscs can only be reached from their own namespace.
            Ok(_) => {}
            Err(error) => log::warn!("{error:#}; removing the pins, but qdiscs and filters may remain"),
        }
        bpffs::remove(&state_dir.pins())?;
        state_dir.remove::<Record>()?;
        Ok(had_pins)
    }

    /// Whether any program of this instance may be attached.
    pub fn holds_hooks(&self) -> bool {
        !self.record.hooks.is_empty()
    }

    pub fn running(&self) -> Result<&Running> {
        self.running.as_ref().context("no policy is in force yet")
    }

    pub fn interfaces(&self) -> Result<Vec<Interface>> {
        interfaces::list(&self.netlink).context("cannot list the interfaces")
    }

    fn save(&self) -> Result<()> {
        self.state_dir.save(&self.record)
    }
}
