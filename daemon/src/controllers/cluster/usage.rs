//! Reads from the data path what a rule or a group uses of its overall rate.

use anyhow::Result;
use sluis_core::{
    counters::{RuleCounters, Tally},
    size::{TOKENS_PER_PACKET, Unit},
    tables::{Rule, RuleKind},
};

use super::demand::Usage;
use crate::{controllers::Controlled, engine::Running, policy::Role, report::offered};

/// A shaper whose packets wait longer than this on average has a standing queue.
const STANDING_DELAY_NS: u64 = 2_000_000;

/// The sums over an entry's takers, as of the last reading.
#[derive(Clone, Copy, Default)]
pub struct Gauge {
    packets: u64,
    refusals: u64,
    delay_ns: u64,
}

impl Gauge {
    pub(in crate::controllers) fn read(&mut self, entry: &Controlled, running: &Running, now_ns: u64) -> Result<Usage> {
        let (mut sums, mut passed_tokens) = (Self::default(), 0);
        for rule in entry.takers.iter().map(|&taker| &running.rules[taker]) {
            let counters = running.datapath.counters(rule.counters_id)?;
            let (passed, refusals) = passed_and_refused(rule, &counters);
            passed_tokens += match rule.unit {
                Unit::Bits => {
                    8 * passed.bytes.saturating_add_signed(passed.packets as i64 * i64::from(rule.overhead_bytes))
                }
                Unit::Packets => passed.packets * TOKENS_PER_PACKET,
            };
            sums.packets += offered(&counters).packets;
            sums.refusals += refusals;
            sums.delay_ns = sums.delay_ns.wrapping_add(counters.delay_ns);
        }
        let earlier = std::mem::replace(self, sums);
        let mean_delay_ns =
            sums.delay_ns.wrapping_sub(earlier.delay_ns) / sums.packets.saturating_sub(earlier.packets).max(1);
        let mut is_saturated = sums.refusals > earlier.refusals || mean_delay_ns > STANDING_DELAY_NS;

        // A key or a child may be refused for its own rate, with tokens to spare here.
        let (own, is_group) = (&running.rules[entry.index], entry.rule.role == Role::Group);
        if is_saturated && (is_group || own.has_total) {
            let state = &running.datapath.rule_states()?[own.buckets_id as usize];
            let (profile, bucket) = if is_group {
                (&own.profiles.committed, &state.shared.committed)
            } else {
                (&own.profiles.total, &state.total)
            };
            let supply = profile.at(now_ns);
            is_saturated = supply.level(bucket) < supply.burst() / 8 * 7;
        }
        if is_group {
            passed_tokens = running.datapath.counters(own.counters_id)?.carried_bits;
        }
        Ok(Usage { passed_tokens, is_saturated })
    }
}

/// What took tokens, and how many packets found none.
fn passed_and_refused(rule: &Rule, counters: &RuleCounters) -> (Tally, u64) {
    let unmetered = counters.banned.packets + counters.rejected.packets;
    if rule.kind != RuleKind::Shape {
        return (counters.conform, (counters.exceed.packets + counters.violate.packets).saturating_sub(unmetered));
    }
    let (all, dropped) = (offered(counters), if rule.observes { counters.spared } else { counters.dropped });
    let passed =
        Tally { packets: all.packets.saturating_sub(dropped.packets), bytes: all.bytes.saturating_sub(dropped.bytes) };
    (passed, (dropped.packets + counters.ecn_marked.packets).saturating_sub(unmetered))
}
