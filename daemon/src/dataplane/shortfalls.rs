//! Where a policy that is set up as well as it can be still does not do what it says.

use std::time::{Duration, Instant};

use anyhow::Result;
use sluis_core::{error::Error, maps::counters::Tally, packet::Direction};

use super::{DataPlane, Running, Snapshot, locations::shaped_hooks};
use crate::{
    api::status::FaultKind,
    interface::{Interface, Kind},
};

/// Long enough for a scrape of the metrics to see it.
const LOOKUP_FAULT_TIME: Duration = Duration::from_secs(120);
const MAX_NAMED_PORTS: usize = 8;

impl DataPlane {
    pub(super) fn report_shortfalls(&self, running: &Running) {
        let Running { policy, interfaces, faults, .. } = running;
        let unshaped = shaped_hooks(policy, interfaces)
            .into_iter()
            .filter(|(interface, direction)| *direction == Direction::Ingress && !interface.allows_detour);
        let unshaped = unshaped.map(|(Interface { name, .. }, _)| {
            format!(
                "packets that come in on {name} cannot wait, so the rate is held by dropping; shape them where they leave, or on the ports of a bridge"
            )
        });
        self.store.faults.set_all(FaultKind::Interface, "setup:", faults.values().cloned().chain(unshaped));
        self.store.faults.set_all(
            FaultKind::Bridge,
            "",
            interfaces.iter().filter_map(|bridge| unseen_ports(running, bridge)),
        );
    }

    /// Once a second.
    pub fn watch_lookups(&mut self) -> Result<()> {
        let count = self.snapshot()?.failed_lookups()?.packets;
        if self.failed_lookups.map_or(0, |(known, _)| known) != count {
            self.failed_lookups = Some((count, Instant::now()));
        }
        let recent = self.failed_lookups.filter(|(_, seen)| seen.elapsed() < LOOKUP_FAULT_TIME);
        let words = "packets have passed unjudged, since a look-up in a BPF map failed; restart the daemon";
        self.store.faults.set(FaultKind::Daemon, "lookups", recent.map(|_| words.to_owned()));
        Ok(())
    }
}

impl Snapshot {
    /// The packets that have passed with no limit because of an error.
    pub fn failed_lookups(&self) -> Result<Tally> {
        let mut sum = Tally::default();
        for error in Error::all().filter(|error| !error.drops_packet()) {
            let tally = self.maps.errors(error)?;
            sum.packets += tally.packets;
            sum.bytes += tally.bytes;
        }
        Ok(sum)
    }
}

/// What a bridge forwards from port to port meets neither of the bridge device's hooks.
fn unseen_ports(Running { policy, interfaces, .. }: &Running, bridge: &Interface) -> Option<String> {
    if bridge.kind != Kind::Bridge {
        return None;
    }
    let on_bridge: Vec<_> = policy.traffic_entries().filter(|rule| rule.is_enabled() && rule.covers(bridge)).collect();
    let is_unseen =
        |port: &&Interface| bridge.members.contains(&port.index) && on_bridge.iter().any(|rule| !rule.covers(port));
    let mut ports: Vec<_> = interfaces.iter().filter(is_unseen).map(|port| port.name.as_str()).collect();
    if ports.len() > MAX_NAMED_PORTS {
        ports.splice(MAX_NAMED_PORTS.., ["and others"]);
    }
    (!ports.is_empty()).then(|| {
        format!(
            "{} is a bridge, so only the host's own traffic is seen there, and what it routes; to limit bridged traffic, name its ports: {}",
            bridge.name,
            ports.join(", ")
        )
    })
}
