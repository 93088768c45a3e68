//! `[[group]]`, and the keys that put a rule or a group in one.

use sluis_core::{maps::class::PRIORITIES, meter::Unit, packet::Direction};

use super::{
    controls::{CONTROL_KEYS, Declared, FALLBACK, read_controls},
    description::{Absent, Include, Key, Keys},
    kinds::{ANY_TEXT, BURST, Integer, RATE, Text},
    limit::{REFILL, THIRD_COLOR_KEYS, check_burst},
    per::TOTAL,
    rule::{NAME_TEXT, OBSERVE},
    value::Table,
};
use crate::{
    policy::{
        Share,
        entries::Group,
        limit::{Limit, Refill},
        throttle::Throttle,
    },
    problem::Problem,
    units::{Burst, Rate, parse, print},
};

const BIT_RATE: Text<Rate> = Text { parse: parse_bit_rate, examples: &["10mbit", "1.5 Gbit/s"], ..RATE };

pub const GROUP_KEYS: Keys<Group> = Keys(&[
    &NAME,
    &CIR,
    &BC,
    &Include { keys: SHARE_KEYS, get: |group: &Group| Some(&group.share) },
    &Include { keys: CONTROL_KEYS, get: |group: &Group| Some(&group.controls) },
]);

const NAME: Key<Group, String> = Key {
    name: "name",
    help: "Unique among rules and groups.",
    kind: &NAME_TEXT,
    absent: Absent::Required(r#"name = "uplink""#),
    // Under another name it is another group.
    get: |_| None,
};

const CIR: Key<Group, Rate> = Key {
    name: "cir",
    help: "The committed rate, which the group always gets.",
    kind: &BIT_RATE,
    absent: Absent::Required(r#"a rate such as cir = "100mbit""#),
    get: |group| Some(group.limit.cir),
};

const BC: Key<Group, Burst> =
    Key { name: "bc", help: "The committed burst.", kind: &BURST, absent: Absent::Unset, get: |group| group.limit.bc };

pub const SHARE_KEYS: Keys<Share> = Keys(&[&PARENT, &CEIL, &PRIORITY]);

pub const PARENT: Key<Share, String> = Key {
    name: "parent",
    help: "The group that it draws on.",
    kind: &ANY_TEXT,
    absent: Absent::Unset,
    get: |share| share.parent.clone(),
};

const CEIL: Key<Share, Rate> = Key {
    name: "ceil",
    help: "The most, with what it borrows.",
    kind: &BIT_RATE,
    absent: Absent::Unset,
    get: |share| share.ceil,
};

const PRIORITY: Key<Share, u8> = priority_key(|share| Some(share.priority));

/// A plan has it too.
pub const fn priority_key<Model>(get: fn(&Model) -> Option<u8>) -> Key<Model, u8> {
    const LEVELS: Integer = Integer(0..=PRIORITIES as i64 - 1);
    Key { name: "priority", help: "Spare rate goes to 0 first.", kind: &LEVELS, absent: Absent::Default(0), get }
}

pub fn read_group(table: &Table, declared: &Declared) -> Option<Group> {
    table.reject_unknown_keys(&GROUP_KEYS.names(), |_| None);
    let name = NAME.read(table);
    let cir = CIR.read(table);
    let bc = BC.read_checked(table, |value, bc| check_burst(value, *bc, cir, 1));
    let limit = cir.map(|cir| Limit { bc, ..Limit::plain(cir) });
    let share = read_share(table, limit.as_ref())?;
    let controls = read_controls(table, limit.as_ref()?, declared)?;
    if controls.can_reject() {
        table.forbid(
            &[FALLBACK.name],
            "can reject only in a rule",
            "give a rate, or put `breaker` in the group's rules",
        );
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

pub fn read_share(table: &Table, limit: Option<&Limit>) -> Option<Share> {
    if !table.has(PARENT.name) {
        table.forbid(&[CEIL.name, PRIORITY.name], "needs a group to borrow from", "add `parent`, or remove it");
        return Some(Share::default());
    }
    let ceil = CEIL.read(table);
    if let Some(limit) = limit {
        reject_what_cannot_share(table, limit, ceil);
    }
    Some(Share { parent: PARENT.read(table), ceil, priority: PRIORITY.read(table)? })
}

fn reject_what_cannot_share(table: &Table, limit: &Limit, ceil: Option<Rate>) {
    let refuse = |keys: &[&str], reason| table.forbid(keys, reason, "remove it, or remove `parent`");
    refuse(THIRD_COLOR_KEYS, "gives a third colour; in a group, `ceil` is the peak rate");
    if limit.refill == Refill::Interval {
        refuse(&[REFILL.name], "by intervals does not fit the even pace of a group");
    }
    if table.get(OBSERVE.name).is_some_and(|value| value.toml.as_bool() == Some(true)) {
        refuse(&[OBSERVE.name], "would still take from the other children");
    }
    if limit.cir.unit == Unit::Packets {
        table.forbid(&[CIR.name], "counts packets, but a group counts bits", r#"write a rate such as "10mbit""#);
    }
    if limit.per.is_some() {
        table.require(TOTAL.name, "the guarantee of all the rule's keys together, such as total = \"10mbit\"");
    }
    let guarantee = limit.total().unwrap_or(limit.cir);
    if ceil.is_some_and(|ceil| ceil.tokens_per_s < guarantee.tokens_per_s) {
        table.forbid(&[CEIL.name], "is below the guarantee", &format!("write at least {}", print::rate(guarantee)));
    }
}

fn parse_bit_rate(text: &str) -> Result<Rate, Problem> {
    let rate = Some(parse::rate(text)?).filter(|rate| rate.unit == Unit::Bits);
    rate.ok_or_else(|| Problem::new("a group counts bits, not packets", r#"write a rate such as "10mbit""#))
}
