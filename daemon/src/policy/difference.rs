//! How one policy differs from another, in the words of `sluis check`.

use std::collections::HashMap;

use sluis_core::packet::Direction;

use super::{
    InterfaceOptions, Policy, Share,
    controls::{Breaker, Cluster, Portion},
    entries::{Entry, Group, Plan},
    names,
    subscribers::Subscriber,
};
use crate::{
    api::{
        apply::{Change, ChangeKind},
        status::RuleReport,
        subscribers::Identity,
    },
    interface::Interface,
    units::print,
};

pub fn between(old: &Policy, new: &Policy, interfaces: &[Interface]) -> Vec<Change> {
    let describe = |entry: Entry| {
        let share = entry.share().cloned().unwrap_or(Share { priority: entry.priority(), ..Share::default() });
        [RuleReport::new(entry, interfaces).description(), describe_share(&share)].concat()
    };
    let [old_rules, new_rules] =
        [old, new].map(|policy| policy.rules.iter().map(|rule| (&rule.name, rule)).collect::<Vec<_>>());
    let mut changes = compare("rule", &old_rules, &new_rules, |rule| describe(rule.entry()));
    changes.extend(moves(old, new));
    // The second budget of a group says the same as its first.
    let [old_groups, new_groups] = [old, new].map(|policy| {
        let firsts = policy.groups.iter().filter(|group| group.direction == Direction::Egress);
        firsts.map(|group| (&group.name, group)).collect::<Vec<_>>()
    });
    changes.extend(compare("group", &old_groups, &new_groups, |group| describe_group(group)));
    let [old_plans, new_plans] = [old, new].map(|policy| {
        let entries = policy.plans.iter().flat_map(Plan::entries);
        let side = |entry: Entry| (entry.interfaces().to_vec(), entry.limit().cloned(), describe(entry));
        let name = |entry: Entry| format!("{} {}", entry.name(), names::of(names::WAYS, entry.direction()));
        entries.map(|entry| (name(entry), side(entry))).collect::<Vec<_>>()
    });
    changes.extend(compare("plan", &old_plans, &new_plans, |(.., lines)| {
        lines.iter().filter(|line| !line.starts_with("match")).cloned().collect()
    }));
    changes.extend(subscriber_changes(old, new));
    let options = |policy: &'_ Policy| -> Vec<_> {
        policy.interfaces.iter().map(|(pattern, options)| (pattern.as_str().to_owned(), *options)).collect()
    };
    changes.extend(compare("interface", &options(old), &options(new), describe_options));
    let metrics = |policy: &Policy| Vec::from_iter(policy.metrics.map(|address| ("", address)));
    changes.extend(compare("metrics", &metrics(old), &metrics(new), |address| vec![format!("listen {address}")]));
    let breakers = |policy: &Policy| -> Vec<_> {
        policy.breakers.iter().map(|breaker| (breaker.name.clone(), breaker.clone())).collect()
    };
    changes.extend(compare("breaker", &breakers(old), &breakers(new), describe_breaker));
    let cluster = |policy: &Policy| Vec::from_iter(policy.cluster.clone().map(|cluster| ("", cluster)));
    changes.extend(compare("cluster", &cluster(old), &cluster(new), describe_cluster));
    changes
}

fn describe_breaker(breaker: &Breaker) -> Vec<String> {
    let Breaker { probe, failures, window, successes, .. } = breaker;
    let [interval, timeout, open_for, warm_up] = [breaker.interval, breaker.timeout, breaker.open_for, breaker.warm_up]
        .map(|time| print::time(time.as_nanos() as u64));
    vec![
        format!("probe    {probe} every {interval}, timeout {timeout}"),
        format!("opens    at {failures} failures in {window} probes, for {open_for}"),
        format!(
            "closes   after {successes} successes at {}, warming up for {warm_up}",
            Portion::Share(breaker.trickle)
        ),
    ]
}

fn describe_cluster(Cluster { name, node, urls, nodes, .. }: &Cluster) -> Vec<String> {
    let servers = urls.iter().map(|url| format!("redis    {url}"));
    servers
        .chain([format!("node     {node} of {name}")])
        .chain((*nodes > 0).then(|| format!("nodes    {nodes}")))
        .collect()
}

fn describe_share(Share { parent, ceil, priority }: &Share) -> Vec<String> {
    let lines = [
        ("parent", parent.clone()),
        ("ceil", ceil.map(print::rate)),
        ("priority", (*priority != 0).then(|| priority.to_string())),
    ];
    lines.into_iter().filter_map(|(label, text)| Some(format!("{label:<9}{}", text?))).collect()
}

fn describe_group(group: &Group) -> Vec<String> {
    let rate = Some(&group.limit).map(|limit| match limit.bc {
        Some(bc) => format!(
            "rate     CIR {}, Bc {}",
            print::rate(limit.cir),
            print::burst(limit.cir.unit, bc.tokens_at(limit.cir))
        ),
        None => format!("rate     CIR {}", print::rate(limit.cir)),
    });
    let controls = group.controls.description().into_iter().map(|(label, text)| format!("{label:<9}{text}"));
    rate.into_iter().chain(describe_share(&group.share)).chain(controls).collect()
}

/// Both lists are in the order of the ids, so one walk finds those that differ.
fn subscriber_changes(old: &Policy, new: &Policy) -> Vec<Change> {
    const MAX_LISTED: usize = 100;
    let [mut olds, mut news] = [old, new].map(|policy| policy.subscribers.list.iter().peekable());
    fn terms<'p>(policy: &'p Policy, one: &Subscriber) -> (&'p str, Option<&'p str>) {
        (policy.plan_name(one), one.group.map(|group| policy.group(group).name.as_str()))
    }
    let (mut listed, mut count) = ([Vec::new(), Vec::new()], 0);
    while let Some(id) = [olds.peek(), news.peek()].into_iter().flatten().map(|one| &*one.id).min() {
        let pair = [olds.next_if(|one| *one.id == *id), news.next_if(|one| *one.id == *id)];
        if matches!(pair, [Some(was), Some(is)] if was.addresses == is.addresses && terms(old, was) == terms(new, is)) {
            continue;
        }
        count += 1;
        for ((policy, one), listed) in [old, new].into_iter().zip(pair).zip(&mut listed).filter(|_| count <= MAX_LISTED)
        {
            listed.extend(one.map(|one| (id, Identity::of(policy, one))));
        }
    }
    let mut changes = compare("subscriber", &listed[0], &listed[1], Identity::description);
    if count > MAX_LISTED {
        let [before, after] = [old, new].map(|policy| vec![format!("{} in all", policy.subscribers.list.len())]);
        changes.push(Change {
            kind: ChangeKind::Changed,
            subject: format!("{} more subscribers", count - MAX_LISTED),
            before,
            after,
        });
    }
    changes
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
