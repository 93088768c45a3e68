//! What the shaper remembers of each flow (5-tuple) that uses a queue.

use crate::{
    error::Result,
    flows::Key,
    hash::KEY_WORDS,
    maps::{
        Tables,
        context::PacketContext,
        shaper::{SHAPER_FLOW_SLOTS, ShaperFlow, Shaping},
    },
    meter::bucket::leaked,
};

/// A flow may use either slot of a pair.
const WAYS: u32 = 2;
/// A flow that has been silent for this long gives its slot up.
const IDLE_NS: u64 = 500_000_000;
/// The qdisc sends a packet a little after its time.
const LATENESS_NS: u64 = 1_000_000;

/// A flow without a slot is never sparse and never signalled: it just queues.
pub(super) struct QueuedFlow<'t> {
    entry: &'t ShaperFlow,
    has_slot: bool,
}

#[inline(always)]
pub(super) fn find<'t>(tables: &'t impl Tables, context: &PacketContext) -> Result<QueuedFlow<'t>> {
    // With the rule in the key: a packet can be shaped on its way in and again on its way out.
    let key = Key { mark: tables.rule(context.rule_index)?.buckets_id, ..Key::of(&context.packet, 0) };
    let fingerprint = tables.features().seeds.hash(&bytemuck::cast::<Key, [u64; KEY_WORDS]>(key)) | 1;
    let index = (fingerprint >> 32) as u32 % (SHAPER_FLOW_SLOTS / WAYS) * WAYS;
    let (first, second) = (tables.shaper_flow(index)?, tables.shaper_flow(index + 1)?);

    let is_idle = |entry: &ShaperFlow| {
        entry.fingerprint.get() == 0 || entry.seen_ns.get().max(entry.departure_ns.get()) + IDLE_NS < context.now_ns
    };
    let entry = match () {
        _ if first.fingerprint.get() == fingerprint => first,
        _ if second.fingerprint.get() == fingerprint => second,
        _ if is_idle(first) => first,
        _ if is_idle(second) => second,
        _ => return Ok(QueuedFlow { entry: first, has_slot: false }),
    };
    if entry.fingerprint.get() != fingerprint {
        entry.fingerprint.set(fingerprint);
        // It may have been a stray a moment ago.
        entry.departure_ns.set(first.strays_departure_ns.get());
        entry.usage.set(0);
        entry.seen_ns.set(context.now_ns);
        entry.codel.reset();
    }
    Ok(QueuedFlow { entry, has_slot: true })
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
