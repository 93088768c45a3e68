//! Ingress has no qdisc, so a shaped packet takes a detour through a veth pair of ours.
//!
//! It is redirected to the *entry* end, and waits in that end's qdisc. At the *exit* end it is
//! redirected to the ingress of its own interface, where our program lets it pass. The programs
//! after ours and netfilter's ingress hook then see it, which they would not after an IFB device.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_ADJ_ROOM_NO_CSUM_RESET, BPF_F_INGRESS, TC_ACT_SHOT, TC_ACT_UNSPEC,
        bpf_adj_room_mode::BPF_ADJ_ROOM_MAC, bpf_xfrm_state,
    },
    helpers::{
        bpf_redirect, bpf_skb_change_head,
        generated::{
            bpf_check_mtu, bpf_skb_adjust_room, bpf_skb_change_type, bpf_skb_get_tunnel_key, bpf_skb_get_xfrm_state,
        },
    },
    macros::classifier,
    programs::TcContext,
};
use sluis_core::{
    error::Error,
    maps::hook::{DETOUR_MTU_BYTES, ORIGIN_SLOTS, Queue},
    packet::{frame::Frame, size::Size},
};

use crate::{
    edt::{set_departure, set_priority},
    maps::{ORIGINS, Origin, count_error, features},
    skb::{Skb, field, set_field},
};

const ETHERNET_HEADER_BYTES: u32 = 14;
const EINVAL: i64 = 22;

/// A redirect leaves a packet's scratch space (`cb`) alone, so a note travels there: a value, and one
/// of these stamps. They are the same for every instance of sluis.
const TO_ENTRY: u64 = 0x9d5c_71e3_a46b_08f2;
const FROM_EXIT: u64 = 0xc3a1_5e87_b92d_64f1;

/// A qdisc overwrites the scratch space, so `tc_index` holds this flag, the slot of the packet's
/// origin, and its `pkt_type` in the lowest bits.
const ON_DETOUR: u32 = 1 << 15;
const TYPE_BITS: u32 = 2;
const TYPE_MASK: u32 = (1 << TYPE_BITS) - 1;
const _: () = assert!(ORIGIN_SLOTS << TYPE_BITS == ON_DETOUR);
/// Beside the interface's index, in an origin.
const LACKS_ETHERNET_HEADER: u64 = 1 << 32;
/// In the Ethernet header that such a packet is given: how many bytes lie between that and its IP header.
const GAP_OFFSET: u32 = 6;

/// One that cannot take the detour goes on at once. The bucket then keeps the rate by what it admits.
#[inline(always)]
pub fn enter(skb: Skb, queue: Queue, departure_ns: u64, minor: u32) -> i32 {
    // Whatever has gone wrong, no packet goes round twice.
    let is_on_detour = field!(skb, tc_index) & ON_DETOUR != 0;
    // SAFETY: the context of an `Skb` is the program's.
    if is_on_detour || unsafe { sluis_may_detour(skb.as_ptr(), queue.entry_index) } == 0 {
        return TC_ACT_UNSPEC;
    }
    // SAFETY: as above.
    if queue.needs_ethernet_header && unsafe { sluis_add_header(skb.as_ptr()) } == 0 {
        return fail(&skb);
    }
    let slot = u32::from(queue.origin_slot);
    let Some(origin) = ORIGINS.get(slot) else { return fail(&skb) };
    let own = u64::from(skb.ifindex()) | if queue.needs_ethernet_header { LACKS_ETHERNET_HEADER } else { 0 };
    if origin.interface.get() != own {
        origin.interface.set(own);
    }
    set_priority(&skb, queue, minor);
    leave_note(&skb, TO_ENTRY, if queue.htb_handle == 0 { departure_ns } else { 0 });
    set_field!(skb, tc_index, ON_DETOUR | slot << TYPE_BITS | field!(skb, pkt_type) & TYPE_MASK);
    // SAFETY: the helper takes no pointer.
    unsafe { bpf_redirect(queue.entry_index, 0) as i32 }
}

#[inline(always)]
fn fail(skb: &Skb) -> i32 {
    count_error(Error::DetourFailed, Size::of_single_frame(skb));
    TC_ACT_SHOT
}

/// # Safety
///
/// `context` must be that of the running program.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_may_detour(context: *mut __sk_buff, entry_index: u32) -> u32 {
    if entry_index == 0 || !features().has_shaped_rules {
        return 0;
    }
    let mut mtu_bytes = 0;
    let mut tunnel_key = [0u32; 6];
    let mut state = MaybeUninit::<bpf_xfrm_state>::uninit();
    // SAFETY: the caller vouches for the context, and each helper writes at most the size of its variable.
    unsafe {
        // The interface may have moved, with this program, to a namespace that has no such device.
        bpf_check_mtu(context.cast(), entry_index, &raw mut mtu_bytes, 0, 0);
        // A veth forgets that a packet came out of a tunnel or out of IPsec, and the kernel would then refuse it.
        let has_tunnel_key = bpf_skb_get_tunnel_key(context, tunnel_key.as_mut_ptr().cast(), 24, 0) != -EINVAL;
        let was_decrypted = features().has_ipsec
            && bpf_skb_get_xfrm_state(context, 0, state.as_mut_ptr(), size_of::<bpf_xfrm_state>() as u32, 0) == 0;
        (mtu_bytes == DETOUR_MTU_BYTES && !has_tunnel_key && !was_decrypted).into()
    }
}

/// # Safety
///
/// `context` must be that of the running program.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_add_header(context: *mut __sk_buff) -> u32 {
    // SAFETY: the caller vouches for the context.
    let mut skb = unsafe { Skb::from_ptr(context) };
    let [a, b, c, d] = skb.raw_ip_offset().to_ne_bytes();
    let [high, low] = (field!(skb, protocol) as u16).to_ne_bytes();
    // SAFETY: the helper takes no pointer but the context.
    let has_room = unsafe { bpf_skb_change_head(context, ETHERNET_HEADER_BYTES, 0) } == 0;
    (has_room && skb.store(GAP_OFFSET, [a, b, c, d, 0, 0, high, low], 0)).into()
}

/// Runs on the egress of the entry end, in front of its qdisc. A redirect wipes a packet's timestamp.
#[classifier]
pub fn sluis_enter_detour(context: TcContext) -> i32 {
    let skb = Skb::of(&context);
    match read_note(&skb, TO_ENTRY) {
        // It is none of ours.
        None => return TC_ACT_SHOT,
        Some(0) => {}
        Some(departure_ns) => set_departure(&skb, departure_ns),
    }
    TC_ACT_UNSPEC
}

/// Runs on the ingress of the exit end.
#[classifier]
pub fn sluis_leave_detour(context: TcContext) -> i32 {
    let skb = Skb::of(&context);
    let Some(origin) = origin_of(field!(skb, tc_index)) else { return fail(&skb) };
    let interface = origin.interface.get();
    let gap_bytes =
        if interface & LACKS_ETHERNET_HEADER == 0 { 0 } else { skb.read(GAP_OFFSET).map_or(0, i32::from_ne_bytes) };
    // The redirect takes the Ethernet header off again, but not the outer headers of a tunnel.
    if gap_bytes != 0 {
        let flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET;
        // SAFETY: the helper takes no pointer but the context.
        if unsafe { bpf_skb_adjust_room(skb.as_ptr(), gap_bytes.wrapping_neg(), BPF_ADJ_ROOM_MAC, flags.into()) } != 0 {
            return fail(&skb);
        }
    }
    set_field!(skb, tstamp, 0);
    leave_note(&skb, FROM_EXIT, instance());
    origin.returning.add(1);
    // SAFETY: the helper takes no pointer.
    unsafe { bpf_redirect(interface as u32, BPF_F_INGRESS.into()) as i32 }
}

/// Whether the packet is back from a detour, and so has passed this program before.
#[inline(always)]
pub fn is_back(skb: &Skb) -> bool {
    // SAFETY: the context of an `Skb` is the program's.
    may_be_back(skb) && unsafe { sluis_take_back(skb.as_ptr()) } != 0
}

#[inline(always)]
pub fn may_be_back(skb: &Skb) -> bool {
    field!(skb, tc_index) & ON_DETOUR != 0
}

/// `tc_index` proves nothing, since a container can set it. The note does, but the filter of a packet
/// socket may have wiped it. Such a packet is believed only while one is expected.
///
/// # Safety
///
/// `context` must be that of the running program.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn sluis_take_back(context: *mut __sk_buff) -> u32 {
    // SAFETY: the caller vouches for the context.
    let skb = unsafe { Skb::from_ptr(context) };
    let tc_index = field!(skb, tc_index);
    let owner = read_note(&skb, FROM_EXIT).unwrap_or(0);
    // The detour was that of an instance further down the hook.
    if owner != 0 && owner != instance() {
        return 1;
    }
    let Some(origin) = origin_of(tc_index) else { return 0 };
    if origin.interface.get() as u32 != skb.ifindex() {
        return 0;
    }
    if origin.returning.add(-1) as i64 <= 0 && owner == 0 {
        origin.returning.add(1);
        return 0;
    }
    leave_note(&skb, 0, 0);
    set_field!(skb, tc_index, 0);
    // The redirect has judged it by the interface's own address, and a bridge has several.
    // SAFETY: the helper takes no pointer but the context.
    unsafe { bpf_skb_change_type(context, tc_index & TYPE_MASK) };
    1
}

#[inline(always)]
fn origin_of(tc_index: u32) -> Option<&'static Origin> {
    ORIGINS.get((tc_index ^ ON_DETOUR) >> TYPE_BITS)
}

/// Never 0.
#[inline(always)]
fn instance() -> u64 {
    sluis_core::hash::mix(features().seeds.0[0][0]) >> 32 | 1
}

#[inline(always)]
fn leave_note(skb: &Skb, stamp: u64, value: u64) {
    set_field!(skb, cb[1], value as u32);
    set_field!(skb, cb[2], (value >> 32) as u32);
    skb.set_stamp(stamp);
}

#[inline(always)]
fn read_note(skb: &Skb, stamp: u64) -> Option<u64> {
    if skb.stamp() != stamp {
        return None;
    }
    Some(u64::from(field!(skb, cb[2])) << 32 | u64::from(field!(skb, cb[1])))
}
