//! Taking over what is in the kernel at a start, and taking it out at a stop.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};

use super::{DataPlane, accounts::Accounts, recovery::recover};
use crate::{
    store::{
        Store, UNSAVED_PREFIX,
        clocks::Clocks,
        journal::Journal,
        state_dir::{DATA_DIR_LINK, Lock},
    },
    sys::{
        bpffs,
        netlink::Netlink,
        programs::{self, GenerationId},
        state_maps::{check_pins, has_accounts},
        system::Network,
    },
};

/// What stays pinned after a stop, until it has been saved.
const LASTING_PINS: [&str; 5] = ["ACCOUNTS", "ACCOUNT_IDS", UNSAVED_PREFIX, bpffs::FORMAT_NAME, DATA_DIR_LINK];

impl DataPlane {
    /// Adopts what an earlier daemon left in force, if anything.
    pub fn open(store: &Store, _lock: &Lock) -> Result<Self> {
        let (network, pins) = (Network::current()?, store.state_dir.pins());
        if !bpffs::is_mounted(&pins) {
            Self::release_all(store)?;
            bpffs::mount(&pins)?;
        }
        if !store.state_dir.holds_limits() && bpffs::format(&pins).is_none() {
            bpffs::set_format(&pins, Journal::FORMAT)?;
        }
        check_formats(store).map_err(|error| {
            anyhow!("cannot adopt {}: {error:#}; use the sluis that made it", store.state_dir.path().display())
        })?;
        let (journal, old_clocks) = find_journal(store)?;
        ensure!(
            journal.network == network,
            "{} holds the limits of another network namespace; give another --state-dir, or run `sluis off`",
            store.state_dir.path().display()
        );
        if store.state_dir.holds_limits() {
            log::info!("adopting the limits that the last daemon left");
        }
        store.state_dir.link_data_dir()?;
        let mut dataplane = Self::new(store, journal, Accounts::pinned(store)?)?;
        dataplane.clocks = if old_clocks.is_empty() { store.load_clocks() } else { old_clocks };
        // Our first programs will replace those that can tell how the last change ended.
        store.save_clocks(&Clocks::new(), &dataplane.clocks, GenerationId::default())?;
        dataplane.refresh_interfaces()?;
        Ok(dataplane)
    }

    /// Takes everything of this instance out of the kernel. The limits go in any case, and the
    /// counters only once they are saved. Without `accounts`, it finds them among the pins.
    pub fn remove_all(store: &Store, _lock: &Lock, accounts: Option<Accounts>) -> Result<()> {
        let pins = store.state_dir.pins();
        let released = Self::release_all(store);
        let save = || {
            if has_accounts(&pins) {
                check_format(bpffs::format(&pins)).context("the pins are of another sluis")?;
            }
            accounts.map_or_else(|| Accounts::pinned(store), Ok)?.save_all().and(store.flush())
        };
        let saved = save();
        released?;
        saved.map_err(|error| {
            anyhow!(
                "the limits are removed, but not all is saved: {error:#}; it stays in the kernel until a reboot, \
                 so mend that and run `sluis off` or `sluis run`"
            )
        })?;
        bpffs::remove(&pins)
    }

    fn release_all(store: &Store) -> Result<()> {
        let (journal, _) = find_journal(store)?;
        // This lifts all limits at once. To leave a TCX hook takes an RCU grace period, one hook after the other.
        programs::uninstall(&store.state_dir.pins(), &[]);
        // Links go with their pins. Filters and qdiscs can only be reached from their own namespace.
        if journal.network == Network::current()? {
            Self::new(store, journal, Accounts::empty(store))?.release(|_| false, &BTreeMap::new())?;
        }
        bpffs::unpin(&store.state_dir.pins(), |name| !LASTING_PINS.iter().any(|lasting| name.starts_with(lasting)));
        Journal::remove(store);
        Ok(())
    }
}

fn find_journal(store: &Store) -> Result<(Journal, Clocks)> {
    match Journal::load(store) {
        Some(found) => Ok(found),
        None if store.state_dir.holds_limits() => {
            log::warn!("the journal of what is in the kernel is lost; the rules' buckets and counters start afresh");
            Ok((recover(&Netlink::connect()?, &store.state_dir.pins())?, Clocks::new()))
        }
        None => Ok((Journal::new(Network::current()?)?, Clocks::new())),
    }
}

fn check_formats(store: &Store) -> Result<()> {
    let pins = store.state_dir.pins();
    check_format(bpffs::format(&pins))?;
    check_format(Journal::saved_format(store).or(Some(Journal::FORMAT)))?;
    check_pins(&pins)
}

fn check_format(format: Option<u32>) -> Result<()> {
    let format = format.context("it states no format")?;
    ensure!(format == Journal::FORMAT, "it has format {format}, and this sluis reads format {}", Journal::FORMAT);
    Ok(())
}
