//! The qdiscs of the fq back end.
//!
//! Each transmit queue in use gets a `prio` with two bands. The first has a qdisc of the
//! kind that the queue had, for all that no rule shapes. The second has the fq. A device that
//! carries only shaped packets gets a bare fq on each queue.

use std::{fs, io};

use sluis_core::maps::hook::FQ_PRIORITY;

use super::{
    netlink::Payload,
    qdisc_dump::DeviceQdiscs,
    qdiscs::{QueueStatistics, Root},
    tc::{self, Found, Object, Position},
};

const TCA_FQ_PLIMIT: u16 = 1;
const TCA_FQ_FLOW_PLIMIT: u16 = 2;
const TCA_FQ_BUCKETS_LOG: u16 = 8;
const TCA_FQ_ORPHAN_MASK: u16 = 10;
const TCA_FQ_HORIZON: u16 = 14;
const TCA_FQ_PRIOMAP: u16 = 16;

/// What the queues in use on one device may hold together.
pub const DEVICE_PACKETS: u32 = 1 << 18;
/// fq tells forwarded flows apart by these bits of their hash. Flows that it takes for one wait for each other.
const ORPHAN_MASK: u32 = u32::MAX >> 1;
/// Under mq, the qdisc of a queue has this major number plus the queue's.
const QUEUE_MAJOR_BASE: u32 = 0x3000;
const UNSHAPED_BAND: u32 = 1;
const SHAPED_BAND: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FqSettings {
    /// The most that the rules can have waiting.
    pub packets: u32,
    pub packets_per_flow: u32,
    pub horizon_us: u32,
    pub carries_unshaped: bool,
}

/// A driver may allocate hundreds and use a few. It can start more at any time, with no notice.
#[derive(Clone, Copy, Debug)]
pub struct TransmitQueues {
    pub allocated: u32,
    pub in_use: u32,
}

impl TransmitQueues {
    pub const ONE: Self = Self { allocated: 1, in_use: 1 };
}

impl FqSettings {
    /// For one of `queues` that share [`DEVICE_PACKETS`].
    fn options(self, queues: u32) -> Payload {
        let share = DEVICE_PACKETS / queues;
        let packets = self.packets.min(share);
        // Each bucket is a tree, so a few dozen flows in one cost little.
        let buckets_log2 = (packets / 8).clamp(1 << 10, 1 << 15).ilog2();
        Payload::default()
            .value(TCA_FQ_PLIMIT, packets)
            // One flow leaves room for the others.
            .value(TCA_FQ_FLOW_PLIMIT, self.packets_per_flow.min(share - share / 4))
            .value(TCA_FQ_BUCKETS_LOG, buckets_log2)
            .value(TCA_FQ_ORPHAN_MASK, ORPHAN_MASK)
            .value(TCA_FQ_HORIZON, self.horizon_us)
            // Since Linux 6.7 the limit holds for each of three bands, so use only one. Older kernels ignore this.
            .bytes(TCA_FQ_PRIOMAP, &priority_map(3, [1; 16]))
    }
}

impl Root<'_> {
    /// Builds the tree, or mends it and changes its limits. Packets stay in the qdiscs that are right.
    ///
    /// The kernel stops and empties all queues of the device for a new root, and again for each new child of mq.
    /// So the queues that are not in use are left alone.
    pub fn put_fq(self, settings: FqSettings, queues: TransmitQueues, found: &DeviceQdiscs) -> io::Result<()> {
        let queue_kind = if settings.carries_unshaped { "prio" } else { "fq" };
        let root_kind = if queues.allocated > 1 { "mq" } else { queue_kind };
        // The kernel cannot change the kind under a handle.
        if found.at(self.position()).is_some_and(|root| root.kind != root_kind) {
            self.remove()?;
            let mut defaults = DeviceQdiscs::default();
            if let Some(root) = tc::qdisc_at(self.netlink, self.ifindex, tc::ROOT)? {
                defaults.push(root);
            }
            return self.put_fq(settings, queues, &defaults);
        }
        let unshaped_kind = settings.carries_unshaped.then(|| self.unshaped_kind(found));
        let options = settings.options(queues.in_use);
        if queues.allocated <= 1 {
            return self.put_queue(self.position(), &options, unshaped_kind.as_deref(), found);
        }
        if found.at(self.position()).is_none() {
            tc::put(self.netlink, Object::Qdisc, self.position(), "mq", &Payload::default())?;
        }
        for queue in 1..=queues.in_use {
            self.put_queue(self.queue_position(queue as u16), &options, unshaped_kind.as_deref(), found)?;
        }
        Ok(())
    }

    fn put_queue(
        self,
        queue: Position,
        fq: &Payload,
        unshaped_kind: Option<&str>,
        found: &DeviceQdiscs,
    ) -> io::Result<()> {
        let put =
            |position, kind: &str, options: &Payload| tc::put(self.netlink, Object::Qdisc, position, kind, options);
        let Some(unshaped_kind) = unshaped_kind else { return put(queue, "fq", fq) };
        let is_new = found.at(queue).is_none();
        if is_new {
            let mut bands = [UNSHAPED_BAND as u8 - 1; 16];
            bands[FQ_PRIORITY as usize] = SHAPED_BAND as u8 - 1;
            put(queue, "prio", &Payload(priority_map(2, bands)))?;
        }
        put(band(queue, SHAPED_BAND), "fq", fq)?;
        if is_new || found.at(band(queue, UNSHAPED_BAND)).is_none() {
            put(band(queue, UNSHAPED_BAND), unshaped_kind, &Payload::default())?;
        }
        Ok(())
    }

    /// The kind that the kernel gave this device, or else the one that it would give now.
    fn unshaped_kind(self, found: &DeviceQdiscs) -> String {
        let prios = self.queues(found).into_iter().filter(|queue| queue.kind == "prio");
        let carried_over = prios.filter_map(|prio| found.at(band(prio.position, UNSHAPED_BAND)));
        let kernels_own = found.iter().filter(|qdisc| qdisc.position.handle == 0 && qdisc.kind != "mq");
        let kind = carried_over.chain(kernels_own).next().map(|qdisc| qdisc.kind.clone());
        // Only the first network namespace has this file.
        let kind = kind.or_else(|| fs::read_to_string("/proc/sys/net/core/default_qdisc").ok());
        match kind.as_deref().map(str::trim) {
            None => "pfifo_fast",
            // No band can have this kind. Such a device takes each packet at once, so none waits here.
            Some("noqueue") => "pfifo",
            Some(kind) => kind,
        }
        .to_owned()
    }

    /// Whether each queue in use has all its qdiscs.
    pub(super) fn has_whole_fq_tree(self, found: &DeviceQdiscs, queues_in_use: u32) -> bool {
        let is_whole = |position| {
            let Some(queue) = found.at(position) else { return false };
            let has_unshaped_band = queue.kind == "fq" || found.at(band(position, UNSHAPED_BAND)).is_some();
            has_unshaped_band && fq_of(queue, found).is_some()
        };
        match found.at(self.position()) {
            Some(root) if root.kind == "mq" => {
                (1..=queues_in_use).all(|queue| is_whole(self.queue_position(queue as u16)))
            }
            _ => is_whole(self.position()),
        }
    }

    /// Of a tree that holds packets: whether they are all in the bands for unshaped traffic.
    pub(super) fn holds_only_unshaped_packets(self) -> io::Result<bool> {
        let mut bands = tc::list(self.netlink, Object::Class, self.ifindex, 0)?;
        bands.retain(|class| class.kind == "prio" && class.position.handle & 0xffff == SHAPED_BAND);
        Ok(!bands.is_empty() && bands.iter().all(|band| QueueStatistics::of(band).packets == 0))
    }

    /// The qdiscs that hold shaped packets.
    pub(super) fn fqs(self, found: &DeviceQdiscs) -> Vec<&Found> {
        self.queues(found).into_iter().filter_map(|queue| fq_of(queue, found)).collect()
    }

    /// The topmost qdisc of each transmit queue, if the root is ours.
    fn queues(self, found: &DeviceQdiscs) -> Vec<&Found> {
        match found.at(self.position()) {
            Some(root) if root.kind == "mq" => {
                found.iter().filter(|qdisc| qdisc.position.parent >> 16 == self.handle(0) >> 16).collect()
            }
            root => Vec::from_iter(root),
        }
    }

    fn queue_position(self, queue: u16) -> Position {
        Position::new(self.ifindex, self.handle(queue), (QUEUE_MAJOR_BASE + u32::from(queue)) << 16)
    }
}

/// The kernel chooses the handle.
fn band(prio: Position, band: u32) -> Position {
    Position::new(prio.ifindex, prio.handle | band, 0)
}

fn fq_of<'a>(queue: &'a Found, found: &'a DeviceQdiscs) -> Option<&'a Found> {
    let holder = if queue.kind == "prio" { found.at(band(queue.position, SHAPED_BAND))? } else { queue };
    (holder.kind == "fq").then_some(holder)
}

/// `struct tc_prio_qopt`: the number of bands, and the band of each priority.
fn priority_map(band_count: u32, bands: [u8; 16]) -> Vec<u8> {
    [&band_count.to_ne_bytes()[..], &bands].concat()
}
