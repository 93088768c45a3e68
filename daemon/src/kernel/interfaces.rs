//! The network interfaces of this network namespace.

use std::io;

use bytemuck::{Pod, Zeroable};

use super::netlink::{Netlink, Payload};
use crate::interface::{Framing, Interface};

const ARPHRD_RAWIP: u16 = 519;
const ARPHRD_IP6GRE: u16 = 823;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

/// `struct ifinfomsg`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct LinkHeader {
    family: u16,
    hardware_type: u16,
    index: u32,
    flags: u32,
    changed_flags: u32,
}

pub fn list(netlink: &Netlink) -> io::Result<Vec<Interface>> {
    let request = Payload::with_header(&LinkHeader::default()).value(libc::IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
    Ok(netlink.dump(libc::RTM_GETLINK, &request)?.iter().filter_map(read_interface).collect())
}

fn read_interface(reply: &Payload) -> Option<Interface> {
    let (header, attributes) = reply.split::<LinkHeader>()?;
    let framing = match header.hardware_type {
        libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK => Framing::Ethernet,
        libc::ARPHRD_NONE | libc::ARPHRD_VOID | libc::ARPHRD_PPP | ARPHRD_RAWIP => Framing::RawIp,
        libc::ARPHRD_TUNNEL | libc::ARPHRD_TUNNEL6 | libc::ARPHRD_SIT | libc::ARPHRD_IPGRE | ARPHRD_IP6GRE => {
            Framing::RawIp
        }
        _ => Framing::Unsupported,
    };
    Some(Interface {
        index: header.index,
        name: attributes.text(libc::IFLA_IFNAME)?,
        mtu_bytes: attributes.value(libc::IFLA_MTU)?,
        framing,
    })
}
