//! IPv4 with its options and IPv6 with its extension headers.
//!
//! The length fields are never read: they are 0 in an aggregate over 64 kB, and a sender can lie.

use super::{Stop, field, read};
use crate::packet::{Depth, Fragment, Packet, Value128, frame::Bytes};

pub const MAX_EXTENSION_HEADERS: usize = 8;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;

/// What follows the IP headers.
pub(super) struct Payload {
    pub offset: u32,
    /// It is IPv6 and has passed no router.
    pub is_on_link: bool,
}

#[inline(always)]
pub(super) fn read_ipv4(frame: &impl Bytes, packet: &mut Packet) -> Result<Payload, Stop> {
    let header: [u8; 20] = read(frame, packet.ip_offset)?;
    packet.traffic_class = header[1];
    packet.protocol = header[9];
    packet.src = Value128::ipv4(u32::from_be_bytes(field(&header, 12)));
    packet.dst = Value128::ipv4(u32::from_be_bytes(field(&header, 16)));
    packet.depth = Depth::Protocol;

    let fragmentation = u16::from_be_bytes(field(&header, 6));
    packet.fragment = fragment(fragmentation & 0x1fff, fragmentation & 0x2000 != 0);
    // An IPv4 datagram is known by its id and its protocol together (RFC 791).
    packet.fragment_id = u32::from_be_bytes([0, packet.protocol, header[4], header[5]]);

    let header_bytes = u32::from(header[0] & 0x0f) * 4;
    if header_bytes < 20 {
        return Err(Stop::Unreadable);
    }
    Ok(Payload { offset: packet.ip_offset + header_bytes, is_on_link: false })
}

#[inline(always)]
fn is_extension(next_header: u8) -> bool {
    matches!(next_header, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS)
}

/// Reads the fixed header. Returns the type of the next, and what follows.
#[inline(always)]
pub(super) fn read_ipv6_header(frame: &impl Bytes, packet: &mut Packet) -> Result<(u8, Payload), Stop> {
    let header: [u8; 40] = read(frame, packet.ip_offset)?;
    let half = |start| u64::from_be_bytes(field(&header, start));
    packet.traffic_class = header[0] << 4 | header[1] >> 4;
    packet.src = Value128 { high: half(8), low: half(16) };
    packet.dst = Value128 { high: half(24), low: half(32) };
    packet.depth = Depth::Addresses;
    Ok((header[6], Payload { offset: packet.ip_offset + 40, is_on_link: header[7] == u8::MAX }))
}

#[inline(always)]
pub(super) fn read_ipv6(frame: &impl Bytes, packet: &mut Packet) -> Result<Payload, Stop> {
    let (mut next, Payload { mut offset, is_on_link }) = read_ipv6_header(frame, packet)?;
    for _ in 0..=MAX_EXTENSION_HEADERS {
        if !is_extension(next) {
            packet.protocol = next;
            packet.depth = Depth::Protocol;
            return Ok(Payload { offset, is_on_link });
        }
        if packet.fragment == Fragment::Later {
            break;
        }
        let extension: [u8; 8] = read(frame, offset)?;
        // A second fragment header is ignored: the receiver reassembles by the first.
        if next == FRAGMENT && packet.fragment == Fragment::Whole {
            let fragmentation = u16::from_be_bytes(field(&extension, 2));
            packet.fragment = fragment(fragmentation >> 3, fragmentation & 1 != 0);
            packet.fragment_id = u32::from_be_bytes(field(&extension, 4));
        }
        offset += match next {
            FRAGMENT => 8,
            AUTHENTICATION => (u32::from(extension[1]) + 2) * 4,
            _ => (u32::from(extension[1]) + 1) * 8,
        };
        next = extension[0];
    }
    Err(Stop::Unreadable)
}

#[inline(always)]
fn fragment(offset: u16, more_follow: bool) -> Fragment {
    match (offset, more_follow) {
        (0, false) => Fragment::Whole,
        (0, true) => Fragment::First,
        _ => Fragment::Later,
    }
}
