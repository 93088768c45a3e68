//! Finds out what the kernel and the drivers can do.

use std::{collections::HashMap, fs, io, path::Path, thread};

use netlink_sys::protocols::NETLINK_GENERIC;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::{
    detour,
    fq::{FqSettings, TransmitQueues},
    hooks,
    netlink::{Netlink, Payload},
    qdisc_dump::DeviceQdiscs,
    qdiscs::Root,
};
use crate::interface::Backend;

const LOOPBACK_INDEX: u32 = 1;

/// Tries something where it disturbs nothing: in a network namespace that lives for this call only.
fn works(probe: fn(&Netlink) -> io::Result<()>) -> bool {
    let in_own_namespace = move || {
        // SAFETY: only the network namespace is unshared, and this thread ends with the probe.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        probe(&Netlink::connect()?)
    };
    thread::spawn(in_own_namespace).join().is_ok_and(|outcome| outcome.is_ok())
}

/// With the `prio` that it stands under.
pub fn has_fq() -> bool {
    works(|netlink| {
        let settings = FqSettings { packets: 1, packets_per_flow: 1, horizon_us: 1, carries_unshaped: true };
        Root { netlink, ifindex: LOOPBACK_INDEX, backend: Backend::Fq }.put_fq(
            settings,
            TransmitQueues::ONE,
            &DeviceQdiscs::default(),
        )
    })
}

pub fn has_htb() -> bool {
    works(|netlink| Root { netlink, ifindex: LOOPBACK_INDEX, backend: Backend::Htb }.add_htb())
}

pub fn has_clsact() -> bool {
    works(|netlink| hooks::add_clsact(netlink, LOOPBACK_INDEX))
}

pub fn has_veth() -> bool {
    works(|netlink| detour::ensure(netlink, ["entry", "exit"]).map(drop))
}

pub fn is_jit_off() -> bool {
    fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").is_ok_and(|setting| setting.trim() == "0")
}

pub fn has_ipsec() -> bool {
    Path::new("/proc/sys/net/core/xfrm_acq_expires").exists()
}

/// By interface index, whether its driver runs XDP. Linux tells this since 6.3.
pub fn native_xdp() -> io::Result<HashMap<u32, bool>> {
    const NETDEV_CMD_DEV_GET: u8 = 1;
    const NETDEV_A_DEV_IFINDEX: u16 = 1;
    const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
    const NETDEV_XDP_ACT_BASIC: u64 = 1;
    // `struct genlmsghdr`: a command, a version and padding.
    let request = |command: u8| Payload::with_header(&[command, 1, 0, 0]);

    let netlink = Netlink::connect_to(NETLINK_GENERIC)?;
    let families = netlink.dump(libc::GENL_ID_CTRL as u16, &request(libc::CTRL_CMD_GETFAMILY as u8))?;
    let netdev = families.iter().filter_map(Payload::split::<u32>).find_map(|(_, family)| {
        (family.text(libc::CTRL_ATTR_FAMILY_NAME as u16)? == "netdev")
            .then(|| family.value(libc::CTRL_ATTR_FAMILY_ID as u16))?
    });
    let devices = netlink.dump(netdev.ok_or(io::ErrorKind::Unsupported)?, &request(NETDEV_CMD_DEV_GET))?;
    let read = |reply: &Payload| {
        let (_, device) = reply.split::<u32>()?;
        let features: u64 = device.value(NETDEV_A_DEV_XDP_FEATURES)?;
        Some((device.value(NETDEV_A_DEV_IFINDEX)?, features & NETDEV_XDP_ACT_BASIC != 0))
    };
    Ok(devices.iter().filter_map(read).collect())
}
