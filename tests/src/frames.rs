//! Builds test packets. etherparse writes the IP and transport headers, as a second opinion on ours.

use std::net::IpAddr;

use etherparse::{Ipv4HeaderSlice, PacketBuilder};

pub const IPV4_TYPE: u16 = 0x0800;
pub const IPV6_TYPE: u16 = 0x86dd;
/// That of the receiver in a [`Network::pair`](crate::topology::Network::pair).
const DESTINATION_MAC: [u8; 6] = [2, 0, 0, 0, 1, 2];

/// An IP packet, without a link header.
#[derive(Clone, Debug)]
pub struct Ip(pub Vec<u8>);

fn builder(src: &str, dst: &str) -> etherparse::PacketBuilderStep<etherparse::IpHeaders> {
    match (src.parse().unwrap(), dst.parse().unwrap()) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => PacketBuilder::ipv4(src.octets(), dst.octets(), 64),
        (IpAddr::V6(src), IpAddr::V6(dst)) => PacketBuilder::ipv6(src.octets(), dst.octets(), 64),
        _ => panic!("{src} and {dst} are of different families"),
    }
}

impl Ip {
    /// `frame_bytes` is its size behind a plain Ethernet header.
    pub fn udp(src: &str, dst: &str, src_port: u16, dst_port: u16, frame_bytes: usize) -> Self {
        let (builder, mut bytes) = (builder(src, dst).udp(src_port, dst_port), Vec::new());
        let payload = vec![0; frame_bytes - 14 - builder.size(0)];
        builder.write(&mut bytes, &payload).unwrap();
        Self(bytes)
    }

    /// `flags` is the header's flag byte: 0x02 is SYN, 0x10 is ACK. The checksum is not kept valid.
    pub fn tcp(src: &str, dst: &str, src_port: u16, dst_port: u16, flags: u8, payload_bytes: usize) -> Self {
        let mut bytes = Vec::new();
        builder(src, dst).tcp(src_port, dst_port, 1, 1024).write(&mut bytes, &[]).unwrap();
        let flags_offset = bytes.len() - 7;
        bytes[flags_offset] = flags;
        bytes.resize(bytes.len() + payload_bytes, 0);
        Self(bytes).mended()
    }

    /// With sequence number 1, and a valid checksum.
    pub fn syn(src: &str, dst: &str, src_port: u16, dst_port: u16, payload: &[u8]) -> Self {
        let mut bytes = Vec::new();
        builder(src, dst).tcp(src_port, dst_port, 1, 1024).syn().write(&mut bytes, payload).unwrap();
        Self(bytes)
    }

    pub fn other(src: &str, dst: &str, protocol: u8, payload: &[u8]) -> Self {
        let mut bytes = Vec::new();
        builder(src, dst).write(&mut bytes, protocol.into(), payload).unwrap();
        Self(bytes)
    }

    pub fn is_ipv6(&self) -> bool {
        self.0[0] >> 4 == 6
    }

    /// DSCP and ECN.
    pub fn with_traffic_class(mut self, class: u8) -> Self {
        if self.is_ipv6() {
            (self.0[0], self.0[1]) = (0x60 | class >> 4, class << 4 | self.0[1] & 0x0f);
        } else {
            self.0[1] = class;
        }
        self.mended()
    }

    pub fn with_ipv4_options(mut self, words: u8) -> Self {
        const NO_OPERATION: u8 = 1;
        self.0[0] += words;
        self.0.splice(20..20, vec![NO_OPERATION; usize::from(words) * 4]);
        self.mended()
    }

    /// Puts an extension header in front of the others. `rest` is what follows its first byte.
    pub fn with_extension(mut self, kind: u8, rest: &[u8]) -> Self {
        let next = std::mem::replace(&mut self.0[6], kind);
        self.0.splice(40..40, [&[next], rest].concat());
        self.mended()
    }

    /// Cuts the packet into fragments that each carry `payload_bytes`, a multiple of 8.
    pub fn fragments(&self, id: u16, payload_bytes: usize) -> Vec<Self> {
        let (header, payload) = self.0.split_at(if self.is_ipv6() { 40 } else { 20 });
        let fragment = |(position, piece): (usize, &[u8])| {
            let (offset, mut packet) = (position * payload_bytes, Self([header, piece].concat()));
            let more = u16::from(offset + piece.len() < payload.len());
            if self.is_ipv6() {
                return packet.with_extension(
                    44,
                    &[&[0], &(offset as u16 | more).to_be_bytes()[..], &u32::from(id).to_be_bytes()].concat(),
                );
            }
            packet.0[4..8].copy_from_slice([id, more << 13 | (offset / 8) as u16].map(u16::to_be_bytes).as_flattened());
            packet.mended()
        };
        payload.chunks(payload_bytes).enumerate().map(fragment).collect()
    }

    /// Sets the length field, to 0 if it does not fit, and the IPv4 checksum.
    pub fn mended(mut self) -> Self {
        let (field, length) = if self.is_ipv6() { (4, self.0.len() - 40) } else { (2, self.0.len()) };
        self.0[field..field + 2].copy_from_slice(&u16::try_from(length).unwrap_or(0).to_be_bytes());
        if let Ok(header) = Ipv4HeaderSlice::from_slice(&self.0) {
            let checksum = header.to_header().calc_header_checksum();
            self.0[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        self
    }

    pub fn payload(&self) -> Link {
        Link { ethertype: if self.is_ipv6() { IPV6_TYPE } else { IPV4_TYPE }, bytes: self.0.clone() }
    }

    pub fn frame(&self) -> Vec<u8> {
        self.payload().frame()
    }

    pub fn in_pppoe(&self) -> Link {
        let protocol = if self.is_ipv6() { 0x57 } else { 0x21 };
        let header = [0x1100, 1, self.0.len() as u16 + 2, protocol].map(u16::to_be_bytes);
        Link { ethertype: 0x8864, bytes: [header.as_flattened(), &self.0].concat() }
    }

    pub fn in_mpls(&self, labels: u32) -> Link {
        let label =
            |position: u32| ((100 + position) << 12 | u32::from(position + 1 == labels) << 8 | 64).to_be_bytes();
        Link { ethertype: 0x8847, bytes: (0..labels).flat_map(label).chain(self.0.clone()).collect() }
    }
}

/// What follows the MAC addresses.
#[derive(Clone, Debug)]
pub struct Link {
    pub ethertype: u16,
    pub bytes: Vec<u8>,
}

impl Link {
    /// Puts a tag in front of the others.
    pub fn tagged(self, tag_type: u16, priority: u16, id: u16) -> Self {
        let tag = [priority << 13 | id, self.ethertype].map(u16::to_be_bytes);
        Self { ethertype: tag_type, bytes: [tag.as_flattened(), &self.bytes].concat() }
    }

    pub fn frame(&self) -> Vec<u8> {
        [&DESTINATION_MAC[..], &[2, 0, 0, 0, 1, 1], &self.ethertype.to_be_bytes(), &self.bytes].concat()
    }
}
