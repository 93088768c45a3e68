//! Applies the changes made by command to the policy of the files.

use std::{
    borrow::Cow,
    collections::HashMap,
    time::{Duration, SystemTime},
};

use ipnet::IpNet;
use sluis_core::meter::Unit;

use super::{
    AclEntry, Policy, Rule, Treatment,
    limit::{Action, Limit},
    names, parse_interface, parse_prefix,
};
use crate::{
    api::{
        self,
        overrides::{InterfaceLimit, Override, Setting},
    },
    problem::Problem,
    units::parse,
};

const MAX_OVERRIDES: usize = 65_536;

/// Oldest first. Of those for one subject the newest holds, and the others wait for its end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    pub overrides: Vec<Override>,
}

/// A policy with its overrides applied.
#[derive(Default)]
pub struct Overridden {
    pub policy: Policy,
    /// For each override, why it has no effect, if it has none.
    pub idle_reasons: Vec<Option<Problem>>,
}

/// What a setting decides.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Subject<'a> {
    Limit(&'a str, api::Direction),
    Rate(Cow<'a, str>, Option<&'a str>),
    State(&'a str),
    Prefix(Option<IpNet>),
}

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

impl Overrides {
    /// Each of `added` replaces the earlier ones for its subject that end no later. Returns how many of
    /// them are left, at the end.
    pub fn with(&self, added: &[Override]) -> Result<(Self, usize), Problem> {
        let mut new_count = 0;
        let mut replaced_until_ms = HashMap::new();
        let mut kept = Vec::new();
        let newest_first = self.overrides.iter().chain(added).rev();
        for (age, entry) in newest_first.enumerate() {
            let subject = entry.setting.subject();
            let ends_ms = entry.ends_unix_ms.unwrap_or(u64::MAX);
            if replaced_until_ms.get(&subject).is_some_and(|&until_ms| ends_ms <= until_ms) {
                continue;
            }
            kept.push(entry.clone());
            if age < added.len() {
                new_count += 1;
                replaced_until_ms.insert(subject, ends_ms);
                if let Setting::Limit(limit) = &entry.setting {
                    replaced_until_ms.insert(Subject::Rate(limit.rule_name().into(), None), u64::MAX);
                }
            }
        }
        if kept.len() > MAX_OVERRIDES {
            return Err(Problem::new(
                format!("there are {MAX_OVERRIDES} overrides already"),
                "put addresses in a list",
            ));
        }
        kept.reverse();
        Ok((Self { overrides: kept }, new_count))
    }

    /// Takes out, and returns, those that `goes` picks.
    pub fn remove(&mut self, goes: impl Fn(&Override) -> bool) -> Vec<Override> {
        self.overrides.extract_if(.., |entry| goes(entry)).collect()
    }

    /// The files may have changed under the overrides. `now_ns` is on the data path's clock.
    pub fn apply_to(&self, files: &Policy, now_ns: u64) -> Overridden {
        let mut policy = files.clone();
        let mut acl = Vec::new();
        let mut idle_reasons = vec![None; self.overrides.len()];
        let mut in_order: Vec<_> = self.overrides.iter().zip(&mut idle_reasons).collect();
        // The rule of a limit can be the subject of the others.
        in_order.sort_by_key(|(entry, _)| !matches!(entry.setting, Setting::Limit(_)));
        for (entry, reason) in in_order {
            *reason = entry.apply_to(&mut policy, files.rules.len(), &mut acl, now_ns).err();
        }
        policy.acl = acl.into();
        Overridden { policy, idle_reasons }
    }
}

impl Override {
    pub fn new(setting: Setting, duration: Option<Duration>) -> Self {
        Self { setting, ends_unix_ms: duration.map(|duration| unix_ms() + duration.as_millis() as u64) }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.ends_unix_ms.map(|end_ms| Duration::from_millis(end_ms.saturating_sub(unix_ms())))
    }

    pub fn has_ended(&self) -> bool {
        self.time_left().is_some_and(|left| left.is_zero())
    }

    /// The rules from `first_limit` on are not of the files.
    fn apply_to(
        &self,
        policy: &mut Policy,
        first_limit: usize,
        acl: &mut Vec<AclEntry>,
        now_ns: u64,
    ) -> Result<(), Problem> {
        match &self.setting {
            // It goes last, so that it opens no way round a rule of the files.
            Setting::Limit(limit) => {
                let rule = limit.rule()?;
                match policy.rules[first_limit..].iter_mut().find(|earlier| earlier.name == rule.name) {
                    Some(earlier) => *earlier = rule,
                    None => policy.push_rule(rule)?,
                }
            }
            Setting::Set { rule, cir, direction } => {
                policy.set_cir(rule, direction.as_deref().map(names::direction).transpose()?, parse::rate(cir)?)?;
            }
            Setting::Enable { rule } | Setting::Disable { rule } => {
                policy.position_of(rule)?;
                let with_its_keys =
                    policy.rules.iter_mut().filter(|other| other.name == *rule || other.key_of.as_ref() == Some(rule));
                with_its_keys.for_each(|rule| rule.enabled = matches!(self.setting, Setting::Enable { .. }));
            }
            Setting::Block { address } | Setting::Allow { address } => acl.push(AclEntry {
                prefix: parse_prefix(address)?,
                blocks: matches!(self.setting, Setting::Block { .. }),
                ends_ns: self.time_left().map_or(u64::MAX, |left| now_ns.saturating_add(left.as_nanos() as u64)),
            }),
        }
        Ok(())
    }
}

impl Setting {
    fn subject(&self) -> Subject<'_> {
        match self {
            Self::Limit(limit) => Subject::Limit(&limit.interface, limit.direction),
            Self::Set { rule, direction, .. } => Subject::Rate(rule.into(), direction.as_deref()),
            Self::Enable { rule } | Self::Disable { rule } => Subject::State(rule),
            Self::Block { address } | Self::Allow { address } => Subject::Prefix(parse_prefix(address).ok()),
        }
    }

    /// The rule that it makes or changes.
    pub fn rule_name(&self) -> Option<String> {
        match self {
            Self::Limit(limit) => Some(limit.rule_name()),
            Self::Set { rule, .. } | Self::Enable { rule } | Self::Disable { rule } => Some(rule.clone()),
            Self::Block { .. } | Self::Allow { .. } => None,
        }
    }

    /// `target` is a rule, an address, or the interface of a limit.
    pub fn concerns(&self, target: &str) -> bool {
        self.rule_name().is_some_and(|name| name == target)
            || match self.subject() {
                Subject::Limit(interface, _) => interface == target,
                Subject::Prefix(prefix) => prefix == parse_prefix(target).ok(),
                Subject::Rate(..) | Subject::State(_) => false,
            }
    }
}

impl InterfaceLimit {
    fn rule_name(&self) -> String {
        format!("limit-{}-{}", self.interface, names::of(names::DIRECTIONS, self.direction.into()))
    }

    pub fn rule(&self) -> Result<Rule, Problem> {
        let cir = parse::rate(&self.cir)?;
        if self.shape && cir.unit == Unit::Packets {
            return Err(Problem::new(
                "a shaper counts bits, not packets",
                "give a rate such as 10mbit, or leave --shape out",
            ));
        }
        let exceed = if self.shape { Action::Shape } else { Action::Drop };
        let rule =
            Rule::new(self.rule_name(), self.direction.into(), Treatment::Limit(Limit { exceed, ..Limit::plain(cir) }));
        Ok(Rule { interfaces: vec![parse_interface(&self.interface)?], ..rule })
    }
}
