//! The network interfaces of this network namespace.

use std::{collections::HashMap, fs, io};

use bytemuck::{Pod, Zeroable};

use super::netlink::{Netlink, Payload};
use crate::interface::{Framing, Interface, Kind};

pub const OWN_PREFIX: &str = "sluis-";

const ARPHRD_RAWIP: u16 = 519;
const ARPHRD_IP6GRE: u16 = 823;
const IFLA_PROP_LIST: u16 = 52;
const IFLA_ALT_IFNAME: u16 = 53;
/// For IPv4 and for IPv6.
const IFLA_BR_NF_CALLS: [u16; 2] = [36, 37];
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

/// `struct ifinfomsg`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LinkHeader {
    pub family: u16,
    pub hardware_type: u16,
    pub index: u32,
    pub flags: u32,
    pub changed_flags: u32,
}

impl LinkHeader {
    pub fn of(index: u32) -> Self {
        Self { index, ..Self::default() }
    }
}

/// Of any instance of sluis. No rule may name such a device.
pub fn is_own(interface: &Interface) -> bool {
    interface.name.starts_with(OWN_PREFIX)
}

/// All but our own.
pub fn list(netlink: &Netlink) -> io::Result<Vec<Interface>> {
    Ok(list_all(netlink)?.into_iter().filter(|interface| !is_own(interface)).collect())
}

pub fn own(netlink: &Netlink) -> io::Result<Vec<Interface>> {
    Ok(list_all(netlink)?.into_iter().filter(is_own).collect())
}

pub fn list_all(netlink: &Netlink) -> io::Result<Vec<Interface>> {
    let (mut interfaces, masters): (Vec<_>, Vec<_>) = dump(netlink)?.iter().filter_map(read_interface).unzip();
    let positions: HashMap<u32, usize> = interfaces.iter().map(|interface| interface.index).zip(0..).collect();
    for (member, master) in masters.into_iter().enumerate() {
        let Some(&master) = master.and_then(|index| positions.get(&index)) else { continue };
        let (member_index, master_index) = (interfaces[member].index, interfaces[master].index);
        match interfaces[master].kind {
            Kind::Bridge => interfaces[master].lower_devices.push(member_index),
            Kind::Bond | Kind::Hardware => interfaces[member].lower_devices = vec![master_index],
            _ => continue,
        }
        interfaces[master].members.push(member_index);
    }
    // What a bridge hands up has been through netfilter already, also for a device on top of it.
    for position in 0..interfaces.len() {
        let Interface { kind: Kind::Vlan | Kind::Macvlan, lower_devices, .. } = &interfaces[position] else { continue };
        let parent = lower_devices.first().and_then(|index| positions.get(index)).map(|&parent| &interfaces[parent]);
        interfaces[position].allows_detour &= parent.is_none_or(|parent| parent.allows_detour);
    }
    Ok(interfaces)
}

/// Docker and Kubernetes switch this on, and netlink tells nothing of that.
pub fn bridges_call_netfilter() -> bool {
    let is_on = |name| fs::read(format!("/proc/sys/net/bridge/bridge-nf-call-{name}")).is_ok_and(|text| text == b"1\n");
    is_on("iptables") || is_on("ip6tables")
}

fn dump(netlink: &Netlink) -> io::Result<Vec<Payload>> {
    let request = Payload::with_header(&LinkHeader::default()).value(libc::IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
    netlink.dump(libc::RTM_GETLINK, &request)
}

/// The indexes of those that are up.
pub fn up(netlink: &Netlink) -> io::Result<Vec<u32>> {
    let replies = dump(netlink)?;
    let headers = replies.iter().filter_map(Payload::split::<LinkHeader>).map(|(header, _)| header);
    Ok(headers.filter(|header| header.flags & libc::IFF_UP as u32 != 0).map(|header| header.index).collect())
}

/// By interface index, the id of its XDP program.
pub fn xdp_programs(netlink: &Netlink) -> io::Result<HashMap<u32, u32>> {
    const IFLA_XDP_PROG_ID: u16 = 4;
    let read = |reply: &Payload| {
        let (header, attributes) = reply.split::<LinkHeader>()?;
        Some((header.index, attributes.get(libc::IFLA_XDP)?.value(IFLA_XDP_PROG_ID)?))
    };
    Ok(dump(netlink)?.iter().filter_map(read).collect())
}

pub fn index_of(netlink: &Netlink, name: &str) -> io::Result<Option<u32>> {
    Ok(list_all(netlink)?.into_iter().find(|interface| interface.name == name).map(|interface| interface.index))
}

/// For a message.
pub fn name_of(netlink: &Netlink, index: u32) -> String {
    let interface = list_all(netlink).into_iter().flatten().find(|interface| interface.index == index);
    interface.map_or_else(|| format!("interface {index}"), |interface| interface.name)
}

pub fn delete(netlink: &Netlink, index: u32) -> io::Result<()> {
    netlink.request(libc::RTM_DELLINK, 0, &Payload::with_header(&LinkHeader::of(index)))
}

/// With the index of its master.
fn read_interface(reply: &Payload) -> Option<(Interface, Option<u32>)> {
    let (header, attributes) = reply.split::<LinkHeader>()?;
    let framing = match header.hardware_type {
        libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK => Framing::Ethernet,
        libc::ARPHRD_NONE | libc::ARPHRD_VOID | libc::ARPHRD_PPP | ARPHRD_RAWIP => Framing::RawIp,
        libc::ARPHRD_TUNNEL | libc::ARPHRD_TUNNEL6 | libc::ARPHRD_SIT | libc::ARPHRD_IPGRE | ARPHRD_IP6GRE => {
            Framing::RawIp
        }
        _ => Framing::Unsupported,
    };
    let info = attributes.get(libc::IFLA_LINKINFO).unwrap_or_default();
    let driver = info.text(libc::IFLA_INFO_KIND);
    let calls_netfilter =
        |option| info.get(libc::IFLA_INFO_DATA).and_then(|options| options.value(option)) == Some(1u8);
    let allows_detour = match driver.as_deref() {
        Some("vrf" | "xfrm" | "vti" | "vti6") => false,
        Some("bridge") => !(bridges_call_netfilter() || IFLA_BR_NF_CALLS.into_iter().any(calls_netfilter)),
        _ if info.text(libc::IFLA_INFO_SLAVE_KIND).is_some_and(|master| master == "bridge") => {
            attributes.get(libc::IFLA_PHYS_SWITCH_ID).is_none()
        }
        _ => header.hardware_type != libc::ARPHRD_LOOPBACK,
    };
    let kind = match driver.as_deref() {
        Some("bridge") => Kind::Bridge,
        Some("bond" | "team") => Kind::Bond,
        Some("vlan") => Kind::Vlan,
        Some("macvlan" | "macvtap" | "ipvlan" | "ipvtap") => Kind::Macvlan,
        Some(_) => Kind::Other,
        None => Kind::Hardware,
    };
    let has_parent_here =
        matches!(kind, Kind::Vlan | Kind::Macvlan) && attributes.get(libc::IFLA_LINK_NETNSID).is_none();
    let altnames =
        attributes.get(IFLA_PROP_LIST).unwrap_or_default().each().filter(|(kind, _)| *kind == IFLA_ALT_IFNAME);
    let interface = Interface {
        index: header.index,
        name: attributes.text(libc::IFLA_IFNAME)?,
        altnames: altnames.map(|(_, name)| String::from_utf8_lossy(name.0).trim_end_matches('\0').to_owned()).collect(),
        mtu_bytes: attributes.value(libc::IFLA_MTU)?,
        framing,
        transmit_queues: attributes.value(libc::IFLA_NUM_TX_QUEUES)?,
        kind,
        members: Vec::new(),
        allows_detour,
        lower_devices: Vec::from_iter(attributes.value(libc::IFLA_LINK).filter(|_| has_parent_here)),
    };
    Some((interface, attributes.value(libc::IFLA_MASTER)))
}
