//! The keys by which a rule or a group follows a controller.

use super::{
    adaptive::{ADAPTIVE, read_adaptive},
    ban::{BAN, read_ban},
    description::{Absent, Key, Keys},
    groups::PARENT,
    kinds::{ANY_TEXT, Choice, PERCENTAGE, RATE, Text},
    limit::check_unit,
    per::PER,
    value::{Table, Value},
};
use crate::{
    policy::{
        controls::{Controls, Fallback, Portion},
        limit::{KeyPart, Limit, Marker},
    },
    problem::{Problem, closest},
};

pub const CONTROL_KEYS: Keys<Controls> = Keys(&[&SCOPE, &ADAPTIVE, &BREAKER, &FALLBACK]);

const SCOPE: Key<Controls, bool> = Key {
    name: "scope",
    help: "With cluster, all nodes share the rate.",
    kind: &Choice(&[("node", false), ("cluster", true)]),
    absent: Absent::Default(false),
    get: |controls| Some(controls.is_cluster_wide),
};

const BREAKER: Key<Controls, String> = Key {
    name: "breaker",
    help: "The name of a [breaker.NAME].",
    kind: &ANY_TEXT,
    absent: Absent::Unset,
    get: |controls| controls.breaker.as_ref().map(|(name, _)| name.clone()),
};

pub const FALLBACK: Key<Controls, Fallback> = Key {
    name: "fallback",
    help: "While the breaker is open: a percentage, a rate, or reject.",
    kind: &Text { parse: parse_fallback, print: print_fallback, examples: &["10%", "1mbit", "reject"] },
    absent: Absent::Unset,
    get: |controls| controls.breaker.as_ref().map(|(_, fallback)| *fallback),
};

pub const PORTION: Text<Portion> = Text { parse: parse_portion, print: print_portion, examples: &["10%", "1mbit"] };

/// What the rest of the policy has for these keys to refer to.
pub struct Declared<'a> {
    pub has_cluster: bool,
    pub breakers: Vec<&'a str>,
}

pub fn read_controls(table: &Table, limit: &Limit, declared: &Declared) -> Option<Controls> {
    let is_cluster_wide = SCOPE.read(table)?;
    if is_cluster_wide {
        reject_what_cannot_span_nodes(table, limit, declared);
    }
    if !table.has(PER.name) {
        table.forbid(&[BAN.name], "needs `per`", r#"add per = "src", or remove it"#);
    }
    Some(Controls {
        is_cluster_wide,
        adaptive: read_adaptive(table, limit),
        breaker: read_breaker(table, limit, declared),
        ban: read_ban(table, limit),
    })
}

fn reject_what_cannot_span_nodes(table: &Table, limit: &Limit, declared: &Declared) {
    let refuse = |reason, fix| table.forbid(&[SCOPE.name], reason, fix);
    if !declared.has_cluster {
        refuse("needs a cluster", r#"add a table [cluster] with redis = "redis://HOST:6379""#);
    }
    if table.has(PARENT.name) {
        refuse("is for the top of a tree", "put it on the group that has no `parent`");
    }
    let Some(per) = &limit.per else { return };
    if per.parts.contains(&KeyPart::Interface) {
        refuse("cannot follow an interface across nodes", "take `interface` out of `per`");
    }
    if limit.marker != Marker::TwoColor {
        refuse("holds one rate for each key, not two", "remove `be`, `pir` and `eir`, or `per`");
    }
}

fn read_breaker(table: &Table, limit: &Limit, declared: &Declared) -> Option<(String, Fallback)> {
    if !table.has(BREAKER.name) {
        table.forbid(&[FALLBACK.name], "needs a breaker", "add `breaker`, or remove it");
        return None;
    }
    let name = BREAKER.read_checked(table, |value, name| check_declared(value, name, &declared.breakers))?;
    table.require(FALLBACK.name, r#"what holds while it is open: fallback = "10%", "1mbit" or "reject""#);
    let fallback = FALLBACK.read_checked(table, |value, fallback| match fallback {
        Fallback::Slow(portion) => check_portion(value, portion, limit),
        Fallback::Reject => Some(()),
    })?;
    Some((name, fallback))
}

fn check_declared(value: &Value, name: &str, breakers: &[&str]) -> Option<()> {
    if breakers.contains(&name) {
        return Some(());
    }
    let fix = match closest(name, breakers.iter().copied()) {
        Some(known) => format!("did you mean {known:?}?"),
        None => format!("add a table [breaker.{name}]"),
    };
    value.fail(format!("there is no breaker {name:?}"), fix)
}

pub fn check_portion(value: &Value, portion: &Portion, limit: &Limit) -> Option<()> {
    match portion {
        Portion::Share(_) => Some(()),
        Portion::Rate(rate) => check_unit(value, rate.unit, Some(limit.cir)),
    }
}

fn parse_portion(text: &str) -> Result<Portion, Problem> {
    if text.ends_with('%') {
        (PERCENTAGE.parse)(text).map(Portion::Share)
    } else {
        (RATE.parse)(text).map(Portion::Rate)
    }
}

fn print_portion(portion: &Portion) -> String {
    match portion {
        Portion::Share(share) => (PERCENTAGE.print)(share),
        Portion::Rate(rate) => (RATE.print)(rate),
    }
}

fn parse_fallback(text: &str) -> Result<Fallback, Problem> {
    if text.eq_ignore_ascii_case("reject") { Ok(Fallback::Reject) } else { parse_portion(text).map(Fallback::Slow) }
}

fn print_fallback(fallback: &Fallback) -> String {
    match fallback {
        Fallback::Slow(portion) => print_portion(portion),
        Fallback::Reject => "reject".to_owned(),
    }
}
