//! Reads a frame's headers, from the link layer to the ports.

pub(crate) mod aggregate;
mod ip;
mod link;
mod transport;

pub use aggregate::find_inner_ip;
pub use ip::MAX_EXTENSION_HEADERS;
pub use link::{MAX_LABELS, MAX_TAGS};

use self::ip::Payload;
use super::{
    ABSENT, Fragment, Packet,
    frame::{Anywhere, Bytes, Frame},
    protocol,
};

pub(crate) const PLAIN_IP_OFFSET: u32 = 14;

/// Why the parser stopped before the end.
enum Stop {
    NotIp,
    /// Cut short, malformed, or nested deeper than we follow. [`Packet::depth`] tells where.
    Unreadable,
}

/// Fills in `packet`, which starts out blank. False for a frame that carries no IP, such as ARP.
#[inline(always)]
pub fn parse(frame: &impl Frame, has_ethernet_header: bool, packet: &mut Packet) -> bool {
    (packet.vlan, packet.inner_vlan, packet.mark) = (ABSENT, ABSENT, frame.mark());
    !matches!(read_headers(frame, has_ethernet_header, packet), Err(Stop::NotIp))
}

/// As [`parse`] for an Ethernet frame, but only for nearly every packet: whole TCP or UDP, with no tag in its bytes,
/// option or extension header. All offsets are then constants. On `false`, `packet` holds nothing of use.
#[inline(always)]
pub fn parse_plain(frame: &impl Frame, packet: &mut Packet) -> bool {
    (packet.vlan, packet.inner_vlan, packet.mark) = (ABSENT, ABSENT, frame.mark());
    if let Some(tag) = frame.offloaded_tag() {
        link::note_tag(packet, tag);
    }
    let bytes = &frame.linear();
    read_plain_ipv4(bytes, packet) || read_plain_ipv6(bytes, packet)
}

/// The part of [`parse_plain`] that reads IPv4, without the VLAN ids and the mark.
#[inline(always)]
pub(crate) fn read_plain_ipv4(frame: &impl Bytes, packet: &mut Packet) -> bool {
    packet.ip_offset = PLAIN_IP_OFFSET;
    // The EtherType, then the version and the header's length.
    frame.read(PLAIN_IP_OFFSET - 2).is_some_and(|start| u32::from_le_bytes(start) & 0xff_ffff == 0x45_0008)
        && ip::read_ipv4(frame, packet).is_ok()
        && read_plain_transport(frame, PLAIN_IP_OFFSET + 20, packet)
}

/// The same for IPv6.
#[inline(always)]
pub(crate) fn read_plain_ipv6(frame: &impl Bytes, packet: &mut Packet) -> bool {
    (packet.ip_offset, packet.is_ipv6) = (PLAIN_IP_OFFSET, true);
    frame.read(PLAIN_IP_OFFSET - 2).is_some_and(|start| u32::from_le_bytes(start) & 0xf0_ffff == 0x60_dd86)
        && ip::read_ipv6_header(frame, packet).map(|(next_header, _)| packet.protocol = next_header).is_ok()
        && read_plain_transport(frame, PLAIN_IP_OFFSET + 40, packet)
}

#[inline(always)]
fn read_plain_transport(frame: &impl Bytes, offset: u32, packet: &mut Packet) -> bool {
    matches!(packet.protocol, protocol::TCP | protocol::UDP)
        && packet.fragment == Fragment::Whole
        && transport::read_transport(frame, Payload { offset, is_on_link: false }, packet).is_ok()
}

#[inline(always)]
fn read_headers(frame: &impl Frame, has_ethernet_header: bool, packet: &mut Packet) -> Result<(), Stop> {
    link::find_ip(frame, has_ethernet_header, packet)?;
    let frame = &Anywhere(frame);
    let payload = if packet.is_ipv6 { ip::read_ipv6(frame, packet)? } else { ip::read_ipv4(frame, packet)? };
    transport::read_transport(frame, payload, packet)
}

#[inline(always)]
fn read<const N: usize>(frame: &impl Bytes, offset: u32) -> Result<[u8; N], Stop> {
    frame.read(offset).ok_or(Stop::Unreadable)
}

/// The `N` bytes at `start` of a header that was read whole.
#[inline(always)]
fn field<const N: usize>(header: &[u8], start: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&header[start..start + N]);
    bytes
}
