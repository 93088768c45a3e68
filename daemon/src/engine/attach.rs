//! Which hooks a policy needs, and taking and giving up those hooks.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use sluis_core::tables::Direction;

use super::{Engine, Running};
use crate::{
    compile::{queues::Sites, runs_on, used_links},
    interface::Interface,
    kernel::{
        datapath::{DataPath, ProgramKind},
        hooks::{self, Hook, HookKind, Hooks},
    },
    policy::{IngressHook, Policy, names},
};

pub type WantedHooks = BTreeMap<Hook, Duty>;

/// What runs on a hook.
#[derive(Clone)]
pub struct Duty {
    pub interface: String,
    pub program: ProgramKind,
    /// The IFB device, if the hook's filter needs an action to get packets there.
    pub mirred_to: Option<u32>,
}

pub fn wanted_hooks(policy: &Policy, interfaces: &[Interface], sites: &Sites, tc_kind: HookKind) -> WantedHooks {
    let mut wanted = WantedHooks::new();
    for link @ (interface, direction) in used_links(policy, interfaces) {
        // `check` refuses such a rule, but it cannot see what two globs have in common, nor an override.
        let needs_tc = || policy.traffic_entries().any(|rule| rule.obstacle_at_xdp().is_some() && runs_on(rule, link));
        let kind = match (direction, policy.options_for(&interface.name).ingress_hook) {
            (Direction::Egress, _) | (_, IngressHook::Tc) => tc_kind,
            _ if needs_tc() => tc_kind,
            (_, IngressHook::Xdp) => HookKind::Xdp,
            (_, IngressHook::XdpGeneric) => HookKind::XdpGeneric,
        };
        let site = sites.get(&(interface.index, direction));
        let mirred_to = site.filter(|site| site.uses_mirred).map(|site| site.device_index);
        let program = match direction {
            Direction::Egress => ProgramKind::TcEgress,
            Direction::Ingress if kind.is_xdp() => ProgramKind::Xdp,
            Direction::Ingress if mirred_to.is_some() => ProgramKind::TcIngressMirred,
            Direction::Ingress => ProgramKind::TcIngress,
        };
        wanted.insert(
            Hook { ifindex: interface.index, direction, kind },
            Duty { interface: interface.name.clone(), program, mirred_to },
        );
        if let Some(ifb) = site.filter(|_| direction == Direction::Ingress) {
            let duty = Duty { interface: "the IFB device".to_owned(), program: ProgramKind::Ifb, mirred_to: None };
            wanted.insert(Hook { ifindex: ifb.device_index, direction: Direction::Egress, kind: tc_kind }, duty);
        }
    }
    wanted
}

impl Engine {
    pub(super) fn hooks(&self) -> Hooks<'_> {
        Hooks { netlink: &self.netlink, pins: &self.pins, filter_handle: self.record.filter_handle }
    }

    /// An interface that is excused from XDP gets the TC hook instead, so that it is limited all the same.
    pub(super) fn reserve_all(&mut self, next: &mut Running) -> Result<()> {
        let mut waiting: Vec<_> = next.hooks.clone().into_iter().collect();
        while let Some((hook, duty)) = waiting.pop() {
            let Err(error) = self.reserve(hook, &duty, &mut next.datapath) else { continue };
            self.excuse(next, hook.ifindex, error)?;
            next.hooks.remove(&hook);
            if hook.kind.is_xdp() {
                let (hook, duty) =
                    (Hook { kind: self.tc_kind, ..hook }, Duty { program: ProgramKind::TcIngress, ..duty });
                next.datapath.load(duty.program)?;
                self.record.hooks.insert(hook);
                self.save()?;
                next.hooks.insert(hook, duty.clone());
                waiting.push((hook, duty));
            }
        }
        Ok(())
    }

    /// Puts a program that passes everything on `hook`, unless we hold it. This is the step that can fail, or take
    /// long; swapping the real program in later does neither.
    pub(super) fn reserve(&mut self, hook: Hook, duty: &Duty, datapath: &mut DataPath) -> Result<()> {
        if self.hooks().is_attached(hook) {
            return Ok(());
        }
        let mut reserve = || {
            if hook.kind == HookKind::Clsact && hooks::lacks_clsact(&self.netlink, hook.ifindex, hook.direction)? {
                self.record.clsact_owned.insert(hook.ifindex);
                self.save()?;
                hooks::add_clsact(&self.netlink, hook.ifindex)?;
            }
            // An interface takes XDP in one mode at a time.
            if hook.kind.is_xdp() {
                let other_mode = if hook.kind == HookKind::Xdp { HookKind::XdpGeneric } else { HookKind::Xdp };
                self.hooks().detach(Hook { kind: other_mode, ..hook })?;
            }
            // An IFB device must be ready before any packet is sent its way.
            let program = if duty.program == ProgramKind::Ifb { duty.program } else { hook.idle_program() };
            datapath.load(program)?;
            self.hooks().attach(hook, datapath.program_fd(program)?)
        };
        let direction = names::of(names::DIRECTIONS, hook.direction);
        reserve().with_context(|| format!("cannot attach to {} ({direction}, {})", duty.interface, hook.kind))
    }

    /// Gives up every recorded hook that `keep` does not pick, and the qdiscs that were made for them.
    pub(super) fn release_hooks(&mut self, keep: impl Fn(&Hook) -> bool) -> Result<()> {
        for hook in self.record.hooks.clone().into_iter().filter(|hook| !keep(hook)) {
            self.hooks().detach(hook).with_context(|| format!("cannot detach from interface {}", hook.ifindex))?;
            self.record.hooks.remove(&hook);
        }
        for ifindex in self.record.clsact_owned.clone() {
            if !self.record.hooks.iter().any(|hook| hook.ifindex == ifindex && hook.kind == HookKind::Clsact) {
                hooks::remove_unused_clsact(&self.netlink, ifindex)?;
                self.record.clsact_owned.remove(&ifindex);
            }
        }
        Ok(())
    }
}
