//! The programs that stay on the hooks. Each only jumps to the policy's own program, so a new policy never
//! touches a hook: some drivers restart the NIC when an XDP program changes. With no policy they pass everything.

use aya_ebpf::{
    bindings::{TC_ACT_UNSPEC, xdp_action::XDP_PASS},
    btf_maps::ProgramArray,
    macros::{btf_map, classifier, xdp},
    programs::{TcContext, XdpContext},
};
use sluis_core::maps::TailCall;

#[btf_map]
static TC_PROGRAMS: ProgramArray<{ TailCall::COUNT }> = ProgramArray::new();
#[btf_map]
static XDP_PROGRAMS: ProgramArray<{ TailCall::COUNT }> = ProgramArray::new();

#[classifier]
#[inline(always)]
pub fn sluis_ingress(context: TcContext) -> i32 {
    dispatch(&context, TailCall::Ingress)
}

#[classifier]
#[inline(always)]
pub fn sluis_egress(context: TcContext) -> i32 {
    dispatch(&context, TailCall::Egress)
}

#[classifier]
#[inline(always)]
pub fn sluis_entry(context: TcContext) -> i32 {
    dispatch(&context, TailCall::DetourEntry)
}

#[classifier]
#[inline(always)]
pub fn sluis_exit(context: TcContext) -> i32 {
    dispatch(&context, TailCall::DetourExit)
}

#[xdp(frags)]
#[inline(always)]
pub fn sluis_xdp(context: XdpContext) -> u32 {
    dispatch_xdp(&context, TailCall::Ingress)
}

/// Holds a place on a TCX hook while our program moves to its front.
#[classifier]
pub fn sluis_idle(_context: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

/// With a constant slot, the kernel makes the call a direct jump.
#[inline(always)]
pub fn dispatch(context: &TcContext, slot: TailCall) -> i32 {
    // SAFETY: the context is this program's own, and nothing is left to drop if the call does not return.
    unsafe { TC_PROGRAMS.tail_call(context, slot as u32) };
    TC_ACT_UNSPEC
}

#[inline(always)]
pub fn dispatch_xdp(context: &XdpContext, slot: TailCall) -> u32 {
    // SAFETY: as in `dispatch`.
    unsafe { XDP_PROGRAMS.tail_call(context, slot as u32) };
    XDP_PASS
}
