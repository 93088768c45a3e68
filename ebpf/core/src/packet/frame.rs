//! The packet as a hook presents it.

use super::{
    Direction, Packet,
    parse::{find_inner_ip, parse, parse_plain},
    remark::updated_checksum,
    size::Size,
};

/// How the kernel will cut an offloaded aggregate (GSO, GRO) into frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segmentation {
    /// The payload of each segment; 0 if the hook knows of no aggregate.
    pub payload_bytes: u32,
    /// 0 where the kernel has not counted them, as for a guest's packets.
    pub segments: u32,
}

/// Where the parser gets its bytes.
pub trait Bytes {
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]>;
}

pub(crate) struct Anywhere<'f, F>(pub &'f F);

impl<F: Frame> Bytes for Anywhere<'_, F> {
    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.0.read(offset)
    }
}

pub trait Frame: Sized {
    /// Else it is at TC.
    const IS_AT_XDP: bool = false;

    /// In the kernel this is a function of its own, like a [`Stage`](crate::pipeline::Stage).
    #[inline(always)]
    fn parse(&self, has_ethernet_header: bool, packet: &mut Packet) -> bool {
        parse(self, has_ethernet_header, packet)
    }

    /// A function of its own too. It leaves `size` as it is if the packet is one frame.
    #[inline(always)]
    fn measure_aggregate(&self, packet: &Packet, mtu_bytes: u32, size: &mut Size) {
        *size = Size::of_aggregate(self, packet, mtu_bytes).unwrap_or(*size);
    }

    /// A function of its own too, or the verifier would check all that follows once for each offset.
    #[inline(always)]
    fn find_inner_ip(&self, start: u32) -> Option<u32> {
        find_inner_ip(self, start)
    }

    /// A short cut that may give up: see [`parse_plain`].
    #[inline(always)]
    fn parse_plain(&self, packet: &mut Packet) -> bool {
        parse_plain(self, packet)
    }

    fn ifindex(&self) -> u32;

    fn length_bytes(&self) -> u32;

    /// The only way to the packet's bytes. `None` if they are not all there.
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]>;

    /// A quicker way for constant offsets. It may fail for bytes that are there, but not right at hand.
    #[inline(always)]
    fn linear(&self) -> impl Bytes {
        Anywhere(self)
    }

    /// Tells whether that worked.
    fn write<const N: usize>(&mut self, offset: u32, bytes: [u8; N]) -> bool;

    /// Mends the transport checksum at `offset`, after four of the bytes that it covers have changed.
    #[inline(always)]
    fn amend_checksum(&mut self, offset: u32, old: [u8; 4], new: [u8; 4]) -> bool {
        let ([old, new], Some(sum)) = ([old, new].map(u32::from_be_bytes), self.read(offset)) else { return false };
        let sum = updated_checksum(u16::from_be_bytes(sum), (old >> 16) as u16, (new >> 16) as u16);
        self.write(offset, updated_checksum(sum, old as u16, new as u16).to_be_bytes())
    }

    /// Answers a SYN with a reset, if the hook can send. The frame itself is then of no more use.
    #[inline(always)]
    fn reset_connection(&mut self, _packet: &Packet, _has_ethernet_header: bool, _direction: Direction) {}

    /// A word that goes with the packet from one of our hooks to the next. Until it is set, it is any value.
    #[inline(always)]
    fn stamp(&self) -> u64 {
        0
    }

    #[inline(always)]
    fn set_stamp(&self, _stamp: u64) {}

    /// Whether it has come in on no interface.
    #[inline(always)]
    fn is_local(&self) -> bool {
        false
    }

    /// Where the IP header starts on a device without Ethernet headers.
    #[inline(always)]
    fn raw_ip_offset(&self) -> u32 {
        0
    }

    /// The outermost VLAN tag (its TCI), if it is held beside the bytes and not in them.
    #[inline(always)]
    fn offloaded_tag(&self) -> Option<u16> {
        None
    }

    #[inline(always)]
    fn segmentation(&self) -> Segmentation {
        Segmentation::default()
    }

    #[inline(always)]
    fn is_marked_as_aggregate(&self) -> bool {
        self.segmentation().payload_bytes != 0
    }

    #[inline(always)]
    fn mark(&self) -> u32 {
        0
    }

    #[inline(always)]
    fn set_mark(&mut self, _mark: u32) {}
}
