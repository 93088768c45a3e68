//! Ports, TCP flags and the ICMPv6 type.

use super::{Stop, field, ip::Payload, read};
use crate::packet::{ABSENT, Depth, Fragment, Packet, frame::Bytes, protocol};

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

#[inline(always)]
pub(super) fn read_transport(frame: &impl Bytes, payload: Payload, packet: &mut Packet) -> Result<(), Stop> {
    packet.header_bytes = payload.offset;
    if protocol::has_ports(packet.protocol) {
        if packet.fragment == Fragment::Later {
            return Err(Stop::Unreadable);
        }
        read_ports_and_flags(frame, payload.offset, packet)?;
    } else {
        (packet.src_port, packet.dst_port) = (ABSENT, ABSENT);
        if packet.protocol == protocol::ICMPV6 && payload.is_on_link && packet.fragment == Fragment::Whole {
            // Router and neighbour solicitations and advertisements, and redirects (RFC 4861).
            packet.is_neighbor_discovery = matches!(read(frame, payload.offset)?, [133..=137, 0]);
        }
    }
    packet.depth = Depth::Complete;
    Ok(())
}

#[inline(always)]
fn read_ports_and_flags(frame: &impl Bytes, offset: u32, packet: &mut Packet) -> Result<(), Stop> {
    let ports: [u8; 4] = read(frame, offset)?;
    packet.src_port = u16::from_be_bytes(field(&ports, 0)).into();
    packet.dst_port = u16::from_be_bytes(field(&ports, 2)).into();
    packet.depth = Depth::Ports;
    packet.header_bytes += match packet.protocol {
        protocol::TCP => {
            let [data_offset, flags] = read(frame, offset + 12)?;
            packet.opens_connection = flags & (SYN | ACK) == SYN;
            u32::from(data_offset >> 4) * 4
        }
        protocol::SCTP => 12,
        _ => 8,
    };
    Ok(())
}
