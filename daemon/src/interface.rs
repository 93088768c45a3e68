//! A network interface, as far as a policy cares.

use crate::policy::{Rule, limit::STANDARD_FRAME_BYTES};

pub const ETHERNET_HEADER_BYTES: u32 = 14;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu_bytes: u32,
    pub framing: Framing,
    pub transmit_queues: u32,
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
        Self { index, name: name.to_owned(), mtu_bytes, framing: Framing::Ethernet, transmit_queues: 1 }
    }

    pub fn full_frame_bytes(&self) -> u32 {
        self.mtu_bytes.saturating_add(if self.framing == Framing::Ethernet { ETHERNET_HEADER_BYTES } else { 0 })
    }

    pub fn is_covered_by(&self, rule: &Rule) -> bool {
        self.framing != Framing::Unsupported && rule.covers_interface(&self.name)
    }
}

/// The largest frame on any interface of `rule`; a standard one if it has none here.
pub fn full_frame_bytes(rule: &Rule, interfaces: &[Interface]) -> u32 {
    let covered = interfaces.iter().filter(|interface| interface.is_covered_by(rule));
    covered.map(Interface::full_frame_bytes).max().unwrap_or(STANDARD_FRAME_BYTES)
}
