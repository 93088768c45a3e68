//! Tells when someone else may have changed an interface, a qdisc or a filter.
//!
//! The messages are never read for their contents. The daemon looks at the whole state again, so a
//! message that the kernel had no room for is as good as any other.

use std::{io, os::fd::AsRawFd, time::Duration};

use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use tokio::io::unix::AsyncFd;

use super::netlink::OWN_SEQUENCE_NUMBER;

/// One change makes several messages, such as a new interface and then its name.
const SETTLING_TIME: Duration = Duration::from_millis(20);

pub struct Events(AsyncFd<Socket>);

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        ignore_own_requests(&socket)?;
        socket.bind(&SocketAddr::new(0, (libc::RTMGRP_LINK | libc::RTMGRP_TC) as u32))?;
        socket.set_non_blocking(true)?;
        // SAFETY: the socket owns its descriptor, and never closes or changes it while it lives.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    pub async fn wait(&self) -> io::Result<()> {
        let mut readiness = self.0.readable().await?;
        tokio::time::sleep(SETTLING_TIME).await;
        readiness.clear_ready();
        loop {
            match self.0.get_ref().recv(&mut &mut [0; 1][..], 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return Err(error),
                _ => {}
            }
        }
    }
}

/// With a socket filter, since thousands of our own messages would overflow the socket, which counts as a change.
fn ignore_own_requests(socket: &Socket) -> io::Result<()> {
    const SEQUENCE_NUMBER_OFFSET_BYTES: u32 = 8;
    let instruction =
        |code: u32, skipped_if_false, k| libc::sock_filter { code: code as u16, jt: 0, jf: skipped_if_false, k };
    let mut instructions = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, SEQUENCE_NUMBER_OFFSET_BYTES),
        // That load takes the word for big-endian.
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, OWN_SEQUENCE_NUMBER.to_be()),
        instruction(libc::BPF_RET | libc::BPF_K, 0, 0),
        instruction(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
    ];
    let program = libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
    let size_bytes = size_of_val(&program) as libc::socklen_t;
    // SAFETY: `program` has the size that is passed with it. It and its instructions outlive the call, which copies them.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            (&raw const program).cast(),
            size_bytes,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
