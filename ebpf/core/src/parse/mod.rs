//! Reads a frame's headers, from the link layer to the ports.

mod ip;
mod link;
mod transport;

pub use ip::MAX_EXTENSION_HEADERS;
pub use link::{MAX_LABELS, MAX_TAGS};

use crate::{
    frame::Frame,
    packet::{ABSENT, Packet},
};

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

#[inline(always)]
fn read_headers(frame: &impl Frame, has_ethernet_header: bool, packet: &mut Packet) -> Result<(), Stop> {
    link::find_ip(frame, has_ethernet_header, packet)?;
    let payload = if packet.is_ipv6 { ip::read_ipv6(frame, packet)? } else { ip::read_ipv4(frame, packet)? };
    transport::read_transport(frame, payload, packet)
}

#[inline(always)]
fn read<const N: usize>(frame: &impl Frame, offset: u32) -> Result<[u8; N], Stop> {
    frame.read(offset).ok_or(Stop::Unreadable)
}

/// The `N` bytes at `start` of a header that was read whole.
#[inline(always)]
fn field<const N: usize>(header: &[u8], start: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&header[start..start + N]);
    bytes
}
