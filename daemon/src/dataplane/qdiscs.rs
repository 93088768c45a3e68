//! Sets up the qdiscs that a policy needs, and restores what was there before.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{DataPlane, Running, attach::OWN_DEVICE, renewal::renew_slowed_keys};
use crate::{
    compile::queues::Qdisc,
    interface::Backend,
    store::journal::OwnedQdisc,
    sys::{
        displaced::Displaced,
        interfaces,
        qdiscs::{Root, parents_first},
    },
    units::print::printable,
};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

impl DataPlane {
    pub(super) fn root(&self, ifindex: u32, backend: Backend) -> Root<'_> {
        Root { netlink: &self.netlink, ifindex, backend }
    }

    /// Makes each device's qdisc as `next` wants it. `current` is what is known to be there.
    pub(super) fn install_qdiscs(&mut self, next: &mut Running, current: &BTreeMap<u32, Qdisc>) -> Result<()> {
        for (ifindex, qdisc) in next.qdiscs.clone() {
            let interface = next.interfaces.iter().find(|interface| interface.index == ifindex);
            let may_replace = interface.is_none_or(|interface| next.policy.options_of(interface).replace_qdisc);
            let transmit_queues = interface.map_or(1, |interface| interface.transmit_queues);
            let outcome = self.install_qdisc(ifindex, &qdisc, current.get(&ifindex), may_replace, transmit_queues);
            let device = interface.map_or(OWN_DEVICE, |interface| &interface.name);
            // Without its qdisc a shaper still holds its rate, by what it admits.
            if let Err(error) = outcome.with_context(|| format!("cannot shape on {device}")) {
                self.excuse(next, ifindex, error)?;
                next.qdiscs.remove(&ifindex);
            }
        }
        Ok(())
    }

    fn install_qdisc(
        &mut self,
        ifindex: u32,
        wanted: &Qdisc,
        current: Option<&Qdisc>,
        may_replace: bool,
        transmit_queues: u32,
    ) -> Result<()> {
        let backend = wanted.backend();
        let ours = self.own_root(ifindex)?;
        if ours != Some(backend) {
            let found = if ours.is_none() { Displaced::read(&self.netlink, ifindex)? } else { Displaced::default() };
            if let Some(kind) = found.kind() {
                ensure!(
                    may_replace,
                    "someone has configured a {kind} qdisc there; remove it, or set replace-qdisc = true for the interface in a policy file"
                );
            }
            let saved = self.journal.qdiscs.get(&ifindex).filter(|_| found.kind().is_none());
            let displaced = saved.map_or(found, |owned| owned.displaced.clone());
            self.journal.qdiscs.insert(ifindex, OwnedQdisc { displaced });
            self.save()?;
        }
        let (root, current) = (self.root(ifindex, backend), current.filter(|_| ours == Some(backend)));
        match wanted {
            _ if current == Some(wanted) => {}
            Qdisc::Fq(settings) => root.put_fq(*settings, transmit_queues)?,
            Qdisc::Htb(classes) => {
                if ours != Some(backend) {
                    root.add_htb()?;
                }
                if let Some(Qdisc::Htb(current)) = current {
                    renew_slowed_keys(root, current, classes)?;
                }
                let is_there = |minor: &u16| matches!(current, Some(Qdisc::Htb(current)) if current.get(minor) == classes.get(minor));
                let missing = classes.keys().copied().filter(|minor| !is_there(minor));
                for minor in parents_first(missing, |minor| Some(classes.get(&minor)?.parent)) {
                    root.put_class(minor, &classes[&minor])?;
                }
            }
        }
        Ok(())
    }

    /// The back end of the device's root qdisc, if that is ours.
    pub(super) fn own_root(&self, ifindex: u32) -> Result<Option<Backend>> {
        for backend in [Backend::Fq, Backend::Htb] {
            if self.journal.qdiscs.contains_key(&ifindex) && self.root(ifindex, backend).statistics()?.is_some() {
                return Ok(Some(backend));
            }
        }
        Ok(None)
    }

    fn holds_packets_outside(&self, kept: &BTreeMap<u32, Qdisc>) -> Result<bool> {
        for &ifindex in self.journal.qdiscs.keys() {
            let Some(root) = self.own_root(ifindex)?.map(|backend| self.root(ifindex, backend)) else { continue };
            let holds_any = root.statistics()?.is_some_and(|statistics| statistics.packets > 0);
            let is_leaving = holds_any
                && match kept.get(&ifindex) {
                    Some(Qdisc::Htb(classes)) => root
                        .classes()?
                        .iter()
                        .any(|(minor, (_, queue))| queue.packets > 0 && !classes.contains_key(minor)),
                    Some(Qdisc::Fq(_)) => false,
                    None => true,
                };
            if is_leaving {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Removes every class, qdisc and device of ours that is not in `kept`.
    pub(super) fn release_queues(&mut self, kept: &BTreeMap<u32, Qdisc>) -> Result<()> {
        // What waits in them has been counted as passed.
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while self.holds_packets_outside(kept)? && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        for ifindex in self.journal.qdiscs.keys().copied().collect::<Vec<_>>() {
            match (kept.get(&ifindex), self.own_root(ifindex)?) {
                (Some(Qdisc::Htb(classes)), Some(Backend::Htb)) => {
                    let root = self.root(ifindex, Backend::Htb);
                    let found = root.classes()?;
                    let unused = found.keys().copied().filter(|minor| !classes.contains_key(minor));
                    let unused = parents_first(unused, |minor| Some(found.get(&minor)?.0));
                    unused.into_iter().rev().try_for_each(|minor| root.delete_class(minor))?;
                }
                (Some(_), _) => {}
                (None, ours) => {
                    // If someone has put another qdisc there since, that one stays.
                    if let Some(backend) = ours {
                        self.root(ifindex, backend).remove()?;
                        if let Err(error) = self.journal.qdiscs[&ifindex].displaced.restore(&self.netlink) {
                            let name = interfaces::name_of(&self.netlink, ifindex);
                            log::warn!("cannot restore all of the qdisc that {} had: {error}", printable(&name));
                        }
                    }
                    self.journal.qdiscs.remove(&ifindex);
                }
            }
        }
        for name in self.journal.devices.clone() {
            let index = interfaces::index_of(&self.netlink, &name)?;
            if index.is_none_or(|index| !kept.contains_key(&index)) {
                index.map_or(Ok(()), |index| interfaces::delete(&self.netlink, index))?;
                self.journal.devices.remove(&name);
            }
        }
        Ok(())
    }
}
