//! Turns a TCP SYN into the reset that a closed port would answer it with (RFC 9293, 3.10.7.1).
//!
//! Its length stays, options and all. Swapping addresses and ports changes no checksum.

use super::{
    Fragment, Packet,
    frame::Frame,
    protocol,
    remark::{IPV4_CHECKSUM_OFFSET, read, updated_checksum, write},
};
use crate::error::{Error, Result};

const HOP_LIMIT: u8 = 64;
const RST_AND_ACK: u32 = 0x14 << 16;
const DATA_OFFSET_MASK: u32 = 0xf << 28;
const TCP_CHECKSUM_OFFSET: u32 = 16;

/// Tells whether the packet is now a reset. A fragment, a multicast and IPv6 with extension headers get none.
#[inline(always)]
pub fn rewrite(frame: &mut impl Frame, packet: &Packet, has_ethernet_header: bool) -> Result<bool> {
    if !may_answer(frame, packet, has_ethernet_header)? {
        return Ok(false);
    }
    if has_ethernet_header {
        swap::<6>(frame, 0)?;
    }
    let ip = packet.ip_offset;
    let (tcp, end) = if packet.is_ipv6 { turn_ipv6(frame, ip)? } else { turn_ipv4(frame, ip)? };
    swap::<2>(frame, tcp)?;
    let payload_bytes = end.saturating_sub(packet.header_bytes);
    let sequence = replace(frame, tcp, 4, |_| 0)?;
    replace(frame, tcp, 8, |_| sequence.wrapping_add(1 + payload_bytes))?;
    replace(frame, tcp, 12, |old| old & DATA_OFFSET_MASK | RST_AND_ACK)?;
    Ok(true)
}

#[inline(always)]
fn may_answer(frame: &impl Frame, packet: &Packet, has_ethernet_header: bool) -> Result<bool> {
    const FIRST_IPV4_MULTICAST: u8 = 224;
    const IPV6_MULTICAST: u8 = 0xff;
    let [first] = read(frame, 0)?;
    if packet.fragment != Fragment::Whole || has_ethernet_header && first & 1 != 0 {
        return Ok(false);
    }
    if packet.is_ipv6 {
        let [next_header] = read(frame, packet.ip_offset + 6)?;
        return Ok(next_header == protocol::TCP && (packet.dst.high >> 56) as u8 != IPV6_MULTICAST);
    }
    Ok(((packet.dst.low >> 24) as u8) < FIRST_IPV4_MULTICAST)
}

/// Returns where TCP starts, and where the packet ends.
#[inline(always)]
fn turn_ipv4(frame: &mut impl Frame, ip: u32) -> Result<(u32, u32)> {
    let [version_and_words, _, high, low] = read(frame, ip)?;
    swap::<4>(frame, ip + 12)?;
    let old = u16::from_be_bytes(read(frame, ip + 8)?);
    let new = u16::from_be_bytes([HOP_LIMIT, protocol::TCP]);
    let checksum = updated_checksum(u16::from_be_bytes(read(frame, ip + IPV4_CHECKSUM_OFFSET)?), old, new);
    write(frame, ip + 8, (u32::from(new) << 16 | u32::from(checksum)).to_be_bytes())?;
    Ok((ip + u32::from(version_and_words & 0x0f) * 4, ip + u32::from(u16::from_be_bytes([high, low]))))
}

#[inline(always)]
fn turn_ipv6(frame: &mut impl Frame, ip: u32) -> Result<(u32, u32)> {
    let payload_bytes = u16::from_be_bytes(read(frame, ip + 4)?);
    swap::<16>(frame, ip + 8)?;
    write(frame, ip + 7, [HOP_LIMIT])?;
    Ok((ip + 40, ip + 40 + u32::from(payload_bytes)))
}

/// The `N` bytes at `offset` with those after them.
#[inline(always)]
fn swap<const N: usize>(frame: &mut impl Frame, offset: u32) -> Result<()> {
    let first = read::<N>(frame, offset)?;
    let second = read::<N>(frame, offset + N as u32)?;
    write(frame, offset, second)?;
    write(frame, offset + N as u32, first)
}

/// A word of the TCP header. Returns what it held.
#[inline(always)]
fn replace(frame: &mut impl Frame, tcp: u32, offset: u32, change: impl FnOnce(u32) -> u32) -> Result<u32> {
    let old = read(frame, tcp + offset)?;
    let new = change(u32::from_be_bytes(old)).to_be_bytes();
    write(frame, tcp + offset, new)?;
    if !frame.amend_checksum(tcp + TCP_CHECKSUM_OFFSET, old, new) {
        return Err(Error::RewriteFailed);
    }
    Ok(u32::from_be_bytes(old))
}
