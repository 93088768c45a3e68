//! Notices when the kernel no longer is as the running policy left it.

use anyhow::Result;

use super::{DataPlane, attach::OWN_DEVICE};
use crate::{
    compile::queues::Qdisc,
    interface::Interface,
    policy::names,
    sys::{interfaces, qdisc_dump::QdiscDump},
};

impl DataPlane {
    /// Netlink tells nothing of this sysctl.
    pub fn has_bridge_netfilter_switched(&mut self) -> bool {
        let calls_netfilter = interfaces::bridges_call_netfilter();
        std::mem::replace(&mut self.bridges_call_netfilter, calls_netfilter) != calls_netfilter
    }

    /// Netlink tells nothing of this either.
    pub fn has_new_transmit_queues(&self) -> bool {
        let Some(running) = &self.running else { return false };
        running.interfaces.iter().any(|interface| self.installed.lacks_fq_queues(interface))
    }

    /// What has changed behind our back, in words. Enforcing the policy again mends it.
    pub fn survey(&mut self) -> Result<Vec<String>> {
        self.precedence.filters_may_have_changed = true;
        let (running, interfaces) = (self.running()?, self.list_interfaces()?);
        let patterns = running.policy.interface_patterns();
        let is_ours = |interface: &Interface| patterns.iter().any(|pattern| pattern.names(interface));
        let mut findings = interface_changes(&running.interfaces, &interfaces, is_ours);

        let has_gone = |ifindex| find(&running.interfaces, ifindex).is_some() && find(&interfaces, ifindex).is_none();
        for (hook, attachment) in &running.hooks {
            let dispatcher = self.dispatchers.get(&attachment.program).map(|dispatcher| dispatcher.id);
            if self.hooks().program_on(*hook) != dispatcher && !has_gone(hook.ifindex) {
                let direction = names::of(names::DIRECTIONS, hook.direction);
                findings.push(format!(
                    "our program on {} ({direction}) was removed; putting it back",
                    attachment.interface
                ));
            }
        }
        if running.qdiscs.is_empty() {
            return Ok(findings);
        }
        let dump = QdiscDump::default();
        let up = interfaces::up(&self.netlink)?;
        let mut damaged = Vec::new();
        for (&ifindex, qdisc) in running.qdiscs.iter().filter(|(ifindex, _)| !has_gone(**ifindex)) {
            let (root, interface) = (self.root(ifindex, qdisc.backend()), find(&running.interfaces, ifindex));
            let has_classes = || match qdisc {
                Qdisc::Fq(_) => Ok(true),
                Qdisc::Htb(wanted) => root.classes().map(|found| wanted.keys().all(|minor| found.contains_key(minor))),
            };
            let mut detours = running
                .locations
                .values()
                .filter(|location| location.device_index == ifindex)
                .filter_map(|location| location.detour);
            let detours_are_up =
                detours.next().is_none_or(|detour| up.contains(&ifindex) && up.contains(&detour.exit_index));
            let device = interface.map_or(OWN_DEVICE, |interface| &interface.name);
            let is_whole = root.is_among(dump.of_device(&self.netlink, ifindex)?, self.installed.fq_queues(ifindex));
            if !(is_whole && has_classes()? && detours_are_up) {
                findings.push(format!("our qdisc on {device} was removed; putting it back"));
                damaged.push(ifindex);
            } else if interface.is_some_and(|interface| self.installed.lacks_fq_queues(interface)) {
                findings.push(format!("{device} has started more transmit queues; shaping them too"));
                damaged.push(ifindex);
            }
        }
        self.damaged_qdiscs.extend(damaged);
        Ok(findings)
    }
}

fn find(interfaces: &[Interface], ifindex: u32) -> Option<&Interface> {
    interfaces.iter().find(|interface| interface.index == ifindex)
}

fn interface_changes(before: &[Interface], now: &[Interface], matters: impl Fn(&Interface) -> bool) -> Vec<String> {
    let gone = before.iter().filter(|old| matters(old) && find(now, old.index).is_none());
    let describe = |new: &Interface| match find(before, new.index) {
        Some(old) if old == new || !(matters(old) || matters(new)) => None,
        Some(old) if old.name != new.name => Some(format!("{} is now called {}", old.name, new.name)),
        Some(old) if old.mtu_bytes != new.mtu_bytes => {
            Some(format!("{} has changed; its MTU is {}", new.name, new.mtu_bytes))
        }
        Some(_) => Some(format!("{} has changed", new.name)),
        None => matters(new).then(|| format!("{} has appeared", new.name)),
    };
    gone.map(|old| format!("{} has gone", old.name)).chain(now.iter().filter_map(describe)).collect()
}
