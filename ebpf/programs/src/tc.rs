//! A policy's programs at TC, for TCX and clsact alike. A [dispatcher](crate::dispatch) jumps to them.
//!
//! aya wraps each program in a function. Unless it is inlined there, every packet pays for a call.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use sluis_core::{maps::TailCall, packet::Direction, pipeline::Verdict};

use crate::{
    detour,
    dispatch::dispatch,
    edt,
    skb::Skb,
    stages::{decide_flat, decide_staged},
};

#[classifier]
#[inline(always)]
pub fn sluis_staged_in(context: TcContext) -> i32 {
    let mut skb = Skb::of(&context);
    if detour::is_back(&skb) {
        return TC_ACT_UNSPEC;
    }
    carry_out(decide_staged(&mut skb, Direction::Ingress), skb, Direction::Ingress)
}

#[classifier]
#[inline(always)]
pub fn sluis_staged_out(context: TcContext) -> i32 {
    let mut skb = Skb::of(&context);
    carry_out(decide_staged(&mut skb, Direction::Egress), skb, Direction::Egress)
}

#[classifier]
#[inline(always)]
pub fn sluis_flat_in(context: TcContext) -> i32 {
    let mut skb = Skb::of(&context);
    if !detour::may_be_back(&skb)
        && let Some(verdict) = decide_flat(&mut skb, Direction::Ingress)
    {
        return carry_out(verdict, skb, Direction::Ingress);
    }
    dispatch(&context, TailCall::StagedIngress)
}

#[classifier]
#[inline(always)]
pub fn sluis_flat_out(context: TcContext) -> i32 {
    let mut skb = Skb::of(&context);
    match decide_flat(&mut skb, Direction::Egress) {
        Some(verdict) => carry_out(verdict, skb, Direction::Egress),
        None => dispatch(&context, TailCall::StagedEgress),
    }
}

#[inline(always)]
fn carry_out(verdict: Verdict, skb: Skb, direction: Direction) -> i32 {
    match verdict {
        // Not TC_ACT_OK, which would hide the packet from the programs after us.
        Verdict::Pass => TC_ACT_UNSPEC,
        Verdict::Drop => TC_ACT_SHOT,
        Verdict::Enqueue { queue, departure_ns, minor } if direction == Direction::Egress => {
            edt::enqueue_here(&skb, queue, departure_ns, minor);
            TC_ACT_UNSPEC
        }
        Verdict::Enqueue { queue, departure_ns, minor } => detour::enter(skb, queue, departure_ns, minor),
    }
}
