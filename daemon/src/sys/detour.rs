//! The veth pairs in which shaped packets of an ingress wait.

use std::io;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use sluis_core::maps::hook::DETOUR_MTU_BYTES;

use super::{
    interfaces::{LinkHeader, index_of},
    netlink::{Netlink, Payload},
};

const VETH_INFO_PEER: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// The indexes of the two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    /// It has the qdisc.
    pub entry: u32,
    pub exit: u32,
}

/// Makes the pair unless it is there, and brings it up.
pub fn ensure(netlink: &Netlink, [entry, exit]: [&str; 2]) -> io::Result<Pair> {
    let (entry_index, is_new) = match index_of(netlink, entry)? {
        Some(index) => (Some(index), false),
        None => create(netlink, entry, exit).and_then(|()| index_of(netlink, entry)).map(|index| (index, true))?,
    };
    let (entry, exit) = entry_index.zip(index_of(netlink, exit)?).ok_or(io::ErrorKind::NotFound)?;
    for index in [exit, entry] {
        if is_new {
            // So that it never has an address. This fails on a kernel without IPv6, which is as good.
            let mode = Payload::default().value(IFLA_INET6_ADDR_GEN_MODE, IN6_ADDR_GEN_MODE_NONE);
            let ipv6 = Payload::default().nested(libc::AF_INET6 as u16, &mode);
            let request = Payload::with_header(&LinkHeader::of(index)).nested(libc::IFLA_AF_SPEC, &ipv6);
            let _ = netlink.request(libc::RTM_NEWLINK, 0, &request);
        }
        let flags = (libc::IFF_UP | libc::IFF_NOARP) as u32;
        let header = LinkHeader { flags, changed_flags: flags, ..LinkHeader::of(index) };
        netlink.request(
            libc::RTM_NEWLINK,
            0,
            &Payload::with_header(&header).value(libc::IFLA_MTU, DETOUR_MTU_BYTES),
        )?;
    }
    Ok(Pair { entry, exit })
}

fn create(netlink: &Netlink, entry: &str, exit: &str) -> io::Result<()> {
    // The queue length is also that of each HTB class that has no queue of its own.
    let end = |name| {
        Payload::with_header(&LinkHeader::default())
            .text(libc::IFLA_IFNAME, name)
            .value(libc::IFLA_TXQLEN, 1000u32)
            .value(libc::IFLA_NUM_TX_QUEUES, 1u32)
            .value(libc::IFLA_NUM_RX_QUEUES, 1u32)
    };
    let peer = Payload::default().bytes(VETH_INFO_PEER, &end(exit).0);
    let kind = Payload::default().text(libc::IFLA_INFO_KIND, "veth").nested(libc::IFLA_INFO_DATA, &peer);
    netlink.request(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &end(entry).nested(libc::IFLA_LINKINFO, &kind))
}
