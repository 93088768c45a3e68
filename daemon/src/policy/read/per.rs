//! The keys that give a rule one bucket for each address, flow or the like.

use super::{
    description::{Absent, Key, Keys},
    kinds::{Choice, Integer, OneOrMore, RATE},
    value::Table,
};
use crate::{
    policy::{
        limit::{KeyPart, Per},
        names,
    },
    units::Rate,
};

pub const PER_KEYS: Keys<Per> = Keys(&[&PER, &IPV4_PREFIX, &IPV6_PREFIX, &TOTAL, &MAX_FLOWS]);

pub const PER: Key<Per, Vec<KeyPart>> = Key {
    name: "per",
    help: "One bucket for each of these.",
    kind: &OneOrMore(&Choice(names::KEY_PARTS)),
    absent: Absent::Unset,
    get: |per| Some(per.parts.clone()),
};

const IPV4_PREFIX: Key<Per, u8> = Key {
    name: "ipv4-prefix",
    help: "The IPv4 addresses that share a src or dst bucket.",
    kind: &Integer(0..=32),
    absent: Absent::Default(32),
    get: |per| Some(per.ipv4_prefix),
};

const IPV6_PREFIX: Key<Per, u8> = Key {
    name: "ipv6-prefix",
    help: "The IPv6 addresses that share a src or dst bucket.",
    kind: &Integer(0..=128),
    absent: Absent::Default(64),
    get: |per| Some(per.ipv6_prefix),
};

pub const TOTAL: Key<Per, Rate> = Key {
    name: "total",
    help: "A rate for all the rule's buckets together.",
    kind: &RATE,
    absent: Absent::Unset,
    get: |per| per.total,
};

const MAX_FLOWS: Key<Per, u32> = Key {
    name: "max-flows",
    help: "How many buckets the rule holds.",
    kind: &Integer(1..=1 << 24),
    absent: Absent::Unset,
    get: |per| per.max_flows,
};

pub fn read_per(table: &Table, total: Option<Rate>) -> Option<Per> {
    if !table.has(PER.name) {
        table.forbid(&PER_KEYS.names(), "needs `per`", r#"add per = "src", or remove it"#);
        return None;
    }
    let ipv4_prefix = IPV4_PREFIX.read(table)?;
    let ipv6_prefix = IPV6_PREFIX.read(table)?;
    let max_flows = MAX_FLOWS.read(table);
    let mut parts = PER.read(table)?;
    if parts.contains(&KeyPart::Flow) {
        parts.retain(|part| !matches!(part, KeyPart::Src | KeyPart::Dst));
    }
    if !parts.iter().any(|part| matches!(part, KeyPart::Src | KeyPart::Dst)) {
        table.forbid(
            &[IPV4_PREFIX.name, IPV6_PREFIX.name],
            r#"groups addresses only for per = "src" or "dst""#,
            "remove it",
        );
    }
    parts.sort();
    parts.dedup();
    Some(Per { parts, ipv4_prefix, ipv6_prefix, max_flows, total })
}
