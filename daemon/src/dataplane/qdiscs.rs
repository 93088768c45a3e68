//! Sets up the qdiscs that a policy needs, and restores what was there before.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, ensure};

use super::{
    DataPlane, Running,
    attach::OWN_DEVICE,
    renewal::{Classes, renew_slowed_keys},
};
use crate::{
    compile::queues::Qdisc,
    interface::{Backend, Interface},
    store::journal::OwnedQdisc,
    sys::{
        displaced::Displaced,
        fq::{FqSettings, TransmitQueues},
        interfaces,
        qdisc_dump::QdiscDump,
        qdiscs::{Root, parents_first, root_backend},
        sysfs::Sysfs,
    },
    units::print::printable,
};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// What is in the kernel beyond what the running policy says. With it, a change looks only at the devices that it alters.
#[derive(Default)]
pub struct Installed {
    /// The devices whose HTB may have classes that are no longer wanted.
    with_unused_classes: BTreeSet<u32>,
    /// For each device with fq, how many transmit queues were in use when it was set up.
    fq_queues: BTreeMap<u32, u32>,
    sysfs: Sysfs,
}

impl Installed {
    pub(super) fn fq_queues(&self, ifindex: u32) -> u32 {
        self.fq_queues.get(&ifindex).copied().unwrap_or(0)
    }

    /// Whether the driver has started a transmit queue that has no fq yet.
    pub(super) fn lacks_fq_queues(&self, interface: &Interface) -> bool {
        let Some(&count) = self.fq_queues.get(&interface.index) else { return false };
        self.sysfs.uses_more_transmit_queues_than(interface, count)
    }
}

impl DataPlane {
    pub(super) fn root(&self, ifindex: u32, backend: Backend) -> Root<'_> {
        Root { netlink: &self.netlink, ifindex, backend }
    }

    /// Makes each device's qdisc as `next` wants it. `current` is what is known to be there.
    pub(super) fn install_qdiscs(&mut self, next: &mut Running, current: &BTreeMap<u32, Qdisc>) -> Result<()> {
        let differs = |ifindex: &u32| current.get(ifindex) != next.qdiscs.get(ifindex);
        let altered: Vec<u32> = next.qdiscs.keys().copied().filter(differs).collect();
        if altered.is_empty() {
            return Ok(());
        }
        let dump = QdiscDump::default();
        let mut claimed = Vec::new();
        for ifindex in altered {
            match self.claim_root(next, ifindex, &dump) {
                Ok(has_root) => claimed.push((ifindex, has_root)),
                Err(error) => self.go_without_qdisc(next, ifindex, error)?,
            }
        }
        self.save()?;
        for (ifindex, has_root) in claimed {
            let outcome = match &next.qdiscs[&ifindex] {
                Qdisc::Fq(settings) => self.install_fq(ifindex, next.interface(ifindex), *settings, &dump),
                Qdisc::Htb(classes) if has_root => self.change_htb(ifindex, classes, current.get(&ifindex)),
                Qdisc::Htb(classes) => self.add_htb(ifindex, classes),
            };
            if let Err(error) = outcome {
                self.go_without_qdisc(next, ifindex, error)?;
            }
        }
        Ok(())
    }

    /// Without its qdisc a shaper still holds its rate, by what it admits.
    fn go_without_qdisc(&self, next: &mut Running, ifindex: u32, error: Error) -> Result<()> {
        let device = next.interface(ifindex).map_or(OWN_DEVICE, |interface| &interface.name);
        let error = error.context(format!("cannot shape on {device}"));
        self.note_fault_or_fail(next, ifindex, error)?;
        next.qdiscs.remove(&ifindex);
        Ok(())
    }

    /// Enters the root qdisc in the journal, with what it displaces. Returns whether the one that `next` wants is there already.
    fn claim_root(&mut self, next: &Running, ifindex: u32, dump: &QdiscDump) -> Result<bool> {
        if let Some(backend) = self.own_root(ifindex)? {
            return Ok(backend == next.qdiscs[&ifindex].backend());
        }
        let displaced = Displaced::read(&self.netlink, ifindex, dump.of_device(&self.netlink, ifindex)?)?;
        if let Some(kind) = displaced.kind() {
            ensure!(
                next.interface(ifindex).is_none_or(|interface| next.policy.options_of(interface).replace_qdisc),
                "someone has configured a {kind} qdisc there; remove it, or set replace-qdisc = true for the interface in a policy file"
            );
            self.journal.qdiscs.remove(&ifindex);
        }
        // If someone has only removed ours, what that displaced is still to be restored.
        self.journal.qdiscs.entry(ifindex).or_insert(OwnedQdisc { displaced });
        Ok(false)
    }

    /// A device of ours has no `interface`.
    fn install_fq(
        &mut self,
        ifindex: u32,
        interface: Option<&Interface>,
        settings: FqSettings,
        dump: &QdiscDump,
    ) -> Result<()> {
        let queues = match interface {
            Some(interface) => TransmitQueues {
                allocated: interface.transmit_queues,
                in_use: self.installed.sysfs.transmit_queues_in_use(interface),
            },
            None => TransmitQueues::ONE,
        };
        self.root(ifindex, Backend::Fq).put_fq(settings, queues, dump.of_device(&self.netlink, ifindex)?)?;
        self.installed.fq_queues.insert(ifindex, queues.in_use);
        Ok(())
    }

    fn add_htb(&mut self, ifindex: u32, wanted: &Classes) -> Result<()> {
        self.installed.fq_queues.remove(&ifindex);
        let root = self.root(ifindex, Backend::Htb);
        root.add_htb()?;
        put_classes(root, &Classes::new(), wanted)
    }

    fn change_htb(&mut self, ifindex: u32, wanted: &Classes, current: Option<&Qdisc>) -> Result<()> {
        let Some(Qdisc::Htb(current)) = current else {
            self.installed.with_unused_classes.insert(ifindex);
            return put_classes(self.root(ifindex, Backend::Htb), &Classes::new(), wanted);
        };
        if current.keys().any(|minor| !wanted.contains_key(minor)) {
            self.installed.with_unused_classes.insert(ifindex);
        }
        let root = self.root(ifindex, Backend::Htb);
        renew_slowed_keys(root, current, wanted)?;
        put_classes(root, current, wanted)
    }

    /// The back end of the device's root qdisc, if that is ours.
    fn own_root(&self, ifindex: u32) -> Result<Option<Backend>> {
        if !self.journal.qdiscs.contains_key(&ifindex) {
            return Ok(None);
        }
        Ok(root_backend(&self.netlink, ifindex)?)
    }

    /// `kept` are the classes that stay; `None` if the whole qdisc goes.
    fn holds_packets_outside(&self, ifindex: u32, kept: Option<&Classes>) -> Result<bool> {
        let Some(backend) = self.own_root(ifindex)? else { return Ok(false) };
        let root = self.root(ifindex, backend);
        if !root.holds_shaped_packets()? {
            return Ok(false);
        }
        let Some(kept) = kept else { return Ok(true) };
        Ok(root.classes()?.iter().any(|(minor, (_, queue))| queue.packets > 0 && !kept.contains_key(minor)))
    }

    fn delete_unused_classes(&self, ifindex: u32, kept: &Classes) -> Result<()> {
        let root = self.root(ifindex, Backend::Htb);
        let found = root.classes()?;
        let unused = found.keys().copied().filter(|minor| !kept.contains_key(minor));
        for minor in parents_first(unused, |minor| Some(found.get(&minor)?.0)).into_iter().rev() {
            root.delete_class(minor)?;
        }
        Ok(())
    }

    fn restore_root(&mut self, ifindex: u32) -> Result<()> {
        self.installed.fq_queues.remove(&ifindex);
        // If someone has put another qdisc there since, that one stays.
        if let Some(backend) = self.own_root(ifindex)? {
            self.root(ifindex, backend).remove()?;
            if let Err(error) = self.journal.qdiscs[&ifindex].displaced.restore(&self.netlink) {
                let name = interfaces::name_of(&self.netlink, ifindex);
                log::warn!("cannot restore all of the qdisc that {} had: {error}", printable(&name));
            }
        }
        self.journal.qdiscs.remove(&ifindex);
        Ok(())
    }

    /// Removes every class, qdisc and device of ours that is not in `kept`.
    pub(super) fn release_queues(&mut self, kept: &BTreeMap<u32, Qdisc>) -> Result<()> {
        let mut shrinking = Vec::new();
        for &ifindex in self.journal.qdiscs.keys() {
            match kept.get(&ifindex) {
                None => shrinking.push((ifindex, None)),
                Some(Qdisc::Htb(classes)) if self.installed.with_unused_classes.contains(&ifindex) => {
                    shrinking.push((ifindex, Some(classes)))
                }
                Some(_) => {}
            }
        }
        // What waits in them has been counted as passed.
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        for &(ifindex, kept_classes) in &shrinking {
            while Instant::now() < deadline && self.holds_packets_outside(ifindex, kept_classes)? {
                thread::sleep(Duration::from_millis(10));
            }
        }
        for (ifindex, kept_classes) in shrinking {
            match kept_classes {
                Some(classes) => self.delete_unused_classes(ifindex, classes)?,
                None => self.restore_root(ifindex)?,
            }
            self.installed.with_unused_classes.remove(&ifindex);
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

impl Running {
    fn interface(&self, ifindex: u32) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.index == ifindex)
    }
}

fn put_classes(root: Root, current: &Classes, wanted: &Classes) -> Result<()> {
    let differing = wanted.keys().copied().filter(|minor| current.get(minor) != wanted.get(minor));
    for minor in parents_first(differing, |minor| Some(wanted.get(&minor)?.parent)) {
        root.put_class(minor, &wanted[&minor])?;
    }
    Ok(())
}
