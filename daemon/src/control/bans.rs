//! Bans the keys that keep exceeding. The bans themselves are in the flow tables, so they hold and
//! end without the daemon.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use ipnet::IpNet;
use sluis_core::{flows::Key, hash::KeyWords};

use super::{
    Controlled, KeyAction, log_change,
    samples::{BanSample, KeyUsage},
};
use crate::{
    api::controls::BanReport,
    interface::STANDARD_FRAME_BYTES,
    policy::{
        AclEntry, EntryId, Policy,
        limit::{KeyPart, Per},
        matching::value_address,
        parse_prefix,
    },
    units::print,
};

/// A banned key keeps its slot, and a flood of them must leave room for the others.
const SLOTS_PER_BAN: u32 = 4;
/// Readings come about a second apart, never exactly.
const TIMING_SLACK_NS: u64 = 100_000_000;

/// For each key: how long it has been over the threshold without a break, and by how many tokens over CIR.
#[derive(Default)]
struct Offences(HashMap<KeyWords, (u64, u64)>);

impl Offences {
    /// `offenders` were over it in the last `elapsed_ns`. Returns those that have now been for
    /// `patience_ns`, and by more than their burst allows.
    fn step(
        &mut self,
        offenders: impl Iterator<Item = (KeyWords, u64)>,
        elapsed_ns: u64,
        patience_ns: u64,
        burst_tokens: u64,
    ) -> HashSet<KeyWords> {
        let lasting = offenders.map(|(key, tokens)| {
            let (lasted_ns, excess_tokens) = self.0.get(&key).copied().unwrap_or_default();
            (key, (lasted_ns + elapsed_ns, excess_tokens + tokens))
        });
        self.0 = lasting.collect();
        let guilty = self.0.extract_if(|_, (lasted_ns, excess_tokens)| {
            *lasted_ns + TIMING_SLACK_NS >= patience_ns && *excess_tokens > burst_tokens
        });
        guilty.map(|(key, _)| key).collect()
    }
}

#[derive(Default)]
pub struct Bans {
    offences: BTreeMap<EntryId, Offences>,
    /// By the name of their rule, as of the last review.
    pub counts: BTreeMap<String, usize>,
}

impl Bans {
    pub(super) fn review(
        &mut self,
        entries: &[Controlled],
        mut samples: BTreeMap<EntryId, BanSample>,
        acl: &[AclEntry],
        now_ns: u64,
    ) -> Vec<KeyAction> {
        let mut earlier = std::mem::take(self).offences;
        let allows: Vec<_> = acl.iter().filter(|listed| !listed.blocks).map(|listed| listed.prefix).collect();
        let mut actions = Vec::new();
        for entry in entries {
            let Some((per, sample)) = entry.limit.per.as_ref().zip(samples.remove(&entry.id)) else { continue };
            let log = |key: KeyWords, change: &str| {
                log_change(&entry.title, Some(format!("{} {change}", describe(per, key))))
            };
            let is_allowed = |key| allows.iter().any(|&prefix| has_address_in(per, key, prefix));

            let mut count = 0;
            for (key, ends_ns) in sample.bans {
                let reason = match entry.controls.ban {
                    _ if ends_ns <= now_ns => "its time is up",
                    None => "the rule bans no more",
                    Some(_) if is_allowed(key) => "it is allowed",
                    Some(_) => {
                        count += 1;
                        continue;
                    }
                };
                actions.push(KeyAction::LiftBan { entry: entry.index, key });
                log(key, &format!("is no longer banned: {reason}"));
            }

            let Some(ban) = entry.controls.ban else { continue };
            let limit = &entry.limit;
            let threshold = ban.above.unwrap_or(limit.cir);
            let KeyUsage { elapsed_ns, tokens: mut offered } = sample.offered;
            offered.retain(|&(key, tokens)| tokens > threshold.tokens_in(elapsed_ns) && !is_allowed(key));
            let excesses = offered.iter().map(|&(key, tokens)| (key, tokens - limit.cir.tokens_in(elapsed_ns)));
            let burst_tokens = limit.bursts(STANDARD_FRAME_BYTES).bc + limit.frame_tokens(STANDARD_FRAME_BYTES);
            let mut offences = earlier.remove(&entry.id).unwrap_or_default();
            let guilty = offences.step(excesses, elapsed_ns, ban.after.as_nanos() as u64, burst_tokens);

            let room = (sample.slots.div_ceil(SLOTS_PER_BAN) as usize).saturating_sub(count);
            for (key, _) in offered.into_iter().filter(|(key, _)| guilty.contains(key)).take(room) {
                actions.push(KeyAction::Ban { entry: entry.index, key, ends_ns: now_ns + ban.lasts.as_nanos() as u64 });
                count += 1;
                let [lasts, after] = [ban.lasts, ban.after].map(|time| print::span(time.as_secs()));
                log(key, &format!("is banned for {lasts}: it offered over {} for {after}", print::rate(threshold)));
            }
            self.offences.insert(entry.id.clone(), offences);
            self.counts.insert(entry.name.clone(), count);
        }
        actions
    }

    /// For `sluis unban`.
    pub fn lift(&mut self, ban: &ListedBan) -> KeyAction {
        let BanReport { rule, key, .. } = &ban.report;
        log_change(&format!("rule {rule}"), Some(format!("{key} is no longer banned: it was lifted")));
        self.counts.entry(rule.clone()).and_modify(|count| *count = count.saturating_sub(1));
        KeyAction::LiftBan { entry: ban.entry, key: ban.key }
    }
}

/// A ban in force.
pub struct ListedBan<'p> {
    entry: usize,
    per: &'p Per,
    key: KeyWords,
    pub report: BanReport,
}

impl<'p> ListedBan<'p> {
    /// `None` if it has ended. `entry` is the index of a rule.
    pub fn new(policy: &'p Policy, entry: usize, (key, ends_ns): (KeyWords, u64), now_ns: u64) -> Option<Self> {
        let rule = &policy.rules[entry];
        let per = rule.limit()?.per.as_ref()?;
        let ends_in_ms = ends_ns.checked_sub(now_ns + 1)? / 1_000_000;
        Some(Self {
            entry,
            per,
            key,
            report: BanReport { rule: rule.name.clone(), key: describe(per, key), ends_in_ms },
        })
    }

    /// `target` is a key as it is listed, or an address in it.
    pub fn is_of(&self, target: &str) -> bool {
        target == self.report.key || parse_prefix(target).is_ok_and(|prefix| has_address_in(self.per, self.key, prefix))
    }
}

fn describe(per: &Per, key: KeyWords) -> String {
    per.describe_key(&bytemuck::cast(key))
}

fn has_address_in(per: &Per, key: KeyWords, prefix: IpNet) -> bool {
    let (key, is_flow): (Key, _) = (bytemuck::cast(key), per.parts.contains(&KeyPart::Flow));
    let overlaps = |address: IpAddr| {
        let length = if address.is_ipv4() { per.ipv4_prefix } else { per.ipv6_prefix };
        prefix.contains(&address) || (!is_flow && IpNet::new(address, length).is_ok_and(|own| own.contains(&prefix)))
    };
    let named = [(KeyPart::Src, key.src), (KeyPart::Dst, key.dst)]
        .into_iter()
        .filter(|(part, _)| is_flow || per.parts.contains(part));
    named.map(|(_, address)| value_address(address.into())).any(overlaps)
}

#[cfg(test)]
mod tests {
    use sluis_core::meter::clock::NS_PER_S;

    use super::*;

    #[test]
    fn only_an_unbroken_run_of_offences_beyond_the_burst_is_banned() {
        let (mut offences, [steady, pausing, bursting]) = (Offences::default(), [[1; 6], [2; 6], [3; 6]]);
        let guilty = |second: u64| {
            let offenders =
                [(steady, 500), (bursting, 100)].into_iter().chain((second % 3 != 2).then_some((pausing, 500)));
            Vec::from_iter(offences.step(offenders, NS_PER_S - 1000, 3 * NS_PER_S, 1000))
        };
        assert_eq!(
            (0..6).map(guilty).collect::<Vec<_>>(),
            [vec![], vec![], vec![steady], vec![], vec![], vec![steady]]
        );
    }
}
