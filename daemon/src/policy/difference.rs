//! How one policy differs from another, in the words of `sluis check`.

use std::{collections::HashMap, fmt};

use serde::{Deserialize, Serialize};

use super::{InterfaceOptions, Policy, Rule, names};
use crate::{interface::Interface, report::RuleReport, units::print::printable};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    /// Such as `rule web` or `interface eth0`.
    pub subject: String,
    /// The lines of its description that go, and those that come.
    pub before: Vec<String>,
    pub after: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Removed,
    Changed,
    Moved,
}

pub fn between(old: &Policy, new: &Policy, interfaces: &[Interface]) -> Vec<Change> {
    let describe = |rule: &Rule| RuleReport::new(rule, interfaces).description();
    let mut changes = compare("rule", &by_name(old), &by_name(new), |rule| describe(rule));
    changes.extend(moves(old, new));
    let options = |policy: &'_ Policy| -> Vec<_> {
        policy.interfaces.iter().map(|(pattern, options)| (pattern.as_str().to_owned(), *options)).collect()
    };
    changes.extend(compare("interface", &options(old), &options(new), describe_options));
    let metrics = |policy: &Policy| Vec::from_iter(policy.metrics.map(|address| ("", address)));
    changes.extend(compare("metrics", &metrics(old), &metrics(new), |address| vec![format!("listen {address}")]));
    changes
}

fn by_name(policy: &Policy) -> Vec<(&str, &Rule)> {
    policy.rules.iter().map(|rule| (rule.name.as_str(), rule)).collect()
}

fn describe_options(options: &InterfaceOptions) -> Vec<String> {
    vec![
        format!("hook {}", names::of(names::HOOKS, options.ingress_hook)),
        format!("shaper {}", names::of(names::SHAPERS, options.shaper)),
        format!("replace-qdisc {}", options.replace_qdisc),
    ]
}

/// `old` and `new` are things of one kind, each with its name.
fn compare<Name: AsRef<str>, T: PartialEq>(
    noun: &str,
    old: &[(Name, T)],
    new: &[(Name, T)],
    describe: impl Fn(&T) -> Vec<String>,
) -> Vec<Change> {
    let change = |kind, name: &str, before, after| Change {
        kind,
        subject: format!("{noun} {name}").trim_end().to_owned(),
        before,
        after,
    };
    let mut unseen: HashMap<&str, &T> = old.iter().map(|(name, thing)| (name.as_ref(), thing)).collect();
    let mut changes = Vec::new();
    for (name, thing) in new.iter().map(|(name, thing)| (name.as_ref(), thing)) {
        match unseen.remove(name) {
            None => changes.push(change(ChangeKind::Added, name, Vec::new(), describe(thing))),
            Some(earlier) if earlier == thing => {}
            Some(earlier) => {
                let (before, after) = (describe(earlier), describe(thing));
                let only_in = |lines: &[String], others: &[String]| {
                    lines.iter().filter(|line| !others.contains(line)).cloned().collect()
                };
                changes.push(change(ChangeKind::Changed, name, only_in(&before, &after), only_in(&after, &before)));
            }
        }
    }
    let removed = old.iter().filter(|(name, _)| unseen.contains_key(name.as_ref()));
    changes
        .extend(removed.map(|(name, thing)| change(ChangeKind::Removed, name.as_ref(), describe(thing), Vec::new())));
    changes
}

/// The fewest rules whose moving explains the new order: those outside a longest rising run of old positions.
fn moves(old: &Policy, new: &Policy) -> Vec<Change> {
    let old_positions: HashMap<&str, usize> = old.rules.iter().map(|rule| rule.name.as_str()).zip(1..).collect();
    let kept =
        new.rules.iter().zip(1..).filter_map(|(rule, to)| Some((rule, *old_positions.get(rule.name.as_str())?, to)));
    let (mut run_ends, mut with_run_lengths) = (Vec::new(), Vec::new());
    for (rule, from, to) in kept {
        let shorter = run_ends.partition_point(|&end| end < from);
        run_ends.splice(shorter..run_ends.len().min(shorter + 1), [from]);
        with_run_lengths.push((rule, from, to, shorter + 1));
    }
    let (mut wanted_length, mut changes) = (run_ends.len(), Vec::new());
    for (rule, from, to, run_length) in with_run_lengths.into_iter().rev() {
        if run_length == wanted_length {
            wanted_length -= 1;
        } else {
            let [before, after] = [from, to].map(|position: usize| vec![format!("position {position}")]);
            changes.push(Change { kind: ChangeKind::Moved, subject: format!("rule {}", rule.name), before, after });
        }
    }
    changes.reverse();
    changes
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.kind.serialize(&mut *out)?;
        writeln!(out, " {}", printable(&self.subject))?;
        if self.before.is_empty() && self.after.is_empty() {
            writeln!(out, "    in a detail, such as the contents of a list")?;
        }
        let lines = self.before.iter().map(|line| ('-', line)).chain(self.after.iter().map(|line| ('+', line)));
        lines.into_iter().try_for_each(|(sign, line)| writeln!(out, "  {sign} {}", printable(line)))
    }
}
