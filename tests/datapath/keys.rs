//! Rules with `per`.

use sluis::offline::simulation::HostFrame;
use sluis_lab::frames::Ip;

use crate::twin::{MS, SECOND, Twin};

fn from(src: &str) -> Vec<u8> {
    Ip::udp(src, if src.contains(':') { "fd00::1" } else { "10.9.9.9" }, 1, 2, 100).frame()
}

fn from_host(number: u32) -> Vec<u8> {
    from(&std::net::Ipv4Addr::from(0x0b00_0000 + number).to_string())
}

#[test]
fn packets_share_a_bucket_exactly_when_their_keys_are_equal() {
    let udp = |src, dst, src_port, dst_port| Ip::udp(src, dst, src_port, dst_port, 100);
    let plain = |src, dst| Twin::frame(udp(src, dst, 1, 2).frame());
    let ports = |src_port, dst_port| Twin::frame(udp("::1", "::2", src_port, dst_port).frame());
    let tagged = |outer, inner| {
        Twin::frame(udp("::1", "::2", 1, 2).payload().tagged(0x8100, 0, inner).tagged(0x88a8, 0, outer).frame())
    };
    let marked = |mark, src| HostFrame { mark, ..plain(src, "1.1.1.1") };
    // The keys of the rule, a packet, one that shares its bucket, and one that does not.
    let cases = [
        (r#"per = "src""#, plain("10.0.0.1", "1.1.1.1"), plain("10.0.0.1", "2.2.2.2"), plain("10.0.0.2", "1.1.1.1")),
        (r#"per = "dst""#, plain("10.0.0.1", "1.1.1.1"), plain("10.0.0.2", "1.1.1.1"), plain("10.0.0.1", "1.1.1.2")),
        (r#"per = "src""#, plain("fd00::1", "::1"), plain("fd00::ffff:2", "::1"), plain("fd00:0:0:1::1", "::1")),
        (
            r#"per = "src"; ipv6-prefix = 128"#,
            plain("fd00::1", "::1"),
            plain("fd00::1", "::2"),
            plain("fd00::2", "::1"),
        ),
        (
            r#"per = "src"; ipv4-prefix = 23"#,
            plain("10.0.0.1", "1.1.1.1"),
            plain("10.0.1.9", "1.1.1.1"),
            plain("10.0.2.1", "1.1.1.1"),
        ),
        (r#"per = "flow""#, ports(1, 2), ports(1, 2), ports(2, 1)),
        (r#"per = "flow""#, ports(1, 2), ports(1, 2), Twin::frame(Ip::tcp("::1", "::2", 1, 2, 0, 9).frame())),
        (r#"per = "vlan""#, tagged(5, 1), tagged(5, 2), tagged(6, 1)),
        (r#"per = ["vlan", "inner-vlan"]"#, tagged(5, 1), tagged(5, 1), tagged(5, 2)),
        (r#"per = ["mark", "dst"]"#, marked(7, "10.0.0.1"), marked(7, "10.0.0.2"), marked(8, "10.0.0.1")),
    ];
    for (keys, first, same, other) in cases {
        let mut twin = Twin::tc(&[format!(r#"cir = "1pps"; bc = "1pkt"; {keys}"#)]);
        assert_eq!([first, same, other].map(|frame| twin.send_frame(frame).is_some()), [true, false, true], "{keys}");
    }
}

#[test]
fn ipv6_escapes_nothing_in_a_catch_all_rule() {
    for mut twin in Twin::each(&[r#"cir = "1kbit"; bc = "1000B""#]) {
        assert_eq!([twin.burst(&from("10.0.0.1"), 6), twin.burst(&from("fd00::9"), 6)], [6, 4]);
    }
}

#[test]
fn eviction_gives_no_fresh_burst_and_newcomers_are_limited() {
    for mut twin in Twin::each(&[r#"cir = "800bit"; bc = "100B"; per = "src"; max-flows = 64"#]) {
        assert_eq!(twin.burst(&from("10.0.0.1"), 3), 1);
        let newcomers_passed = (0..640).filter(|&number| twin.passes(&from_host(number))).count();
        assert!(!twin.passes(&from("10.0.0.1")));
        assert_eq!(newcomers_passed, 63 + 1, "the other slots, and the overflow bucket");
        assert_eq!(twin.counters(0).overflow.packets, 640 - 63);

        // Full buckets give their slots up, but not a moment sooner.
        twin.now_ns = SECOND - 1;
        assert!(!(1000..1032).any(|number| twin.passes(&from_host(number))));
        twin.now_ns = SECOND;
        assert!((1000..1016).all(|number| twin.passes(&from_host(number))));
    }
}

#[test]
fn a_table_that_is_half_full_turns_almost_no_key_away() {
    let twin = Twin::tc(&[r#"cir = "1pps"; per = "src""#]);
    (0..32_768).for_each(|number| _ = twin.send_to_host_only(Twin::frame(from_host(number))));
    assert!(twin.host.counters(0).overflow.packets <= 8, "{:?}", twin.host.counters(0).overflow);
}

#[test]
fn a_total_caps_all_keys_and_charges_no_key_for_what_it_refuses() {
    let mut twin = Twin::tc(&[r#"cir = "8kbit"; bc = "500B"; per = "src"; total = "32kbit""#]);
    // The total holds 250 ms: 1,000 B. A greedy key takes only its own share of that.
    assert_eq!([0, 1, 2].map(|number| twin.burst(&from_host(number), 50)), [5, 5, 0]);
    twin.now_ns = 125 * MS;
    assert_eq!(twin.burst(&from_host(2), 50), 5);
    for step in 0..400 {
        twin.now_ns += 25 * MS;
        (0..10).for_each(|number| _ = twin.passes(&from_host((step + number) % 10)));
    }
    assert_eq!(twin.counters(0).conform.packets, 15 + 400);
}
