//! Lets HTB send what waits in it before it takes a lower rate.
//!
//! Those packets have been counted as passed, so they must not be dropped, and at the new rate they
//! would wait longer than `max-delay`. Meanwhile the buckets hold the new rate by what they admit.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use sluis_core::{maps::rule::Profiles, meter::bucket::wait_for};

use super::{DataPlane, Running, Strictness, id_allocation::Inheritance};
use crate::{compile::queues::Qdisc, sys::system::now_ns};

pub struct Slowdown {
    due_ns: u64,
    /// The classes that keep their rate until then.
    minors: BTreeSet<u32>,
    /// What each device gets then.
    qdiscs: BTreeMap<u32, Qdisc>,
}

impl DataPlane {
    /// Before the qdiscs of `next` are installed.
    pub(super) fn postpone_slowdown(&self, next: &mut Running, inheritances: &[Inheritance]) -> Result<()> {
        let Some(running) = &self.running else { return Ok(()) };
        let pending = running.slowdown.as_ref().filter(|slowdown| slowdown.due_ns > now_ns());
        let (mut due_ns, mut minors) =
            pending.map(|slowdown| (slowdown.due_ns, slowdown.minors.clone())).unwrap_or_default();
        let mut backlog_bits = None;
        for range in next.htb_ranges.iter().filter(|range| range.keys.is_some()) {
            let entry = next.hierarchy.nodes[range.node].entry;
            let old = inheritances[entry].levels_from().map(|old| old.profiles);
            let [new_rate, old_rate] =
                [Some(next.rules[entry].profiles), old].map(|profiles| profiles.map(slowest_rate));
            let Some(new_rate) = new_rate.filter(|_| new_rate < old_rate) else { continue };
            let backlog_bits = match &backlog_bits {
                Some(known) => known,
                None => backlog_bits.insert(self.backlog_bits(running)?),
            };
            let classes = range.first..range.first + range.count();
            let longest_bits = classes.filter_map(|minor| backlog_bits.get(&minor).copied()).max().unwrap_or(0);
            let max_delay_ns = next.rules[entry].shaping.max_delay_ns;
            if wait_for(-longest_bits, new_rate) > max_delay_ns {
                due_ns = due_ns.max(now_ns() + max_delay_ns);
                let path: Vec<_> = next.hierarchy.ancestors(range.node).chain([range.node]).collect();
                let htb_ranges = next.htb_ranges.iter().filter(|other| path.contains(&other.node));
                minors.extend(htb_ranges.flat_map(|range| range.first..range.first + range.count()));
            }
        }
        if minors.is_empty() {
            return Ok(());
        }
        let qdiscs = next.qdiscs.clone();
        for (ifindex, qdisc) in &mut next.qdiscs {
            let (Qdisc::Htb(classes), Some(Qdisc::Htb(current))) = (qdisc, running.qdiscs.get(ifindex)) else {
                continue;
            };
            for (minor, class) in classes.iter_mut().filter(|(minor, _)| minors.contains(&u32::from(**minor))) {
                let is_faster = |old: &&_| class.is_slowed_from(old);
                *class = *current.get(minor).filter(is_faster).unwrap_or(class);
            }
        }
        next.slowdown = Some(Slowdown { due_ns, minors, qdiscs });
        Ok(())
    }

    /// Several times a second.
    pub fn finish_slowdown(&mut self) -> Result<()> {
        let is_due =
            |running: &mut Running| running.slowdown.as_ref().is_some_and(|slowdown| slowdown.due_ns <= now_ns());
        let Some(mut running) = self.running.take_if(is_due) else { return Ok(()) };
        let mut wanted = running.slowdown.take().map(|slowdown| slowdown.qdiscs).unwrap_or_default();
        wanted.retain(|ifindex, _| running.qdiscs.contains_key(ifindex));
        let current = std::mem::replace(&mut running.qdiscs, wanted);
        running.strictness = Strictness::Lenient;
        let outcome = self.install_qdiscs(&mut running, &current);
        self.report_shortfalls(&running);
        self.running = Some(running);
        outcome
    }
}

/// Of one key, or of `total` if that is less.
fn slowest_rate(profiles: Profiles) -> u64 {
    let rates = [profiles.committed, profiles.total].map(|profile| profile.clock.tokens_per_s());
    rates.into_iter().filter(|&rate| rate > 0).min().unwrap_or(u64::MAX)
}
