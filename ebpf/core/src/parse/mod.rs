//! Reads a frame's headers, from the link layer to the ports.

mod ip;
mod link;
mod transport;

pub use ip::MAX_EXTENSION_HEADERS;
pub use link::{MAX_LABELS, MAX_TAGS};

use self::ip::Payload;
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

/// As [`parse`] for an Ethernet frame, but only for nearly every packet: IP with no tag in its bytes, option or
/// extension header. All offsets are then constants. On `false`, `packet` holds nothing of use.
#[inline(always)]
pub fn parse_plain(frame: &impl Frame, packet: &mut Packet) -> bool {
    const IP_OFFSET: u32 = 14;
    let frame = &AtHand(frame);
    (packet.vlan, packet.inner_vlan, packet.mark, packet.ip_offset) = (ABSENT, ABSENT, frame.0.mark(), IP_OFFSET);
    if let Some(tag) = frame.0.offloaded_tag() {
        link::note_tag(packet, tag);
    }
    let behind = |header_bytes, payload| Payload { offset: IP_OFFSET + header_bytes, ..payload };
    match frame.read(IP_OFFSET - 2) {
        Some([0x08, 0x00, 0x45]) => match ip::read_ipv4(frame, packet) {
            Ok(payload) => transport::read_transport(frame, behind(20, payload), packet).is_ok(),
            Err(_) => false,
        },
        Some([0x86, 0xdd, _]) => {
            packet.is_ipv6 = true;
            match ip::read_plain_ipv6(frame, packet) {
                Ok(payload) => transport::read_transport(frame, behind(40, payload), packet).is_ok(),
                Err(_) => false,
            }
        }
        _ => false,
    }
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
