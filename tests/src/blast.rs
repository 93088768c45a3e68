//! Small packets from many sources, as fast as one CPU makes them. They end in a black hole in the
//! receiver, on the sender's CPU, so the time to send them is the time of the whole path.

use std::{
    mem,
    os::fd::{AsRawFd, OwnedFd},
    time::Instant,
};

use crate::{frames::Ip, raw::packet_socket, topology::Network};

const BATCH: usize = 64;
pub const FRAME_BYTES: usize = 64;
pub const PORT: u16 = 5095;

#[derive(Clone, Copy, Debug)]
pub struct Sources {
    /// A source is 11.0.0.0 plus its number, or has that number in its /64.
    pub first: u32,
    pub count: u32,
    pub ipv6: bool,
}

/// Yields a frame from each source in turn, in a scattered order.
pub struct Frames {
    sources: Sources,
    template: [u8; FRAME_BYTES],
    pub made: u64,
}

impl Frames {
    pub fn new(sources: Sources) -> Self {
        let [src, dst] = if sources.ipv6 { ["2001:db8::1", "fd00:9::9"] } else { ["0.0.0.0", "10.0.9.9"] };
        Self { sources, template: Ip::udp(src, dst, 999, PORT, FRAME_BYTES).frame().try_into().unwrap(), made: 0 }
    }

    pub fn make(&mut self) -> [u8; FRAME_BYTES] {
        // A prime step reaches every source.
        let number = self.sources.first + (self.made * 2_654_435_761 % u64::from(self.sources.count)) as u32;
        let mut frame = self.template;
        self.made += 1;
        if self.sources.ipv6 {
            frame[26..30].copy_from_slice(&number.to_be_bytes());
            return frame;
        }
        let source = 0x0b00_0000 + number;
        let sum = u32::from(!u16::from_be_bytes([frame[24], frame[25]])) + (source >> 16) + (source & 0xffff);
        let sum = (sum & 0xffff) + (sum >> 16);
        frame[24..26].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
        frame[26..30].copy_from_slice(&source.to_be_bytes());
        frame
    }
}

pub struct Blaster {
    socket: OwnedFd,
    pub frames: Frames,
}

impl Blaster {
    pub fn new(network: &Network, sources: Sources) -> Self {
        for black_hole in ["10.0.9.9", "fd00:9::9"] {
            network.receiver.namespace.run(&format!("ip route replace blackhole {black_hole}"));
        }
        Self { socket: packet_socket(&network.sender), frames: Frames::new(sources) }
    }

    /// Sends about `count` frames, and returns the time for each.
    pub fn send_ns(&mut self, count: usize) -> f64 {
        let (start, batches) = (Instant::now(), count.div_ceil(BATCH));
        let mut frames = [[0; FRAME_BYTES]; BATCH];
        let first = frames.as_mut_ptr();
        let mut vectors: [_; BATCH] = std::array::from_fn(|position| libc::iovec {
            iov_base: first.wrapping_add(position).cast(),
            iov_len: FRAME_BYTES,
        });
        let mut messages = vectors.each_mut().map(|vector| {
            // SAFETY: the struct holds only integers and pointers, for which zero is valid.
            let mut message: libc::mmsghdr = unsafe { mem::zeroed() };
            (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (vector, 1);
            message
        });
        for _ in 0..batches {
            // SAFETY: `first` points to BATCH frames, which each message reaches through its vector; all outlive the call.
            let sent = unsafe {
                (0..BATCH).for_each(|position| first.add(position).write(self.frames.make()));
                libc::sendmmsg(self.socket.as_raw_fd(), messages.as_mut_ptr(), BATCH as u32, 0)
            };
            assert_eq!(sent, BATCH as i32, "cannot send: {}", std::io::Error::last_os_error());
        }
        start.elapsed().as_nanos() as f64 / (batches * BATCH) as f64
    }
}
