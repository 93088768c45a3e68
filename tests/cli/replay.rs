//! `sluis replay`, on captures that the tests write.

use serde_json::json;
use sluis_lab::{
    captures::{ETHERNET, Packets, pcap, pcapng},
    daemon::{bytes, packets, rule},
    frames::Ip,
    process::Outcome,
};

use crate::sluis_with;

/// 100 frames of 1250 bytes a second, and a burst of 25.
const PER_SOURCE: &str = r#"match = { dst-port = 53 }; per = "src"; cir = "1mbit""#;

/// Two seconds of one source at twice its rate, and one at half of it.
fn traffic(wrap: impl Fn(Ip) -> Vec<u8>) -> Packets {
    let from = |source| wrap(Ip::udp(source, "10.0.0.9", 999, 53, 1250));
    let step = |step: u64| {
        [Some((step * 5000, from("10.0.0.1"))), step.is_multiple_of(4).then(|| (step * 5000, from("10.0.0.2")))]
    };
    (0..=400).flat_map(step).flatten().collect()
}

fn replay(keys: &str, capture: &[u8], options: &str) -> Outcome {
    let policy = rule("<dns> & co", "eth0", "ingress", keys);
    sluis_with(&[("p.toml", policy.as_bytes()), ("c.pcap", capture)], &format!("replay p.toml c.pcap {options}"))
}

#[test]
fn every_format_gives_the_same_exact_counts_and_victims() {
    let ethernet = traffic(|ip| ip.frame());
    let captures = [
        pcap(ETHERNET, 65_535, &ethernet),
        pcap(ETHERNET, 64, &ethernet),
        pcapng(&ethernet),
        pcap(113, 96, &traffic(|ip| [&[0, 0, 0, 1, 0, 6], &[0; 8][..], &[8, 0], &ip.0].concat())),
        pcap(276, 96, &traffic(|ip| [&[8, 0, 0, 0, 0, 0, 0, 2, 0, 1, 0, 6], &[0; 8][..], &ip.0].concat())),
    ];
    for capture in captures {
        let report = replay(PER_SOURCE, &capture, "--interface eth0 --direction ingress --json").json();
        let counted = &report["rules"][0];
        assert_eq!(
            [packets(counted, "conform"), packets(counted, "dropped"), bytes(counted, "dropped")],
            [225 + 101, 176, 176 * 1250]
        );
        assert_eq!(
            report["victims"],
            json!([{ "rule": "<dns> & co", "key": "10.0.0.1", "packets": 176, "bytes": 220_000 }])
        );
        assert_eq!(report["capture"]["duration_ns"], 2_000_000_000u64);
    }
}

#[test]
fn raw_ip_counts_from_the_ip_header() {
    let report = replay(r#"cir = "1gbit""#, &pcap(101, 64, &traffic(|ip| ip.0)), "--json").json();
    assert_eq!(bytes(&report["rules"][0], "conform"), 502 * 1236);
}

#[test]
fn an_aggregate_counts_as_its_segments_given_the_mtu() {
    let capture = pcap(ETHERNET, 96, &vec![(0, Ip::tcp("10.0.0.1", "10.0.0.2", 1, 2, 0x10, 14_600).frame())]);
    replay(r#"cir = "1gbit""#, &capture, "").failure(0, "give --mtu");
    let report = replay(r#"cir = "1gbit""#, &capture, "--mtu 1500 --json").json();
    assert_eq!(report["rules"][0]["conform"], json!({ "packets": 10, "bytes": 15_140 }));
}

#[test]
fn the_jumbo_header_of_big_tcp_counts_in_no_segment() {
    let jumbo = [&[0, 0xc2, 4][..], &(100 * 1440 + 28u32).to_be_bytes()].concat();
    let packet = Ip::tcp("fd00::1", "fd00::2", 1, 2, 0x10, 100 * 1440).with_extension(0, &jumbo);
    let report =
        replay(r#"cir = "1gbit""#, &pcap(ETHERNET, 96, &vec![(0, packet.frame())]), "--mtu 1500 --json").json();
    assert_eq!(report["rules"][0]["conform"], json!({ "packets": 100, "bytes": 151_400 }));
}

#[test]
fn the_plot_is_svg_with_names_as_text() {
    let output = replay(PER_SOURCE, &pcap(ETHERNET, 64, &traffic(|ip| ip.frame())), "--plot /dev/stdout").success();
    for words in ["<svg", "rule &lt;dns&gt; &amp; co", "offered", "passed", "Mbit/s", "<polyline"] {
        assert!(output.contains(words), "no {words:?} in {output}");
    }
}

#[test]
fn a_cut_capture_counts_as_far_as_it_goes_and_a_bad_one_is_refused() {
    let packets = traffic(|ip| ip.frame());
    for capture in [pcap(ETHERNET, 64, &packets), pcapng(&packets)] {
        let outcome = replay(PER_SOURCE, &capture[..capture.len() - 10], "");
        assert!(outcome.stdout.starts_with("501 packets"), "{outcome:?}");
        outcome.failure(0, "ends in the middle of a packet");
    }
    assert!(
        replay(PER_SOURCE, &pcap(ETHERNET, 64, &Packets::new()), "--plot /dev/null").success().starts_with("0 packets")
    );
    replay(PER_SOURCE, b"hello", "").failure(2, "c.pcap: this is neither pcap nor pcapng");
    replay(PER_SOURCE, &pcap(105, 64, &packets), "").failure(2, "link type is 105");
    replay(PER_SOURCE, &[pcap(ETHERNET, 64, &Packets::new()), vec![0x7f; 99]].concat(), "")
        .failure(2, "damaged at byte 24");
}
