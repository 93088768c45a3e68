//! `[plan.NAME]`.

use sluis_core::tables::Direction;

use super::{
    groups::read_priority,
    limit::{LIMIT_KEYS, PER_KEYS, read_limit},
    rule::parse_name,
    value::Value,
};
use crate::{
    policy::{Role, Rule, Share, Treatment, names, subscribers::OWN_PLAN_PREFIX},
    problem::Problem,
};

/// Up and then down, as yet on no interface. A direction that it leaves out is not limited.
pub fn read_plan(plan: &Value) -> [Rule; 2] {
    if let Err(Problem { cause, fix }) = parse_name(plan.key) {
        plan.reject_key(cause, fix);
    }
    if plan.key.starts_with(OWN_PLAN_PREFIX) {
        plan.reject_key(format!("a plan's name cannot start with {OWN_PLAN_PREFIX}"), "rename it");
    }
    let table = plan.table("[plan.NAME] with `down` and `up`", &["down", "up", "priority"]);
    let keys: Vec<_> = LIMIT_KEYS.iter().copied().filter(|key| !PER_KEYS.contains(key)).collect();
    let share = Share { priority: table.as_ref().map_or(0, read_priority), ..Share::default() };
    [Direction::Ingress, Direction::Egress].map(|direction| {
        let side = table.as_ref().and_then(|table| table.get(names::of(names::WAYS, direction)));
        let limit = side.and_then(|side| read_limit(&side.table(r#"a table such as { cir = "100mbit" }"#, &keys)?));
        let treatment = limit.map_or(Treatment::Allow, Treatment::Limit);
        Rule { share: share.clone(), ..Rule::new(Role::Plan, plan.key.to_owned(), direction, treatment) }
    })
}
