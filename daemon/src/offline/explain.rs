//! `sluis explain`. The data path itself names the rule; the reasons come from the policy.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use sluis_core::{
    hash::ALL_WORDS,
    packet::{ABSENT, Depth, Direction, Packet, Value128, field::Field, frame::Frame, protocol},
};

use super::simulation::Simulation;
use crate::{
    api::{
        explain::{Explanation, Outcome, Question, Skipped},
        status::Report,
        subscribers::Identity,
    },
    interface::Interface,
    policy::{
        Policy, Rule,
        limit::describe_flow,
        matching::{Family, Match, address_value, value_address},
        names, parse_number,
    },
    problem::Problem,
};

const IFINDEX: u32 = 1;

pub fn explain(policy: &Policy, question: &Question) -> Result<Explanation, Problem> {
    let question = question.with_subscriber(policy)?;
    let ((name, direction), packet) = (question.hook.resolve(policy)?, question.packet()?);
    let interfaces = [Interface::ethernet(IFINDEX, &name)];
    let simulation = Simulation::new(policy, &interfaces);
    simulation.decide(&mut Described(packet), direction, 0);

    let (context, totals) = (simulation.last_match(), simulation.totals());
    let matched = context.map(|context| context.rule_index as usize);
    let subscriber = context
        .filter(|context| context.subscriber_class != 0)
        .map(|context| &policy.subscribers.list[context.account as usize]);
    let (outcome, passed_over) = match matched {
        Some(_) if subscriber.is_some() => (Outcome::Subscriber, &policy.rules[..]),
        Some(position) if simulation.counters(position).rejected.packets > 0 => {
            (Outcome::Rejected, &policy.rules[..position])
        }
        Some(position) => (Outcome::Rule, &policy.rules[..position]),
        None if totals.blocked.packets > 0 => (Outcome::Blocked, &[][..]),
        None if totals.allowed.packets > 0 => (Outcome::Allowed, &[][..]),
        None => (Outcome::Unmatched, &policy.rules[..]),
    };
    let skip = |rule: &Rule| Skipped { rule: rule.name.clone(), reason: reason(rule, &name, direction, &packet) };
    let end = |address: Value128, port: u32| (value_address(address.into()), port as u16).into();
    let flow = describe_flow(packet.protocol, end(packet.src, packet.src_port), end(packet.dst, packet.dst_port));
    let key = |entry: usize| {
        let key = simulation.compiled.rules[entry].keying.key(&packet, IFINDEX, ALL_WORDS);
        Some(policy.entry(entry).limit()?.per.as_ref()?.describe_key(&bytemuck::cast(key)))
    };
    Ok(Explanation {
        key: matched.and_then(key),
        packet: format!("{flow} on {name} {}", names::of(names::DIRECTIONS, direction)),
        skipped: passed_over.iter().map(skip).collect(),
        outcome,
        rule: matched.and_then(|entry| Report::of_policy(policy, &interfaces).traffic_entries().nth(entry).cloned()),
        subscriber: subscriber.map(|subscriber| Identity::of(policy, subscriber)),
    })
}

fn reason(rule: &Rule, interface: &str, direction: Direction, packet: &Packet) -> String {
    if !rule.enabled {
        return "it is disabled".to_owned();
    }
    if !rule.entry().covers_name(interface) {
        return format!("it is not on {interface}");
    }
    if rule.direction != direction {
        return format!("it is for {}", names::of(names::DIRECTIONS, rule.direction));
    }
    let family = if packet.is_ipv6 { Family::Ipv6 } else { Family::Ipv4 };
    let wrong_family = rule.matcher.family.filter(|&only| only != family);
    let wrong_family = wrong_family.map(|only| format!("ip-version is {}, not {}", family.version(), only.version()));
    let mismatches = Field::ALL.into_iter().filter_map(|field| mismatch(&rule.matcher, field, family, packet));
    wrong_family.into_iter().chain(mismatches).collect::<Vec<_>>().join("; ")
}

fn mismatch(matcher: &Match, field: Field, family: Family, packet: &Packet) -> Option<String> {
    let fields: &[Field] = if field == Field::Port { &[Field::SrcPort, Field::DstPort] } else { &[field] };
    let values = || fields.iter().map(|field| u128::from(field.value(packet)));
    if values().any(|value| matcher.sets(field, family).any(|set| set.contains(value))) {
        return None;
    }
    let word = |value| match field {
        Field::Src | Field::Dst => value_address(value).to_string(),
        Field::Mark => value.to_string(),
        _ if value == ABSENT.into() => "absent".to_owned(),
        _ => names::of_value(field, value),
    };
    let mut found: Vec<_> = values().map(word).collect();
    found.dedup();
    Some(format!("{} is {}, not {}", Match::key_name(field), found.join(" or "), matcher.describe(field)?))
}

impl Question {
    /// Fills in the subscriber's address and, unless they are given, its interface and the way down.
    fn with_subscriber(&self, policy: &Policy) -> Result<Self, Problem> {
        let mut question = self.clone();
        let Some(who) = &self.subscriber else { return Ok(question) };
        let number = policy.subscribers.find(who).ok_or_else(|| {
            Problem::new(format!("no subscriber has the id or the address {who:?}"), "check the file of [subscribers]")
        })?;
        let address = who.parse().unwrap_or(policy.subscribers.list[number as usize].addresses[0].addr());
        let facing = policy.plans[0].interfaces.iter().find(|name| !name.is_glob());
        question.hook.interface = question.hook.interface.or(facing.map(|name| name.as_str().to_owned()));
        question.hook.direction.get_or_insert("down".to_owned());
        let far_end =
            if question.hook.resolve(policy)?.1 == Direction::Ingress { &mut question.src } else { &mut question.dst };
        far_end.get_or_insert(address);
        Ok(question)
    }

    fn packet(&self) -> Result<Packet, Problem> {
        let given = [self.src, self.dst].map(|address| address.map(|address| address.to_canonical()));
        let is_ipv6 = given.iter().flatten().any(IpAddr::is_ipv6);
        let [src, dst] = given.map(|address| {
            address.unwrap_or(if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() })
        });
        if src.is_ipv6() != dst.is_ipv6() {
            return Err(Problem::new("one address is IPv4 and the other IPv6", "give two of one family"));
        }
        let number =
            |field, text: &Option<String>, default| text.as_ref().map_or(Ok(default), |text| parse_number(field, text));
        let protocol = number(Field::Protocol, &self.protocol, protocol::TCP.into())? as u8;
        let port = |port: Option<u16>| if protocol::has_ports(protocol) { port.unwrap_or(0).into() } else { ABSENT };
        Ok(Packet {
            src: address_value(src).into(),
            dst: address_value(dst).into(),
            src_port: port(self.src_port),
            dst_port: port(self.dst_port),
            vlan: self.vlan.map_or(ABSENT, u32::from),
            inner_vlan: self.inner_vlan.map_or(ABSENT, u32::from),
            mark: number(Field::Mark, &self.mark, 0)?,
            depth: Depth::Complete,
            is_ipv6,
            traffic_class: (number(Field::Dscp, &self.dscp, 0)? as u8) << 2,
            protocol,
            opens_connection: self.syn && protocol == protocol::TCP,
            ..Packet::default()
        })
    }
}

/// A frame that has no bytes, and parses as the packet.
struct Described(Packet);

impl Frame for Described {
    fn parse(&self, _has_ethernet_header: bool, packet: &mut Packet) -> bool {
        *packet = self.0;
        true
    }

    fn ifindex(&self) -> u32 {
        IFINDEX
    }

    fn length_bytes(&self) -> u32 {
        0
    }

    fn read<const N: usize>(&self, _offset: u32) -> Option<[u8; N]> {
        None
    }

    fn write<const N: usize>(&mut self, _offset: u32, _bytes: [u8; N]) -> bool {
        false
    }
}
