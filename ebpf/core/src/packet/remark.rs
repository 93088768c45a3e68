//! Rewrites a packet's DSCP or ECN bits.

use super::{Depth, Packet, frame::Frame};
use crate::error::{Error, Result};

const ECN_MASK: u8 = 0b11;
pub(crate) const IPV4_CHECKSUM_OFFSET: u32 = 10;

#[inline(always)]
pub fn set_dscp(frame: &mut impl Frame, packet: &Packet, dscp: u8) -> Result<()> {
    set_traffic_class(frame, packet, dscp << 2 | packet.traffic_class & ECN_MASK)
}

#[inline(always)]
pub fn is_ecn_capable(packet: &Packet) -> bool {
    packet.traffic_class & ECN_MASK != 0
}

/// For a packet that is ECN-capable.
#[inline(always)]
pub fn set_congestion_experienced(frame: &mut impl Frame, packet: &Packet) -> Result<()> {
    set_traffic_class(frame, packet, packet.traffic_class | ECN_MASK)
}

#[inline(always)]
fn set_traffic_class(frame: &mut impl Frame, packet: &Packet, class: u8) -> Result<()> {
    if packet.depth < Depth::Addresses {
        return Err(Error::RewriteFailed);
    }
    if class == packet.traffic_class {
        return Ok(());
    }
    let old = u16::from_be_bytes(read(frame, packet.ip_offset)?);
    let new = if packet.is_ipv6 { old & 0xf00f | u16::from(class) << 4 } else { old & 0xff00 | u16::from(class) };
    if !packet.is_ipv6 {
        let offset = packet.ip_offset + IPV4_CHECKSUM_OFFSET;
        let checksum = updated_checksum(u16::from_be_bytes(read(frame, offset)?), old, new);
        write(frame, offset, checksum.to_be_bytes())?;
    }
    write(frame, packet.ip_offset, new.to_be_bytes())
}

#[inline(always)]
pub(super) fn read<const N: usize>(frame: &impl Frame, offset: u32) -> Result<[u8; N]> {
    frame.read(offset).ok_or(Error::RewriteFailed)
}

#[inline(always)]
pub(super) fn write<const N: usize>(frame: &mut impl Frame, offset: u32, bytes: [u8; N]) -> Result<()> {
    if frame.write(offset, bytes) { Ok(()) } else { Err(Error::RewriteFailed) }
}

/// Equation 3 of RFC 1624.
#[inline(always)]
pub(crate) fn updated_checksum(checksum: u16, old: u16, new: u16) -> u16 {
    let sum = u32::from(!checksum) + u32::from(!old) + u32::from(new);
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}
