//! How one policy differs from another, key by key and in the policy's own words.

use std::collections::{HashMap, HashSet};

use ipnet::IpNet;
use sluis_core::packet::{Direction, field::Field};
use toml::Value as Toml;

use super::{
    Policy, Rule,
    entries::{Group, Plan},
    matching::AddressSet,
    names,
    read::{
        breakers::BREAKER_KEYS,
        cluster::CLUSTER_KEYS,
        description::KeyChange,
        groups::GROUP_KEYS,
        interfaces::INTERFACE_KEYS,
        kinds::one_or_list,
        lists::{ADDRESSES, show_range},
        metrics::METRICS_KEYS,
        plans::PLAN_KEYS,
        rule::RULE_KEYS,
        sections::{BREAKER, CLUSTER, GROUP, INTERFACE, LIST, METRICS, PLAN, RULE, SUBSCRIBERS},
        subscribers::SUBSCRIBERS_KEYS,
    },
    subscribers::Subscriber,
};
use crate::api::apply::{Change, ChangeKind};

/// Of one list on one line.
const MAX_ITEMS_SHOWN: usize = 8;

pub fn between(old: &Policy, new: &Policy) -> Vec<Change> {
    let both = [old, new];
    let mut changes = rule_changes(old, new);
    changes.extend(moves(old, new));

    // The second budget of a group says the same as its first.
    let is_first = |group: &&Group| group.direction == Direction::Egress;
    let groups = both.map(|policy| policy.groups.iter().filter(is_first).map(|group| (&group.name, group)).collect());
    changes.extend(compare(GROUP.name, groups, |old, new| lines(GROUP_KEYS.changes(old, new))));
    changes.extend(plan_changes(old, new));
    changes.extend(subscriber_changes(old, new));

    let interfaces =
        both.map(|policy| policy.interfaces.iter().map(|(name, options)| (name.as_str(), options)).collect());
    changes.extend(compare(INTERFACE.name, interfaces, |old, new| lines(INTERFACE_KEYS.changes(old, new))));

    let metrics = both.map(|policy| policy.metrics.iter().map(|address| ("", address)).collect());
    changes.extend(compare(METRICS.name, metrics, |old, new| lines(METRICS_KEYS.changes(old, new))));

    let breakers = both.map(|policy| policy.breakers.iter().map(|breaker| (&breaker.name, breaker)).collect());
    changes.extend(compare(BREAKER.name, breakers, |old, new| lines(BREAKER_KEYS.changes(old, new))));

    let cluster = both.map(|policy| policy.cluster.iter().map(|cluster| ("", cluster)).collect());
    changes.extend(compare(CLUSTER.name, cluster, |old, new| lines(CLUSTER_KEYS.changes(old, new))));
    changes
}

/// Each direction of a plan is a subject of its own.
fn plan_changes(old: &Policy, new: &Policy) -> Vec<Change> {
    let halves = |plan: &Plan| {
        let name = |direction| format!("{} {}", plan.name, names::of(names::WAYS, direction));
        let up = Plan { down: None, ..plan.clone() };
        let down = Plan { up: None, ..plan.clone() };
        [(name(Direction::Ingress), up), (name(Direction::Egress), down)]
    };
    let halves = [old, new].map(|policy| policy.plans.iter().flat_map(halves).collect::<Vec<_>>());
    let plans = halves.each_ref().map(|halves| halves.iter().map(|(name, half)| (name, half)).collect());
    compare(PLAN.name, plans, |old, new| {
        let of_subscribers = SUBSCRIBERS_KEYS.changes(old, new).into_iter().map(|key| key.within(SUBSCRIBERS.name));
        lines(PLAN_KEYS.changes(old, new).into_iter().chain(of_subscribers))
    })
}

/// A rule also changes with the contents of a list that it names.
fn rule_changes(old: &Policy, new: &Policy) -> Vec<Change> {
    // A thousand rules may name one list of a million, so each list is compared once.
    let old_lists: HashMap<_, _> = old.rules.iter().flat_map(lists_of).collect();
    let new_lists: HashMap<_, _> = new.rules.iter().flat_map(lists_of).collect();
    let mut changed_lists = HashMap::new();
    for (name, new_list) in new_lists {
        if let Some(old_list) = old_lists.get(name).filter(|old_list| **old_list != new_list) {
            changed_lists.insert(name, list_lines(name, old_list, new_list));
        }
    }
    let rules = [old, new].map(|policy| policy.rules.iter().map(|rule| (&rule.name, rule)).collect());
    compare(RULE.name, rules, |old, new| {
        let mut lines = lines(RULE_KEYS.changes(old, new));
        let mut named_before: HashSet<_> = old.into_iter().flat_map(lists_of).map(|(name, _)| name).collect();
        for (name, _) in new.into_iter().flat_map(lists_of) {
            if named_before.remove(name)
                && let Some(of_list) = changed_lists.get(name)
            {
                lines.before.extend_from_slice(&of_list.before);
                lines.after.extend_from_slice(&of_list.after);
            }
        }
        lines
    })
}

fn lists_of(rule: &Rule) -> impl Iterator<Item = (&str, &AddressSet)> {
    let sets = [Field::Src, Field::Dst].into_iter().filter_map(|field| rule.matcher.addresses(field)).flatten();
    sets.filter_map(|set| Some((set.list_name.as_deref()?, &**set)))
}

/// The entries that go, and those that come.
fn list_lines(name: &str, old: &AddressSet, new: &AddressSet) -> Lines {
    let line = |list: &AddressSet, other: &AddressSet| {
        let mut own = Vec::new();
        let mut shares_some = false;
        for (ranges, others) in list.ranges.iter().zip(&other.ranges) {
            for range in ranges.as_slice() {
                if others.as_slice().binary_search(range).is_ok() {
                    shares_some = true;
                } else {
                    own.push(range);
                }
            }
        }
        let items = own.into_iter().map(|range| show_range(range).to_string());
        vec![format!("{}.{name}.{} = {}", LIST.name, ADDRESSES.name, abridged(items, shares_some))]
    };
    Lines { before: line(old, new), after: line(new, old) }
}

/// A subscriber's row, but for its id.
#[derive(PartialEq)]
struct Row<'p> {
    plan: &'p str,
    group: Option<&'p str>,
    addresses: &'p [IpNet],
}

impl<'p> Row<'p> {
    fn new(policy: &'p Policy, subscriber: &'p Subscriber) -> Self {
        let group = subscriber.group.map(|group| policy.group(group).name.as_str());
        Self { plan: policy.plan_name(subscriber), group, addresses: &subscriber.addresses }
    }

    fn changes(old: Option<&Self>, new: Option<&Self>) -> Lines {
        let column =
            |name, show: fn(&Self) -> Option<Toml>| KeyChange::between(name, old.and_then(show), new.and_then(show));
        let columns = [
            column("plan", |row| Some(row.plan.into())),
            column("group", |row| row.group.map(Toml::from)),
            column("addresses", |row| {
                Some(one_or_list(row.addresses.iter().map(|net| net.to_string().into()).collect()))
            }),
        ];
        lines(columns.into_iter().flatten())
    }
}

/// Both lists are in the order of the ids, so one walk finds those that differ.
fn subscriber_changes(old: &Policy, new: &Policy) -> Vec<Change> {
    const MAX_LISTED: usize = 100;
    let [mut olds, mut news] = [old, new].map(|policy| policy.subscribers.list.iter().peekable());
    let mut listed = [Vec::new(), Vec::new()];
    let mut count = 0;
    while let Some(id) = [olds.peek(), news.peek()].into_iter().flatten().map(|one| &*one.id).min() {
        let was = olds.next_if(|one| *one.id == *id).map(|one| Row::new(old, one));
        let is = news.next_if(|one| *one.id == *id).map(|one| Row::new(new, one));
        if was == is {
            continue;
        }
        count += 1;
        if count <= MAX_LISTED {
            listed[0].extend(was.map(|row| (id, row)));
            listed[1].extend(is.map(|row| (id, row)));
        }
    }
    let rows = listed.each_ref().map(|rows| rows.iter().map(|(id, row)| (id, row)).collect());
    let mut changes = compare("subscriber", rows, Row::changes);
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

/// `old` and `new` are things of one kind, each with its name.
fn compare<Name: AsRef<str>, T: PartialEq>(
    noun: &str,
    [old, new]: [Vec<(Name, &T)>; 2],
    describe: impl Fn(Option<&T>, Option<&T>) -> Lines,
) -> Vec<Change> {
    let change = |kind, name: &str, old, new| {
        let Lines { before, after } = describe(old, new);
        Change { kind, subject: format!("{noun} {name}").trim_end().to_owned(), before, after }
    };
    let mut unseen: HashMap<&str, &T> = old.iter().map(|(name, thing)| (name.as_ref(), *thing)).collect();
    let mut changes = Vec::new();
    for (name, thing) in new.iter().map(|(name, thing)| (name.as_ref(), *thing)) {
        match unseen.remove(name) {
            None => changes.push(change(ChangeKind::Added, name, None, Some(thing))),
            Some(earlier) if earlier == thing => {}
            Some(earlier) => changes.push(change(ChangeKind::Changed, name, Some(earlier), Some(thing))),
        }
    }
    let removed = old.iter().filter(|(name, _)| unseen.contains_key(name.as_ref()));
    changes.extend(removed.map(|(name, thing)| change(ChangeKind::Removed, name.as_ref(), Some(*thing), None)));
    changes
}

#[derive(Default)]
struct Lines {
    before: Vec<String>,
    after: Vec<String>,
}

fn lines(keys: impl IntoIterator<Item = KeyChange>) -> Lines {
    let mut lines = Lines::default();
    for KeyChange { path, old, new } in keys {
        if let Some(old) = &old {
            lines.before.push(format!("{path} = {}", show_beside(old, new.as_ref())));
        }
        if let Some(new) = &new {
            lines.after.push(format!("{path} = {}", show_beside(new, old.as_ref())));
        }
    }
    lines
}

/// A long list leaves out the items that `other` has too, so that those that differ are in sight.
fn show_beside(value: &Toml, other: Option<&Toml>) -> String {
    let Some(items) = value.as_array().filter(|items| items.len() > MAX_ITEMS_SHOWN) else { return value.to_string() };
    let others: HashSet<_> = other.and_then(Toml::as_array).into_iter().flatten().map(Toml::to_string).collect();
    let own: Vec<_> = items.iter().map(Toml::to_string).filter(|item| !others.contains(item)).collect();
    let shares_some = own.len() < items.len();
    abridged(own.into_iter(), shares_some)
}

/// Such as `[..., 80, 443]`, where the dots stand for items that stay.
fn abridged(items: impl ExactSizeIterator<Item = String>, shares_some: bool) -> String {
    let count = items.len();
    let mut shown = Vec::from_iter(shares_some.then(|| "...".to_owned()));
    shown.extend(items.take(MAX_ITEMS_SHOWN));
    if count > MAX_ITEMS_SHOWN {
        shown.push(format!("and {} more", count - MAX_ITEMS_SHOWN));
    }
    format!("[{}]", shown.join(", "))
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
