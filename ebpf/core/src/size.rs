//! How large a packet is on the wire, and what it costs.

use bytemuck::{NoUninit, Zeroable};

use crate::{
    bucket::Cost,
    frame::Frame,
    packet::{Depth, Fragment, Packet, protocol},
};

/// In a packet rate a token is a thousandth of a packet, so that `0.5pps` is exact.
pub const TOKENS_PER_PACKET: u64 = 1000;

const VLAN_TAG_BYTES: u32 = 4;

/// What a rule's rates count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "lowercase"))]
#[repr(u8)]
pub enum Unit {
    Bits = 0,
    Packets,
}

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
        let bytes = frame.length_bytes() + if frame.offloaded_tag().is_some() { VLAN_TAG_BYTES } else { 0 };
        Self { frames: 1, bytes, first_frame_bytes: bytes }
    }

    /// True only if [`Size::of`] would find one frame.
    #[inline(always)]
    pub fn is_surely_single(frame: &impl Frame, ip_offset: u32, mtu_bytes: u32) -> bool {
        !frame.is_marked_as_aggregate() && frame.length_bytes() <= ip_offset + mtu_bytes
    }

    #[inline(always)]
    pub fn of(frame: &impl Frame, packet: &Packet, mtu_bytes: u32) -> Self {
        let whole = Self::of_single_frame(frame);
        let length = frame.length_bytes();
        let segmentation = frame.segmentation();
        let mut segment_bytes = segmentation.payload_bytes;
        if segment_bytes == 0 {
            // XDP and captures see aggregates with no note of it. Only one can outgrow the MTU.
            let full_frame_bytes = packet.ip_offset + mtu_bytes;
            if length <= full_frame_bytes || !can_be_aggregate(packet) {
                return whole;
            }
            segment_bytes = full_frame_bytes.saturating_sub(packet.header_bytes).max(1);
        }
        let frames = match segmentation.segments {
            0 => length.saturating_sub(packet.header_bytes).div_ceil(segment_bytes).max(1),
            counted => counted,
        };
        // In a tunnel the inner headers repeat too. They show as bytes that the payloads leave over.
        let left_over = length.saturating_sub(frames.saturating_mul(segment_bytes));
        let repeated_bytes = packet.header_bytes.max(left_over) + (whole.bytes - length);
        Self {
            frames,
            bytes: whole.bytes + (frames - 1) * repeated_bytes,
            first_frame_bytes: whole.bytes.min(repeated_bytes + segment_bytes),
        }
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
fn can_be_aggregate(packet: &Packet) -> bool {
    packet.depth == Depth::Complete
        && packet.fragment == Fragment::Whole
        && matches!(packet.protocol, protocol::TCP | protocol::UDP)
}
