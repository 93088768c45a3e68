//! One `[[rule]]`.

use sluis_core::packet::Direction;

use super::{
    ban::BAN,
    controls::{CONTROL_KEYS, Declared, read_controls},
    description::{Absent, Include, Key, Keys},
    groups::{SHARE_KEYS, read_share},
    interfaces::INTERFACE_NAMES,
    keys::{KEYS, read_keys},
    kinds::{Boolean, Choice, Text},
    limit::{LIMIT_KEYS, bc_for_interval, read_limit},
    lists::Lists,
    matching::{MATCH, read_match},
    per::PER_KEYS,
    value::{Table, Value},
};
use crate::{
    policy::{NamePattern, Rule, Treatment, names},
    problem::Problem,
};

const MAX_NAME_CHARACTERS: usize = 128;

pub const NAME_TEXT: Text<String> = Text { parse: parse_name, print: String::clone, examples: &[] };

pub const RULE_KEYS: Keys<Rule> = Keys(&[
    &NAME,
    &INTERFACE,
    &DIRECTION,
    &MATCH,
    &ACTION,
    &OBSERVE,
    &ENABLED,
    &Include { keys: RATE_KEYS, get: |rule| Some(rule) },
]);

/// Those that have no meaning beside `action`.
const RATE_KEYS: Keys<Rule> = Keys(&[
    &Include { keys: LIMIT_KEYS, get: Rule::limit },
    &Include { keys: PER_KEYS, get: |rule: &Rule| rule.limit()?.per.as_ref() },
    &Include { keys: SHARE_KEYS, get: |rule: &Rule| Some(&rule.share) },
    &Include { keys: CONTROL_KEYS, get: |rule: &Rule| Some(&rule.controls) },
    &KEYS,
    &BAN,
]);

pub const NAME: Key<Rule, String> = Key {
    name: "name",
    help: "Unique. Buckets and counters follow it across reloads.",
    kind: &NAME_TEXT,
    absent: Absent::Required(r#"name = "web""#),
    // Under another name it is another rule.
    get: |_| None,
};

const INTERFACE: Key<Rule, Vec<NamePattern>> = Key {
    name: "interface",
    help: "A name, a glob, or a list of them.",
    kind: &INTERFACE_NAMES,
    absent: Absent::Required(r#"interface = "eth0""#),
    get: |rule| Some(rule.interfaces.clone()),
};

const DIRECTION: Key<Rule, Direction> = Key {
    name: "direction",
    help: "As the interface sees it.",
    kind: &Choice(names::DIRECTIONS),
    absent: Absent::Required(r#"direction = "ingress" or "egress""#),
    get: |rule| Some(rule.direction),
};

const ACTION: Key<Rule, Treatment> = Key {
    name: "action",
    help: "In place of a rate.",
    kind: &Choice(&[("pass", Treatment::Allow), ("drop", Treatment::Deny)]),
    absent: Absent::Unset,
    get: |rule| rule.limit().is_none().then(|| rule.treatment.clone()),
};

pub const OBSERVE: Key<Rule, bool> = Key {
    name: "observe",
    help: "Count what would happen, and change nothing.",
    kind: &Boolean,
    absent: Absent::Default(false),
    get: |rule| Some(rule.observe),
};

const ENABLED: Key<Rule, bool> = Key {
    name: "enabled",
    help: "A rule that is not enabled takes no packet.",
    kind: &Boolean,
    absent: Absent::Default(true),
    get: |rule| Some(rule.enabled),
};

/// The rule comes last, after those for its `keys`.
pub fn read_rule(table: &Table, lists: &Lists, declared: &Declared) -> Option<Vec<Rule>> {
    let errors_before = table.context.errors.borrow().count();
    table.reject_unknown_keys(&RULE_KEYS.names(), |value| fix_for_unknown_key(table, value));
    let name = NAME.read(table);
    let interfaces = INTERFACE.read(table);
    let direction = DIRECTION.read(table);
    let matcher = read_match(table, lists).unwrap_or_default();
    let treatment = if table.has(ACTION.name) {
        table.forbid(&RATE_KEYS.names(), "has no meaning beside `action`", "keep the rate or the `action`");
        ACTION.read(table)
    } else {
        read_limit(table).map(Treatment::Limit)
    };
    let (share, controls) = match &treatment {
        Some(Treatment::Limit(limit)) => (read_share(table, Some(limit))?, read_controls(table, limit, declared)?),
        _ => Default::default(),
    };
    let rule = Rule {
        observe: OBSERVE.read(table)?,
        enabled: ENABLED.read(table)?,
        // What may be missing comes last, so that it hides no other error.
        interfaces: interfaces?,
        matcher,
        share,
        controls,
        ..Rule::new(name?, direction?, treatment?)
    };
    let mut rules = read_keys(table, &rule).unwrap_or_default();
    rules.push(rule);
    // A rule that was read in part would draw false warnings.
    (table.context.errors.borrow().count() == errors_before).then_some(rules)
}

/// For the keys that people expect to exist.
fn fix_for_unknown_key(table: &Table, value: &Value) -> Option<String> {
    match value.key {
        "tc" => Some(bc_for_interval(table, value)),
        "rate" => Some("the rate is called `cir`".to_owned()),
        "burst" => Some("the burst is called `bc`".to_owned()),
        key if MATCH.keys.names().contains(&key) => Some(format!("it belongs in `match`: match = {{ {key} = ... }}")),
        _ => None,
    }
}

pub fn parse_name(text: &str) -> Result<String, Problem> {
    if !(1..=MAX_NAME_CHARACTERS).contains(&text.chars().count()) || text.contains(char::is_control) {
        let fix = format!("write 1 to {MAX_NAME_CHARACTERS} characters, none of them a control character");
        return Err(Problem::new(format!("{text:?} cannot be a name"), fix));
    }
    Ok(text.to_owned())
}
