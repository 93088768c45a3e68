//! The tables at the top of a policy.

use serde_json::{Map, Value as Json, json};

use super::{
    breakers::BREAKER_KEYS, cluster::CLUSTER_KEYS, description::with_help, groups::GROUP_KEYS,
    interfaces::INTERFACE_KEYS, lists::LIST_KEYS, metrics::METRICS_KEYS, plans::PLAN_KEYS, rule::RULE_KEYS,
    subscribers::SUBSCRIBERS_KEYS,
};

pub struct Section {
    pub name: &'static str,
    help: &'static str,
    schema: fn() -> Json,
}

pub const SECTIONS: &[Section] = &[RULE, GROUP, PLAN, SUBSCRIBERS, LIST, INTERFACE, METRICS, BREAKER, CLUSTER];

pub const RULE: Section = Section {
    name: "rule",
    help: "The first rule that matches a packet decides it.",
    schema: || repeated(RULE_KEYS.schema()),
};

pub const GROUP: Section = Section {
    name: "group",
    help: "A rate that rules, subscribers and other groups share.",
    schema: || repeated(GROUP_KEYS.schema()),
};

pub const PLAN: Section =
    Section { name: "plan", help: "The rates that subscribers get.", schema: || named(PLAN_KEYS.schema()) };

pub const SUBSCRIBERS: Section =
    Section { name: "subscribers", help: "Who has which plan.", schema: || SUBSCRIBERS_KEYS.schema() };

pub const LIST: Section =
    Section { name: "list", help: "Addresses that a rule names as @NAME.", schema: || named(LIST_KEYS.schema()) };

pub const INTERFACE: Section = Section {
    name: "interface",
    help: "How sluis works on the interfaces of this name or glob.",
    schema: || named(INTERFACE_KEYS.schema()),
};

pub const METRICS: Section =
    Section { name: "metrics", help: "The Prometheus endpoint.", schema: || METRICS_KEYS.schema() };

pub const BREAKER: Section = Section {
    name: "breaker",
    help: "A circuit breaker, which opens when its probes fail.",
    schema: || named(BREAKER_KEYS.schema()),
};

pub const CLUSTER: Section =
    Section { name: "cluster", help: "The nodes that share rates through Redis.", schema: || CLUSTER_KEYS.schema() };

/// The JSON Schema of a policy file.
pub fn schema() -> Json {
    let property = |section: &Section| (section.name.to_owned(), with_help((section.schema)(), section.help));
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A sluis policy",
        "type": "object",
        "additionalProperties": false,
        "properties": SECTIONS.iter().map(property).collect::<Map<_, _>>(),
    })
}

/// `[[section]]`
fn repeated(table: Json) -> Json {
    json!({"type": "array", "items": table})
}

/// `[section.NAME]`
fn named(table: Json) -> Json {
    json!({"type": "object", "additionalProperties": table})
}
