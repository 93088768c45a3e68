//! A rule's table `ban`.

use std::time::Duration;

use super::{
    description::{Absent, Key, Keys, TableKey},
    kinds::{DAY, RATE, SECOND, Time, YEAR},
    limit::check_unit,
    value::Table,
};
use crate::{
    policy::{Rule, controls::Ban, limit::Limit},
    units::Rate,
};

pub const BAN: TableKey<Rule, Ban> = TableKey {
    name: "ban",
    help: "Ban a key that keeps exceeding.",
    example: r#"a table such as { after = "10s", for = "15m" }"#,
    keys: Keys(&[&ABOVE, &AFTER, &FOR]),
    get: |rule| rule.controls.ban.as_ref(),
};

const ABOVE: Key<Ban, Rate> = Key {
    name: "above",
    help: "The rate that a key must exceed. Default: `cir`.",
    kind: &RATE,
    absent: Absent::Unset,
    get: |ban| ban.above,
};

const AFTER: Key<Ban, Duration> = Key {
    name: "after",
    help: "How long a key must exceed it.",
    kind: &Time(SECOND..=DAY),
    absent: Absent::Required(r#"after = "10s""#),
    get: |ban| Some(ban.after),
};

const FOR: Key<Ban, Duration> = Key {
    name: "for",
    help: "How long the ban lasts.",
    kind: &Time(SECOND..=YEAR),
    absent: Absent::Required(r#"for = "15m""#),
    get: |ban| Some(ban.lasts),
};

pub fn read_ban(rule: &Table, limit: &Limit) -> Option<Ban> {
    let table = BAN.open(rule)?;
    let after = AFTER.read(&table);
    let lasts = FOR.read(&table);
    let above = ABOVE.read_checked(&table, |value, above| check_unit(value, above.unit, Some(limit.cir)));
    if above.is_some_and(|above| above.tokens_per_s < limit.cir.tokens_per_s) {
        table.forbid(&[ABOVE.name], "is under `cir`, so it would ban keys that conform", "raise it, or remove it");
    }
    Some(Ban { above, after: after?, lasts: lasts? })
}
