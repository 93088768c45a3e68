//! A policy's programs at XDP. They take frames in several buffers, so jumbo frames are charged in full.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS},
        xdp_md,
    },
    helpers::{bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes},
    macros::xdp,
    programs::XdpContext,
};
use sluis_core::{
    maps::TailCall,
    packet::{
        Direction, Packet,
        frame::{Bytes, Frame},
        parse::{find_inner_ip, parse},
        size::Size,
    },
    pipeline::Verdict,
};

use crate::{
    dispatch::dispatch_xdp,
    linear::LinearPart,
    stages::{decide_flat, decide_staged},
};

#[xdp(frags)]
#[inline(always)]
pub fn sluis_staged_xdp(context: XdpContext) -> u32 {
    action_for(decide_staged(&mut Buffer(context), Direction::Ingress))
}

#[xdp(frags)]
#[inline(always)]
pub fn sluis_flat_xdp(context: XdpContext) -> u32 {
    let mut buffer = Buffer(context);
    match decide_flat(&mut buffer, Direction::Ingress) {
        Some(verdict) => action_for(verdict),
        None => dispatch_xdp(&buffer.0, TailCall::StagedIngress),
    }
}

#[inline(always)]
fn action_for(verdict: Verdict) -> u32 {
    match verdict {
        // The daemon puts no shaping rule on XDP.
        Verdict::Pass | Verdict::Enqueue { .. } => XDP_PASS,
        Verdict::Drop => XDP_DROP,
    }
}

struct Buffer(XdpContext);

impl Frame for Buffer {
    const IS_AT_XDP: bool = true;

    #[inline(always)]
    fn parse(&self, has_ethernet_header: bool, packet: &mut Packet) -> bool {
        // SAFETY: the context is the one that the kernel passed in, and the other pointers come from references.
        unsafe { sluis_parse_xdp(self.0.ctx, has_ethernet_header.into(), packet) != 0 }
    }

    #[inline(always)]
    fn measure_aggregate(&self, packet: &Packet, mtu_bytes: u32, size: &mut Size) {
        // SAFETY: as in `parse`.
        unsafe { sluis_measure_xdp(self.0.ctx, packet, mtu_bytes, size) };
    }

    #[inline(always)]
    fn find_inner_ip(&self, start: u32) -> Option<u32> {
        // SAFETY: as in `parse`.
        let offset = unsafe { sluis_inner_ip_xdp(self.0.ctx, start) };
        (offset != 0).then_some(offset)
    }

    #[inline(always)]
    fn ifindex(&self) -> u32 {
        self.0.ingress_ifindex() as u32
    }

    #[inline(always)]
    fn length_bytes(&self) -> u32 {
        // SAFETY: the context is the one that the kernel passed in.
        unsafe { bpf_xdp_get_buff_len(self.0.ctx) as u32 }
    }

    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        let mut bytes = MaybeUninit::<[u8; N]>::uninit();
        // SAFETY: the helper checks the offset, and on success has written all N bytes.
        unsafe {
            (bpf_xdp_load_bytes(self.0.ctx, offset, bytes.as_mut_ptr().cast(), N as u32) == 0)
                .then(|| bytes.assume_init())
        }
    }

    #[inline(always)]
    fn linear(&self) -> impl Bytes {
        // SAFETY: the context is the one that the kernel passed in, and XDP programs may read these fields.
        // A write needs `&mut self`, which the result keeps away.
        unsafe {
            let start = (&raw const (*self.0.ctx).data).read_volatile();
            LinearPart::new(start, (&raw const (*self.0.ctx).data_end).read_volatile())
        }
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, offset: u32, mut bytes: [u8; N]) -> bool {
        // SAFETY: the helper checks the offset, and reads N bytes from an array of N.
        unsafe { bpf_xdp_store_bytes(self.0.ctx, offset, bytes.as_mut_ptr().cast(), N as u32) == 0 }
    }
}

// These are global functions, which the verifier checks apart, as it does the stages.

/// # Safety
///
/// `buffer` must be the program's context. Each other pointer must be null, or be usable as a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_parse_xdp(buffer: *mut xdp_md, has_ethernet_header: u32, packet: *mut Packet) -> u32 {
    // SAFETY: the caller vouches for the pointer.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
    parse(&Buffer(XdpContext::new(buffer)), has_ethernet_header != 0, packet).into()
}

/// # Safety
///
/// `buffer` must be the program's context. Each other pointer must be null, or be usable as a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_measure_xdp(
    buffer: *mut xdp_md,
    packet: *const Packet,
    mtu_bytes: u32,
    size: *mut Size,
) -> u32 {
    // SAFETY: the caller vouches for the pointer.
    let Some(packet) = (unsafe { packet.as_ref() }) else { return 0 };
    // SAFETY: as above.
    let Some(size) = (unsafe { size.as_mut() }) else { return 0 };
    let Some(measured) = Size::of_aggregate(&Buffer(XdpContext::new(buffer)), packet, mtu_bytes) else { return 0 };
    *size = measured;
    measured.frames
}

/// 0 if there is none.
///
/// # Safety
///
/// `buffer` must be the program's context.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_inner_ip_xdp(buffer: *mut xdp_md, start: u32) -> u32 {
    find_inner_ip(&Buffer(XdpContext::new(buffer)), start).unwrap_or(0)
}
