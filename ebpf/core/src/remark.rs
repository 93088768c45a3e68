//! Rewrites a packet's DSCP or ECN bits.

use crate::{
    frame::Frame,
    packet::{Depth, Packet},
};

const ECN_MASK: u8 = 0b11;
pub(crate) const IPV4_CHECKSUM_OFFSET: u32 = 10;

/// Tells whether the packet now carries `dscp`.
#[inline(always)]
pub fn set_dscp(frame: &mut impl Frame, packet: &Packet, dscp: u8) -> bool {
    set_traffic_class(frame, packet, dscp << 2 | packet.traffic_class & ECN_MASK).is_some()
}

#[inline(always)]
pub fn is_ecn_capable(packet: &Packet) -> bool {
    packet.traffic_class & ECN_MASK != 0
}

/// Tells whether the packet now carries Congestion Experienced. One that is not ECN-capable cannot.
#[inline(always)]
pub fn set_congestion_experienced(frame: &mut impl Frame, packet: &Packet) -> bool {
    is_ecn_capable(packet) && set_traffic_class(frame, packet, packet.traffic_class | ECN_MASK).is_some()
}

#[inline(always)]
fn set_traffic_class(frame: &mut impl Frame, packet: &Packet, class: u8) -> Option<()> {
    if packet.depth < Depth::Addresses {
        return None;
    }
    if class == packet.traffic_class {
        return Some(());
    }
    let old = u16::from_be_bytes(frame.read(packet.ip_offset)?);
    let new = if packet.is_ipv6 { old & 0xf00f | u16::from(class) << 4 } else { old & 0xff00 | u16::from(class) };
    if !packet.is_ipv6 {
        let offset = packet.ip_offset + IPV4_CHECKSUM_OFFSET;
        let checksum = updated_checksum(u16::from_be_bytes(frame.read(offset)?), old, new);
        frame.write(offset, checksum.to_be_bytes()).then_some(())?;
    }
    frame.write(packet.ip_offset, new.to_be_bytes()).then_some(())
}

/// Equation 3 of RFC 1624.
#[inline(always)]
pub(crate) fn updated_checksum(checksum: u16, old: u16, new: u16) -> u16 {
    let sum = u32::from(!checksum) + u32::from(!old) + u32::from(new);
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}
