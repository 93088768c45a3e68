//! Clock, randomness and identity.

use std::{
    fs, io,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
    sync::LazyLock,
};

use rustix::{
    rand::{GetRandomFlags, getrandom},
    time::{ClockId, clock_gettime},
};
use serde::{Deserialize, Serialize};
use sluis_core::{hash::Seeds, meter::clock::NS_PER_S};

/// The clock that the programs read. No time namespace shifts theirs.
pub fn now_ns() -> u64 {
    static OFFSET_NS: LazyLock<i64> = LazyLock::new(|| time_namespace_offset_ns().unwrap_or(0));
    let now = clock_gettime(ClockId::Monotonic);
    (now.tv_sec * NS_PER_S as i64 + now.tv_nsec - *OFFSET_NS) as u64
}

/// `None` on a kernel without time namespaces.
fn time_namespace_offset_ns() -> Option<i64> {
    // The file is about the namespace of our children, which is ours unless it was unshared with no fork.
    let [own, of_children] =
        ["time", "time_for_children"].map(|name| fs::read_link(format!("/proc/self/ns/{name}")).ok());
    let offsets = fs::read_to_string("/proc/self/timens_offsets").ok().filter(|_| own == of_children)?;
    let mut numbers = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?.split_whitespace();
    let mut next = || numbers.next()?.parse::<i64>().ok();
    Some(next()? * NS_PER_S as i64 + next()?)
}

pub fn random_number() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).map(|_| u64::from_ne_bytes(bytes)).map_err(Into::into)
}

pub fn random_seeds() -> io::Result<Seeds> {
    let mut seeds: Seeds = bytemuck::Zeroable::zeroed();
    getrandom(bytemuck::bytes_of_mut(&mut seeds), GetRandomFlags::empty())?;
    // With odd factors, keys that differ in one word never collide.
    Ok(Seeds(seeds.0.map(|pair| pair.map(|factor| factor | 1))))
}

/// One network namespace during one boot. Interface indexes and the clock mean nothing outside it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub boot_id: String,
    pub namespace_cookie: u64,
}

impl Network {
    pub fn current() -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        let (mut cookie, mut length) = (0u64, size_of::<u64>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `length` bytes to `cookie`; both outlive the call.
        let result = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_NETNS_COOKIE,
                (&raw mut cookie).cast(),
                &mut length,
            )
        };
        if result != 0 {
            return Err(io::Error::last_os_error());
        }
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        Ok(Self { boot_id, namespace_cookie: cookie })
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}
