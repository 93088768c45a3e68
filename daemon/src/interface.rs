//! A network interface, as far as sluis cares.

use std::fmt;

pub const ETHERNET_HEADER_BYTES: u32 = 14;
/// An Ethernet frame at MTU 1500.
pub const STANDARD_FRAME_BYTES: u32 = 1514;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub altnames: Vec<String>,
    pub mtu_bytes: u32,
    pub framing: Framing,
    pub transmit_queues: u32,
    pub kind: Kind,
    /// The ports of a bridge, or the members of a bond.
    pub members: Vec<u32>,
    /// Each of its packets also crosses one of these: the parent of a VLAN, the bond of a member, or the ports of a bridge.
    pub lower_devices: Vec<u32>,
    /// Whether what comes in on it survives a trip through a veth pair, which makes the kernel forget
    /// a packet's route, its security association, its conntrack entry, and that a switch has forwarded it.
    pub allows_detour: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It can have a member too, as netvsc has a virtual function.
    Hardware,
    Bond,
    Bridge,
    Vlan,
    /// Or ipvlan, or a tap of either.
    Macvlan,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    /// tun, WireGuard, PPP and IP tunnels.
    RawIp,
    /// Neither, such as CAN and InfiniBand.
    Unsupported,
}

impl Interface {
    pub fn ethernet(index: u32, name: &str) -> Self {
        let mtu_bytes = STANDARD_FRAME_BYTES - ETHERNET_HEADER_BYTES;
        let (altnames, members, lower_devices) = Default::default();
        Self {
            index,
            name: name.to_owned(),
            altnames,
            mtu_bytes,
            framing: Framing::Ethernet,
            transmit_queues: 1,
            kind: Kind::Hardware,
            members,
            lower_devices,
            allows_detour: true,
        }
    }

    pub fn full_frame_bytes(&self) -> u32 {
        self.mtu_bytes.saturating_add(if self.framing == Framing::Ethernet { ETHERNET_HEADER_BYTES } else { 0 })
    }
}

/// The qdisc that holds shaped packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    Fq,
    Htb,
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Fq => "fq",
            Self::Htb => "htb",
        })
    }
}
