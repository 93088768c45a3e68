//! `[plan.NAME]`.

use super::{
    groups::read_priority,
    limit::{LIMIT_KEYS, PER_KEYS, read_limit},
    rule::parse_name,
    value::Value,
};
use crate::{
    policy::{entries::Plan, subscribers::OWN_PLAN_PREFIX},
    problem::Problem,
};

/// As yet on no interface. A direction that it leaves out is not limited.
pub fn read_plan(plan: &Value) -> Plan {
    if let Err(Problem { cause, fix }) = parse_name(plan.key) {
        plan.reject_key(cause, fix);
    }
    if plan.key.starts_with(OWN_PLAN_PREFIX) {
        plan.reject_key(format!("a plan's name cannot start with {OWN_PLAN_PREFIX}"), "rename it");
    }
    let table = plan.table("[plan.NAME] with `down` and `up`", &["down", "up", "priority"]);
    let keys: Vec<_> = LIMIT_KEYS.iter().copied().filter(|key| !PER_KEYS.contains(key)).collect();
    let priority = table.as_ref().map_or(0, read_priority);
    let [up, down] = ["up", "down"].map(|way| {
        let side = table.as_ref()?.get(way)?;
        read_limit(&side.table(r#"a table such as { cir = "100mbit" }"#, &keys)?)
    });
    Plan { name: plan.key.to_owned(), interfaces: Vec::new(), up, down, priority }
}
