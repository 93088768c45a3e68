//! Which hooks a policy needs, and taking and giving up those hooks.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::AsFd,
};

use anyhow::{Context, Result};
use sluis_core::packet::Direction;

use super::{DataPlane, Running};
use crate::{
    compile::{
        queues::{Qdisc, QdiscLocations},
        used_hooks, xdp_members,
    },
    interface::Interface,
    policy::{IngressHook, NamePattern, Policy, names},
    sys::{
        dispatch::Dispatcher,
        hooks::{self, Hook, HookKind, Hooks},
        interfaces,
        programs::ProgramKind,
    },
};

/// In place of the name of a device of ours, which tells the user nothing.
pub const OWN_DEVICE: &str = "the veth pair for ingress";

pub type Attachments = BTreeMap<Hook, Attachment>;

/// What runs on a hook.
#[derive(Clone, PartialEq)]
pub struct Attachment {
    pub interface: String,
    pub program: ProgramKind,
}

pub fn wanted_hooks(
    policy: &Policy,
    interfaces: &[Interface],
    locations: &QdiscLocations,
    tc_kind: HookKind,
) -> Attachments {
    let mut wanted = Attachments::new();
    let used = used_hooks(policy, interfaces);
    for &used_hook @ (interface, direction) in &used {
        // `check` refuses such a rule, but it cannot see what two globs have in common, nor an override.
        let needs_tc =
            || policy.traffic_entries().any(|rule| rule.obstacle_at_xdp().is_some() && rule.runs_on(used_hook));
        // The program would take the member's own rules for those of the bond.
        let has_rules = |member: &u32| used.iter().any(|(other, way)| (other.index, *way) == (*member, direction));
        let kind = match (direction, policy.options_of(interface).ingress_hook) {
            (Direction::Egress, _) | (_, IngressHook::Tc) => tc_kind,
            _ if needs_tc() || xdp_members(policy, used_hook).iter().any(has_rules) => tc_kind,
            (_, IngressHook::Xdp) => HookKind::Xdp,
            (_, IngressHook::XdpGeneric) => HookKind::XdpGeneric,
        };
        let program = match direction {
            Direction::Egress => ProgramKind::TcEgress,
            Direction::Ingress if kind.is_xdp() => ProgramKind::Xdp,
            Direction::Ingress => ProgramKind::TcIngress,
        };
        wanted.insert(
            Hook { ifindex: interface.index, direction, kind },
            Attachment { interface: interface.name.clone(), program },
        );
    }
    for (entry_index, detour) in
        locations.values().filter_map(|location| Some((location.device_index, location.detour?)))
    {
        for (ifindex, direction, program) in [
            (entry_index, Direction::Egress, ProgramKind::DetourEntry),
            (detour.exit_index, Direction::Ingress, ProgramKind::DetourExit),
        ] {
            wanted.insert(
                Hook { ifindex, direction, kind: tc_kind },
                Attachment { interface: OWN_DEVICE.to_owned(), program },
            );
        }
    }
    wanted
}

/// Those of its hooks, and those that an interface will need which may appear at any moment.
pub(super) fn needed_programs(Running { policy, interfaces, hooks, .. }: &Running) -> BTreeSet<ProgramKind> {
    let mut kinds: BTreeSet<_> = hooks.values().map(|attachment| attachment.program).collect();
    let may_appear =
        |pattern: &NamePattern| pattern.is_glob() || !interfaces.iter().any(|interface| pattern.names(interface));
    if policy.interface_patterns().into_iter().any(may_appear) {
        kinds.extend(policy.traffic_entries().map(|entry| match entry.direction() {
            Direction::Ingress => ProgramKind::TcIngress,
            Direction::Egress => ProgramKind::TcEgress,
        }));
    }
    kinds
}

impl DataPlane {
    pub(super) fn hooks(&self) -> Hooks<'_> {
        Hooks { netlink: &self.netlink, pins: &self.pins, filter_handle: self.journal.filter_handle }
    }

    /// Puts a dispatcher on each hook of `next` that is not ours yet. Until the commit it limits nothing there.
    /// An interface that is excused from XDP gets the TC hook instead, so that it is limited all the same.
    /// Returns the hooks that hold a program of an earlier sluis.
    pub(super) fn attach_all(&mut self, next: &mut Running) -> Result<Vec<Hook>> {
        let held = self.running.as_ref().filter(|_| self.trusts_kernel).map(|running| &running.hooks);
        let is_new = |(hook, _): &(Hook, _)| !held.is_some_and(|held| held.contains_key(hook));
        let mut waiting: Vec<_> = next.hooks.clone().into_iter().filter(is_new).collect();
        let mut outdated = Vec::new();
        while let Some((hook, attachment)) = waiting.pop() {
            let error = match self.attach(hook, &attachment) {
                Ok(has_dispatcher) => {
                    outdated.extend((!has_dispatcher).then_some(hook));
                    continue;
                }
                // Half a detour would swallow every packet that is sent its way.
                Err(error) if attachment.program.is_of_detour() => return Err(error),
                Err(error) => error,
            };
            self.note_fault_or_fail(next, hook.ifindex, error)?;
            next.hooks.remove(&hook);
            if hook.kind.is_xdp() {
                let hook = Hook { kind: self.tc_kind, ..hook };
                let attachment = Attachment { program: ProgramKind::TcIngress, ..attachment };
                self.programs()?.load(attachment.program)?;
                self.journal.hooks.insert(hook);
                self.save()?;
                next.hooks.insert(hook, attachment.clone());
                waiting.push((hook, attachment));
            }
        }
        Ok(outdated)
    }

    /// Takes the hook, unless we hold it. Tells whether our dispatcher is the program there.
    pub(super) fn attach(&mut self, hook: Hook, attachment: &Attachment) -> Result<bool> {
        self.open_dispatcher(attachment.program)?;
        if let Some(id) = self.hooks().program_on(hook) {
            return Ok(id == self.dispatchers[&attachment.program].id);
        }
        let mut attach = || {
            if hook.kind == HookKind::Clsact && hooks::lacks_clsact(&self.netlink, hook.ifindex, hook.direction)? {
                self.journal.clsact_owned.insert(hook.ifindex);
                self.save()?;
                hooks::add_clsact(&self.netlink, hook.ifindex)?;
            }
            let (hooks, dispatcher) = (self.hooks(), self.dispatchers[&attachment.program].as_fd());
            // An interface takes XDP in one mode at a time.
            let other_mode = if hook.kind == HookKind::Xdp { HookKind::XdpGeneric } else { HookKind::Xdp };
            let other = Hook { kind: other_mode, ..hook };
            if !hook.kind.is_xdp() || hooks.program_on(other).is_none() {
                return hooks.attach(hook, dispatcher);
            }
            hooks.detach(other)?;
            hooks.attach(hook, dispatcher).or_else(|error| hooks.attach(other, dispatcher).and(Err(error)))
        };
        let direction = names::of(names::DIRECTIONS, hook.direction);
        attach().with_context(|| format!("cannot attach to {} ({direction}, {})", attachment.interface, hook.kind))?;
        Ok(true)
    }

    /// In the place of the program that is on a hook of ours.
    pub(super) fn put_dispatcher(&self, hook: Hook, attachment: &Attachment) -> Result<()> {
        let replaced = self.hooks().replace_program(hook, self.dispatchers[&attachment.program].as_fd());
        replaced.with_context(|| format!("cannot replace the program on {}", attachment.interface))
    }

    fn open_dispatcher(&mut self, kind: ProgramKind) -> Result<()> {
        if !self.dispatchers.contains_key(&kind) {
            self.dispatchers.insert(kind, Dispatcher::open(kind, &self.pins)?);
        }
        Ok(())
    }

    /// Gives up the hooks, qdiscs and devices that are not kept.
    pub(super) fn release(&mut self, keep: impl Fn(&Hook) -> bool, qdiscs: &BTreeMap<u32, Qdisc>) -> Result<()> {
        // The packets that still wait in a device of ours need its programs to get out.
        let own_devices = if self.journal.devices.is_empty() { Vec::new() } else { interfaces::own(&self.netlink)? };
        self.release_hooks(|hook| keep(hook) || own_devices.iter().any(|device| device.index == hook.ifindex))?;
        self.release_queues(qdiscs)?;
        self.release_hooks(keep)
    }

    /// Gives up every hook of the journal that `keep` does not pick, and the qdiscs that were made for them.
    pub(super) fn release_hooks(&mut self, keep: impl Fn(&Hook) -> bool) -> Result<()> {
        for hook in self.journal.hooks.clone().into_iter().filter(|hook| !keep(hook)) {
            self.hooks().detach(hook).with_context(|| format!("cannot detach from interface {}", hook.ifindex))?;
            self.journal.hooks.remove(&hook);
        }
        for ifindex in self.journal.clsact_owned.clone() {
            if !self.journal.hooks.iter().any(|hook| hook.ifindex == ifindex && hook.kind == HookKind::Clsact) {
                hooks::remove_unused_clsact(&self.netlink, ifindex)?;
                self.journal.clsact_owned.remove(&ifindex);
            }
        }
        Ok(())
    }
}
