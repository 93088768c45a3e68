//! A packet at TC, as the core's [`Frame`].

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, bpf_hdr_start_off::BPF_HDR_START_NET},
    helpers::{
        bpf_clone_redirect, bpf_l4_csum_replace, bpf_skb_load_bytes, bpf_skb_load_bytes_relative, bpf_skb_store_bytes,
    },
    programs::TcContext,
};
use sluis_core::packet::{
    Direction, Packet,
    frame::{Bytes, Frame, Segmentation},
    parse::{find_inner_ip, parse},
    reset,
    size::Size,
};

use crate::{
    linear::LinearPart,
    maps::{count_error, features},
};

/// The context that the kernel passed in: valid for as long as the program runs.
pub struct Skb(*mut __sk_buff);

/// Reads a field of the context. Volatile, because the verifier takes only plain, whole accesses.
macro_rules! field {
    ($skb:expr, $name:ident $([$index:literal])?) => {{
        let context = $skb.as_ptr();
        // SAFETY: the context of an `Skb` is valid, and the verifier refuses a field that TC may not read.
        unsafe { (&raw const (*context).$name$([$index])?).read_volatile() }
    }};
}
pub(crate) use field;

macro_rules! set_field {
    ($skb:expr, $name:ident $([$index:literal])?, $value:expr) => {{
        let context = $skb.as_ptr();
        let value = $value;
        // SAFETY: the context of an `Skb` is valid, and the verifier refuses a field that TC may not write.
        unsafe { (&raw mut (*context).$name$([$index])?).write_volatile(value) }
    }};
}
pub(crate) use set_field;

impl Skb {
    #[inline(always)]
    pub fn of(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    /// # Safety
    ///
    /// `context` must be that of the running program.
    #[inline(always)]
    pub unsafe fn from_ptr(context: *mut __sk_buff) -> Self {
        Self(context)
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut __sk_buff {
        self.0
    }

    #[inline(always)]
    pub fn store<const N: usize>(&mut self, offset: u32, bytes: [u8; N], flags: u32) -> bool {
        // SAFETY: the helper checks the offset, and reads N bytes from an array of N.
        unsafe { bpf_skb_store_bytes(self.0, offset, bytes.as_ptr().cast(), N as u32, flags.into()) == 0 }
    }
}

impl Frame for Skb {
    #[inline(always)]
    fn parse(&self, has_ethernet_header: bool, packet: &mut Packet) -> bool {
        // SAFETY: the context is valid, and the other pointers come from references.
        unsafe { sluis_parse_skb(self.0, has_ethernet_header.into(), packet) != 0 }
    }

    #[inline(always)]
    fn measure_aggregate(&self, packet: &Packet, mtu_bytes: u32, size: &mut Size) {
        // SAFETY: as in `parse`.
        unsafe { sluis_measure_skb(self.0, packet, mtu_bytes, size) };
    }

    #[inline(always)]
    fn find_inner_ip(&self, start: u32) -> Option<u32> {
        // SAFETY: as in `parse`.
        let offset = unsafe { sluis_inner_ip_skb(self.0, start) };
        (offset != 0).then_some(offset)
    }

    #[inline(always)]
    fn ifindex(&self) -> u32 {
        field!(self, ifindex)
    }

    #[inline(always)]
    fn length_bytes(&self) -> u32 {
        field!(self, len)
    }

    /// The helper also reaches headers outside the linear part of the buffer.
    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        let mut bytes = MaybeUninit::<[u8; N]>::uninit();
        // SAFETY: the helper checks the offset, and on success has written all N bytes.
        unsafe {
            (bpf_skb_load_bytes(self.0.cast(), offset, bytes.as_mut_ptr().cast(), N as u32) == 0)
                .then(|| bytes.assume_init())
        }
    }

    #[inline(always)]
    fn linear(&self) -> impl Bytes {
        let start = field!(self, data);
        let end = field!(self, data_end);
        // SAFETY: both are of this context, and a write needs `&mut self`, which the result keeps away.
        unsafe { LinearPart::new(start, end) }
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, offset: u32, bytes: [u8; N]) -> bool {
        self.store(offset, bytes, BPF_F_RECOMPUTE_CSUM)
    }

    /// The helper knows whether the checksum has yet to be computed.
    #[inline(always)]
    fn amend_checksum(&mut self, offset: u32, old: [u8; 4], new: [u8; 4]) -> bool {
        let (old, new) = (u32::from_ne_bytes(old), u32::from_ne_bytes(new));
        // SAFETY: the helper checks the offset, and takes no pointer but the context.
        unsafe { bpf_l4_csum_replace(self.0, offset, old.into(), new.into(), 4) == 0 }
    }

    #[inline(always)]
    fn reset_connection(&mut self, packet: &Packet, has_ethernet_header: bool, direction: Direction) {
        let flags = if direction == Direction::Egress { BPF_F_INGRESS } else { 0 };
        // SAFETY: as in `parse`.
        unsafe { sluis_reset(self.0, packet, has_ethernet_header.into(), flags) };
    }

    #[inline(always)]
    fn stamp(&self) -> u64 {
        u64::from(field!(self, cb[4])) << 32 | u64::from(field!(self, cb[3]))
    }

    /// At the end of the scratch space, since qdiscs use its start.
    #[inline(always)]
    fn set_stamp(&self, stamp: u64) {
        set_field!(self, cb[3], stamp as u32);
        set_field!(self, cb[4], (stamp >> 32) as u32);
    }

    #[inline(always)]
    fn is_local(&self) -> bool {
        field!(self, ingress_ifindex) == 0
    }

    /// An IP tunnel presents a packet with its outer headers still in front.
    #[inline(always)]
    fn raw_ip_offset(&self) -> u32 {
        let mut start = [0u8; 8];
        // SAFETY: the helper writes at most eight bytes to an eight-byte array.
        let result =
            unsafe { bpf_skb_load_bytes_relative(self.0.cast(), 0, start.as_mut_ptr().cast(), 8, BPF_HDR_START_NET) };
        if result != 0 || self.read(0).map(u64::from_ne_bytes) == Some(u64::from_ne_bytes(start)) {
            return 0;
        }
        let ip_bytes = match start {
            [0x60..=0x6f, _, _, _, high, low, ..] => u32::from(u16::from_be_bytes([high, low])) + 40,
            [_, _, high, low, ..] => u16::from_be_bytes([high, low]).into(),
        };
        self.length_bytes().saturating_sub(ip_bytes)
    }

    #[inline(always)]
    fn offloaded_tag(&self) -> Option<u16> {
        (field!(self, vlan_present) != 0).then(|| field!(self, vlan_tci) as u16)
    }

    #[inline(always)]
    fn segmentation(&self) -> Segmentation {
        Segmentation { payload_bytes: field!(self, gso_size), segments: field!(self, gso_segs) }
    }

    #[inline(always)]
    fn is_marked_as_aggregate(&self) -> bool {
        field!(self, gso_size) != 0
    }

    #[inline(always)]
    fn mark(&self) -> u32 {
        field!(self, mark)
    }

    #[inline(always)]
    fn set_mark(&mut self, mark: u32) {
        set_field!(self, mark, mark);
    }
}

// These are global functions, which the verifier checks apart, as it does the stages.

/// # Safety
///
/// `skb` must be the program's context. Each other pointer must be null, or be usable as a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_parse_skb(skb: *mut __sk_buff, has_ethernet_header: u32, packet: *mut Packet) -> u32 {
    // SAFETY: the caller vouches for the pointer.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
    parse(&Skb(skb), has_ethernet_header != 0, packet).into()
}

/// # Safety
///
/// `skb` must be the program's context. Each other pointer must be null, or be usable as a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_measure_skb(
    skb: *mut __sk_buff,
    packet: *const Packet,
    mtu_bytes: u32,
    size: *mut Size,
) -> u32 {
    // SAFETY: the caller vouches for the pointer.
    let Some(packet) = (unsafe { packet.as_ref() }) else { return 0 };
    // SAFETY: as above.
    let Some(size) = (unsafe { size.as_mut() }) else { return 0 };
    let Some(measured) = Size::of_aggregate(&Skb(skb), packet, mtu_bytes) else { return 0 };
    *size = measured;
    measured.frames
}

/// 0 if there is none.
///
/// # Safety
///
/// `skb` must be the program's context.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_inner_ip_skb(skb: *mut __sk_buff, start: u32) -> u32 {
    find_inner_ip(&Skb(skb), start).unwrap_or(0)
}

/// Sends a copy, so that the verdict is a plain drop.
///
/// # Safety
///
/// `skb` must be the program's context. Each other pointer must be null, or be usable as a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_reset(
    skb: *mut __sk_buff,
    packet: *const Packet,
    has_ethernet_header: u32,
    redirect_flags: u32,
) -> u32 {
    if !features().can_reject {
        return 0;
    }
    // SAFETY: the caller vouches for the pointer.
    let Some(packet) = (unsafe { packet.as_ref() }) else { return 0 };
    let mut skb = Skb(skb);
    match reset::rewrite(&mut skb, packet, has_ethernet_header != 0) {
        // SAFETY: the helper takes no pointer but the context.
        Ok(true) => unsafe { bpf_clone_redirect(skb.0, skb.ifindex(), redirect_flags.into()) as u32 },
        Ok(false) => 0,
        Err(error) => {
            count_error(error, Size::of_single_frame(&skb));
            0
        }
    }
}
