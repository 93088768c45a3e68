//! A policy's programs at TC, for TCX and clsact alike. [`dispatch`](crate::dispatch) jumps to them.
//!
//! aya wraps each program in a function. Unless it is inlined there, every packet pays for a call.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use sluis_core::{packet::Direction, pipeline::Verdict};

use crate::{
    detour, edt,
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
    if detour::is_back(&skb) {
        return TC_ACT_UNSPEC;
    }
    carry_out(decide_flat(&mut skb, Direction::Ingress), skb, Direction::Ingress)
}

#[classifier]
#[inline(always)]
pub fn sluis_flat_out(context: TcContext) -> i32 {
    let mut skb = Skb::of(&context);
    carry_out(decide_flat(&mut skb, Direction::Egress), skb, Direction::Egress)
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
