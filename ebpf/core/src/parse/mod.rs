//! Reads a frame's headers, from the link layer to the ports.

mod ip;
mod link;
mod transport;

pub use ip::MAX_EXTENSION_HEADERS;
pub use link::{MAX_LABELS, MAX_TAGS};

use self::ip::Payload;
use crate::{
    frame::Frame,
    packet::{ABSENT, Fragment, Packet, protocol},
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

/// As [`parse`] for an Ethernet frame, but only for nearly every packet: whole TCP or UDP, with no tag in its bytes,
/// option or extension header. All offsets are then constants. On `false`, `packet` holds nothing of use.
#[inline(always)]
pub fn parse_plain(frame: &impl Frame, packet: &mut Packet) -> bool {
    const IP_OFFSET: u32 = 14;
    let frame = &AtHand(frame);
    (packet.vlan, packet.inner_vlan, packet.mark, packet.ip_offset) = (ABSENT, ABSENT, frame.0.mark(), IP_OFFSET);
    if let Some(tag) = frame.0.offloaded_tag() {
        link::note_tag(packet, tag);
    }
    match frame.read(IP_OFFSET - 2).map(u32::from_be_bytes).unwrap_or(0) >> 8 {
        0x08_0045 => ip::read_ipv4(frame, packet).is_ok() && read_plain_transport(frame, IP_OFFSET + 20, packet),
        0x86_dd60..=0x86_dd6f => {
            packet.is_ipv6 = true;
            let Ok((next_header, _)) = ip::read_ipv6_header(frame, packet) else { return false };
            packet.protocol = next_header;
            read_plain_transport(frame, IP_OFFSET + 40, packet)
        }
        _ => false,
    }
}

#[inline(always)]
fn read_plain_transport(frame: &impl Bytes, offset: u32, packet: &mut Packet) -> bool {
    matches!(packet.protocol, protocol::TCP | protocol::UDP)
        && packet.fragment == Fragment::Whole
        && transport::read_transport(frame, Payload { offset, is_on_link: false }, packet).is_ok()
}

/// Where the parser gets its bytes.
trait Bytes {
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]>;
}

struct Anywhere<'f, F>(&'f F);
struct AtHand<'f, F>(&'f F);

impl<F: Frame> Bytes for Anywhere<'_, F> {
    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.0.read(offset)
    }
}

impl<F: Frame> Bytes for AtHand<'_, F> {
    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.0.peek(offset)
    }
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
