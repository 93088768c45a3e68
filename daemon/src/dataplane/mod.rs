//! Keeps the kernel in line with a policy: its programs, tables, hooks, qdiscs and accounts.
//!
//! Start at [`transaction`], which every change goes through.

pub mod accounts;
mod attach;
mod backlog;
mod buckets;
mod health;
mod id_allocation;
pub mod keys;
mod lifecycle;
mod locations;
mod precedence;
mod qdiscs;
mod recovery;
mod renewal;
mod shortfalls;
mod slowdown;
mod transaction;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Instant,
};

use anyhow::{Context, Result};
use sluis_core::{hash::Seeds, maps::rule::Rule};

use self::{accounts::Accounts, attach::Attachments};
use crate::{
    compile::{
        HtbClassRange, Indexes,
        queues::{Qdisc, QdiscLocations},
    },
    interface::{Backend, Interface},
    policy::{Policy, hierarchy::Hierarchy},
    store::{Store, clocks::Clocks, journal::Journal},
    sys::{
        detour::Pair,
        dispatch::Dispatcher,
        hooks::HookKind,
        interfaces,
        netlink::Netlink,
        programs::{ProgramKind, Programs},
        state_maps::StateMaps,
    },
};

pub struct DataPlane {
    store: Store,
    pins: PathBuf,
    netlink: Netlink,
    tc_kind: HookKind,
    has_fq: OnceLock<bool>,
    journal: Journal,
    /// As the store has it.
    saved_journal: Option<Journal>,
    /// Those that run in the kernel.
    clocks: Clocks,
    programs: Option<Programs>,
    dispatchers: BTreeMap<ProgramKind, Dispatcher>,
    running: Option<Running>,
    snapshot: Option<Arc<Snapshot>>,
    pub accounts: Accounts,
    /// As of the last [`DataPlane::refresh_interfaces`].
    interfaces: Arc<[Interface]>,
    detour_pairs: BTreeMap<Backend, Pair>,
    /// Whether the next transaction may take the hooks and devices to be as the last one left them.
    trusts_kernel: bool,
    /// Whether the last transaction was this daemon's, and removed all that the policy before it needed.
    is_tidy: bool,
    /// The devices whose qdisc is no longer as `running` has it.
    damaged_qdiscs: BTreeSet<u32>,
    installed: qdiscs::Installed,
    /// As of the last look.
    bridges_call_netfilter: bool,
    precedence: precedence::ForeignPrograms,
    /// Their count, and when it last grew.
    failed_lookups: Option<(u64, Instant)>,
}

/// A policy in the kernel.
struct Running {
    policy: Arc<Policy>,
    interfaces: Arc<[Interface]>,
    hooks: Attachments,
    locations: QdiscLocations,
    indexes: Indexes,
    /// By device index.
    qdiscs: BTreeMap<u32, Qdisc>,
    slowdown: Option<slowdown::Slowdown>,
    /// One for each of the policy's entries.
    rules: Vec<Rule>,
    hierarchy: Hierarchy,
    htb_ranges: Vec<HtbClassRange>,
    /// For each subscriber, the index of its account.
    account_indexes: Arc<[u32]>,
    maps: Arc<StateMaps>,
    /// What could not be set up, by the index of the device.
    faults: BTreeMap<u32, String>,
    strictness: Strictness,
}

/// What a reader needs of the policy in force. It never changes, so reading needs no lock and waits for no change.
pub struct Snapshot {
    pub policy: Arc<Policy>,
    pub interfaces: Arc<[Interface]>,
    pub hooks: Attachments,
    pub locations: QdiscLocations,
    /// One for each of the policy's entries.
    pub rules: Vec<Rule>,
    /// For each subscriber, the index of its account.
    pub account_indexes: Arc<[u32]>,
    pub accounts: Accounts,
    pub maps: Arc<StateMaps>,
    pub seeds: Seeds,
    /// Whether an interface could not be set up, or the policy before could not be tidied away.
    pub is_unfinished: bool,
}

/// What becomes of a change when one interface cannot be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strictness {
    /// It fails, unless that interface was at fault before. For a change that someone asked for.
    Strict,
    /// The other interfaces go ahead.
    Lenient,
}

impl DataPlane {
    fn new(store: &Store, journal: Journal, accounts: Accounts) -> Result<Self> {
        let netlink = Netlink::connect().context("cannot open a netlink socket")?;
        Ok(Self {
            store: store.clone(),
            pins: store.state_dir.pins(),
            netlink,
            tc_kind: HookKind::for_tc(),
            has_fq: OnceLock::new(),
            journal,
            saved_journal: None,
            clocks: Clocks::new(),
            programs: None,
            dispatchers: BTreeMap::new(),
            running: None,
            snapshot: None,
            accounts,
            interfaces: Arc::default(),
            detour_pairs: BTreeMap::new(),
            trusts_kernel: false,
            is_tidy: false,
            damaged_qdiscs: BTreeSet::new(),
            installed: qdiscs::Installed::default(),
            bridges_call_netfilter: interfaces::bridges_call_netfilter(),
            precedence: precedence::ForeignPrograms::default(),
            failed_lookups: None,
        })
    }

    pub fn snapshot(&self) -> Result<&Arc<Snapshot>> {
        self.snapshot.as_ref().context("no policy is in force yet")
    }

    /// Makes the next change start from the interfaces, hooks and devices as the kernel has them now. An
    /// override or a controller's change does without this, and so asks the kernel nothing about them.
    pub fn refresh_interfaces(&mut self) -> Result<()> {
        self.interfaces = self.list_interfaces()?.into();
        self.detour_pairs.clear();
        self.trusts_kernel = false;
        Ok(())
    }

    pub fn interfaces(&self) -> &[Interface] {
        &self.interfaces
    }

    pub fn set_lease_end(&mut self, ends_ns: u64) -> Result<()> {
        self.programs().map(|programs| programs.set_lease_end(ends_ns))
    }

    fn running(&self) -> Result<&Running> {
        self.running.as_ref().context("no policy is in force yet")
    }

    fn programs(&mut self) -> Result<&mut Programs> {
        self.programs.as_mut().context("no policy is in force yet")
    }

    fn list_interfaces(&self) -> Result<Vec<Interface>> {
        interfaces::list(&self.netlink).context("cannot list the interfaces")
    }

    /// Notes the error as a fault of the interface, or else returns it.
    fn note_fault_or_fail(&self, next: &mut Running, ifindex: u32, error: anyhow::Error) -> Result<()> {
        let was_at_fault = self.running.as_ref().is_some_and(|running| running.faults.contains_key(&ifindex));
        let has_gone = || Ok::<_, anyhow::Error>(self.list_interfaces()?.iter().all(|other| other.index != ifindex));
        let is_interface = next.interfaces.iter().any(|interface| interface.index == ifindex);
        if !(next.strictness == Strictness::Lenient || was_at_fault || (is_interface && has_gone()?)) {
            return Err(error);
        }
        next.faults.entry(ifindex).or_insert(format!("{error:#}"));
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        if !self.trusts_kernel || self.saved_journal.as_ref() != Some(&self.journal) {
            self.journal.save(&self.store)?;
            self.saved_journal = Some(self.journal.clone());
        }
        Ok(())
    }
}
