//! `[plan.NAME]`.

use super::{
    description::{Key, Keys, TableKey},
    groups::priority_key,
    limit::{LIMIT_KEYS, read_limit},
    rule::parse_name,
    value::Value,
};
use crate::policy::{entries::Plan, limit::Limit, subscribers::OWN_PLAN_PREFIX};

pub const PLAN_KEYS: Keys<Plan> = Keys(&[&DOWN, &UP, &PRIORITY]);

const DOWN: TableKey<Plan, Limit> = TableKey {
    name: "down",
    help: "The limit on what a subscriber receives.",
    example: r#"a table such as { cir = "100mbit" }"#,
    keys: LIMIT_KEYS,
    get: |plan| plan.down.as_ref(),
};

const UP: TableKey<Plan, Limit> =
    TableKey { name: "up", help: "The limit on what a subscriber sends.", get: |plan| plan.up.as_ref(), ..DOWN };

const PRIORITY: Key<Plan, u8> = priority_key(|plan| Some(plan.priority));

/// As yet on no interface. A direction that it leaves out is not limited.
pub fn read_plan(plan: &Value) -> Plan {
    plan.parsed_key(parse_name);
    if plan.key.starts_with(OWN_PLAN_PREFIX) {
        plan.reject_key(format!("a plan's name cannot start with {OWN_PLAN_PREFIX}"), "rename it");
    }
    let table = PLAN_KEYS.open(plan, "[plan.NAME] with `down` and `up`");
    let priority = table.as_ref().and_then(|table| PRIORITY.read(table)).unwrap_or_default();
    let [up, down] = [UP, DOWN].map(|key| read_limit(&key.open(table.as_ref()?)?));
    Plan { name: plan.key.to_owned(), interfaces: Vec::new(), up, down, priority }
}
