//! Turns a TCP SYN into the reset that a closed port would answer it with (RFC 9293, 3.10.7.1).
//!
//! Its length stays, options and all. Swapping addresses and ports changes no checksum.

use crate::{
    frame::Frame,
    packet::{Fragment, Packet, protocol},
    remark::{IPV4_CHECKSUM_OFFSET, updated_checksum},
};

const HOP_LIMIT: u8 = 64;
const RST_AND_ACK: u32 = 0x14 << 16;
const DATA_OFFSET_MASK: u32 = 0xf << 28;
const TCP_CHECKSUM_OFFSET: u32 = 16;

/// `None` for a packet that must not or cannot be answered; it may then be half rewritten.
#[inline(always)]
pub fn rewrite(frame: &mut impl Frame, packet: &Packet, has_ethernet_header: bool) -> Option<()> {
    (packet.fragment == Fragment::Whole).then_some(())?;
    if has_ethernet_header {
        let [first] = frame.read(0)?;
        (first & 1 == 0).then_some(())?;
        swap::<6>(frame, 0)?;
    }
    let ip = packet.ip_offset;
    let (tcp, end) = if packet.is_ipv6 { turn_ipv6(frame, ip)? } else { turn_ipv4(frame, ip)? };
    swap::<2>(frame, tcp)?;
    let payload_bytes = end.saturating_sub(packet.header_bytes);
    let sequence = replace(frame, tcp, 4, |_| 0)?;
    replace(frame, tcp, 8, |_| sequence.wrapping_add(1 + payload_bytes))?;
    replace(frame, tcp, 12, |old| old & DATA_OFFSET_MASK | RST_AND_ACK).map(drop)
}

/// Returns where TCP starts, and where the packet ends.
#[inline(always)]
fn turn_ipv4(frame: &mut impl Frame, ip: u32) -> Option<(u32, u32)> {
    let ([version_and_words, _, high, low], [destination]) = (frame.read(ip)?, frame.read(ip + 16)?);
    const FIRST_MULTICAST: u8 = 224;
    (destination < FIRST_MULTICAST).then_some(())?;
    swap::<4>(frame, ip + 12)?;
    let (old, new) = (u16::from_be_bytes(frame.read(ip + 8)?), u16::from_be_bytes([HOP_LIMIT, protocol::TCP]));
    let checksum = updated_checksum(u16::from_be_bytes(frame.read(ip + IPV4_CHECKSUM_OFFSET)?), old, new);
    frame.write(ip + 8, (u32::from(new) << 16 | u32::from(checksum)).to_be_bytes()).then_some(())?;
    Some((ip + u32::from(version_and_words & 0x0f) * 4, ip + u32::from(u16::from_be_bytes([high, low]))))
}

#[inline(always)]
fn turn_ipv6(frame: &mut impl Frame, ip: u32) -> Option<(u32, u32)> {
    let ([high, low, next_header], [destination]) = (frame.read(ip + 4)?, frame.read(ip + 24)?);
    const MULTICAST: u8 = 0xff;
    (next_header == protocol::TCP && destination != MULTICAST).then_some(())?;
    swap::<16>(frame, ip + 8)?;
    frame.write(ip + 7, [HOP_LIMIT]).then_some((ip + 40, ip + 40 + u32::from(u16::from_be_bytes([high, low]))))
}

/// The `N` bytes at `offset` with those after them.
#[inline(always)]
fn swap<const N: usize>(frame: &mut impl Frame, offset: u32) -> Option<()> {
    let (first, second) = (frame.read::<N>(offset)?, frame.read::<N>(offset + N as u32)?);
    (frame.write(offset, second) && frame.write(offset + N as u32, first)).then_some(())
}

/// A word of the TCP header. Returns what it held.
#[inline(always)]
fn replace(frame: &mut impl Frame, tcp: u32, offset: u32, change: impl FnOnce(u32) -> u32) -> Option<u32> {
    let old = frame.read(tcp + offset)?;
    let new = change(u32::from_be_bytes(old)).to_be_bytes();
    (frame.write(tcp + offset, new) && frame.amend_checksum(tcp + TCP_CHECKSUM_OFFSET, old, new))
        .then_some(u32::from_be_bytes(old))
}
