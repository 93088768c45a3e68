//! `sluis set`, `block`, `limit` and their like, and `sluis unset`.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Result, anyhow, bail, ensure};

use super::supervisor::Supervisor;
use crate::{
    api::{
        overrides::{InterfaceLimit, Override, OverrideRequest, OverridesChanged, Setting, UnsetRequest},
        status::{Report, RuleReport},
    },
    dataplane::Strictness,
    policy::{Policy, overrides::Overrides, subscribers::OWN_PLAN_PREFIX},
    problem::Problem,
    report::changes::summarised,
    sys::system::now_ns,
    units::parse,
};

impl Supervisor {
    /// All of them or none.
    pub fn add_overrides(&mut self, request: OverrideRequest) -> Result<OverridesChanged> {
        let duration = request.duration.as_deref().map(parse::duration).transpose()?;
        let mut added: Vec<_> = request.overrides.into_iter().map(|setting| Override::new(setting, duration)).collect();
        for entry in &mut added {
            if let Setting::Set { rule, .. } = &mut entry.setting {
                *rule = self.lasting_name(rule);
            }
        }
        let (overrides, new_count) = self.overrides.with(&added)?;
        let overridden = overrides.apply_to(&self.files.policy, now_ns());
        let newest_first = overrides.overrides.iter().zip(&overridden.idle_reasons).rev();
        for (entry, idle_reason) in newest_first.take(new_count).rev() {
            if let Some(problem) = idle_reason {
                return Err(problem.clone().into());
            }
            if let Setting::Limit(limit) = &entry.setting {
                check_limit(limit, &overridden.policy)?;
            }
        }
        let has = |is_it: fn(&Setting) -> bool| added.iter().any(|entry| is_it(&entry.setting));
        if has(|setting| matches!(setting, Setting::Block { .. })) && overridden.policy.interface_patterns().is_empty()
        {
            bail!("a block holds on the interfaces that have a rule, and none has");
        }

        // Such a rule may be for an interface that was made a moment ago.
        if has(|setting| matches!(setting, Setting::Limit(_) | Setting::Enable { .. })) {
            self.dataplane.refresh_interfaces()?;
        }
        self.enforce_overrides(self.files.clone(), Arc::new(overrides), overridden, Strictness::Strict)?;
        let (listed, summary) = summarised(&added, |entry| &entry.setting);
        listed.iter().map(ToString::to_string).chain(summary).for_each(|words| log::info!("override: {words}"));
        self.describe(added, Vec::new())
    }

    pub fn unset(&mut self, UnsetRequest { target, all }: UnsetRequest) -> Result<OverridesChanged> {
        if target.is_some() == all {
            return Err(Problem::new("it is not clear what to unset", "give either `target` or `all`").into());
        }
        let names = target.as_ref().map(|target| [target.clone(), self.lasting_name(target)]);
        let goes = |entry: &Override| match (&names, &entry.setting) {
            (None, _) => true,
            (Some([_, lasting]), Setting::Set { rule, .. }) => rule == lasting,
            (Some([typed, _]), setting) => setting.concerns(typed),
        };
        let removed = self.remove_overrides(goes, Strictness::Strict)?;
        match &target {
            Some(target) if removed.is_empty() => {
                Err(anyhow!("{target:?} has no override; `sluis status` lists them, and `sluis unban` lifts a ban"))
            }
            _ => self.describe(Vec::new(), removed),
        }
    }

    /// Returns those that `goes` picked.
    pub fn remove_overrides(
        &mut self,
        goes: impl Fn(&Override) -> bool,
        strictness: Strictness,
    ) -> Result<Vec<Override>> {
        if !self.overrides.overrides.iter().any(&goes) {
            return Ok(Vec::new());
        }
        let mut overrides = Overrides::clone(&self.overrides);
        let removed = overrides.remove(goes);
        // The rule comes back, maybe for an interface that has appeared while nothing named it.
        if removed.iter().any(|entry| matches!(entry.setting, Setting::Disable { .. })) {
            self.dataplane.refresh_interfaces()?;
        }
        let overridden = overrides.apply_to(&self.files.policy, now_ns());
        self.enforce_overrides(self.files.clone(), Arc::new(overrides), overridden, strictness)?;
        let (listed, summary) = summarised(&removed, |entry| &entry.setting);
        let lines = listed.iter().map(|entry| entry.setting.to_string()).chain(summary);
        lines.for_each(|words| log::info!("override ended: {words}"));
        Ok(removed)
    }

    /// A subscriber's id in place of its address, which may be another's tomorrow.
    fn lasting_name(&self, name: &str) -> String {
        let policy = &self.files.policy;
        policy.subscriber_named(name).map_or(name, |number| &policy.subscribers.list[number as usize].id).to_owned()
    }

    fn describe(&self, added: Vec<Override>, removed: Vec<Override>) -> Result<OverridesChanged> {
        let view = self.view()?;
        let names: HashSet<_> = added.iter().chain(&removed).filter_map(|entry| entry.setting.rule_name()).collect();
        let is_named = |rule: &&RuleReport| {
            let subscriber = rule.subscribers.and(rule.name.strip_prefix(OWN_PLAN_PREFIX));
            names.contains(subscriber.unwrap_or(&rule.name))
        };
        let report = Report::of_policy(&view.running.policy, &view.running.interfaces);
        Ok(OverridesChanged {
            added,
            removed,
            rules: report.traffic_entries().filter(is_named).cloned().collect(),
            awaited: view.awaited.report().into_iter().map(|awaited| awaited.interface).collect(),
            warnings: view.notices(),
        })
    }
}

/// `policy` has the limit's rule.
fn check_limit(limit: &InterfaceLimit, policy: &Policy) -> Result<()> {
    let rule = limit.rule()?;
    let mut facing = policy.plans.iter().flat_map(|plan| &plan.interfaces);
    ensure!(
        !facing.any(|name| rule.entry().covers_name(name.as_str()) || name.matches(&limit.interface)),
        "a rule comes before the subscribers, so this limit would lift their plans; put them in a group instead"
    );
    let mut earlier = policy.rules.iter().take_while(|other| other.name != rule.name);
    if let Some(earlier) = earlier.find(|earlier| earlier.hides(&rule)) {
        bail!("rule {:?} takes all that traffic first; change its rate with `sluis set`", earlier.name);
    }
    Ok(())
}
