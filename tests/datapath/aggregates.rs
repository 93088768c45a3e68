//! Aggregates whose frames repeat other headers than those that a rule looks at.

use sluis::{offline::simulation::HostFrame, sys::programs::ProgramKind};
use sluis_core::{maps::counters::Tally, packet::frame::Segmentation};
use sluis_lab::frames::Ip;

use crate::twin::Twin;

const ALL: &str = r#"cir = "100gbit""#;
const IPV4: [&str; 2] = ["10.0.0.1", "10.0.0.2"];
const IPV6: [&str; 2] = ["fd00::1", "fd00::2"];
const UDP: u8 = 17;
const GRE: u8 = 47;

/// Its name, its IP protocol, and all that follows the outer IP header.
fn tunnels(inner: &Ip) -> Vec<(&'static str, u8, Vec<u8>)> {
    let (ip, ethernet, tagged) = (&inner.0[..], &inner.frame()[..], &inner.payload().tagged(0x8100, 0, 7).frame()[..]);
    let [type_high, type_low] = inner.payload().ethertype.to_be_bytes();
    let udp = |port: u16, parts: &[&[u8]]| {
        let length = u16::try_from(8 + parts.concat().len()).unwrap_or(0);
        [[999, port, length, 0].map(u16::to_be_bytes).as_flattened(), &parts.concat()].concat()
    };
    let vxlan = &[8, 0, 0, 0, 0, 0, 1, 0][..];
    vec![
        ("IP in IP", if inner.is_ipv6() { 41 } else { 4 }, ip.to_vec()),
        ("GRE", GRE, [&[0, 0, type_high, type_low], ip].concat()),
        ("GRE with all fields and Ethernet", GRE, [&[0xb0, 0, 0x65, 0x58], &[1; 12][..], tagged].concat()),
        ("VXLAN", UDP, udp(4789, &[vxlan, ethernet])),
        ("VXLAN on another port, with a tag", UDP, udp(1234, &[vxlan, tagged])),
        ("Geneve", UDP, udp(6081, &[&[0, 0, 0x65, 0x58, 0, 0, 1, 0], ethernet])),
        ("Geneve with all options", UDP, udp(6081, &[&[63, 0, 0x65, 0x58, 0, 0, 1, 0], &[1; 252], ethernet])),
        ("FOU", UDP, udp(5555, &[ip])),
        ("MPLS in UDP", UDP, udp(6635, &[&inner.in_mpls(2).bytes])),
    ]
}

/// The frame of each tunnel over each family, with TCP and UDP of each family inside.
fn tunnelled(payload_bytes: usize) -> Vec<(String, Vec<u8>)> {
    let mut frames = Vec::new();
    for ([src, dst], [outer_src, outer_dst]) in [(IPV4, IPV4), (IPV4, IPV6), (IPV6, IPV4), (IPV6, IPV6)] {
        let mut udp = Ip::udp(src, dst, 1, 2, 100);
        udp.0.resize(if udp.is_ipv6() { 48 } else { 28 } + payload_bytes, 0);
        let tcp = Ip::tcp(src, dst, 1, 2, 0x10, payload_bytes);
        let with_options =
            if tcp.is_ipv6() { tcp.clone().with_extension(60, &[0; 7]) } else { tcp.clone().with_ipv4_options(2) };
        for inner in [tcp, with_options, udp.mended()] {
            for (name, protocol, payload) in tunnels(&inner) {
                let mut outer = Ip::other(outer_src, outer_dst, protocol, &[]);
                outer.0.extend(payload);
                frames.push((format!("{name}, {src} in {outer_src}"), outer.mended().frame()));
            }
        }
    }
    frames
}

fn tally(frames: usize, bytes: usize) -> Tally {
    Tally { packets: frames as u64, bytes: bytes as u64 }
}

fn counted(twin: &mut Twin, send: impl FnOnce(&mut Twin)) -> Tally {
    let before = twin.host.counters(0).conform;
    send(twin);
    let after = twin.host.counters(0).conform;
    Tally { packets: after.packets - before.packets, bytes: after.bytes - before.bytes }
}

fn aggregate(bytes: Vec<u8>, payload_bytes: u32, segments: u32) -> HostFrame {
    HostFrame { segmentation: Segmentation { payload_bytes, segments }, ..Twin::frame(bytes) }
}

#[test]
fn every_frame_of_a_tunnel_has_the_inner_headers_too() {
    for program in [ProgramKind::TcIngress, ProgramKind::TcEgress] {
        let mut twin = Twin::new(program, &[ALL]);
        for (payload_bytes, frames, segments) in [(2001, 3, 3), (2001, 3, 0), (2000, 2, 2), (2000, 2, 0)] {
            for (name, bytes) in tunnelled(payload_bytes) {
                let expected = tally(frames, payload_bytes + frames * (bytes.len() - payload_bytes));
                let frame = aggregate(bytes, 1000, segments);
                assert_eq!(counted(&mut twin, |twin| _ = twin.send_frame(frame)), expected, "{name}");
            }
        }
        assert_eq!(twin.counters(0), twin.host.counters(0));
    }
}

#[test]
fn a_tunnel_with_no_segment_size_is_cut_at_the_mtu() {
    let mut twin = Twin::new(ProgramKind::Xdp, &[ALL]);
    for payload_bytes in [2900, 100_000] {
        for (name, bytes) in tunnelled(payload_bytes) {
            let header_bytes = bytes.len() - payload_bytes;
            let frames = payload_bytes.div_ceil(1514 - header_bytes);
            let send = |twin: &mut Twin| match payload_bytes {
                2900 => _ = twin.passes(&bytes),
                _ => _ = twin.send_to_host_only(Twin::frame(bytes.clone())),
            };
            assert_eq!(counted(&mut twin, send), tally(frames, payload_bytes + frames * header_bytes), "{name}");
            if payload_bytes == 2900 {
                assert_eq!(twin.counters(0), twin.host.counters(0), "{name}");
            }
        }
    }
}

#[test]
fn merged_datagrams_that_each_hold_a_packet_repeat_only_their_own_headers() {
    let mut twin = Twin::tc(&[ALL]);
    let datagram = Ip::tcp(IPV4[0], IPV4[1], 1, 2, 0x10, 960).0;
    let mut merged = Ip::udp(IPV4[0], IPV4[1], 1, 5555, 42);
    merged.0.extend(datagram.repeat(3));
    twin.send_frame(aggregate(merged.mended().frame(), 1000, 3));
    assert_eq!(twin.counters(0).conform, tally(3, 3 * 1042));
}

#[test]
fn the_jumbo_header_of_big_tcp_is_in_no_frame() {
    let with_option = |option: u8| {
        let mut packet = Ip::tcp(IPV6[0], IPV6[1], 1, 2, 0x10, 2880).with_extension(0, &[0, option, 4, 0, 0, 0, 0]);
        packet.0[4..6].fill(0);
        packet.frame()
    };
    // Any other hop-by-hop header, such as one of padding, is in each.
    for (option, header_bytes) in [(0xc2, 74), (1, 82)] {
        for segments in [0, 2] {
            let mut twin = Twin::tc(&[ALL]);
            twin.send_frame(aggregate(with_option(option), 1440, segments));
            assert_eq!(twin.counters(0).conform, tally(2, 2 * (1440 + header_bytes)));
        }
    }
    let mut twin = Twin::new(ProgramKind::Xdp, &[ALL]);
    twin.passes(&with_option(0xc2));
    assert_eq!(twin.counters(0).conform, tally(2, 2 * 1514));
}
