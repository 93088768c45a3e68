//! First match wins: the tables against a plain scan of the rules.

use std::{
    fmt::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use proptest::{option, prelude::*};
use sluis::{
    interface::Interface,
    offline::simulation::{HostFrame, Simulation},
    policy::AclEntry,
    sys::programs::{ProgramKind, Programs},
};
use sluis_core::{hash::mix, packet::Direction};
use sluis_lab::{daemon, frames::Ip};

use crate::twin::{Twin, seeded};

/// Few enough values that rules and packets meet, with both ends of each key's range among them.
const PORTS: [u32; 6] = [0, 1, 53, 54, 40_000, 65_535];
const MARKS: [u32; 4] = [0, 1, 1 << 31, u32::MAX];
const VLANS: [u32; 3] = [1, 208, 4094];
const DSCPS: [u32; 3] = [0, 46, 63];

fn address(is_ipv6: bool) -> impl Strategy<Value = IpAddr> {
    let part = || prop::sample::select(vec![0u64, 1, 2, 1 << 63, u64::MAX]);
    (part(), part()).prop_map(move |(high, low)| match is_ipv6 {
        true => Ipv6Addr::from(u128::from(high) << 64 | u128::from(low)).into(),
        false => Ipv4Addr::from((high.rotate_left(16) as u32) << 16 | low.rotate_left(1) as u32 & 0xffff).into(),
    })
}

type Spans = Option<Vec<(u32, u32)>>;
type Prefixes = Option<Vec<(IpAddr, u32)>>;

#[derive(Clone, Debug, Default)]
struct Rule {
    addresses: [Prefixes; 2],
    is_udp: Option<bool>,
    /// Source, destination, either.
    ports: [Spans; 3],
    dscp: Spans,
    vlans: [Spans; 2],
    mark: Spans,
    is_ipv6: Option<bool>,
}

#[derive(Clone, Debug)]
struct Packet {
    addresses: [IpAddr; 2],
    is_udp: bool,
    ports: [u32; 2],
    dscp: u32,
    vlans: Vec<u32>,
    mark: u32,
}

fn spans(values: &'static [u32]) -> impl Strategy<Value = Spans> {
    let span = (prop::sample::select(values), prop::sample::select(values))
        .prop_map(|(one, other)| (one.min(other), one.max(other)));
    option::weighted(0.45, prop::collection::vec(span, 1..3))
}

fn prefixes() -> impl Strategy<Value = Prefixes> {
    // One of each family, so that no rule contradicts itself.
    option::weighted(
        0.6,
        (address(false), 0..=32u32, address(true), 0..=128u32)
            .prop_map(|(v4, short, v6, long)| vec![(v4, short), (v6, long)]),
    )
}

fn rule() -> impl Strategy<Value = Rule> {
    let ports = [spans(&PORTS), spans(&PORTS), spans(&PORTS)];
    let (is_udp, is_ipv6) = (option::of(any::<bool>()), option::weighted(0.2, any::<bool>()));
    ([prefixes(), prefixes()], is_udp, ports, spans(&DSCPS), [spans(&VLANS), spans(&VLANS)], spans(&MARKS), is_ipv6)
        .prop_map(|(addresses, is_udp, ports, dscp, vlans, mark, is_ipv6)| Rule {
            addresses,
            is_udp,
            ports,
            dscp,
            vlans,
            mark,
            is_ipv6,
        })
}

fn flat_rule() -> impl Strategy<Value = Rule> {
    let shallow = |rule: Rule| Rule { dscp: None, vlans: [None, None], mark: None, ..rule };
    prop_oneof![4 => rule().prop_map(shallow), 1 => Just(Rule::default())]
}

fn packet() -> impl Strategy<Value = Packet> {
    let one_of = prop::sample::select::<u32>;
    let addresses = any::<bool>().prop_flat_map(|is_ipv6| [address(is_ipv6), address(is_ipv6)]);
    let vlans = prop::collection::vec(one_of(&VLANS[..]), 0..3);
    (addresses, any::<bool>(), [one_of(&PORTS[..]), one_of(&PORTS[..])], one_of(&DSCPS[..]), vlans, one_of(&MARKS[..]))
        .prop_map(|(addresses, is_udp, ports, dscp, vlans, mark)| Packet {
            addresses,
            is_udp,
            ports,
            dscp,
            vlans,
            mark,
        })
}

impl Rule {
    fn keys(&self) -> String {
        let list = |key: &str, items: Vec<String>| format!("{key} = {items:?}");
        let spans = |key, spans: &Spans| {
            Some(list(key, spans.as_ref()?.iter().map(|(first, last)| format!("{first}-{last}")).collect()))
        };
        let prefixes = |key, nets: &Prefixes| {
            Some(list(key, nets.as_ref()?.iter().map(|(net, length)| format!("{net}/{length}")).collect()))
        };
        let keys = [
            prefixes("src", &self.addresses[0]),
            prefixes("dst", &self.addresses[1]),
            self.is_udp.map(|is_udp| format!("protocol = {}", if is_udp { 17 } else { 6 })),
            spans("src-port", &self.ports[0]),
            spans("dst-port", &self.ports[1]),
            spans("port", &self.ports[2]),
            spans("dscp", &self.dscp),
            spans("vlan", &self.vlans[0]),
            spans("inner-vlan", &self.vlans[1]),
            spans("mark", &self.mark),
            self.is_ipv6.map(|is_ipv6| format!("ip-version = {}", if is_ipv6 { 6 } else { 4 })),
        ];
        format!(r#"action = "pass"; match = {{ {} }}"#, keys.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }

    fn matches(&self, packet: &Packet) -> bool {
        let within = |spans: &Spans, value: Option<&u32>| {
            spans.as_ref().is_none_or(|spans| {
                spans.iter().any(|&(first, last)| value.is_some_and(|value| (first..=last).contains(value)))
            })
        };
        let in_prefix = |address: IpAddr, &(net, length): &(IpAddr, u32)| match (address, net) {
            (IpAddr::V4(address), IpAddr::V4(net)) => (address.to_bits() ^ net.to_bits()).leading_zeros() >= length,
            (IpAddr::V6(address), IpAddr::V6(net)) => (address.to_bits() ^ net.to_bits()).leading_zeros() >= length,
            _ => false,
        };
        (0..2).all(|side| {
            self.addresses[side]
                .as_ref()
                .is_none_or(|nets| nets.iter().any(|net| in_prefix(packet.addresses[side], net)))
                && within(&self.ports[side], Some(&packet.ports[side]))
                && within(&self.vlans[side], packet.vlans.get(side))
        }) && packet.ports.iter().any(|port| within(&self.ports[2], Some(port)))
            && self.is_udp.is_none_or(|is_udp| is_udp == packet.is_udp)
            && self.is_ipv6.is_none_or(|is_ipv6| is_ipv6 == packet.addresses[0].is_ipv6())
            && within(&self.dscp, Some(&packet.dscp))
            && within(&self.mark, Some(&packet.mark))
    }
}

impl Packet {
    fn frame(&self) -> HostFrame {
        let ([src, dst], [from, to]) =
            (self.addresses.map(|address| address.to_string()), self.ports.map(|port| port as u16));
        let ip = if self.is_udp { Ip::udp(&src, &dst, from, to, 100) } else { Ip::tcp(&src, &dst, from, to, 0x10, 9) };
        let link = ip.with_traffic_class((self.dscp as u8) << 2).payload();
        let link = self.vlans.iter().rfold(link, |link, &id| link.tagged(0x8100, 0, id as u16));
        HostFrame { mark: self.mark, ..Twin::frame(link.frame()) }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn the_first_matching_rule_takes_the_packet(rules in prop::collection::vec(rule(), 1..300), packets in prop::collection::vec(packet(), 200)) {
        let mut twin = Twin::tc(&rules.iter().map(Rule::keys).collect::<Vec<_>>());
        for packet in packets {
            prop_assert_eq!(twin.matched_rule(packet.frame()), rules.iter().position(|rule| rule.matches(&packet)), "{:?}", packet);
        }
    }

    #[test]
    fn so_it_does_in_the_flat_programs(rules in prop::collection::vec(flat_rule(), 1..5), packets in prop::collection::vec(packet(), 100)) {
        let mut twin = Twin::tc(&rules.iter().map(Rule::keys).collect::<Vec<_>>());
        prop_assume!(twin.host.compiled.features.is_flat());
        for packet in packets {
            prop_assert_eq!(twin.matched_rule(packet.frame()), rules.iter().position(|rule| rule.matches(&packet)), "{:?}", packet);
        }
    }
}

#[test]
fn a_rule_without_match_takes_all_only_where_it_runs_and_is_first() {
    let rules = [
        ("off", "e*", "ingress", "enabled = false"),
        ("out", "e*", "egress", ""),
        ("dns", "e3", "ingress", "match = { port = 53 }"),
        ("in", "e[13]", "ingress", ""),
        ("ipv6", "e2", "ingress", "match = { ip-version = 6 }"),
    ];
    let text = rules.map(|(name, on, way, keys)| daemon::rule(name, on, way, &format!("cir = '1gbit'; {keys}")));
    let policy =
        sluis::store::user_files::parse_policy(&text.concat()).unwrap_or_else(|errors| panic!("{errors}")).policy;
    let interfaces = [1, 2, 3].map(|index| Interface::ethernet(index, &format!("e{index}")));
    let simulation = Simulation::new(&policy, &interfaces);
    let matched_rule = |ifindex, direction, port| {
        let bytes = Ip::udp("10.0.0.1", "10.0.0.2", 1, port, 100).frame();
        simulation.decide(&mut HostFrame::new(bytes, ifindex), direction, 0);
        simulation.last_match().map(|case| rules[case.rule_index as usize].0)
    };
    assert_eq!([1, 2, 3].map(|ifindex| matched_rule(ifindex, Direction::Egress, 53)), [Some("out"); 3]);
    assert_eq!([1, 2, 3].map(|ifindex| matched_rule(ifindex, Direction::Ingress, 53)), [Some("in"), None, Some("dns")]);
    assert_eq!(matched_rule(3, Direction::Ingress, 54), Some("in"));
}

#[test]
fn each_of_4096_rules_is_found_even_when_every_summary_misleads() {
    // Neighbouring rules agree with a packet on one key each, so no word can be ruled out early.
    let keys = |position: usize| match position {
        4095 => "src-port = 1, dst-port = 2, mark = 0, dscp = 0, port = 1, protocol = 17, syn = false".to_owned(),
        _ if position.is_multiple_of(2) => format!("src-port = 1, dst-port = {}", 1000 + position),
        _ => format!("src-port = {}, dst-port = 2", 1000 + position),
    };
    let rules: Vec<_> =
        (0..4096).map(|position| format!(r#"action = "pass"; match = {{ {} }}"#, keys(position))).collect();
    let mut twin = Twin::tc(&rules);
    for (src_port, dst_port, expected) in [
        (1, 1000, Some(0)),
        (1063, 2, Some(63)),
        (1, 1064, Some(64)),
        (5093, 2, Some(4093)),
        (1, 2, Some(4095)),
        (1, 3, None),
    ] {
        assert_eq!(twin.rule_for(&Ip::udp("10.0.0.1", "10.0.0.2", src_port, dst_port, 100).frame()), expected);
    }
}

#[test]
fn the_verifier_accepts_a_policy_that_uses_everything() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "id,plan,group,addresses\na,p,g3,10.0.0.0/8 fd00::/64\nb,p,g3,10.1.2.3 fd00::9").unwrap();
    let group = |level: u8| format!("[[group]]\nname = 'g{level}'\ncir = '1gbit'\nparent = 'g{}'\n", level - 1);
    let tables = format!(
        "[[group]]\nname = 'g0'\ncir = '1gbit'\n{}[subscribers]\nfile = {:?}\ninterface = 'lo'\n\
         [plan.p]\ndown = {{ cir = '1mbit', exceed = 'shape' }}\nup = {{ cir = '1mbit' }}\n\
         [cluster]\nredis = 'redis://127.0.0.1'\n[breaker.b]\nprobe = 'tcp://b:1'",
        [1, 2, 3].map(group).concat(),
        file.path()
    );
    let matches =
        "src = '10.0.0.0/8', dst = ['10.1.0.0/16', 'fd00::1'], protocol = 6, src-port = 1, dst-port = 2, port = 2";
    let mut rules = vec![
        format!(
            "match = {{ {matches}, dscp = 1, vlan = 1, inner-vlan = 1, mark = 1, syn = true }}; action = 'drop'"
        );
        200
    ];
    rules.push("cir = '1mbit'; pir = '2mbit'; exceed = 'ecn'; color-aware = true; per = ['flow', 'mark', 'vlan']; total = '9mbit'".into());
    rules.push("cir = '1mbit'; exceed = 'shape'; per = 'src'; total = '9mbit'; parent = 'g3'; enabled = false".into());
    rules.push("cir = '1mbit'; per = 'src'; scope = 'cluster'; breaker = 'b'; fallback = 'reject'".into());
    let mut policy = Twin::policy(ProgramKind::TcIngress, &tables, &rules);
    let acl = |(prefix, ends_ns): (&str, u64)| AclEntry { prefix: prefix.parse().unwrap(), blocks: true, ends_ns };
    policy.acl = [("10.0.0.0/8", 9), ("10.0.0.1/32", 8), ("fd00::1/128", 7)].map(acl).into();
    let mut compiled = Simulation::new(&policy, &[Interface::ethernet(1, "lo")]).compiled;
    (compiled.features.has_htb_slots, compiled.features.has_stacked_devices) = (true, true);
    compiled.features.has_ipsec = sluis::sys::features::has_ipsec();
    let mut datapath = Programs::new(&compiled.tables(), None).unwrap();
    for program in [
        ProgramKind::TcIngress,
        ProgramKind::TcEgress,
        ProgramKind::DetourEntry,
        ProgramKind::DetourExit,
        ProgramKind::Xdp,
    ] {
        datapath.load(program).unwrap();
    }
}

#[test]
fn the_verifier_accepts_the_flat_programs_for_usual_policies() {
    let by_port = |port| format!("match = {{ protocol = 'udp', dst-port = {port} }}; cir = '1mbit'");
    let by_source = "match = { src = ['10.0.0.0/8', 'fd00::/64'], port = 53 }; per = 'src'; cir = '1mbit'".to_owned();
    for rules in [vec!["cir = '1mbit'".to_owned()], vec![by_source], (1..200).map(by_port).collect()] {
        for program in [ProgramKind::TcIngress, ProgramKind::TcEgress, ProgramKind::Xdp] {
            let info = Twin::new(program, &rules).kernel.program(program).unwrap().info().unwrap();
            println!("{:?} instructions verified", info.verified_instruction_count());
            assert!(info.name().starts_with(b"sluis_flat"), "{program:?} for {}", rules[0]);
        }
    }
}

#[test]
fn a_list_holds_a_million_prefixes() {
    let entries: u64 = if sluis_lab::is_emulated() { 20_000 } else { 1_000_000 };
    // Listed addresses are even, so the odd one beside each is not on the list.
    let address = |number: u64, odd: u64| -> IpAddr {
        match number % 2 {
            0 => Ipv4Addr::from((mix(number) & !1 | odd) as u32).into(),
            _ => Ipv6Addr::from(
                0x2001 << 112 | u128::from(mix(number) >> 16) << 64 | u128::from(mix(!number) & !1 | odd),
            )
            .into(),
        }
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        (0..entries)
            .fold(String::new(), |mut text, number| writeln!(text, "{}", address(number, 0)).map(|()| text).unwrap()),
    )
    .unwrap();
    let list = format!("[list.bad]\nfile = {:?}", file.path());
    let mut twin = Twin::with_tables(ProgramKind::Xdp, &list, &[r#"match = { src = "@bad" }; action = "drop""#]);
    for (number, odd) in (0..entries).step_by(97).flat_map(|number| [(number, 0), (number, 1)]) {
        let src = address(number, odd);
        let frame = Ip::udp(&src.to_string(), if src.is_ipv4() { "10.0.0.1" } else { "::1" }, 1, 2, 100).frame();
        assert_eq!(twin.passes(&frame), odd == 1, "{src}");
    }
}

#[test]
fn an_ipv6_packet_cannot_pose_as_an_allowed_ipv4_address() {
    let mut twin = Twin::tc(&[r#"match = { src = "10.0.0.1" }; action = "pass""#, r#"action = "drop""#]);
    assert!(twin.passes(&Ip::udp("10.0.0.1", "10.0.0.2", 1, 2, 100).frame()));
    assert!(!twin.passes(&Ip::udp("::ffff:10.0.0.1", "fd00::2", 1, 2, 100).frame()));
}
