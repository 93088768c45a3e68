//! Who would have lost packets.

use std::{cmp::Reverse, collections::HashMap};

use serde::Serialize;
use sluis_core::{
    flows::Key,
    hash::{ALL_WORDS, KEY_WORDS},
    maps::context::PacketContext,
};

use crate::{
    api::counters::Tally,
    offline::simulation::Simulation,
    policy::{Entry, Policy, matching::value_address},
};

const SHOWN_PER_RULE: usize = 10;
/// Past this many keys the lighter half is forgotten, so that a flood from forged sources takes bounded memory.
const MAX_KEYS: usize = 1 << 19;

#[derive(Debug, Serialize)]
pub struct Victim {
    pub rule: String,
    /// The rule's own key, or a subscriber's id; else the source address.
    pub key: String,
    #[serde(flatten)]
    pub dropped: Tally,
}

/// By the rule's position and the key.
#[derive(Default)]
pub struct Victims(HashMap<(usize, [u64; KEY_WORDS]), Tally>);

impl Victims {
    pub fn add(&mut self, simulation: &Simulation, context: &PacketContext, lost: Tally) {
        if self.0.len() >= MAX_KEYS {
            let mut weights: Vec<_> = self.0.values().map(|tally| tally.bytes).collect();
            let median = *weights.select_nth_unstable(MAX_KEYS / 2).1;
            self.0.retain(|_, tally| tally.bytes > median);
        }
        let (position, packet) = (context.rule_index as usize, &context.packet);
        let keying = &simulation.compiled.rules[position].keying;
        let key = match (context.subscriber_class, keying.slots) {
            (0, 0) => bytemuck::cast(Key { src: packet.src, ..Key::default() }),
            (0, _) => keying.key(packet, 1, ALL_WORDS),
            _ => [context.account.into(); KEY_WORDS],
        };
        let tally = self.0.entry((position, key)).or_default();
        (tally.packets, tally.bytes) = (tally.packets + lost.packets, tally.bytes + lost.bytes);
    }

    /// In the order of the rules, and then of the bytes lost.
    pub fn worst(self, policy: &Policy) -> Vec<Victim> {
        let mut all: Vec<_> = self.0.into_iter().collect();
        all.sort_unstable_by_key(|&((position, key), tally)| (position, Reverse(tally.bytes), key));
        let victim = |&((position, key), dropped): &((usize, [u64; KEY_WORDS]), Tally)| {
            let (rule, parts) = (policy.entry(position), bytemuck::cast::<_, Key>(key));
            let key = match rule.limit().and_then(|limit| limit.per.as_ref()) {
                Some(per) => per.describe_key(&parts),
                None if matches!(rule, Entry::Plan(..)) => policy.subscribers.list[key[0] as usize].id.to_string(),
                None => value_address(parts.src.into()).to_string(),
            };
            Victim { rule: rule.name().to_owned(), key, dropped }
        };
        let by_rule = all.chunk_by(|one, other| one.0.0 == other.0.0);
        by_rule.flat_map(|of_rule| of_rule.iter().take(SHOWN_PER_RULE)).map(victim).collect()
    }
}
