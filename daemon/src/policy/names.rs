//! The words that a policy uses for values.

use sluis_core::packet::{Direction, field::Field};

use super::{IngressHook, controls::Signal, limit::KeyPart};
use crate::{interface::Backend, problem::Problem};

pub const PROTOCOLS: &[(&str, u8)] = &[
    ("icmp", 1),
    ("igmp", 2),
    ("ipip", 4),
    ("tcp", 6),
    ("udp", 17),
    ("dccp", 33),
    ("gre", 47),
    ("esp", 50),
    ("icmpv6", 58),
    ("icmp6", 58),
    ("ipv6-icmp", 58),
    ("ospf", 89),
    ("pim", 103),
    ("vrrp", 112),
    ("l2tp", 115),
    ("sctp", 132),
    ("udplite", 136),
];

#[rustfmt::skip]
pub const DSCPS: &[(&str, u8)] = &[
    ("cs0", 0), ("cs1", 8), ("cs2", 16), ("cs3", 24), ("cs4", 32), ("cs5", 40), ("cs6", 48), ("cs7", 56),
    ("af11", 10), ("af12", 12), ("af13", 14), ("af21", 18), ("af22", 20), ("af23", 22),
    ("af31", 26), ("af32", 28), ("af33", 30), ("af41", 34), ("af42", 36), ("af43", 38),
    ("ef", 46), ("va", 44), ("le", 1), ("be", 0), ("default", 0),
];

pub const DIRECTIONS: &[(&str, Direction)] = &[("ingress", Direction::Ingress), ("egress", Direction::Egress)];

/// The directions of the interface that faces the subscribers, as they see them.
pub const WAYS: &[(&str, Direction)] = &[("down", Direction::Egress), ("up", Direction::Ingress)];

pub const HOOKS: &[(&str, IngressHook)] =
    &[("tc", IngressHook::Tc), ("xdp", IngressHook::Xdp), ("xdp-generic", IngressHook::XdpGeneric)];

pub const SHAPERS: &[(&str, Option<Backend>)] =
    &[("auto", None), ("fq", Some(Backend::Fq)), ("htb", Some(Backend::Htb))];

pub const KEY_PARTS: &[(&str, KeyPart)] = &[
    ("src", KeyPart::Src),
    ("dst", KeyPart::Dst),
    ("flow", KeyPart::Flow),
    ("interface", KeyPart::Interface),
    ("vlan", KeyPart::Vlan),
    ("inner-vlan", KeyPart::InnerVlan),
    ("mark", KeyPart::Mark),
];

pub const SIGNALS: &[(&str, Signal)] = &[
    ("cpu", Signal::Cpu),
    ("load", Signal::Load),
    ("cpu-pressure", Signal::CpuPressure),
    ("memory-pressure", Signal::MemoryPressure),
    ("io-pressure", Signal::IoPressure),
];

/// The first word for `value`; empty if `words` has none.
pub fn of<T: PartialEq>(words: &[(&'static str, T)], value: T) -> &'static str {
    words.iter().find(|(_, named)| *named == value).map_or("", |(word, _)| word)
}

pub fn find<T: Clone>(words: &[(&str, T)], word: &str) -> Option<T> {
    words.iter().find(|(known, _)| known.eq_ignore_ascii_case(word.trim())).map(|(_, value)| value.clone())
}

pub fn direction(word: &str) -> Result<Direction, Problem> {
    find(WAYS, word)
        .ok_or_else(|| Problem::new(format!("{word:?} is no direction of a subscriber"), "write down or up"))
}

pub fn for_field(field: Field) -> &'static [(&'static str, u8)] {
    match field {
        Field::Protocol => PROTOCOLS,
        Field::Dscp => DSCPS,
        Field::Syn => &[("false", 0), ("true", 1)],
        _ => &[],
    }
}

/// A field's value by its name, or else as a number.
pub fn of_value(field: Field, value: u128) -> String {
    match u8::try_from(value).map(|value| of(for_field(field), value)) {
        Ok("") | Err(_) => value.to_string(),
        Ok(word) => word.to_owned(),
    }
}
