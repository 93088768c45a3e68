//! Encapsulations, odd headers, fragments, and packets that cannot be read.

use proptest::prelude::*;
use sluis::{api::counters::RuleCounters, offline::simulation::HostFrame, sys::programs::ProgramKind};
use sluis_core::packet::parse::{MAX_EXTENSION_HEADERS, MAX_LABELS, MAX_TAGS};
use sluis_lab::frames::{Ip, Link};

use crate::twin::{SECOND, Twin, seeded};

const DNS: &str = r#"match = { protocol = "udp", dst-port = 53 }; cir = "1gbit""#;
const DOT1Q: u16 = 0x8100;
const DOT1AD: u16 = 0x88a8;
/// The rest of an eight-byte options header: no more length, and six bytes of padding.
const PADDING: [u8; 7] = [0, 1, 4, 0, 0, 0, 0];

fn to_port(port: u16, frame_bytes: usize) -> [Ip; 2] {
    [Ip::udp("10.0.0.1", "10.0.0.2", 999, port, frame_bytes), Ip::udp("fd00::1", "fd00::2", 999, port, frame_bytes)]
}

fn behind_options(packet: &Ip, headers: usize) -> Vec<u8> {
    (0..headers).fold(packet.clone(), |packet, _| packet.with_extension(60, &PADDING)).frame()
}

#[test]
fn encapsulation_changes_no_verdict() {
    for mut twin in Twin::each(&[DNS]) {
        for (port, expected) in [(53, Some(0)), (54, None)] {
            for packet in to_port(port, 100) {
                let mut compressed = packet.in_pppoe();
                compressed.bytes.remove(6);
                for link in [
                    packet.payload(),
                    packet.in_pppoe(),
                    compressed,
                    packet.in_mpls(1),
                    packet.in_mpls(MAX_LABELS as u32),
                ] {
                    let deepest = (0..MAX_TAGS).fold(link.clone(), |link, _| link.tagged(0x9100, 0, 7));
                    for link in [link.clone(), link.tagged(DOT1Q, 0, 4).tagged(DOT1AD, 5, 208), deepest] {
                        assert_eq!(twin.rule_for(&link.frame()), expected, "{link:x?}");
                    }
                }
            }
        }
        assert_eq!(twin.host.totals().unparsable.packets, 0);
    }
}

#[test]
fn encapsulation_vlan_ids_match_wherever_the_tag_is_held() {
    let [packet, _] = to_port(53, 100);
    for mut twin in Twin::each(&[
        r#"match = { vlan = 208, inner-vlan = 4 }; cir = "1gbit""#,
        r#"match = { vlan = 208 }; cir = "1gbit""#,
    ]) {
        let inner = || packet.in_pppoe().tagged(DOT1Q, 0, 4);
        assert_eq!(twin.rule_for(&inner().tagged(DOT1AD, 5, 208).frame()), Some(0));
        assert_eq!(twin.rule_for(&packet.payload().tagged(DOT1Q, 5, 208).frame()), Some(1));
        assert_eq!(
            twin.rule_for(&packet.payload().tagged(DOT1Q, 0, 208).tagged(DOT1Q, 3, 0).frame()),
            Some(1),
            "a priority tag hides nothing"
        );
        assert_eq!(twin.rule_for(&inner().frame()), None);
        assert_eq!(twin.rule_for(&packet.frame()), None);

        let in_band = twin.counters(0).conform.bytes;
        twin.send_to_host_only(HostFrame { offloaded_tag: Some(5 << 13 | 208), ..Twin::frame(inner().frame()) });
        assert_eq!(twin.host.counters(0).conform.bytes, 2 * in_band);
    }
}

#[test]
fn odd_headers_do_not_hide_the_ports() {
    for mut twin in Twin::each(&[DNS]) {
        for (port, expected) in [(53, Some(0)), (54, None)] {
            let [ipv4, ipv6] = to_port(port, 100);
            let authentication = [&[4][..], &[0; 22]].concat();
            let routing = [&[2][..], &[0; 22]].concat();
            let mixed = ipv6
                .clone()
                .with_extension(51, &authentication)
                .with_extension(44, &[0; 7])
                .with_extension(43, &routing);
            let frames = [
                ipv4.with_ipv4_options(10).frame(),
                mixed.with_extension(0, &PADDING).frame(),
                behind_options(&ipv6, MAX_EXTENSION_HEADERS),
            ];
            for frame in frames {
                assert_eq!(twin.rule_for(&frame), expected);
            }
        }
    }
}

#[test]
fn ports_are_those_of_tcp_udp_and_sctp_and_syn_opens_a_connection() {
    let mut twin =
        Twin::tc(&[r#"match = { syn = true }; action = "pass""#, r#"match = { port = 53 }; action = "pass""#]);
    let tcp = |flags| Ip::tcp("10.0.0.1", "10.0.0.2", 53, 9, flags, 0).frame();
    let other =
        |protocol| Ip::other("10.0.0.1", "10.0.0.2", protocol, &[0, 53, 0, 53, 0, 0, 0, 0, 0, 0, 0, 0, 2, 2]).frame();
    let matched_rules = [tcp(0x02), tcp(0xc2), tcp(0x12), tcp(0x10), other(132), other(1), other(47)]
        .map(|frame| twin.rule_for(&frame));
    assert_eq!(matched_rules, [Some(0), Some(0), Some(1), Some(1), Some(1), None, None]);
}

#[test]
fn fragments_are_all_charged_and_payload_is_never_read_as_ports() {
    for mut twin in Twin::each(&[DNS]) {
        for (id, port, expected) in [(1, 53, Some(0)), (2, 54, None)] {
            for mut datagram in to_port(port, 4000) {
                // The payload spells the other port, wherever a fragment may start.
                let decoy = (107 - port).to_be_bytes();
                datagram.0[48..].chunks_exact_mut(2).for_each(|pair| pair.copy_from_slice(&decoy));
                let matched_rules: Vec<_> =
                    datagram.fragments(id, 1448).iter().map(|fragment| twin.rule_for(&fragment.frame())).collect();
                assert_eq!(matched_rules, [expected; 3]);
            }
        }
        assert_eq!(twin.host.totals().unparsable.packets, 0);
        for datagram in to_port(53, 4000) {
            assert!(
                datagram.fragments(3, 1448).iter().rev().all(|fragment| twin.rule_for(&fragment.frame()) == Some(0)),
                "last first"
            );
        }
    }
}

#[test]
fn unparsable_packets_find_no_way_round_a_rule_and_are_counted() {
    let allow = r#"match = { protocol = "udp", dst-port = 123 }; action = "pass""#;
    let deny = r#"match = { src = "fd00::bad" }; action = "drop""#;
    // XDP, because a TC test run refuses frames that end inside the IP header.
    let mut twin = Twin::new(
        ProgramKind::Xdp,
        &[allow, r#"match = { protocol = "tcp", dst = "10.7.7.7" }; cir = "1bit""#, DNS, deny],
    );
    let [ipv4, ipv6] = to_port(123, 100);
    let from_denied = Ip::udp("fd00::bad", "fd00::2", 1, 22, 100);
    let too_many_tags = (0..=MAX_TAGS).fold(ipv4.payload(), |link, _| link.tagged(DOT1Q, 0, 0));
    let cases = [
        (ipv4.frame()[..14 + 20 + 3].to_vec(), 2),
        (behind_options(&ipv6, MAX_EXTENSION_HEADERS + 1), 2),
        (behind_options(&from_denied, MAX_EXTENSION_HEADERS + 1), 3),
        (ipv4.frame()[..14 + 19].to_vec(), 1),
        (ipv4.in_mpls(MAX_LABELS as u32 + 1).frame(), 1),
        (too_many_tags.frame(), 1),
    ];
    for (counted, (frame, expected)) in (1..).zip(cases) {
        assert_eq!(twin.rule_for(&frame), Some(expected), "case {counted}");
        assert_eq!(twin.host.totals().unparsable.packets, counted);
    }
    let ruled_out = Ip::tcp("10.0.0.1", "10.0.0.2", 1, 53, 0, 0).frame();
    assert_eq!(twin.rule_for(&ruled_out[..14 + 20 + 3]), None, "what is readable still counts");
}

#[test]
fn neighbour_traffic_passes_a_deny_rule_but_is_no_tunnel() {
    let mut twin = Twin::tc(&[r#"action = "drop""#]);
    assert!(twin.passes(&Link { ethertype: 0x0806, bytes: vec![0; 46] }.frame()));
    let mut solicitation = Ip::other("fe80::1", "ff02::1:ff00:2", 58, &[&[135, 0][..], &[0; 44]].concat());
    assert!(!twin.passes(&solicitation.frame()), "it has passed a router");
    solicitation.0[7] = 255;
    for now_ns in [SECOND, 2 * SECOND] {
        twin.now_ns = now_ns;
        assert_eq!(twin.burst(&solicitation.frame(), 200), 80);
    }
    assert_eq!(twin.host.totals().unmatched.packets, 1 + 160);
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn the_kernel_agrees_with_the_host_on_damaged_frames(
        damages in prop::collection::vec((0..6usize, prop::collection::vec((12..90usize, any::<u8>()), 0..4), 14..200usize), 500),
    ) {
        let [ipv4, ipv6] = to_port(53, 150);
        let tagged = ipv6.in_pppoe().tagged(DOT1Q, 0, 4).frame();
        let originals = [ipv4.frame(), behind_options(&ipv6, 2), ipv4.in_mpls(2).frame(), tagged, ipv6.fragments(1, 64)[1].frame(), ipv4.fragments(1, 64)[0].frame()];
        let remark = r#"match = { src = ["10.0.0.0/24", "fd00::/64"] }; per = "flow"; cir = "1gbit"; conform = { dscp = "ef" }"#;
        let mut twin = Twin::new(ProgramKind::Xdp, &[DNS, remark]);
        for (original, edits, length) in damages {
            let mut frame = originals[original].clone();
            edits.into_iter().for_each(|(offset, byte)| frame[offset] = byte);
            frame.truncate(length);
            twin.passes(&frame);
        }
        let taken: u64 = (0..2).map(|position| RuleCounters::from(twin.counters(position)).offered().packets).sum();
        prop_assert_eq!(taken + twin.host.totals().unmatched.packets, 500);
    }
}
