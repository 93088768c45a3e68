//! Reads pcap and pcapng as a stream of frames.

use std::io::Read;

use pcap_parser::{Block, Linktype, PcapBlockOwned, PcapError, create_reader};
use sluis_core::meter::clock::NS_PER_S;

use crate::{interface::Framing, problem::Problem, units::scale};

/// It must hold the largest record.
const BUFFER_BYTES: usize = 4 << 20;

/// A packet as its interface carried it.
pub struct Record {
    /// Since 1970; `None` if the capture does not say.
    pub time_ns: Option<u64>,
    pub framing: Framing,
    pub bytes: Vec<u8>,
    /// Before the capture cut it short.
    pub length_bytes: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Whole,
    /// In the middle of a record, as when the capturing program was killed.
    Cut,
}

/// One of the interfaces that were captured on.
#[derive(Clone, Copy)]
struct Tap {
    link_type: Linktype,
    ticks_per_s: u64,
    offset_s: i64,
    snap_bytes: u32,
}

pub fn read(mut input: impl Read + Send, mut visit: impl FnMut(Record)) -> Result<Ending, Problem> {
    let not_a_capture = || Problem::new("this is neither pcap nor pcapng", "if it is compressed, unpack it first");
    // The reader wants the whole file header from its first read, which a pipe does not promise.
    let mut start = Vec::new();
    (&mut input)
        .take(4096)
        .read_to_end(&mut start)
        .map_err(|error| Problem::new(error.to_string(), "check the path"))?;
    let mut reader = create_reader(BUFFER_BYTES, start.as_slice().chain(input)).map_err(|_| not_a_capture())?;
    let mut taps = Vec::new();
    loop {
        let damaged = |offset| Problem::new(format!("it is damaged at byte {offset}"), "`pcapfix` may mend it");
        let offset = reader.consumed();
        match reader.next() {
            Ok((length, block)) => {
                if let Some((tap, ticks, bytes, length_bytes)) = packet_in(&block, &mut taps) {
                    let tap = *taps.get(tap as usize).ok_or_else(|| damaged(offset))?;
                    visit(tap.record(ticks, bytes, length_bytes)?);
                }
                reader.consume(length);
            }
            Err(PcapError::Incomplete(_)) => reader.refill().map_err(|_| damaged(offset))?,
            Err(PcapError::Eof) => return Ok(Ending::Whole),
            Err(PcapError::UnexpectedEof) => return Ok(Ending::Cut),
            Err(_) => return Err(damaged(offset)),
        }
    }
}

/// The tap's number, the time in its ticks, the bytes and the original length. Other blocks go into `taps`.
fn packet_in<'b>(block: &'b PcapBlockOwned, taps: &mut Vec<Tap>) -> Option<(u32, Option<u64>, &'b [u8], u32)> {
    match block {
        PcapBlockOwned::Legacy(packet) => {
            let ticks = u64::from(packet.ts_sec) * taps.first()?.ticks_per_s + u64::from(packet.ts_usec);
            return Some((0, Some(ticks), packet.data, packet.origlen));
        }
        PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
            let ticks = u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low);
            return Some((packet.if_id, Some(ticks), packet.data.get(..packet.caplen as usize)?, packet.origlen));
        }
        PcapBlockOwned::NG(Block::SimplePacket(packet)) => {
            let snap_bytes = taps.first().map(|tap| tap.snap_bytes).filter(|&bytes| bytes != 0).unwrap_or(u32::MAX);
            let captured = packet.data.len().min(packet.origlen.min(snap_bytes) as usize);
            return Some((0, None, &packet.data[..captured], packet.origlen));
        }
        PcapBlockOwned::LegacyHeader(header) => taps.push(Tap {
            // The upper bits describe the FCS.
            link_type: Linktype(header.network.0 & 0xffff),
            ticks_per_s: if header.is_nanosecond_precision() { NS_PER_S } else { 1_000_000 },
            offset_s: 0,
            snap_bytes: header.snaplen,
        }),
        PcapBlockOwned::NG(Block::InterfaceDescription(tap)) => {
            let base: u64 = if tap.if_tsresol & 0x80 == 0 { 10 } else { 2 };
            let ticks_per_s = base.saturating_pow((tap.if_tsresol & 0x7f).into());
            taps.push(Tap { link_type: tap.linktype, ticks_per_s, offset_s: tap.if_tsoffset, snap_bytes: tap.snaplen });
        }
        PcapBlockOwned::NG(Block::SectionHeader(_)) => taps.clear(),
        PcapBlockOwned::NG(_) => {}
    }
    None
}

impl Tap {
    fn record(self, ticks: Option<u64>, captured: &[u8], original_bytes: u32) -> Result<Record, Problem> {
        let (framing, bytes) = match self.link_type {
            Linktype::ETHERNET => (Framing::Ethernet, captured.to_vec()),
            // 12 and 14 are raw IP as some systems number it.
            Linktype::RAW | Linktype::IPV4 | Linktype::IPV6 | Linktype(12 | 14) => (Framing::RawIp, captured.to_vec()),
            Linktype::LINUX_SLL => uncooked(captured, 16, 2, 14),
            Linktype::LINUX_SLL2 => uncooked(captured, 20, 8, 0),
            Linktype(other) => {
                let fix = "capture on an Ethernet or IP interface, or on `any`";
                return Err(Problem::new(format!("its link type is {other}, which sluis does not read"), fix));
            }
        };
        let time_ns = ticks.map(|ticks| {
            scale(ticks, NS_PER_S, self.ticks_per_s)
                .saturating_add_signed(self.offset_s.saturating_mul(NS_PER_S as i64))
        });
        // No packet is this long, and the data path's sums must not overflow.
        let missing_bytes = original_bytes.saturating_sub(captured.len() as u32).min(1 << 24);
        Ok(Record { time_ns, framing, length_bytes: bytes.len() as u32 + missing_bytes, bytes })
    }
}

/// Puts the interface's own link header in place of the "cooked" one of a capture on `any`.
fn uncooked(captured: &[u8], header_bytes: usize, hardware_type_at: usize, protocol_at: usize) -> (Framing, Vec<u8>) {
    const ARPHRD_ETHER: u16 = 1;
    const ARPHRD_LOOPBACK: u16 = 772;
    let Some((header, payload)) = captured.split_at_checked(header_bytes) else { return (Framing::RawIp, Vec::new()) };
    match u16::from_be_bytes([header[hardware_type_at], header[hardware_type_at + 1]]) {
        ARPHRD_ETHER | ARPHRD_LOOPBACK => {
            (Framing::Ethernet, [&[0; 12], &header[protocol_at..protocol_at + 2], payload].concat())
        }
        _ => (Framing::RawIp, payload.to_vec()),
    }
}
