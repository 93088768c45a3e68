//! The packet as a hook presents it.

use crate::{
    packet::Packet,
    parse::{parse, parse_plain},
};

/// How the kernel will cut an offloaded aggregate (GSO, GRO) into frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segmentation {
    /// The payload of each segment; 0 if the hook knows of no aggregate.
    pub payload_bytes: u32,
    /// 0 where the kernel has not counted them, as for a guest's packets.
    pub segments: u32,
}

pub trait Frame: Sized {
    /// A stage of its own, like those of [`Tables`](crate::tables::Tables).
    #[inline(always)]
    fn parse(&self, has_ethernet_header: bool, packet: &mut Packet) -> bool {
        parse(self, has_ethernet_header, packet)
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

    /// As `read`, for a constant offset. It may fail for bytes that are there, but not right at hand.
    #[inline(always)]
    fn peek<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.read(offset)
    }

    /// Overwrites two bytes, and tells whether that worked.
    fn write(&mut self, offset: u32, bytes: [u8; 2]) -> bool;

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
    fn mark(&self) -> u32 {
        0
    }

    #[inline(always)]
    fn set_mark(&mut self, _mark: u32) {}
}
