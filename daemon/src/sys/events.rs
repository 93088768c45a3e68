//! Tells when an interface, a qdisc or a filter may have changed.
//!
//! The messages are never read for their contents. The daemon looks at the whole state again, so a
//! message that the kernel had no room for is as good as any other.

use std::{io, time::Duration};

use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use tokio::io::unix::AsyncFd;

/// One change makes several messages, such as a new interface and then its name.
const SETTLING_TIME: Duration = Duration::from_millis(20);

pub struct Events(AsyncFd<Socket>);

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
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
