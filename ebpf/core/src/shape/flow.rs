//! What the shaper remembers of each flow (5-tuple) that uses a queue.

use bytemuck::Zeroable;

use super::{Shaping, codel::Codel, leaked};
use crate::{case::Case, flows::Key, hash::KEY_WORDS, tables::Tables, word::Word};

pub const QUEUED_FLOW_SLOTS: u32 = 1 << 15;
/// A flow may use either slot of a pair.
const WAYS: u32 = 2;
/// A flow that has been silent for this long gives its slot up.
const IDLE_NS: u64 = 500_000_000;
/// The qdisc sends a packet a little after its time.
const LATENESS_NS: u64 = 1_000_000;

/// A flow's packets come on one CPU at a time, so plain reads and writes do.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct FlowEntry {
    tag: Word,
    /// When its last packet in the bulk lane leaves.
    departure_ns: Word,
    /// The tokens that it took lately, as of `seen_ns`.
    usage: Word,
    seen_ns: Word,
    codel: Codel,
    /// In the first slot of a pair: `departure_ns` of the flows that found both slots taken.
    strays_departure_ns: Word,
}

/// A flow without a slot is never sparse and never signalled: it just queues.
pub(super) struct QueuedFlow<'t> {
    entry: &'t FlowEntry,
    has_slot: bool,
}

#[inline(always)]
pub(super) fn find<'t>(tables: &'t impl Tables, case: &Case) -> Option<QueuedFlow<'t>> {
    // With the rule in the key: a packet can be shaped on its way in and again on its way out.
    let key = Key { mark: tables.rule(case.rule_index)?.buckets_id, ..Key::of(&case.packet, 0) };
    let tag = tables.layout().seeds.hash(&bytemuck::cast::<Key, [u64; KEY_WORDS]>(key)) | 1;
    let index = (tag >> 32) as u32 % (QUEUED_FLOW_SLOTS / WAYS) * WAYS;
    let (first, second) = (tables.queued_flow(index)?, tables.queued_flow(index + 1)?);

    let is_idle = |entry: &FlowEntry| {
        entry.tag.get() == 0 || entry.seen_ns.get().max(entry.departure_ns.get()) + IDLE_NS < case.now_ns
    };
    let entry = match () {
        _ if first.tag.get() == tag => first,
        _ if second.tag.get() == tag => second,
        _ if is_idle(first) => first,
        _ if is_idle(second) => second,
        _ => return Some(QueuedFlow { entry: first, has_slot: false }),
    };
    if entry.tag.get() != tag {
        entry.tag.set(tag);
        // It may have been a stray a moment ago.
        entry.departure_ns.set(first.strays_departure_ns.get());
        entry.usage.set(0);
        entry.seen_ns.set(case.now_ns);
        entry.codel.reset();
    }
    Some(QueuedFlow { entry, has_slot: true })
}

impl QueuedFlow<'_> {
    /// Whether to mark or drop this packet. Signals are at least `rest_ns` apart; `None` holds them back.
    #[inline(always)]
    pub fn is_signalled(&self, wait_ns: u64, target_ns: u64, rest_ns: Option<u64>, now_ns: u64) -> bool {
        // A sender learns of a loss only from a packet that gets through after it. So the flow must
        // have one waiting, whose acknowledgement brings another, and that one must be spared.
        let codel = &self.entry.codel;
        let has_rested = |rest_ns| codel.last_signal_ns() + rest_ns <= self.entry.seen_ns.get();
        let may_signal = rest_ns.is_some_and(has_rested) && self.has_waiting(now_ns);
        self.has_slot && codel.signals(wait_ns, target_ns, may_signal, now_ns)
    }

    #[inline(always)]
    fn has_waiting(&self, now_ns: u64) -> bool {
        self.entry.departure_ns.get() > now_ns
    }

    #[inline(always)]
    pub fn may_have_waiting(&self, now_ns: u64) -> bool {
        !self.has_slot || self.has_waiting(now_ns.saturating_sub(LATENESS_NS))
    }

    /// Its usage if it takes `tokens` now. Usage leaks away, so a steady flow's settles at what it
    /// takes in one window.
    #[inline(always)]
    pub fn usage_with(&self, tokens: u64, shaping: &Shaping, now_ns: u64) -> u64 {
        if !self.has_slot {
            return tokens;
        }
        let silent_ns = now_ns.saturating_sub(self.entry.seen_ns.get());
        leaked(self.entry.usage.get(), silent_ns, shaping.window_log2_ns) + tokens
    }

    /// `wait_ns` is `None` for a sparse packet. Returns the packet's delay.
    #[inline(always)]
    pub fn note_queued(&self, usage: u64, now_ns: u64, wait_ns: Option<u64>) -> u64 {
        let entry = self.entry;
        if !self.has_slot {
            let delay_ns = wait_ns.unwrap_or(0);
            entry.strays_departure_ns.set(entry.strays_departure_ns.get().max(now_ns + delay_ns));
            return delay_ns;
        }
        entry.usage.set(usage);
        entry.seen_ns.set(now_ns);
        let Some(wait_ns) = wait_ns else { return 0 };
        // A refund or a change of rate can shorten the wait. The flow's order holds all the same.
        let departure_ns = (now_ns + wait_ns).max(entry.departure_ns.get());
        entry.departure_ns.set(departure_ns);
        departure_ns - now_ns
    }
}
