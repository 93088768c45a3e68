//! A packet: parsing it, its size on the wire, and rewriting it. This file has what the parser learns.

pub mod field;
pub mod frame;
pub mod parse;
pub mod remark;
pub mod reset;
pub mod size;

use bytemuck::{NoUninit, Pod, Zeroable};

pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const DCCP: u8 = 33;
    pub const ICMPV6: u8 = 58;
    pub const SCTP: u8 = 132;
    pub const UDP_LITE: u8 = 136;

    #[inline(always)]
    pub fn has_ports(protocol: u8) -> bool {
        matches!(protocol, TCP | UDP | DCCP | SCTP | UDP_LITE)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, NoUninit, Zeroable)]
#[repr(u8)]
pub enum Direction {
    #[default]
    Ingress = 0,
    Egress,
}

impl Direction {
    /// Names this direction of an interface in the data path.
    #[inline(always)]
    pub fn hook_key(self, ifindex: u32) -> u32 {
        ifindex << 1 | self as u32
    }
}

/// The value of a port or a VLAN id that the packet does not have. No rule can name it.
pub const ABSENT: u32 = 1 << 16;

/// An IPv6 address, or an IPv4 address as `::ffff:a.b.c.d`. Also any other value to look up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Value128 {
    pub high: u64,
    pub low: u64,
}

impl Value128 {
    #[inline(always)]
    pub fn narrow(value: u32) -> Self {
        Self { high: 0, low: value.into() }
    }

    #[inline(always)]
    pub fn ipv4(address: u32) -> Self {
        Self { high: 0, low: 0xffff << 32 | u64::from(address) }
    }
}

impl From<u128> for Value128 {
    fn from(value: u128) -> Self {
        Self { high: (value >> 64) as u64, low: value as u64 }
    }
}

impl From<Value128> for u128 {
    fn from(value: Value128) -> Self {
        Self::from(value.high) << 64 | Self::from(value.low)
    }
}

/// The deepest field that could be read. Each step includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Depth {
    /// VLAN ids and the mark, which every frame has or lacks for certain.
    #[default]
    Link,
    IpVersion,
    /// Both addresses and the DSCP.
    Addresses,
    Protocol,
    Ports,
    /// The TCP flags too.
    Complete,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Fragment {
    #[default]
    Whole,
    First,
    Later,
}

/// Fields past `depth` hold nothing of meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Packet {
    pub src: Value128,
    pub dst: Value128,
    pub src_port: u32,
    pub dst_port: u32,
    pub vlan: u32,
    pub inner_vlan: u32,
    pub mark: u32,
    pub fragment_id: u32,
    pub ip_offset: u32,
    /// The bytes of all headers: what each segment of an aggregate repeats.
    pub header_bytes: u32,
    pub depth: Depth,
    pub fragment: Fragment,
    pub is_ipv6: bool,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub protocol: u8,
    /// SYN without ACK.
    pub opens_connection: bool,
    pub is_neighbor_discovery: bool,
    /// On its way out from a socket of this host.
    pub is_local: bool,
}

impl Packet {
    #[inline(always)]
    pub fn dscp(&self) -> u8 {
        self.traffic_class >> 2
    }
}
