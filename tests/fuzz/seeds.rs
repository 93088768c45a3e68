//! Good inputs for the fuzzer to start from.

use std::{fs, path::Path};

use sluis_lab::{
    captures::{ETHERNET, Packets, pcap, pcapng},
    frames::Ip,
};

use crate::arrivals::{EGRESS, OFFLOADED_TAG, RAW_IP, SEPARATOR};

/// Between them they meet most rules of `traffic.toml`, and a subscriber in each direction.
fn plain_packets() -> Vec<Ip> {
    vec![
        Ip::udp("10.0.0.1", "10.0.0.2", 9, 53, 80),
        Ip::udp("10.0.0.1", "100.64.0.1", 9, 9, 80),
        Ip::udp("2001:db8:0:100::1", "fd00::2", 9, 9, 90),
        Ip::syn("198.51.100.9", "10.0.0.2", 9, 443, b""),
        Ip::syn("10.0.0.1", "10.0.0.2", 9, 443, b""),
        Ip::syn("fd00::1", "fd00::2", 9, 443, b""),
        Ip::tcp("10.0.0.1", "10.0.0.2", 9, 80, 0x10, 10).with_traffic_class(2),
        Ip::tcp("fd00::1", "fd00::2", 9, 22, 0x10, 10),
        Ip::other("fe80::1", "ff02::1", 58, &[135, 0, 0, 0]),
    ]
}

pub fn plain_frames() -> Vec<Vec<u8>> {
    plain_packets().iter().map(Ip::frame).collect()
}

pub fn packets() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for packet in plain_packets() {
        let frame = packet.frame();
        seeds.push(arrivals([10, 0, 0, 36], &[&frame, &frame, &frame]));
        seeds.push(arrivals([20, EGRESS | OFFLOADED_TAG, 180, 200], &[&frame]));
        seeds.push(arrivals([20, RAW_IP, 0, 0], &[&packet.0]));
    }
    let ipv4 = Ip::udp("10.0.0.1", "10.0.0.2", 9, 53, 66);
    let ipv6 = Ip::udp("fd00::1", "fd00::2", 9, 53, 86);
    for packet in [&ipv4, &ipv6] {
        let fragments = packet.fragments(7, 16);
        seeds.push(arrivals([10, 0, 0, 0], &[&fragments[0].frame(), &fragments[1].frame()]));
        let tagged = packet.payload().tagged(0x8100, 0, 5).tagged(0x88a8, 0, 6);
        for link in [tagged, packet.in_pppoe(), packet.in_mpls(2)] {
            seeds.push(arrivals([10, 0, 0, 0], &[&link.frame()]));
        }
    }
    for packet in [ipv4.with_ipv4_options(2), ipv6.with_extension(60, &[0; 7])] {
        seeds.push(arrivals([10, 0, 0, 0], &[&packet.frame()]));
    }
    seeds
}

fn arrivals(circumstances: [u8; 4], packets: &[&[u8]]) -> Vec<u8> {
    let each: Vec<_> = packets.iter().map(|bytes| [&circumstances, *bytes].concat()).collect();
    each.join(SEPARATOR)
}

pub fn units() -> Vec<Vec<u8>> {
    let texts = ["10mbit", "1.5 Gbit/s", "10MB/s", "200pps", "64KiB", "400pkt", "20ms", "1.5s", "80%", "15m"];
    texts.map(Vec::from).into()
}

/// The examples, less their comments, on which mutations would be wasted.
pub fn policies() -> Vec<Vec<u8>> {
    let mut seeds = Vec::from([include_str!("traffic.toml"), include_str!("rare-keys.toml")].map(without_comments));
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../policies")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "toml") {
            seeds.push(without_comments(&fs::read_to_string(path).unwrap()));
        }
    }
    seeds.sort();
    seeds
}

fn without_comments(toml: &str) -> Vec<u8> {
    let lines = toml.lines().filter_map(|line| line.split('#').next()).filter(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join("\n").into_bytes()
}

pub fn subscribers() -> Vec<Vec<u8>> {
    let from_a_spreadsheet = "Export\r\n\r\nPlan;ID;Addresses\r\nHOME-100;7.0;\"10.0.0.1, fd00::/64\"\r\n# end\r\n";
    vec![include_bytes!("../../policies/subscribers.csv").into(), from_a_spreadsheet.into()]
}

pub fn lists() -> Vec<Vec<u8>> {
    let mixed = "10.0.0.0/8 ; a note\r\n\"10.1.0.1-10.1.0.9\",::ffff:10.2.0.1;fd00::1-fd00::9\n";
    vec![include_bytes!("../../policies/abusers.txt").into(), mixed.into()]
}

pub fn captures() -> Vec<Vec<u8>> {
    const RAW: u32 = 101;
    const LINUX_SLL: u32 = 113;
    let timed = |wrap: fn(&Ip) -> Vec<u8>| -> Packets {
        (0..).step_by(1000).zip(plain_packets().iter().step_by(3).map(wrap)).collect()
    };
    vec![
        pcap(ETHERNET, 60, &timed(Ip::frame)),
        pcap(RAW, 100, &timed(|packet| packet.0.clone())),
        pcap(LINUX_SLL, 100, &timed(|packet| [&[0, 0, 0, 1], &packet.frame()[2..]].concat())),
        pcapng(&timed(Ip::frame)),
    ]
}
