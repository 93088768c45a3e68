//! Tells a qdisc when a shaped packet may leave: by its earliest departure time (EDT) on fq, and its class on HTB.

use aya_ebpf::helpers::bpf_skb_set_tstamp;
use sluis_core::{
    maps::hook::{FQ_PRIORITY, Queue},
    meter::clock::NS_PER_S,
};

use crate::skb::{Skb, field, set_field};

const BPF_SKB_TSTAMP_DELIVERY_MONO: u32 = 1;

/// For the interface's own qdisc.
#[inline(always)]
pub fn enqueue_here(skb: &Skb, queue: Queue, departure_ns: u64, minor: u32) {
    set_priority(skb, queue, minor);
    if queue.htb_handle == 0 {
        set_departure(skb, departure_ns);
    }
}

/// The packet's own priority must go. Before Linux 6.7, fq sends one of `TC_PRIO_CONTROL` at once.
#[inline(always)]
pub fn set_priority(skb: &Skb, queue: Queue, minor: u32) {
    let priority = if queue.htb_handle == 0 { FQ_PRIORITY } else { u32::from(queue.htb_handle) << 16 | minor };
    set_field!(skb, priority, priority);
}

#[inline(always)]
pub fn set_departure(skb: &Skb, departure_ns: u64) {
    // A slightly later time is TCP's own pacing. Any other, such as a wall-clock time, goes.
    let found_ns = field!(skb, tstamp);
    let departure_ns = if found_ns.wrapping_sub(departure_ns) < NS_PER_S { found_ns } else { departure_ns };
    // The helper also marks the time as a departure time, but it takes only plain IP packets.
    // SAFETY: it takes no pointer but the context.
    if unsafe { bpf_skb_set_tstamp(skb.as_ptr(), departure_ns, BPF_SKB_TSTAMP_DELIVERY_MONO) } != 0 {
        set_field!(skb, tstamp, departure_ns);
    }
}
