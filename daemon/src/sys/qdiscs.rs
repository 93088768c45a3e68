//! Our root qdisc on a device, and HTB with its classes. The other back end is in [`fq`](super::fq).

use std::{collections::HashMap, io};

use bytemuck::{Pod, Zeroable};

use super::{
    netlink::{Netlink, Payload},
    qdisc_dump::{DeviceQdiscs, QdiscDump},
    tc::{self, Found, Object, Position},
};
use crate::interface::Backend;

const TCA_HTB_PARMS: u16 = 1;
pub const TCA_HTB_INIT: u16 = 2;
const TCA_HTB_DIRECT_QLEN: u16 = 5;
const TCA_HTB_RATE64: u16 = 6;
const TCA_HTB_CEIL64: u16 = 7;
pub const HTB_VERSION: u32 = 3;
const TCA_STATS_QUEUE: u16 = 3;
const LINK_LAYER_ETHERNET: u8 = 1;
const NS_PER_TICK: u64 = 64;

/// The major number of our root qdisc. It differs between devices, so that a class chosen for one
/// means nothing on the next device that the packet crosses.
pub fn root_major(backend: Backend, ifindex: u32) -> u16 {
    let base = if backend == Backend::Htb { 0x5000 } else { 0x6000 };
    base | ifindex as u16 & 0x0fff
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HtbClass {
    /// 0 for the root.
    pub parent: u16,
    /// What it sends on its own; beyond that it borrows from its parent, up to `ceil_bps`.
    pub rate_bps: u64,
    pub ceil_bps: u64,
    pub rate_burst_ns: u64,
    pub ceil_burst_ns: u64,
    /// Of a leaf, for what it borrows.
    pub priority: u32,
    pub quantum_bytes: u32,
    /// For a leaf that needs more than the default queue.
    pub queue_bytes: Option<u32>,
    /// That queue cuts larger aggregates into their segments.
    pub largest_packet_bytes: Option<u32>,
}

impl HtbClass {
    pub fn is_slowed_from(&self, old: &Self) -> bool {
        self.parent == old.parent && (self.rate_bps < old.rate_bps || self.ceil_bps < old.ceil_bps)
    }
}

/// `struct tc_ratespec`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct RateSpec {
    cell_log: u8,
    link_layer: u8,
    unused: [u16; 3],
    bytes_per_s: u32,
}

/// `struct tc_htb_opt`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct HtbOptions {
    rate: RateSpec,
    ceil: RateSpec,
    rate_burst_ticks: u32,
    ceil_burst_ticks: u32,
    quantum_bytes: u32,
    level: u32,
    priority: u32,
}

/// `struct gnet_stats_queue`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct QueueStatistics {
    pub packets: u32,
    pub backlog_bytes: u32,
    pub drops: u32,
}

impl QueueStatistics {
    pub(super) fn of(found: &Found) -> Self {
        found.attributes().get(libc::TCA_STATS2).and_then(|all| all.value(TCA_STATS_QUEUE)).unwrap_or_default()
    }
}

/// The back end of the device's root qdisc, if that has our handle.
pub fn root_backend(netlink: &Netlink, ifindex: u32) -> io::Result<Option<Backend>> {
    let Some(root) = tc::qdisc_at(netlink, ifindex, tc::ROOT)? else { return Ok(None) };
    let has_its_handle = |backend: &Backend| root.position.handle >> 16 == u32::from(root_major(*backend, ifindex));
    Ok([Backend::Fq, Backend::Htb].into_iter().find(has_its_handle))
}

/// By ifindex, the shaped packets that our qdiscs have dropped; 0 for a device that has another root qdisc, or
/// has gone. It takes one dump, or none if there are no `devices`.
pub fn dropped_packets(
    netlink: &Netlink,
    devices: impl IntoIterator<Item = (u32, Backend)>,
) -> io::Result<HashMap<u32, u64>> {
    let dump = QdiscDump::default();
    let mut drops = HashMap::new();
    for (ifindex, backend) in devices {
        let root = Root { netlink, ifindex, backend };
        let found = dump.of_device(netlink, ifindex)?;
        let holders = match backend {
            Backend::Fq => root.fqs(found),
            Backend::Htb => Vec::from_iter(found.at(root.position())),
        };
        drops.insert(ifindex, holders.into_iter().map(|qdisc| u64::from(QueueStatistics::of(qdisc).drops)).sum());
    }
    Ok(drops)
}

/// Our root qdisc on one device.
#[derive(Clone, Copy)]
pub struct Root<'a> {
    pub netlink: &'a Netlink,
    pub ifindex: u32,
    pub backend: Backend,
}

impl Root<'_> {
    pub(super) fn handle(self, minor: u16) -> u32 {
        u32::from(root_major(self.backend, self.ifindex)) << 16 | u32::from(minor)
    }

    pub(super) fn position(self) -> Position {
        Position::new(self.ifindex, tc::ROOT, self.handle(0))
    }

    /// Not if the device has another root qdisc, or has gone.
    pub fn holds_shaped_packets(self) -> io::Result<bool> {
        let Some(root) = tc::qdisc_at(self.netlink, self.ifindex, tc::ROOT)? else { return Ok(false) };
        if root.position.handle != self.handle(0) || QueueStatistics::of(&root).packets == 0 {
            return Ok(false);
        }
        Ok(self.backend == Backend::Htb || !self.holds_only_unshaped_packets()?)
    }

    /// Whether it stands whole among the qdiscs of its device. This does not look at HTB's classes.
    pub fn is_among(self, found: &DeviceQdiscs, queues_in_use: u32) -> bool {
        match self.backend {
            Backend::Fq => self.has_whole_fq_tree(found, queues_in_use),
            Backend::Htb => found.at(self.position()).is_some(),
        }
    }

    /// Brings the device's default qdisc back.
    pub fn remove(self) -> io::Result<()> {
        tc::delete(self.netlink, Object::Qdisc, self.position())
    }

    /// With no default class, so that a packet that no rule shapes passes straight through.
    pub fn add_htb(self) -> io::Result<()> {
        // `struct tc_htb_glob`: version, rate to quantum, default class, debug, and a counter.
        let options =
            Payload::default().value(TCA_HTB_INIT, [HTB_VERSION, 10, 0, 0, 0]).value(TCA_HTB_DIRECT_QLEN, 1000u32);
        tc::put(self.netlink, Object::Qdisc, self.position(), "htb", &options)
    }

    /// Adds or changes a class. The packets in it stay.
    pub fn put_class(self, minor: u16, class: &HtbClass) -> io::Result<()> {
        let [rate, ceil] = [class.rate_bps, class.ceil_bps].map(|bits| bits.div_ceil(8));
        let spec = |bytes: u64| RateSpec {
            link_layer: LINK_LAYER_ETHERNET,
            bytes_per_s: bytes.try_into().unwrap_or(u32::MAX),
            ..RateSpec::default()
        };
        let ticks = |ns: u64| (ns / NS_PER_TICK).try_into().unwrap_or(u32::MAX);
        let parameters = HtbOptions {
            rate: spec(rate),
            ceil: spec(ceil),
            rate_burst_ticks: ticks(class.rate_burst_ns),
            ceil_burst_ticks: ticks(class.ceil_burst_ns),
            quantum_bytes: class.quantum_bytes,
            priority: class.priority,
            ..HtbOptions::default()
        };
        let options =
            Payload::default().value(TCA_HTB_PARMS, parameters).value(TCA_HTB_RATE64, rate).value(TCA_HTB_CEIL64, ceil);
        let position = Position::new(self.ifindex, self.handle(class.parent), self.handle(minor));
        tc::put(self.netlink, Object::Class, position, "htb", &options)?;
        let Some(limit) = class.queue_bytes else { return Ok(()) };
        let put_queue = |kind, options| tc::put(self.netlink, Object::Qdisc, self.leaf(minor), kind, &options);
        // Without TBF the shares are rougher, and no more.
        match class.largest_packet_bytes.map(|largest| put_queue("tbf", cutter(limit, largest))) {
            Some(Ok(())) => Ok(()),
            _ => put_queue("bfifo", Payload::with_header(&limit)),
        }
    }

    pub fn delete_class(self, minor: u16) -> io::Result<()> {
        tc::delete(self.netlink, Object::Class, Position::new(self.ifindex, 0, self.handle(minor)))
    }

    /// By minor number: the parent's, and the statistics.
    pub fn classes(self) -> io::Result<HashMap<u16, (u16, QueueStatistics)>> {
        let classes = tc::list(self.netlink, Object::Class, self.ifindex, self.handle(0))?;
        Ok(classes
            .iter()
            .map(|class| (class.position.handle as u16, (class.position.parent as u16, QueueStatistics::of(class))))
            .collect())
    }

    fn leaf(self, minor: u16) -> Position {
        Position::new(self.ifindex, self.handle(minor), 0)
    }
}

/// A TBF that never holds anything back. It is the one plain queue that cuts aggregates up.
fn cutter(limit_bytes: u32, largest_packet_bytes: u32) -> Payload {
    const TCA_TBF_PARMS: u16 = 1;
    const TCA_TBF_RATE64: u16 = 4;
    const TCA_TBF_BURST: u16 = 6;
    const BYTES_PER_S: u64 = 125_000_000_000;
    // `struct tc_tbf_qopt`: the rate, the peak rate, and then the limit and two sizes.
    let rate = RateSpec { link_layer: LINK_LAYER_ETHERNET, bytes_per_s: u32::MAX, ..RateSpec::default() };
    let parameters = [bytemuck::cast(rate), [0; 3], [limit_bytes, 0, 0]];
    Payload::default()
        .value(TCA_TBF_PARMS, parameters)
        .value(TCA_TBF_RATE64, BYTES_PER_S)
        .value(TCA_TBF_BURST, largest_packet_bytes)
}

/// `minors`, each parent before its children. `parent_of` gives `None` for a class that it does not know.
pub fn parents_first(minors: impl Iterator<Item = u16>, parent_of: impl Fn(u16) -> Option<u16>) -> Vec<u16> {
    let mut minors: Vec<_> = minors.collect();
    minors.sort_by_cached_key(|&minor| std::iter::successors(Some(minor), |&class| parent_of(class)).count());
    minors
}
