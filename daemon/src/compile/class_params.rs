//! The [`ClassParams`] of each child of a group: the numbers by which [`sluis_core::hierarchy`] decides.

use std::collections::BTreeSet;

use sluis_core::{
    hierarchy::{FULL_DEPTH, TICKS_PER_S},
    maps::class::ClassParams,
    meter::clock::NS_PER_S,
};

use crate::{
    interface::STANDARD_FRAME_BYTES,
    policy::{
        Policy,
        hierarchy::{Hierarchy, Node},
        limit::DEFAULT_BURST_NS,
    },
    units::{Rate, scale},
};

const FRAME_BITS: u64 = 8 * STANDARD_FRAME_BYTES as u64;
const AGGREGATE_BITS: u64 = 8 * 64_000;
/// A shaped child that is owed much would go ahead of its siblings for as long.
const SHAPING_CREDIT_NS: u64 = 20_000_000;

/// One for each node.
pub fn of_nodes(policy: &Policy, hierarchy: &Hierarchy) -> Vec<ClassParams> {
    let mut class_params = vec![ClassParams::default(); hierarchy.nodes.len()];
    for (index, group) in hierarchy.nodes.iter().enumerate().filter(|(_, node)| !node.children.is_empty()) {
        let children = || group.children.iter().map(|&child| &hierarchy.nodes[child]);
        let priorities: BTreeSet<u8> = children().map(|child| child.priority).collect();
        let all_weights_bps =
            children().map(|child| child.weight_bps * u64::from(child.subscriber_count)).sum::<u64>().max(1);
        let depth_bits =
            policy.entry(group.entry).limit().map_or(1, |limit| group.bursts(limit, STANDARD_FRAME_BYTES).1);

        // Each priority gets two steps for being owed, and one for each level that can push.
        let steps_per_priority = 2 + u64::from(group.height);
        let steps = steps_per_priority * priorities.len() as u64;
        // They take an eighth of the bucket, so that the rest outlasts a TCP timeout, unless a step
        // would then be lost between two frames.
        let step =
            scale(2 * FRAME_BITS, FULL_DEPTH, depth_bits).clamp(FULL_DEPTH / 8 / steps, FULL_DEPTH * 3 / 8 / steps);
        // A shaped child draws only when a packet comes, and no token must spill between two of them.
        let top = if group.shapes { FULL_DEPTH * 3 / 4 } else { FULL_DEPTH };

        // One draw of the lightest child moves the clock this far, and the others must not lose by it.
        let lightest = Rate::bits(children().map(|child| child.weight_bps).min().unwrap_or(1));
        let credit_ns = match group.shapes {
            true => SHAPING_CREDIT_NS.max(lightest.duration_ns(64 * FRAME_BITS)),
            false => DEFAULT_BURST_NS.max(lightest.duration_ns(AGGREGATE_BITS)),
        };
        for (&child_index, child) in group.children.iter().zip(children()) {
            let reserve = priorities.range(..child.priority).count() as u64 * steps_per_priority * step;
            let ticks_per_token = TICKS_PER_S / child.weight_bps;
            let credit_bits = Rate::bits(child.weight_bps).tokens_in(credit_ns).min(most_owed_bits(child));
            class_params[child_index] = ClassParams {
                ticks_per_token,
                credit_ticks: credit_bits.max(least_owed_bits(child)) * ticks_per_token,
                floor_bps: child
                    .guarantee_bps
                    .max(scale(child.weight_bps, group.guarantee_bps, all_weights_bps).min(child.weight_bps))
                    .max(1),
                parent: index as u32,
                priority: child.priority.into(),
                reserve: reserve as u32,
                outranked_reserve: (top - steps * step + reserve) as u32,
                reserve_step: step as u32,
                can_outrank: priorities.last().is_some_and(|&worst| child.priority < worst).into(),
                ..ClassParams::default()
            };
        }
    }
    let surcharges: Vec<_> = policy.entries().map(|entry| entry.throttle().lapse_surcharge).collect();
    for (index, params) in class_params.iter_mut().enumerate() {
        params.lapse_surcharge = surcharges[hierarchy.nodes[hierarchy.ancestors(index).last().unwrap_or(index)].entry];
    }
    class_params
}

fn most_owed_bits(child: &Node) -> u64 {
    scale(child.ceil_bps, DEFAULT_BURST_NS, NS_PER_S)
}

/// What a group is owed serves its own children as a bucket, so it needs room for their steps.
fn least_owed_bits(child: &Node) -> u64 {
    FRAME_BITS * if child.height > 0 { 64 } else { 32 }
}
