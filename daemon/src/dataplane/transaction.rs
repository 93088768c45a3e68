//! Replaces the running policy with another.
//!
//! A transaction first does all that takes long or is likely to fail, where no packet sees it. For new values, its
//! commit is one write to the kernel. New programs are loaded only if the policy does not
//! [fit](crate::sys::programs::ProgramSpec::fits) those that run, and they go in behind the dispatchers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use sluis_core::{
    maps::{
        RULE_IDS,
        rule::{Profiles, Rule},
    },
    meter::bucket::Profile,
};

use super::{
    DataPlane, Running, Snapshot, Strictness,
    accounts::AccountAllocation,
    attach::{needed_programs, wanted_hooks},
    buckets,
    id_allocation::{self, Inheritance},
};
use crate::{
    api::status::FaultKind,
    compile::{Compiled, Indexes, Machine, compile, htb_class_ranges, queues},
    policy::{Entry, EntryId, Policy},
    store::{
        clocks::Clocks,
        journal::{Allocation, Journal},
    },
    sys::{
        features::has_ipsec,
        hooks::Hook,
        programs::{self, ProgramKind, Programs},
        state_maps::StateMaps,
        system::now_ns,
    },
};

/// New rates start this long after they are written, by when they are committed.
const RATE_CHANGE_LEAD_NS: u64 = 2_000_000;
const LONGEST_LEAD_NS: u64 = 1_000_000_000;

struct Transaction {
    next: Running,
    compiled: Compiled,
    /// One for each of the policy's entries.
    inheritances: Vec<Inheritance>,
    has_new_programs: bool,
    /// Those that another program than our dispatcher holds: that of an earlier sluis.
    outdated_hooks: Vec<Hook>,
}

/// What a transaction that fails goes back to.
struct Savepoint {
    journal: Journal,
    /// If new ones have taken their place.
    programs: Option<Programs>,
}

impl DataPlane {
    /// On failure, what ran before runs on.
    pub fn enforce(&mut self, policy: Arc<Policy>, strictness: Strictness) -> Result<()> {
        let mut savepoint = Savepoint { journal: self.journal.clone(), programs: None };
        let mut transaction = match self.begin(policy, strictness, &mut savepoint) {
            Ok(transaction) => transaction,
            Err(error) => {
                self.abort(savepoint, None);
                return Err(error);
            }
        };
        if let Err(error) = self.prepare(&mut transaction).and_then(|()| self.commit(&mut transaction)) {
            self.abort(savepoint, Some(&transaction.next));
            return Err(error);
        }

        let Transaction { next, inheritances, .. } = transaction;
        self.journal.allocations = next.allocations();
        self.journal.classes = next
            .htb_ranges
            .iter()
            .map(|range| (range.name.clone(), (range.first, range.first + range.count())))
            .collect();
        let tidied = self.tidy_up(&next, &savepoint.journal, &inheritances);
        self.trusts_kernel = tidied.is_ok();
        self.is_tidy = tidied.is_ok();
        self.store.faults.note(
            FaultKind::Daemon,
            "tidying",
            &tidied.context("cannot tidy up after a change of policy"),
        );
        self.detour_pairs.retain(|_, pair| next.locations.values().any(|location| location.device_index == pair.entry));
        self.report_shortfalls(&next);
        self.damaged_qdiscs.clear();
        self.snapshot = Some(Arc::new(self.snapshot_of(&next)));
        self.running = Some(next);
        Ok(())
    }

    /// Compiles the policy, and finds a place in the kernel for all that it needs.
    fn begin(&mut self, policy: Arc<Policy>, strictness: Strictness, savepoint: &mut Savepoint) -> Result<Transaction> {
        let interfaces = self.interfaces.clone();
        let (locations, failures) = self.choose_locations(&policy, &interfaces);
        let hooks = wanted_hooks(&policy, &interfaces, &locations, self.tc_kind);

        let running = self.running.as_ref();
        let allocation = match running {
            Some(running) if Arc::ptr_eq(&running.policy.subscribers, &policy.subscribers) => {
                AccountAllocation::unchanged(&running.account_indexes)
            }
            Some(running) => self.accounts.allocate(&policy.subscribers, &running.account_indexes)?,
            None => self.accounts.allocate(&policy.subscribers, &[])?,
        };
        let indexes =
            Indexes::new(&policy, &allocation.indexes, running.map(|running| (&*running.policy, &running.indexes)));
        let machine = Machine {
            interfaces: &interfaces,
            locations: &locations,
            account_indexes: &allocation.indexes,
            seeds: self.journal.seeds,
            now_ns: now_ns(),
            has_ipsec: has_ipsec(),
        };
        let mut compiled = compile(&policy, &indexes, &machine);
        let inheritances =
            id_allocation::of_entries(&self.journal.allocations, &self.clocks, &policy, &mut compiled.rules)?;
        let mut htb_ranges = htb_class_ranges(&policy, &compiled, &machine);
        id_allocation::of_htb_classes(&self.journal.classes, &mut htb_ranges, &mut compiled)?;
        let qdiscs = queues::qdiscs(&policy, &compiled, &htb_ranges, &machine);

        let has_new_programs = !self.programs.as_ref().is_some_and(|programs| programs.spec.fits(&compiled.tables()));
        if has_new_programs {
            let programs = Programs::new(&compiled.tables(), Some(&self.pins))?;
            programs.set_lease_end(self.programs.as_ref().map_or(0, Programs::lease_ends_ns));
            savepoint.programs = self.programs.replace(programs);
        }
        let maps = self.programs()?.maps.clone();
        self.accounts.open(&maps, &policy.subscribers, &allocation)?;

        let mut next = Running {
            policy,
            interfaces,
            hooks,
            locations,
            indexes,
            qdiscs,
            slowdown: None,
            rules: compiled.rules.clone(),
            hierarchy: compiled.hierarchy.clone(),
            htb_ranges,
            account_indexes: allocation.indexes,
            maps,
            faults: BTreeMap::new(),
            strictness,
        };
        for (ifindex, error) in failures {
            self.note_fault_or_fail(&mut next, ifindex, error)?;
        }
        Ok(Transaction { next, compiled, inheritances, has_new_programs, outdated_hooks: Vec::new() })
    }

    fn prepare(&mut self, transaction: &mut Transaction) -> Result<()> {
        let Transaction { next, inheritances, .. } = transaction;
        let programs = self.programs()?;
        for kind in needed_programs(next) {
            programs.load(kind)?;
            // A detour must be ready before any packet is sent its way.
            if kind.is_of_detour() {
                programs.install(kind)?;
            }
        }
        buckets::prepare(&next.maps, &next.rules, inheritances)?;

        self.journal.hooks.extend(next.hooks.keys());
        self.save()?;
        transaction.outdated_hooks = self.attach_all(next)?;

        self.postpone_slowdown(next, inheritances)?;
        let mut current = self.running.as_ref().map(|running| running.qdiscs.clone()).unwrap_or_default();
        current.retain(|ifindex, _| !self.damaged_qdiscs.contains(ifindex));
        self.install_qdiscs(next, &current)
    }

    fn commit(&mut self, transaction: &mut Transaction) -> Result<()> {
        let Transaction { next, compiled, inheritances, has_new_programs, outdated_hooks } = transaction;
        let at_xdp: BTreeSet<_> =
            next.hooks.keys().filter(|hook| hook.kind.is_xdp()).map(|hook| hook.ifindex).collect();
        compiled.assign_ingresses(|ifindex| at_xdp.contains(&ifindex));
        for (rule, inheritance) in next.rules.iter().zip(&*inheritances) {
            if let Inheritance::CopiedBuckets(old) = inheritance {
                buckets::copy(&next.maps, &self.journal.seeds, old, rule)?;
            }
        }

        // New programs take over hook by hook. They do so at the running rates, so all count the same tokens.
        let programs = self.programs()?;
        if *has_new_programs {
            compiled.rules = with_clocks(&next.rules, inheritances, at_running_rates);
            programs.write_generation(&compiled.tables())?.commit();
        }
        ProgramKind::ALL.into_iter().try_for_each(|kind| programs.install(kind))?;
        if *has_new_programs {
            let installed = programs.installed.clone();
            programs::uninstall(&self.pins, &installed);
        }
        for &hook in &*outdated_hooks {
            let attachment = next.hooks[&hook].clone();
            self.put_dispatcher(hook, &attachment)
                .or_else(|error| self.note_fault_or_fail(next, hook.ifindex, error))?;
        }

        next.rules = self.commit_tables(compiled, &next.rules, inheritances)?;
        Ok(())
    }

    /// Returns the rules with the clocks that they got.
    fn commit_tables(
        &mut self,
        compiled: &Compiled,
        rules: &[Rule],
        inheritances: &[Inheritance],
    ) -> Result<Vec<Rule>> {
        let Self { programs: Some(programs), store, clocks, .. } = self else { bail!("no program is loaded") };
        let pending = programs.write_generation(&compiled.tables())?;
        let mut lead_ns = RATE_CHANGE_LEAD_NS;
        loop {
            let start_ns = now_ns() + lead_ns;
            let rules = with_clocks(rules, inheritances, |wanted, running| wanted.continuing(running, start_ns));
            pending.rewrite_rules(&rules)?;
            let new_clocks: Clocks = rules.iter().map(|rule| (rule.clock_epoch, rule.profiles)).collect();
            if new_clocks != *clocks {
                store.save_clocks(clocks, &new_clocks, pending.id()?)?;
            }

            // Past the start, the old tables would spend tokens that the new clocks have not minted.
            let has_new_rate =
                rules.iter().flat_map(|rule| rule.profiles.each()).any(|profile| profile.clock.start_ns == start_ns);
            if has_new_rate && now_ns() + lead_ns / 2 > start_ns && lead_ns < LONGEST_LEAD_NS {
                lead_ns *= 2;
                continue;
            }
            pending.commit();
            *clocks = new_clocks;
            // A change is done only when its rates hold. Besides, a profile has room for one change at a time.
            if has_new_rate {
                thread::sleep(Duration::from_nanos(start_ns.saturating_sub(now_ns())));
            }
            return Ok(rules);
        }
    }

    /// Each step is tried, whatever became of the others.
    fn tidy_up(&mut self, next: &Running, before: &Journal, inheritances: &[Inheritance]) -> Result<()> {
        let mut outcomes = vec![self.save()];
        for (entry, inheritance) in inheritances.iter().enumerate() {
            outcomes.extend(inheritance.levels_from().map(|old| self.settle_debts(next, old, entry)));
        }

        let is_same = |running: &Running| running.hooks == next.hooks && running.qdiscs == next.qdiscs;
        if !(self.trusts_kernel && self.running.as_ref().is_some_and(is_same)) {
            outcomes.push(self.release(|hook| next.hooks.contains_key(hook), &next.qdiscs));
            outcomes.push(self.save());
        }

        if self.is_tidy {
            outcomes.push(remove_flow_tables(&next.maps, buckets_ids(&before.allocations), &self.journal.allocations));
        } else {
            // A change that broke off has left tables that no journal names.
            outcomes.push(remove_flow_tables(&next.maps, 0..RULE_IDS, &self.journal.allocations));
            outcomes.push(buckets::hold_banned_slots(&next.maps, &next.rules));
        }
        outcomes.into_iter().collect()
    }

    /// Undoes a transaction that failed. Each step is tried, whatever became of the others.
    fn abort(&mut self, Savepoint { journal: before, programs }: Savepoint, failed: Option<&Running>) {
        let mut outcomes = Vec::new();
        self.trusts_kernel = false;
        self.detour_pairs.clear();
        if let Some(mut programs) = programs {
            outcomes.push(programs.install_again());
            self.programs = Some(programs);
        }
        // At a start there are no programs to go back to, and the new ones may be in force with their tables.
        if let Some(failed) = failed.filter(|_| self.running.is_some()) {
            outcomes.push(remove_flow_tables(&failed.maps, buckets_ids(&failed.allocations()), &before.allocations));
        }
        if let Some(mut running) = self.running.take() {
            for (&hook, attachment) in &running.hooks {
                outcomes.push(self.attach(hook, attachment).map(drop));
            }
            outcomes.push(self.install_qdiscs(&mut running, &BTreeMap::new()));
            outcomes.push(self.release_queues(&running.qdiscs));
            self.running = Some(running);
        }
        outcomes.push(self.release_hooks(|hook| before.hooks.contains(hook)));
        outcomes.push(self.save());
        for error in outcomes.into_iter().filter_map(Result::err) {
            log::warn!("while going back to the running policy: {error:#}");
        }
    }

    fn snapshot_of(&self, running: &Running) -> Snapshot {
        Snapshot {
            policy: running.policy.clone(),
            interfaces: running.interfaces.clone(),
            hooks: running.hooks.clone(),
            locations: running.locations.clone(),
            rules: running.rules.clone(),
            account_indexes: running.account_indexes.clone(),
            accounts: self.accounts.clone(),
            maps: running.maps.clone(),
            seeds: self.journal.seeds,
            is_unfinished: !(running.faults.is_empty() && self.is_tidy),
        }
    }
}

impl Running {
    fn allocations(&self) -> BTreeMap<EntryId, Allocation> {
        let allocation = |&Rule { counters_id, buckets_id, unit, keying, clock_epoch, .. }: &Rule| Allocation {
            counters_id,
            buckets_id,
            unit,
            keying,
            clock_epoch,
        };
        self.policy.entries().map(Entry::id).zip(self.rules.iter().map(allocation)).collect()
    }
}

fn buckets_ids(allocations: &BTreeMap<EntryId, Allocation>) -> BTreeSet<u32> {
    allocations.values().map(|allocation| allocation.buckets_id).collect()
}

/// Those at `ids` that `kept` does not use.
fn remove_flow_tables(
    maps: &StateMaps,
    ids: impl IntoIterator<Item = u32>,
    kept: &BTreeMap<EntryId, Allocation>,
) -> Result<()> {
    let kept_ids = buckets_ids(kept);
    maps.remove_flow_tables(ids.into_iter().filter(|id| !kept_ids.contains(id)))
}

/// `join` takes the profiles that a rule wants, and those that its buckets count against now.
fn with_clocks(
    rules: &[Rule],
    inheritances: &[Inheritance],
    join: impl Fn(&Profiles, &Profiles) -> Profiles,
) -> Vec<Rule> {
    let joined = |(rule, inheritance): (&Rule, &Inheritance)| match inheritance.levels_from() {
        Some(old) => Rule { profiles: join(&rule.profiles, &old.profiles), ..*rule },
        None => *rule,
    };
    rules.iter().zip(inheritances).map(joined).collect()
}

fn at_running_rates(wanted: &Profiles, running: &Profiles) -> Profiles {
    let profile = |index: usize| Profile { burst_tokens: wanted.each()[index].burst_tokens, ..*running.each()[index] };
    Profiles::from_array(std::array::from_fn(profile))
}
