//! A *hook* is one direction of one interface.

use bytemuck::{NoUninit, Zeroable};

use crate::packet::{Depth, Direction, Packet};

/// In place of a rule's index.
pub const NO_RULE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, NoUninit, Zeroable)]
#[repr(C)]
pub struct HookParams {
    /// The first word of its rows for IPv4 and IPv6. With up to 64 rules, that is all of them.
    pub first_row_words: [u64; 2],
    /// Its rules: those for IPv4, for IPv6, and for a packet whose version is unreadable.
    pub rows: [u32; 3],
    /// Its first rule if that has no `match`, and else [`NO_RULE`].
    pub catch_all: u32,
    /// XDP on a bond runs on the members, and is told their index and not this one.
    pub ifindex: u32,
    pub mtu_bytes: u32,
    pub has_ethernet_header: bool,
    pub faces_subscribers: bool,
    /// While an ingress moves between TC and XDP it has a program at each, and only one may charge a packet.
    pub skips_tc: bool,
    pub skips_xdp: bool,
    pub direction: Direction,
    pub padding: [u8; 3],
    // These come last, so that the fast path reads only one cache line.
    pub stacking: Stacking,
    pub queue: Queue,
}

/// The `skb->priority` that leads a shaped packet to the fq of an interface. No TOS value maps to it,
/// and a socket needs privileges to set it.
pub const FQ_PRIORITY: u32 = 15;

/// How many interfaces can be shaped on ingress.
pub const ORIGIN_SLOTS: u32 = 1 << 13;
/// Of the devices that hold their packets. Any packet fits, and no other device is likely to have it.
pub const DETOUR_MTU_BYTES: u32 = 65_533;

/// Where a hook's shaped packets wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(C)]
pub struct Queue {
    /// On ingress, the device that holds them; 0 if there is none.
    pub entry_index: u32,
    /// By this a packet finds its way back from there.
    pub origin_slot: u16,
    /// The major number of the HTB qdisc; 0 if the qdisc is fq.
    pub htb_handle: u16,
    pub needs_ethernet_header: bool,
    pub padding: [u8; 3],
}

impl HookParams {
    #[inline(always)]
    pub fn row(&self, packet: &Packet) -> u32 {
        match (packet.depth, packet.is_ipv6) {
            (Depth::Link, _) => self.rows[2],
            (_, false) => self.rows[0],
            (_, true) => self.rows[1],
        }
    }
}

/// Which packets a hook leaves to the interfaces under it, so that each is charged once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(C)]
pub struct Stacking {
    /// The row of the rules that it may leave to its lower devices; 0 if there are none.
    pub rules_row: u32,
    /// The index of a hook that stands for all its lower devices, and has the rules of each.
    pub lower_devices: u32,
    /// Whether it may leave the subscribers to them.
    pub leaves_subscribers: bool,
    pub stamps: bool,
    pub padding: [u8; 2],
}
