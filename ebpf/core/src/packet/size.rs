//! How large a packet is on the wire, and what it costs.

use super::{
    Depth, Fragment, Packet,
    frame::Frame,
    parse::aggregate::{inner_header_end, jumbo_header_bytes},
    protocol,
};
use crate::meter::{TOKENS_PER_PACKET, Unit, bucket::Cost};

const VLAN_TAG_BYTES: u32 = 4;

/// The frames that a packet is on the wire: one, or the segments of an aggregate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Size {
    pub frames: u32,
    /// Of all frames together, each with its own headers.
    pub bytes: u32,
    pub first_frame_bytes: u32,
}

impl Size {
    #[inline(always)]
    pub fn of_single_frame(frame: &impl Frame) -> Self {
        let bytes = frame.length_bytes() + offloaded_tag_bytes(frame);
        Self { frames: 1, bytes, first_frame_bytes: bytes }
    }

    /// True only if [`Size::of`] would find one frame.
    #[inline(always)]
    pub fn is_surely_single(frame: &impl Frame, ip_offset: u32, mtu_bytes: u32) -> bool {
        !frame.is_marked_as_aggregate() && frame.length_bytes() <= ip_offset + mtu_bytes
    }

    #[inline(always)]
    pub fn of(frame: &impl Frame, packet: &Packet, mtu_bytes: u32) -> Self {
        let mut size = Self::of_single_frame(frame);
        if !Self::is_surely_single(frame, packet.ip_offset, mtu_bytes) {
            frame.measure_aggregate(packet, mtu_bytes, &mut size);
        }
        size
    }

    /// `None` if it is one frame after all.
    #[inline(always)]
    pub fn of_aggregate(frame: &impl Frame, packet: &Packet, mtu_bytes: u32) -> Option<Self> {
        let segmentation = frame.segmentation();
        if segmentation.segments == 1 && segmentation.payload_bytes != 0 {
            return None;
        }
        let is_whole = packet.depth == Depth::Complete && packet.fragment == Fragment::Whole;
        let may_be_tunnel = is_whole && packet.protocol != protocol::TCP;
        let jumbo_bytes = jumbo_header_bytes(frame, packet);
        // No `Option` is kept: LLVM would save a `None`'s undefined field across a call, which the verifier refuses.
        let outer_end = packet.header_bytes;
        let end = if may_be_tunnel { inner_header_end(frame, outer_end).unwrap_or(outer_end) } else { outer_end };
        let header_bytes = end.saturating_sub(jumbo_bytes);
        let length = frame.length_bytes() - jumbo_bytes;

        let mut segment_bytes = segmentation.payload_bytes;
        if segment_bytes == 0 {
            // XDP and captures see aggregates with no note of it. Only one can outgrow the MTU.
            let is_tcp_or_udp = matches!(packet.protocol, protocol::TCP | protocol::UDP);
            if !(is_whole && is_tcp_or_udp || end != outer_end) {
                return None;
            }
            segment_bytes = (packet.ip_offset + mtu_bytes).saturating_sub(header_bytes).max(1);
        }
        let frames = match segmentation.segments {
            0 => length.saturating_sub(header_bytes).div_ceil(segment_bytes).max(1),
            counted => counted,
        };
        // Headers that we cannot read repeat too. They show as bytes that the payloads leave over.
        let left_over = length.saturating_sub(frames.saturating_mul(segment_bytes));
        let tag_bytes = offloaded_tag_bytes(frame);
        let repeated_bytes = header_bytes.max(left_over) + tag_bytes;
        Some(Self {
            frames,
            bytes: length + tag_bytes + (frames - 1) * repeated_bytes,
            first_frame_bytes: (length + tag_bytes).min(repeated_bytes + segment_bytes),
        })
    }

    /// A frame costs at least a byte, however negative the overhead.
    #[inline(always)]
    pub fn cost(self, unit: Unit, overhead_bytes: i16) -> Cost {
        let (frames, overhead) = (i64::from(self.frames), i64::from(overhead_bytes));
        match unit {
            Unit::Packets => Cost { needed: TOKENS_PER_PACKET as i64, charged: frames * TOKENS_PER_PACKET as i64 },
            Unit::Bits => Cost {
                needed: 8 * (i64::from(self.first_frame_bytes) + overhead).max(1),
                charged: 8 * (i64::from(self.bytes) + frames * overhead).max(frames),
            },
        }
    }
}

#[inline(always)]
fn offloaded_tag_bytes(frame: &impl Frame) -> u32 {
    if frame.offloaded_tag().is_some() { VLAN_TAG_BYTES } else { 0 }
}
