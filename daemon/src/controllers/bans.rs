//! Bans the keys that keep exceeding. The bans themselves are in the flow tables, so they hold and
//! end without the daemon.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use anyhow::Result;
use ipnet::IpNet;
use sluis_core::flows::Key;

use super::{Controlled, log_change};
use crate::{
    engine::{
        Engine,
        keys::{KeyWords, Readings, WatchedKeys},
    },
    policy::{
        Policy,
        limit::{KeyPart, Per, STANDARD_FRAME_BYTES},
        matching::value_address,
        parse_prefix,
    },
    report::controls::BanReport,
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

/// By the key of their rule.
#[derive(Default)]
pub struct Bans {
    watched: BTreeMap<String, (Readings, Offences)>,
    /// By the name of their rule, as of the last review.
    pub counts: BTreeMap<String, usize>,
}

impl Bans {
    pub(super) fn review(&mut self, entries: &[Controlled], engine: &Engine, now_ns: u64) -> Result<()> {
        let (mut earlier, policy) = (std::mem::take(self).watched, &engine.running()?.policy);
        for entry in entries {
            let Some((keys, per)) = keys_of(engine, entry.index)? else { continue };
            let log =
                |slot, change: &str| log_change(&entry.title, Some(format!("{} {change}", describe(per, &keys, slot))));
            let is_allowed = |slot| {
                policy
                    .screened
                    .iter()
                    .any(|screened| !screened.blocks && has_address_in(per, keys.key(slot), screened.prefix))
            };
            let mut count = 0;
            for (slot, ends_ns) in keys.bans() {
                let reason = match entry.rule.controls.ban {
                    _ if ends_ns <= now_ns => "its time is up",
                    None => "the rule bans no more",
                    Some(_) if is_allowed(slot) => "it is allowed",
                    Some(_) => {
                        // The rate may have changed, and with it the debt that keeps the ban in its slot.
                        keys.ban(slot, ends_ns, now_ns);
                        count += 1;
                        continue;
                    }
                };
                keys.lift_ban(slot, now_ns);
                log(slot, &format!("is no longer banned: {reason}"));
            }

            let Some((ban, limit)) = entry.rule.controls.ban.zip(entry.rule.limit()) else { continue };
            let (mut readings, mut offences) = earlier.remove(&entry.key).unwrap_or_default();
            let threshold = ban.above.unwrap_or(limit.cir);
            let (elapsed_ns, mut offered) = keys.growth(&mut readings, |watch| watch.offered_tokens, now_ns);
            offered.retain(|&(slot, tokens)| tokens > threshold.tokens_in(elapsed_ns) && !is_allowed(slot));
            let excesses =
                offered.iter().map(|&(slot, tokens)| (keys.key(slot), tokens - limit.cir.tokens_in(elapsed_ns)));
            let burst_tokens = limit.bursts(STANDARD_FRAME_BYTES).bc + limit.frame_tokens(STANDARD_FRAME_BYTES);
            let guilty = offences.step(excesses, elapsed_ns, ban.after.as_nanos() as u64, burst_tokens);
            offered.retain(|&(slot, _)| guilty.contains(&keys.key(slot)));
            for (slot, _) in
                offered.into_iter().take((keys.slots().div_ceil(SLOTS_PER_BAN) as usize).saturating_sub(count))
            {
                keys.ban(slot, now_ns + ban.lasts.as_nanos() as u64, now_ns);
                count += 1;
                let [lasts, after] = [ban.lasts, ban.after].map(|time| print::span(time.as_secs()));
                log(slot, &format!("is banned for {lasts}: it offered over {} for {after}", print::rate(threshold)));
            }
            self.watched.insert(entry.key.clone(), (readings, offences));
            self.counts.insert(entry.rule.name.clone(), count);
        }
        Ok(())
    }

    /// Of `target`, a key as it is listed or an address in it, or else of all. Returns those that it lifted.
    pub fn lift(
        &mut self,
        engine: &Engine,
        rule: Option<&str>,
        target: Option<&str>,
        now_ns: u64,
    ) -> Result<Vec<BanReport>> {
        let (prefix, mut lifted) = (target.and_then(|target| parse_prefix(target).ok()), Vec::new());
        for_each_ban(engine, now_ns, |per, keys, slot, report| {
            let is_target = target.is_none_or(|target| target == report.key)
                || prefix.is_some_and(|prefix| has_address_in(per, keys.key(slot), prefix));
            if is_target && rule.is_none_or(|rule| rule == report.rule) {
                keys.lift_ban(slot, now_ns);
                log_change(
                    &format!("rule {}", report.rule),
                    Some(format!("{} is no longer banned: it was lifted", report.key)),
                );
                self.counts.entry(report.rule.clone()).and_modify(|count| *count = count.saturating_sub(1));
                lifted.push(report);
            }
        })?;
        Ok(lifted)
    }
}

/// Those that end last come first.
pub fn list(engine: &Engine, now_ns: u64) -> Result<Vec<BanReport>> {
    let mut bans = Vec::new();
    for_each_ban(engine, now_ns, |_, _, _, report| bans.push(report))?;
    bans.sort_by_key(|ban| std::cmp::Reverse(ban.ends_in_ms));
    Ok(bans)
}

fn for_each_ban(engine: &Engine, now_ns: u64, mut visit: impl FnMut(&Per, &WatchedKeys, u32, BanReport)) -> Result<()> {
    let policy: &Policy = &engine.running()?.policy;
    for (index, rule) in policy.rules.iter().enumerate() {
        let Some((keys, per)) = keys_of(engine, index)? else { continue };
        for (slot, ends_ns) in keys.bans().filter(|&(_, ends_ns)| ends_ns > now_ns) {
            let report = BanReport {
                rule: rule.name.clone(),
                key: describe(per, &keys, slot),
                ends_in_ms: (ends_ns - now_ns) / 1_000_000,
            };
            visit(per, &keys, slot, report);
        }
    }
    Ok(())
}

fn keys_of(engine: &Engine, entry: usize) -> Result<Option<(WatchedKeys, &Per)>> {
    Ok(engine
        .watched_keys(entry)?
        .zip(engine.running()?.policy.entry(entry).limit().and_then(|limit| limit.per.as_ref())))
}

fn describe(per: &Per, keys: &WatchedKeys, slot: u32) -> String {
    per.describe_key(&bytemuck::cast(keys.key(slot)))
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
    use sluis_core::clock::NS_PER_S;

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
