//! Replaces the running policy with another.
//!
//! All that can fail or take long happens first, beside the running policy and unseen by packets.
//! The switch itself only points each hook at the new program.

use std::{collections::BTreeSet, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use sluis_core::tables::Rule;

use super::{
    Engine, Running,
    attach::{WantedHooks, wanted_hooks},
    buckets,
    placement::{Inheritance, place},
    record::Placement,
};
use crate::{
    compile::{Index, compile},
    interface::Interface,
    kernel::{datapath::DataPath, hooks::Hook, system::now_ns},
    policy::Policy,
};

/// New rates start this long after the switch begins, by when every hook has switched.
const RATE_CHANGE_LEAD_NS: u64 = 10_000_000;
const RATE_CHANGE_LEAD_PER_HOOK_NS: u64 = 100_000;

impl Engine {
    /// On failure, what ran before runs on.
    pub fn enforce(&mut self, policy: Arc<Policy>, interfaces: Vec<Interface>) -> Result<()> {
        let hooks = wanted_hooks(&policy, &interfaces, self.tc_kind)?;
        let mut compiled = compile(&policy, Index::new(&policy.rules), &interfaces, self.record.seeds, now_ns());
        let names = policy.rules.iter().map(|rule| rule.name.as_str());
        let inheritances = place(&self.record.rules, names.zip(&mut compiled.rules));
        let datapath = DataPath::new(&compiled, Some(&self.pins))?;
        let mut next = Running { policy, interfaces, hooks, rules: compiled.rules, datapath };

        let (rules_before, hooks_before) = (self.record.rules.clone(), self.record.hooks.clone());
        let outcome = self.prepare(&mut next, &inheritances).and_then(|()| self.switch(&mut next, &inheritances));
        let placements = next.placements();
        let (kept, given_up) = if outcome.is_ok() { (placements, rules_before) } else { (rules_before, placements) };
        let kept_hooks = if outcome.is_ok() { next.hooks.keys().copied().collect() } else { hooks_before };
        self.record.rules = kept;
        if outcome.is_err() {
            self.switch_back();
        }
        if let Err(error) = self.tidy_up(&next.datapath, given_up.values(), &kept_hooks) {
            log::warn!("cannot tidy up after a change of policy: {error:#}");
        }
        outcome.map(|()| self.running = Some(next))
    }

    fn prepare(&mut self, next: &mut Running, inheritances: &[Inheritance]) -> Result<()> {
        for hook in next.hooks.keys() {
            next.datapath.load(hook.program())?;
        }
        buckets::prepare(&mut next.datapath, &next.rules, inheritances)?;

        for (rule, compiled) in next.policy.rules.iter().zip(&next.rules) {
            if let Some(placement) = self.record.rules.get_mut(&rule.name) {
                placement.profiles.take_if(|running| {
                    running
                        .each()
                        .into_iter()
                        .zip(compiled.profiles.each())
                        .any(|(old, new)| !old.clock.keeps_pace_with(&new.clock))
                });
            }
        }
        self.record.hooks.extend(next.hooks.keys());
        self.save()?;
        for (&hook, interface) in &next.hooks {
            if !self.hooks().is_attached(hook) {
                self.reserve(hook, interface, &mut next.datapath)?;
            }
        }
        Ok(())
    }

    fn switch(&mut self, next: &mut Running, inheritances: &[Inheritance]) -> Result<()> {
        let leaving: Vec<Hook> =
            self.record.hooks.iter().copied().filter(|hook| !next.hooks.contains_key(hook)).collect();
        let leaving: Vec<Hook> = leaving.into_iter().filter(|&hook| self.hooks().is_attached(hook)).collect();
        for hook in &leaving {
            next.datapath.load(hook.idle_program())?;
        }
        for (rule, inheritance) in next.rules.iter().zip(inheritances) {
            if let Inheritance::CopiedBuckets(old) = inheritance {
                buckets::copy(&next.datapath, &self.record.seeds, old, rule)?;
            }
        }
        let lead_ns = RATE_CHANGE_LEAD_NS + next.hooks.len() as u64 * RATE_CHANGE_LEAD_PER_HOOK_NS;
        continue_clocks(&mut next.rules, inheritances, now_ns() + lead_ns);
        next.datapath.write_rules(&next.rules)?;

        self.point_hooks(&next.hooks, &next.datapath)?;
        for hook in leaving {
            self.hooks().switch(hook, next.datapath.program_fd(hook.idle_program())?)?;
        }
        wait_for_clocks(&next.rules);
        Ok(())
    }

    fn point_hooks(&self, hooks: &WantedHooks, datapath: &DataPath) -> Result<()> {
        hooks.iter().try_for_each(|(&hook, interface)| {
            let program = datapath.program_fd(hook.program())?;
            self.hooks().switch(hook, program).with_context(|| format!("cannot switch the program on {interface}"))
        })
    }

    fn switch_back(&mut self) {
        let Some(mut running) = self.running.take() else { return };
        for (&hook, interface) in &running.hooks {
            // A change of XDP mode has detached it; an interface that has gone cannot be helped.
            let _ = if self.hooks().is_attached(hook) {
                Ok(())
            } else {
                self.reserve(hook, interface, &mut running.datapath)
            }
            .and_then(|()| self.point_hooks(&WantedHooks::from([(hook, interface.clone())]), &running.datapath));
        }
        self.running = Some(running);
    }

    fn tidy_up<'p>(
        &mut self,
        datapath: &DataPath,
        given_up: impl Iterator<Item = &'p Placement>,
        kept_hooks: &BTreeSet<Hook>,
    ) -> Result<()> {
        self.save()?;
        let kept_ids: BTreeSet<u32> = self.record.rules.values().map(|placement| placement.buckets_id).collect();
        for placement in
            given_up.filter(|placement| placement.keying.slots > 0 && !kept_ids.contains(&placement.buckets_id))
        {
            // A policy that failed early never made its tables.
            let _ = datapath.remove_flow_table(placement.buckets_id);
        }
        if self.record.hooks != *kept_hooks {
            self.release_hooks(|hook| kept_hooks.contains(hook))?;
            self.save()?;
        }
        Ok(())
    }
}

/// Makes each rule count on from the clocks of the rule whose buckets it inherits.
fn continue_clocks(rules: &mut [Rule], inheritances: &[Inheritance], start_ns: u64) {
    for (rule, inheritance) in rules.iter_mut().zip(inheritances) {
        if let Some(running) = inheritance.levels_from().and_then(|old| old.profiles) {
            rule.profiles = rule.profiles.continuing(&running, start_ns);
        }
    }
}

/// A change is done only when its rates hold. Besides, a profile has room for one change at a time.
fn wait_for_clocks(rules: &[Rule]) {
    let last_start_ns = rules.iter().flat_map(|rule| rule.profiles.each()).map(|profile| profile.clock.start_ns).max();
    thread::sleep(Duration::from_nanos(last_start_ns.unwrap_or(0).saturating_sub(now_ns())));
}
