//! `[[group]]`, and the keys that put a rule or a group in one.

use sluis_core::{maps::class::PRIORITIES, meter::Unit, packet::Direction};

use super::{
    controls::{CONTROL_KEYS, Declared, read_controls},
    limit::read_burst,
    rule::parse_name,
    value::{Table, Value},
};
use crate::{
    policy::{
        Share,
        entries::Group,
        limit::{Limit, Refill},
        throttle::Throttle,
    },
    problem::Problem,
    units::{Rate, parse, print},
};

pub const SHARE_KEYS: &[&str] = &["parent", "ceil", "priority"];

pub fn read_group(table: &Table, declared: &Declared) -> Option<Group> {
    table.reject_unknown_keys(&[&["name", "cir", "bc"], SHARE_KEYS, CONTROL_KEYS].concat(), |_| None);
    let name = table.require("name", r#"name = "uplink""#).and_then(|value| value.parsed(parse_name));
    let cir = table.require("cir", r#"a rate such as cir = "100mbit""#).and_then(|value| value.parsed(parse_bit_rate));
    let bc = table.read("bc", |value| read_burst(value, cir, 1));
    let limit = cir.map(|cir| Limit { bc, ..Limit::plain(cir) });
    let share = read_share(table, limit.as_ref());
    let controls = read_controls(table, limit.as_ref()?, declared);
    if controls.can_reject() {
        table.forbid(&["fallback"], "can reject only in a rule", "give a rate, or put `breaker` in the group's rules");
    }
    Some(Group {
        name: name?,
        direction: Direction::Egress,
        limit: limit?,
        share,
        controls,
        throttle: Throttle::default(),
    })
}

pub fn read_share(table: &Table, limit: Option<&Limit>) -> Share {
    if !table.has("parent") {
        table.forbid(&["ceil", "priority"], "needs a group to borrow from", "add `parent`, or remove it");
        return Share::default();
    }
    let ceil = table.read("ceil", |value| value.parsed(parse_bit_rate));
    if let Some(limit) = limit {
        reject_what_cannot_share(table, limit, ceil);
    }
    Share { parent: table.read("parent", Value::text), ceil, priority: read_priority(table) }
}

pub fn read_priority(table: &Table) -> u8 {
    table.read("priority", |value| value.integer(0..=PRIORITIES as i64 - 1)).unwrap_or(0)
}

fn reject_what_cannot_share(table: &Table, limit: &Limit, ceil: Option<Rate>) {
    let refuse = |keys: &[&str], reason| table.forbid(keys, reason, "remove it, or remove `parent`");
    refuse(&["be", "pir", "eir"], "gives a third colour; in a group, `ceil` is the peak rate");
    if limit.refill == Refill::Interval {
        refuse(&["refill"], "by intervals does not fit the even pace of a group");
    }
    if table.get("observe").is_some_and(|value| value.toml.as_bool() == Some(true)) {
        refuse(&["observe"], "would still take from the other children");
    }
    if limit.cir.unit == Unit::Packets {
        table.forbid(&["cir"], "counts packets, but a group counts bits", r#"write a rate such as "10mbit""#);
    }
    if limit.per.is_some() {
        table.require("total", "the guarantee of all the rule's keys together, such as total = \"10mbit\"");
    }
    let guarantee = limit.total().unwrap_or(limit.cir);
    if ceil.is_some_and(|ceil| ceil.tokens_per_s < guarantee.tokens_per_s) {
        table.forbid(&["ceil"], "is below the guarantee", &format!("write at least {}", print::rate(guarantee)));
    }
}

fn parse_bit_rate(text: &str) -> Result<Rate, Problem> {
    let rate = Some(parse::rate(text)?).filter(|rate| rate.unit == Unit::Bits);
    rate.ok_or_else(|| Problem::new("a group counts bits, not packets", r#"write a rate such as "10mbit""#))
}
