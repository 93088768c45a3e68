//! A rule's `match` table.

use std::ops::RangeInclusive;

use sluis_core::packet::{field::Field, protocol};

use super::{
    lists::{Lists, read_addresses},
    value::{Table, Value, parse_integer},
};
use crate::{
    policy::{
        matching::{Family, Match},
        names,
        ranges::Ranges,
    },
    problem::{Problem, closest},
};

pub const MATCH_KEYS: &[&str] = &[
    "src",
    "dst",
    "protocol",
    "src-port",
    "dst-port",
    "port",
    "dscp",
    "vlan",
    "inner-vlan",
    "mark",
    "ip-version",
    "syn",
];

pub fn read_match(value: &Value, lists: &Lists) -> Option<Match> {
    let table = value.open_table(r#"a table such as { protocol = "udp", dst-port = 53 }"#)?;
    let of_netfilter =
        [("sport", "src-port"), ("dport", "dst-port"), ("saddr", "src"), ("daddr", "dst"), ("proto", "protocol")];
    table.reject_unknown_keys(MATCH_KEYS, |value| {
        names::find(&of_netfilter, value.key).map(|key| format!("did you mean `{key}`?"))
    });
    let numbers = |field| {
        let ranges = table
            .read(Match::key_name(field), |value| value.each(|item| item.parsed(|text| parse_numbers(field, text))));
        ranges.map(Ranges::from_iter)
    };
    let versions = [("4", Family::Ipv4), ("6", Family::Ipv6), ("ipv4", Family::Ipv4), ("ipv6", Family::Ipv6)];
    let families = table.read("ip-version", |value| value.each(|item| item.choice(&versions)));
    let matcher = Match {
        family: families.filter(|families| families.iter().all(|&family| family == families[0])).map(|only| only[0]),
        src: table.read("src", |value| read_addresses(value, lists)),
        dst: table.read("dst", |value| read_addresses(value, lists)),
        protocol: numbers(Field::Protocol),
        src_port: numbers(Field::SrcPort),
        dst_port: numbers(Field::DstPort),
        port: numbers(Field::Port),
        dscp: numbers(Field::Dscp),
        vlan: numbers(Field::Vlan),
        inner_vlan: numbers(Field::InnerVlan),
        mark: numbers(Field::Mark),
        syn: table.read("syn", Value::boolean).map(Ranges::single),
    };
    reject_contradictions(value, &table, &matcher);
    Some(matcher)
}

fn reject_contradictions(value: &Value, table: &Table, matcher: &Match) {
    if let Some(protocols) = &matcher.protocol {
        if !(0..=u8::MAX).any(|number| protocol::has_ports(number) && protocols.contains(number)) {
            let fix = r#"remove it, or add "tcp", "udp" or "sctp" to `protocol`"#;
            table.forbid(&["src-port", "dst-port", "port"], "never matches: this protocol has no ports", fix);
        }
        if matcher.syn == Some(Ranges::single(true)) && !protocols.contains(protocol::TCP) {
            table.forbid(&["syn"], "never matches: only TCP has it", r#"remove it, or add "tcp" to `protocol`"#);
        }
    }
    // A list may be empty, or of one family, today and not tomorrow.
    let uses_list = matcher.src.iter().chain(&matcher.dst).flatten().any(|set| set.list_name.is_some());
    if !uses_list && !Family::BOTH.into_iter().any(|family| matcher.accepts_family(family)) {
        value.reject_key(
            "this matches no packet: it asks for IPv4 and IPv6 at once",
            "use one family in `src`, `dst` and `ip-version`",
        );
    }
}

fn bounds(field: Field) -> RangeInclusive<i64> {
    match field {
        Field::Protocol => 0..=255,
        Field::Dscp => 0..=63,
        Field::Vlan | Field::InnerVlan => 1..=4094,
        Field::Mark => 0..=u32::MAX.into(),
        _ => 0..=65_535,
    }
}

/// A name, a number or a range `first-last`.
pub fn parse_numbers(field: Field, text: &str) -> Result<(u128, u128), Problem> {
    let (words, bounds) = (names::for_field(field), bounds(field));
    if let Some(value) = names::find(words, text) {
        return Ok((value.into(), value.into()));
    }
    // Word processors turn the hyphen into a dash; iptables writes a colon.
    let (first, last) = text.split_once(['-', '\u{2013}', ':']).unwrap_or((text, text));
    let number = |text| parse_integer(text).filter(|number| bounds.contains(number));
    let fix = match (number(first), number(last), closest(text, words.iter().map(|(word, _)| *word))) {
        (Some(first), Some(last), _) if first <= last => return Ok((first as u128, last as u128)),
        (Some(first), Some(last), _) => format!("write \"{last}-{first}\""),
        (.., Some(word)) => format!("did you mean {word:?}?"),
        _ if text.contains(',') => "write several values as a list, such as [80, 443]".to_owned(),
        _ => {
            let name = words.first().map(|(word, _)| format!("a name such as {word:?}, ")).unwrap_or_default();
            format!("write {name}a number from {} to {}, or a range such as \"10-20\"", bounds.start(), bounds.end())
        }
    };
    Err(Problem::new(format!("`{}` cannot be {text:?}", Match::key_name(field)), fix))
}

/// One value, where a range makes no sense.
pub fn parse_number(field: Field, text: &str) -> Result<u32, Problem> {
    match parse_numbers(field, text)? {
        (first, last) if first == last => Ok(first as u32),
        _ => Err(Problem::new(format!("{text:?} is a range"), "write one value")),
    }
}
