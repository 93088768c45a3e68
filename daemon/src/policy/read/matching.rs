//! A rule's `match` table.

use std::ops::RangeInclusive;

use serde_json::{Value as Json, json};
use sluis_core::packet::{field::Field, protocol};
use toml::Value as Toml;

use super::{
    description::{Absent, CustomKey, Key, Keys, TableKey},
    kinds::{Boolean, Choice, Kind, OneOrMore, number_or_text, one_or_list, one_or_more},
    lists::{Lists, addresses_schema, read_addresses, show_addresses},
    value::{Table, Value, parse_integer},
};
use crate::{
    policy::{
        Rule,
        matching::{Family, Match},
        names,
        ranges::Ranges,
    },
    problem::{Problem, closest},
};

pub const MATCH: TableKey<Rule, Match> = TableKey {
    name: "match",
    help: "A packet must satisfy every key.",
    example: r#"a table such as { protocol = "udp", dst-port = 53 }"#,
    keys: Keys(&[
        &SRC,
        &DST,
        &PROTOCOL,
        &SRC_PORT,
        &DST_PORT,
        &PORT,
        &DSCP,
        &VLAN,
        &INNER_VLAN,
        &MARK,
        &IP_VERSION,
        &SYN,
    ]),
    get: |rule| Some(&rule.matcher),
};

const SRC: CustomKey<Match> = CustomKey {
    name: Match::key_name(Field::Src),
    help: "The source address.",
    required: None,
    schema: addresses_schema,
    show: |matcher| matcher.src.as_deref().map(show_addresses),
};

const DST: CustomKey<Match> = CustomKey {
    name: Match::key_name(Field::Dst),
    help: "The destination address.",
    required: None,
    schema: addresses_schema,
    show: |matcher| matcher.dst.as_deref().map(show_addresses),
};

const PROTOCOL: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::Protocol),
    help: "The IP protocol.",
    kind: &FieldValues(Field::Protocol),
    absent: Absent::Unset,
    get: |matcher| matcher.protocol.clone(),
};

const SRC_PORT: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::SrcPort),
    help: "The source port.",
    kind: &FieldValues(Field::SrcPort),
    absent: Absent::Unset,
    get: |matcher| matcher.src_port.clone(),
};

const DST_PORT: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::DstPort),
    help: "The destination port.",
    kind: &FieldValues(Field::DstPort),
    absent: Absent::Unset,
    get: |matcher| matcher.dst_port.clone(),
};

const PORT: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::Port),
    help: "Either port.",
    kind: &FieldValues(Field::Port),
    absent: Absent::Unset,
    get: |matcher| matcher.port.clone(),
};

const DSCP: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::Dscp),
    help: "The DSCP.",
    kind: &FieldValues(Field::Dscp),
    absent: Absent::Unset,
    get: |matcher| matcher.dscp.clone(),
};

const VLAN: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::Vlan),
    help: "The id in the outer VLAN tag.",
    kind: &FieldValues(Field::Vlan),
    absent: Absent::Unset,
    get: |matcher| matcher.vlan.clone(),
};

const INNER_VLAN: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::InnerVlan),
    help: "The id in the inner VLAN tag.",
    kind: &FieldValues(Field::InnerVlan),
    absent: Absent::Unset,
    get: |matcher| matcher.inner_vlan.clone(),
};

const MARK: Key<Match, Ranges> = Key {
    name: Match::key_name(Field::Mark),
    help: "The firewall mark.",
    kind: &FieldValues(Field::Mark),
    absent: Absent::Unset,
    get: |matcher| matcher.mark.clone(),
};

const IP_VERSION: Key<Match, Vec<Family>> = Key {
    name: "ip-version",
    help: "IPv4 or IPv6.",
    kind: &OneOrMore(&Choice(&[
        ("4", Family::Ipv4),
        ("6", Family::Ipv6),
        ("ipv4", Family::Ipv4),
        ("ipv6", Family::Ipv6),
    ])),
    absent: Absent::Unset,
    get: |matcher| Some(vec![matcher.family?]),
};

const SYN: Key<Match, bool> = Key {
    name: Match::key_name(Field::Syn),
    help: "A TCP SYN without ACK.",
    kind: &Boolean,
    absent: Absent::Unset,
    get: |matcher| Some(matcher.syn.as_ref()?.contains(true)),
};

const NETFILTER_NAMES: &[(&str, &str)] = &[
    ("sport", SRC_PORT.name),
    ("dport", DST_PORT.name),
    ("saddr", SRC.name),
    ("daddr", DST.name),
    ("proto", PROTOCOL.name),
];

pub fn read_match(rule: &Table, lists: &Lists) -> Option<Match> {
    let value = rule.get(MATCH.name)?;
    let table = value.open_table(MATCH.example)?;
    table.reject_unknown_keys(&MATCH.keys.names(), |value| {
        names::find(NETFILTER_NAMES, value.key).map(|key| format!("did you mean `{key}`?"))
    });
    let families = IP_VERSION.read(&table);
    let matcher = Match {
        family: families.filter(|families| families.iter().all(|&family| family == families[0])).map(|only| only[0]),
        src: SRC.value(&table).and_then(|value| read_addresses(&value, lists)),
        dst: DST.value(&table).and_then(|value| read_addresses(&value, lists)),
        protocol: PROTOCOL.read(&table),
        src_port: SRC_PORT.read(&table),
        dst_port: DST_PORT.read(&table),
        port: PORT.read(&table),
        dscp: DSCP.read(&table),
        vlan: VLAN.read(&table),
        inner_vlan: INNER_VLAN.read(&table),
        mark: MARK.read(&table),
        syn: SYN.read(&table).map(Ranges::single),
    };
    reject_contradictions(&value, &table, &matcher);
    Some(matcher)
}

fn reject_contradictions(value: &Value, table: &Table, matcher: &Match) {
    if let Some(protocols) = &matcher.protocol {
        if !(0..=u8::MAX).any(|number| protocol::has_ports(number) && protocols.contains(number)) {
            let fix = r#"remove it, or add "tcp", "udp" or "sctp" to `protocol`"#;
            table.forbid(&[SRC_PORT.name, DST_PORT.name, PORT.name], "never matches: this protocol has no ports", fix);
        }
        if matcher.syn == Some(Ranges::single(true)) && !protocols.contains(protocol::TCP) {
            table.forbid(&[SYN.name], "never matches: only TCP has it", r#"remove it, or add "tcp" to `protocol`"#);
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

/// Names, numbers and ranges of a packet's field.
struct FieldValues(Field);

impl Kind<Ranges> for FieldValues {
    fn read(&self, value: &Value) -> Option<Ranges> {
        value.each(|item| item.parsed(|text| parse_numbers(self.0, text))).map(Ranges::from_iter)
    }

    fn schema(&self) -> Json {
        one_or_more(FieldValue(self.0).schema())
    }

    fn show(&self, ranges: &Ranges) -> Toml {
        let show = |&(first, last): &(u128, u128)| {
            if first == last {
                FieldValue(self.0).show(&(first as u32))
            } else {
                Toml::String(format!("{first}-{last}"))
            }
        };
        one_or_list(ranges.as_slice().iter().map(show).collect())
    }
}

/// One name or number of a packet's field.
pub struct FieldValue(pub Field);

impl Kind<u32> for FieldValue {
    fn read(&self, value: &Value) -> Option<u32> {
        value.parsed(|text| parse_number(self.0, text))
    }

    fn schema(&self) -> Json {
        let bounds = bounds(self.0);
        let mut schema = json!({"type": ["string", "integer"], "minimum": bounds.start(), "maximum": bounds.end()});
        let words = names::for_field(self.0);
        if !words.is_empty() {
            schema["examples"] = words.iter().map(|(word, _)| *word).collect();
        }
        schema
    }

    fn show(&self, number: &u32) -> Toml {
        number_or_text(&names::of_value(self.0, (*number).into()))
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
