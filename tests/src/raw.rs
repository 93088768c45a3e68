//! Frames that no socket of the IP stack would send.

use std::{
    fs::File,
    io::Write,
    mem,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::net::{AddressFamily, SocketType, socket};

use crate::{namespace::Namespace, topology::Host};

const PACKET_VNET_HDR: i32 = 15;

/// Sends Ethernet frames as a virtual machine does, behind a virtio header.
pub struct RawSocket(File);

/// It sends on the host's interface, and receives nothing.
pub fn packet_socket(host: &Host) -> OwnedFd {
    let socket: OwnedFd = host.namespace.enter(|| socket(AddressFamily::PACKET, SocketType::RAW, None)).unwrap();
    // SAFETY: the struct holds only integers, for which zero is valid.
    let mut address: libc::sockaddr_ll = unsafe { mem::zeroed() };
    (address.sll_family, address.sll_ifindex) = (libc::AF_PACKET as u16, host.namespace.ifindex(host.interface) as i32);
    // SAFETY: the pointer is to a live value of the size that is passed with it.
    assert_eq!(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) }, 0);
    socket
}

impl RawSocket {
    pub fn new(host: &Host) -> Self {
        let (socket, on) = (packet_socket(host), 1i32);
        // SAFETY: the pointer is to a live value of the size that is passed with it.
        let result = unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, PACKET_VNET_HDR, (&raw const on).cast(), 4)
        };
        assert_eq!(result, 0);
        Self(socket.into())
    }

    pub fn send(&self, frame: &[u8]) {
        self.send_behind([0, 0], [0; 4], frame);
    }

    /// Only the Ethernet header lands in the buffer's linear part. The frame must be over a page long.
    pub fn send_nonlinear(&self, frame: &[u8]) {
        self.send_behind([0, 0], [14, 0, 0, 0], frame);
    }

    /// A TCP aggregate over IPv4, without options, for the kernel to cut into segments.
    pub fn send_aggregate(&self, frame: &[u8], segment_payload_bytes: u16) {
        const NEEDS_CHECKSUM: u8 = 1;
        const GSO_TCPV4: u8 = 1;
        // Linux 6.1 takes only about 64 kB outside the linear part.
        let linear_bytes = frame.len().saturating_sub(64_000).max(54) as u16;
        self.send_behind([NEEDS_CHECKSUM, GSO_TCPV4], [linear_bytes, segment_payload_bytes, 34, 16], frame);
    }

    /// `sizes` are the header length, the segment size, and the checksum's start and offset.
    fn send_behind(&self, flags_and_type: [u8; 2], sizes: [u16; 4], frame: &[u8]) {
        let message = [&flags_and_type, sizes.map(u16::to_ne_bytes).as_flattened(), frame].concat();
        // A frame that an egress rule drops shows as a lack of buffers.
        if let Err(error) = (&self.0).write(&message) {
            assert_eq!(error.raw_os_error(), Some(libc::ENOBUFS), "cannot send a raw frame: {error}");
        }
    }
}

/// Makes a tun device. What is written to the file arrives on it.
pub fn create_tun(namespace: &Namespace, name: &str) -> File {
    open_tun(namespace, name, 0)
}

/// Makes a tun device that has 256 transmit queues allocated, or starts one more of them.
pub fn open_tun_queue(namespace: &Namespace, name: &str) -> File {
    open_tun(namespace, name, libc::IFF_MULTI_QUEUE)
}

fn open_tun(namespace: &Namespace, name: &str, flags: i32) -> File {
    let file = namespace.enter(|| File::options().read(true).write(true).open("/dev/net/tun")).unwrap();
    // SAFETY: the struct holds only integers and pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as libc::c_char);
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | flags) as i16;
    // SAFETY: TUNSETIFF takes a pointer to an `ifreq`, which outlives the call.
    assert_eq!(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }, 0);
    namespace.run(&format!("ip link set {name} up"));
    file
}
