//! The data path's part in named keys, throttles, lapsed leases and resets.

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use sluis::{
    interface::Interface,
    offline::simulation::Simulation,
    policy::{
        EntryId, Policy,
        throttle::{Throttle, WHOLE},
    },
    sys::programs::ProgramKind,
};
use sluis_core::{packet::Direction, pipeline::Verdict};
use sluis_lab::{assert_within, frames::Ip};

use crate::twin::{MS, SECOND, Twin};

const CLUSTER: &str = "[cluster]\nredis = 'redis://127.0.0.1'\n";

fn from(source: &str, port: u16) -> Vec<u8> {
    Ip::udp(source, if source.contains(':') { "fd00::2" } else { "10.0.0.2" }, 9, port, 1250).frame()
}

/// The Mbit/s that pass of each frame over two seconds, after one in which the bursts go. Each is offered at 10 Mbit/s.
fn rates<const N: usize>(twin: &mut Twin, frames: [Vec<u8>; N]) -> [f64; N] {
    let mut passed = [0.0; N];
    for step in 0..3000 {
        twin.now_ns += MS;
        for position in (0..N).map(|turn| (turn + step) % N) {
            passed[position] += if twin.passes(&frames[position]) && step >= 1000 { 0.005 } else { 0.0 };
        }
    }
    passed
}

#[track_caller]
fn assert_rates<const N: usize>(measured: [f64; N], expected: [f64; N]) {
    measured
        .into_iter()
        .zip(expected)
        .for_each(|(measured, expected)| assert_within("Mbit/s", measured, expected, 0.03));
}

fn throttled(mut policy: Policy, key: &str, throttle: Throttle) -> Policy {
    policy.throttle(&[(EntryId::decode(key).unwrap(), throttle)].into(), &[]);
    policy
}

#[test]
fn named_keys_have_their_own_rate_the_narrowest_first_and_share_the_total() {
    let keys = "keys = { '10.1.0.0/16' = '2mbit', '10.1.0.7' = '4mbit', 'fd00:7::1' = '3mbit' }";
    let frames = || ["10.1.0.7", "10.1.0.8", "10.1.0.9", "10.2.0.1", "fd00:7::99"].map(|source| from(source, 53));
    let mut twin = Twin::tc(&[format!("match = {{ dst-port = 53 }}; per = 'src'; cir = '1mbit'; {keys}")]);
    assert_rates(rates(&mut twin, frames()), [4.0, 2.0, 2.0, 1.0, 3.0]);
    assert_eq!(twin.rule_for(&from("10.1.0.7", 80)), None);

    let mut twin = Twin::tc(&[format!("per = 'src'; cir = '1mbit'; total = '5mbit'; {keys}")]);
    assert_within("in all", rates(&mut twin, frames()).iter().sum(), 5.0, 0.01);
}

#[test]
fn a_throttled_group_lowers_the_guarantees_under_it() {
    let child = |port, keys| format!("match = {{ dst-port = {port} }}; parent = 'top'; {keys}");
    let rules = [child(1, "cir = '6mbit'"), child(2, "per = 'src'; cir = '9mbit'; total = '3mbit'")];
    let policy = Twin::policy(ProgramKind::TcIngress, "[[group]]\nname = 'top'\ncir = '9mbit'", &rules);
    let third = Throttle { all: WHOLE / 3, ..Throttle::default() };
    for (key, expected) in [("group\ttop\tegress", [2.0, 1.0]), ("0", [3.0, 6.0])] {
        let mut twin = Twin::of_policy(ProgramKind::TcIngress, &throttled(policy.clone(), key, third));
        rates(&mut twin, [1, 2].map(|port| from("10.0.0.1", port)));
        assert_rates(rates(&mut twin, [1, 2].map(|port| from("10.0.0.1", port))), expected);
    }
}

#[test]
fn a_share_splits_the_burst_too_but_leaves_room_for_two_frames() {
    let policy = Twin::policy(ProgramKind::TcIngress, "", &["cir = '8mbit'; bc = '100kB'"]);
    for (all, frames) in [(WHOLE / 4, 20), (WHOLE / 1000, 2)] {
        let mut twin = Twin::of_policy(
            ProgramKind::TcIngress,
            &throttled(policy.clone(), "0", Throttle { all, ..Throttle::default() }),
        );
        assert_eq!(twin.burst(&from("10.0.0.1", 1), 100), frames);
    }
}

#[test]
fn a_lease_lapses_to_the_fallback_without_the_daemon() {
    let group = format!("{CLUSTER}[[group]]\nname = 'top'\ncir = '6mbit'\nscope = 'cluster'");
    let cases = [
        (CLUSTER, "cir = '6mbit'; scope = 'cluster'", "0"),
        (&group, "cir = '1mbit'; parent = 'top'", "group\ttop\tegress"),
    ];
    for (tables, keys, key) in cases {
        let throttle = Throttle { lapse_surcharge: 512, ..Throttle::default() };
        let policy = throttled(Twin::policy(ProgramKind::TcIngress, tables, &[keys]), key, throttle);
        let mut twin = Twin::of_policy(ProgramKind::TcIngress, &policy);
        twin.host.lease_ends_ns = 3 * SECOND;
        twin.kernel.set_lease_end(3 * SECOND);
        assert_rates(rates(&mut twin, [from("10.0.0.1", 1)]), [6.0]);
        assert_rates(rates(&mut twin, [from("10.0.0.1", 1)]), [2.0]);
    }
}

#[test]
fn a_rejected_syn_becomes_a_valid_reset_and_other_packets_pass() {
    let policy = Twin::policy(
        ProgramKind::TcIngress,
        "[breaker.b]\nprobe = 'tcp://b:1'",
        &["cir = '1gbit'; breaker = 'b'; fallback = 'reject'"],
    );
    let policy = throttled(policy, "0", Throttle { rejects: true, ..Throttle::default() });
    let mut twin = Twin::of_policy(ProgramKind::TcIngress, &policy);
    for (client, server) in [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")] {
        assert!(twin.passes(&Ip::tcp(client, server, 999, 80, 0x10, 0).frame()));
        let syn = Ip::syn(client, server, 999, 80, b"early data").frame();
        assert!(!twin.passes(&syn));

        let (mut answer, host) = (Twin::frame(syn.clone()), Simulation::new(&policy, &[Interface::ethernet(1, "lo")]));
        assert_eq!(host.decide(&mut answer, Direction::Ingress, 0), Verdict::Drop);
        assert_eq!([&answer.bytes[..6], &answer.bytes[6..12]], [&syn[6..12], &syn[..6]]);
        let packet = SlicedPacket::from_ethernet(&answer.bytes).unwrap();
        let Some(TransportSlice::Tcp(tcp)) = packet.transport else { panic!("{packet:?}") };
        let (source, checksum) = match packet.net.unwrap() {
            NetSlice::Ipv4(ip) => {
                assert_eq!(ip.header().header_checksum(), ip.header().to_header().calc_header_checksum());
                (
                    ip.header().source_addr().to_string(),
                    tcp.calc_checksum_ipv4(ip.header().source(), ip.header().destination()),
                )
            }
            NetSlice::Ipv6(ip) => (
                ip.header().source_addr().to_string(),
                tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination()),
            ),
            other => panic!("{other:?}"),
        };
        assert_eq!((source.as_str(), tcp.source_port(), tcp.checksum()), (server, 80, checksum.unwrap()));
        assert_eq!((tcp.rst(), tcp.ack(), tcp.syn(), tcp.acknowledgment_number()), (true, true, false, 12));
    }
    assert_eq!(twin.counters(0).rejected.packets, 2);
}
