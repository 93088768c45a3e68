//! What happens to a packet once it has its colour.

use sluis_lab::frames::Ip;

use crate::{rates::udp, twin::Twin};

fn packets() -> [Ip; 3] {
    let ipv4 = Ip::udp("10.0.0.1", "10.0.0.2", 1, 2, 100);
    let mut ipv6 = Ip::udp("fd00::1", "fd00::2", 1, 2, 100);
    // A flow label.
    ipv6.0[1..4].copy_from_slice(&[0x0a, 0xbc, 0xde]);
    [ipv4.clone(), ipv4.with_ipv4_options(3), ipv6]
}

#[test]
fn remarking_changes_the_dscp_and_the_checksum_and_nothing_else() {
    let rules: Vec<_> = (0..64)
        .map(|dscp| format!(r#"match = {{ vlan = {} }}; cir = "1tbit"; conform = {{ dscp = {dscp} }}"#, dscp + 1))
        .collect();
    for mut twin in Twin::each(&rules) {
        for (packet, class) in packets().iter().flat_map(|packet| (0..=255).map(move |class| (packet, class))) {
            // Every old value, against a spread of new ones that covers them all.
            for dscp in [class % 64, class / 4, 63 - class / 4] {
                let frame = |class| {
                    packet.clone().with_traffic_class(class).payload().tagged(0x8100, 0, u16::from(dscp) + 1).frame()
                };
                assert_eq!(twin.send_frame(Twin::frame(frame(class))).unwrap().bytes, frame(dscp << 2 | class & 3));
            }
        }
    }
}

#[test]
fn ecn_marks_a_capable_packet_and_drops_any_other() {
    for mut twin in Twin::each(&[r#"cir = "1bit"; bc = "1B"; exceed = "ecn""#]) {
        for (packet, class) in packets().iter().flat_map(|packet| (0..=255).map(move |class| (packet, class))) {
            let frame = |class| packet.clone().with_traffic_class(class).in_pppoe().frame();
            let expected = (class & 3 != 0).then(|| frame(class | 3));
            assert_eq!(twin.send_frame(Twin::frame(frame(class))).map(|frame| frame.bytes), expected);
        }
        let counters = twin.counters(0);
        assert_eq!((counters.ecn_marked.packets, counters.dropped.packets), (3 * 192, 3 * 64));
    }
}

#[test]
fn each_colour_sets_its_own_mark() {
    let marks = "conform = { mark = 1 }; exceed = { mark = 2 }; violate = { mark = 0xffffffff }";
    let mut twin = Twin::tc(&[format!(r#"cir = "1bit"; bc = "100B"; be = "100B"; {marks}"#)]);
    assert_eq!([(); 3].map(|()| twin.send_frame(Twin::frame(udp(100))).unwrap().mark), [1, 2, u32::MAX]);
}

#[test]
fn an_observing_rule_counts_and_changes_nothing() {
    let mut twin = Twin::tc(&[r#"cir = "1bit"; bc = "200B"; conform = { dscp = "ef" }; observe = true"#]);
    for _ in 0..5 {
        assert_eq!(twin.send_frame(Twin::frame(udp(100))).unwrap().bytes, udp(100));
    }
    let counters = twin.counters(0);
    assert_eq!(
        [counters.conform, counters.exceed, counters.spared, counters.dropped].map(|tally| tally.packets),
        [2, 3, 3, 0]
    );
}

#[test]
fn a_disabled_rule_leaves_its_packets_to_the_next() {
    let mut twin = Twin::tc(&[r#"action = "pass"; enabled = false"#, r#"action = "drop""#]);
    assert!(!twin.passes(&udp(100)));
    assert_eq!(twin.counters(1).dropped.packets, 1);
}
