//! Tells from the kernel itself what is ours, when its journal is lost.

use std::path::Path;

use anyhow::Result;
use sluis_core::packet::Direction;

use crate::{
    store::journal::{Journal, OwnedQdisc},
    sys::{
        bpffs,
        displaced::Displaced,
        hooks::{self, Hook, HookKind},
        interfaces,
        netlink::Netlink,
        state_maps::programs_of,
        system::Network,
    },
};

/// Which rule had which buckets is beyond recovery, and so is a qdisc that ours replaced.
pub fn recover(netlink: &Netlink, pins: &Path) -> Result<Journal> {
    let mut journal = Journal::new(Network::current()?)?;
    journal.hooks.extend(bpffs::names(pins).iter().filter_map(|name| Hook::of_pin(name)));
    let devices = interfaces::list_all(netlink)?;

    // The filters of one instance share a handle, and its programs use its pinned maps.
    let mut filters = Vec::new();
    for ifindex in devices.iter().map(|device| device.index).filter(|_| HookKind::for_tc() == HookKind::Clsact) {
        for direction in [Direction::Ingress, Direction::Egress] {
            let of_sluis = hooks::filters(netlink, ifindex, direction)?.into_iter().filter(hooks::is_ours);
            filters.extend(of_sluis.map(|filter| (Hook { ifindex, direction, kind: HookKind::Clsact }, filter)));
        }
    }
    let programs = if filters.is_empty() { Vec::new() } else { programs_of(pins) };
    if let Some((_, ours)) = filters.iter().find(|(_, filter)| programs.contains(&hooks::program_id(filter))) {
        journal.filter_handle = ours.position.handle;
        for (hook, _) in filters.iter().filter(|(_, filter)| filter.position.handle == journal.filter_handle) {
            journal.hooks.insert(*hook);
            journal.clsact_owned.insert(hook.ifindex);
        }
    }

    // A root qdisc there is taken for ours only if it also has our handle.
    for device in devices {
        if journal.hooks.iter().any(|hook| hook.ifindex == device.index && hook.direction == Direction::Egress) {
            journal.qdiscs.insert(device.index, OwnedQdisc { displaced: Displaced::default() });
            journal.devices.extend(interfaces::is_own(&device).then_some(device.name));
        }
    }
    Ok(journal)
}
