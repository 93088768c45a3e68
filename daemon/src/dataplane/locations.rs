//! Chooses where the shaped packets of each hook wait, and makes the devices that ingress needs.

use std::collections::BTreeSet;

use anyhow::{Context, Error, Result, anyhow};
use sluis_core::{maps::hook::ORIGIN_SLOTS, packet::Direction};

use super::DataPlane;
use crate::{
    compile::{
        queues::{Detour, QdiscLocation, QdiscLocations},
        used_hooks,
    },
    interface::{Backend, Interface},
    policy::Policy,
    sys::{
        detour::{self, Pair},
        features::has_fq,
        interfaces::OWN_PREFIX,
    },
};

/// Each direction of each interface in which a rule holds packets.
pub fn shaped_hooks<'i>(policy: &Policy, interfaces: &'i [Interface]) -> Vec<(&'i Interface, Direction)> {
    let mut hooks = used_hooks(policy, interfaces);
    hooks.retain(|&hook| policy.traffic_entries().any(|rule| rule.holds_packets() && rule.runs_on(hook)));
    hooks
}

impl DataPlane {
    /// With what went wrong, by interface index. A hook without a location holds its rate by what it admits.
    pub(super) fn choose_locations(
        &mut self,
        policy: &Policy,
        interfaces: &[Interface],
    ) -> (QdiscLocations, Vec<(u32, Error)>) {
        let mut locations = QdiscLocations::new();
        let mut failures = Vec::new();
        self.journal.origin_slots.retain(|ifindex, _| interfaces.iter().any(|interface| interface.index == *ifindex));
        for (interface, direction) in shaped_hooks(policy, interfaces) {
            let mut fail = |error: Error| {
                failures.push((interface.index, error.context(format!("cannot shape on {}", interface.name))))
            };
            let backend = match (policy.options_of(interface).shaper, self.has_fq.get_or_init(has_fq)) {
                (Some(Backend::Fq), false) => {
                    fail(anyhow!(r#"this kernel has no fq or no prio qdisc; remove shaper = "fq""#));
                    Backend::Htb
                }
                (Some(Backend::Htb), _) | (None, false) => Backend::Htb,
                (_, true) => Backend::Fq,
            };
            let location = match direction {
                Direction::Egress => Ok(QdiscLocation { backend, device_index: interface.index, detour: None }),
                Direction::Ingress if !interface.allows_detour => continue,
                Direction::Ingress => self.detour_location(interface.index, backend),
            };
            match location {
                Ok(location) => drop(locations.insert((interface.index, direction), location)),
                Err(error) => fail(error),
            }
        }
        (locations, failures)
    }

    /// One pair for each back end, shared by all interfaces, so that a rule on several has one queue.
    fn detour_location(&mut self, ifindex: u32, backend: Backend) -> Result<QdiscLocation> {
        let Pair { entry, exit } = match self.detour_pairs.get(&backend) {
            Some(pair) => *pair,
            None => {
                let pair = self.ensure_pair(backend)?;
                *self.detour_pairs.entry(backend).or_insert(pair)
            }
        };
        // An interface keeps its slot for as long as it lasts, since packets of its own may still wait.
        let slots = &mut self.journal.origin_slots;
        if !slots.contains_key(&ifindex) {
            let taken: BTreeSet<_> = slots.values().collect();
            let free = (0..ORIGIN_SLOTS as u16).find(|slot| !taken.contains(slot));
            slots.insert(
                ifindex,
                free.with_context(|| format!("{ORIGIN_SLOTS} interfaces are shaped on ingress already"))?,
            );
        }
        Ok(QdiscLocation {
            backend,
            device_index: entry,
            detour: Some(Detour { exit_index: exit, origin_slot: slots[&ifindex] }),
        })
    }

    fn ensure_pair(&mut self, backend: Backend) -> Result<Pair> {
        let [entry, exit] =
            [0, 1].map(|end| format!("{OWN_PREFIX}{backend}{end}-{:04x}", self.journal.filter_handle >> 16));
        if self.journal.devices.insert(entry.clone()) {
            self.save()?;
        }
        detour::ensure(&self.netlink, [&entry, &exit]).context("cannot make the veth pair that ingress needs")
    }
}
