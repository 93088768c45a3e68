//! Keeps the kernel in line with a policy.

mod attach;
mod backlog;
mod buckets;
mod health;
pub mod keys;
pub mod ledger;
mod placement;
mod queues;
mod record;
mod renewal;
mod spare;
mod switch;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, anyhow, ensure};
use sluis_core::{hash::Seeds, tables::Rule};

use self::{
    attach::WantedHooks,
    ledger::Ledger,
    record::{Placement, Record},
};
use crate::{
    compile::{
        ClassBlock, Index,
        queues::{Qdisc, Site, Sites},
    },
    interface::Interface,
    kernel::{bpffs, datapath::DataPath, hooks::HookKind, interfaces, netlink::Netlink, system::Network},
    policy::{self, Policy, hierarchy::Hierarchy},
    state_dir::{Lock, Saved, StateDir},
};

pub struct Engine {
    state_dir: StateDir,
    pins: PathBuf,
    netlink: Netlink,
    tc_kind: HookKind,
    has_fq: OnceLock<bool>,
    record: Record,
    running: Option<Running>,
    spare: Option<spare::Spare>,
    pub ledger: Ledger,
    /// The devices whose qdisc is no longer as `running` has it.
    damaged_qdiscs: BTreeSet<u32>,
}

/// A policy in the kernel.
pub struct Running {
    pub policy: Arc<Policy>,
    pub interfaces: Vec<Interface>,
    pub hooks: WantedHooks,
    pub sites: Sites,
    index: Arc<Index>,
    /// By device index.
    qdiscs: BTreeMap<u32, Qdisc>,
    /// One for each of the policy's entries.
    pub rules: Vec<Rule>,
    pub hierarchy: Hierarchy,
    blocks: Vec<ClassBlock>,
    /// For each subscriber, the index of its account.
    pub accounts: Arc<[u32]>,
    pub datapath: DataPath,
    /// What could not be set up, by interface index.
    pub faults: BTreeMap<u32, String>,
    strictness: Strictness,
}

/// What becomes of a change when one interface cannot be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strictness {
    /// It fails, unless that interface was at fault before. For a change that someone asked for.
    Strict,
    /// The other interfaces go ahead.
    Lenient,
}

impl Running {
    fn placements(&self) -> BTreeMap<String, Placement> {
        self.policy.entries().map(policy::Rule::key).zip(self.rules.iter().map(Placement::of)).collect()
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
            check_pins(&pins).map_err(|error| {
                anyhow!("cannot adopt {}: {error:#}; use the sluis that made it, or `sluis off`", pins.display())
            })?;
            log::info!("adopting the limits that the last daemon left");
            return Ok(Self {
                ledger: Ledger::new(DataPath::pinned_account_pages(&pins)?),
                ..Self::new(state_dir, record)?
            });
        }
        Self::remove_all(state_dir, lock)?;
        let engine = Self::new(state_dir, Record::new(network)?)?;
        bpffs::mount(&pins)?;
        bpffs::set_format(&pins, Record::FORMAT)?;
        Ok(engine)
    }

    fn new(state_dir: &StateDir, record: Record) -> Result<Self> {
        let netlink = Netlink::connect().context("cannot open a netlink socket")?;
        Ok(Self {
            state_dir: state_dir.clone(),
            pins: state_dir.pins(),
            netlink,
            tc_kind: HookKind::for_tc(),
            has_fq: OnceLock::new(),
            record,
            running: None,
            spare: None,
            ledger: Ledger::default(),
            damaged_qdiscs: BTreeSet::new(),
        })
    }

    /// Takes everything of this instance out of the kernel. Tells whether there was anything.
    pub fn remove_all(state_dir: &StateDir, _lock: &Lock) -> Result<bool> {
        let had_pins = bpffs::is_mounted(&state_dir.pins());
        match state_dir.load::<Record>() {
            Ok(Some(record)) if record.network == Network::current()? => {
                let mut engine = Self::new(state_dir, record)?;
                engine.release_hooks(|_| false)?;
                engine.release_queues(&BTreeMap::new())?;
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

    pub fn extend_lease(&mut self, ends_ns: u64) -> Result<()> {
        self.running.as_mut().map_or(Ok(()), |running| running.datapath.extend_lease(ends_ns))
    }

    pub fn seeds(&self) -> Seeds {
        self.record.seeds
    }

    pub fn interfaces(&self) -> Result<Vec<Interface>> {
        interfaces::list(&self.netlink).context("cannot list the interfaces")
    }

    /// The packets that the qdisc of `site` has dropped by itself.
    pub fn qdisc_drops(&self, site: Site) -> Result<u64> {
        Ok(self.root(site.device_index, site.backend).statistics()?.map_or(0, |statistics| statistics.drops.into()))
    }

    /// Notes the error as a fault of the interface, or else returns it.
    fn excuse(&self, next: &mut Running, ifindex: u32, error: anyhow::Error) -> Result<()> {
        let was_at_fault = self.running.as_ref().is_some_and(|running| running.faults.contains_key(&ifindex));
        let has_gone = || Ok::<_, anyhow::Error>(self.interfaces()?.iter().all(|other| other.index != ifindex));
        let is_interface = next.interfaces.iter().any(|interface| interface.index == ifindex);
        if !(is_interface && (next.strictness == Strictness::Lenient || was_at_fault || has_gone()?)) {
            return Err(error);
        }
        next.faults.entry(ifindex).or_insert(format!("{error:#}"));
        Ok(())
    }

    fn save(&self) -> Result<()> {
        self.state_dir.save(&self.record)
    }
}

fn check_pins(pins: &Path) -> Result<()> {
    let format = bpffs::format(pins).context("it states no format")?;
    ensure!(format == Record::FORMAT, "it has format {format}, and this sluis reads format {}", Record::FORMAT);
    DataPath::check_pins(pins)
}
