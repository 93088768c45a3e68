//! Blocking netlink requests.
//!
//! Messages stay bytes, and callers pick out the attributes that they need. So an attribute from a
//! newer kernel can never make a whole reply unreadable.

use std::io;

use bytemuck::Pod;
use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader, NlasIterator,
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

const HEADER_BYTES: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A message's payload, or the inside of a nested attribute.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Payload(pub Vec<u8>);

impl Payload {
    pub fn with_header(header: &impl Pod) -> Self {
        Self(bytemuck::bytes_of(header).to_vec())
    }

    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let attribute = DefaultNla::new(kind, value.to_vec());
        let start = self.0.len();
        self.0.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.0[start..]);
        self
    }

    pub fn value(self, kind: u16, value: impl Pod) -> Self {
        self.bytes(kind, bytemuck::bytes_of(&value))
    }

    pub fn text(self, kind: u16, text: &str) -> Self {
        self.bytes(kind, &[text.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, inner: &Self) -> Self {
        self.bytes(kind | NLA_F_NESTED, &inner.0)
    }

    /// The fixed header of a reply, and its attributes.
    pub fn split<Header: Pod>(&self) -> Option<(Header, Attributes<'_>)> {
        let (header, attributes) = self.0.split_at_checked(size_of::<Header>())?;
        Some((bytemuck::pod_read_unaligned(header), Attributes(attributes)))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The attribute's bytes, which may be attributes in turn.
    pub fn get(self, kind: u16) -> Option<Attributes<'a>> {
        let attribute = NlasIterator::new(self.0).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
        let value_bytes = attribute.value_length();
        attribute.into_inner().get(4..4 + value_bytes).map(Attributes)
    }

    /// A struct may have grown since; its start is what counts.
    pub fn value<T: Pod>(self, kind: u16) -> Option<T> {
        self.get(kind)?.0.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        Some(String::from_utf8_lossy(self.get(kind)?.0).trim_end_matches('\0').to_owned())
    }
}

pub struct Netlink(Socket);

impl Netlink {
    pub fn connect() -> io::Result<Self> {
        Self::connect_to(NETLINK_ROUTE)
    }

    pub fn connect_to(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        Ok(Self(socket))
    }

    /// Returns once the kernel has carried it out.
    pub fn request(&self, kind: u16, flags: u16, payload: &Payload) -> io::Result<()> {
        self.exchange(kind, flags | NLM_F_ACK, payload).map(drop)
    }

    pub fn dump(&self, kind: u16, payload: &Payload) -> io::Result<Vec<Payload>> {
        loop {
            match self.exchange(kind, NLM_F_DUMP, payload) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }

    fn exchange(&self, kind: u16, flags: u16, payload: &Payload) -> io::Result<Vec<Payload>> {
        let mut request = [&[0; HEADER_BYTES][..], &payload.0].concat();
        let mut header = NetlinkHeader::default();
        (header.length, header.message_type, header.flags) = (request.len() as u32, kind, flags | NLM_F_REQUEST);
        header.emit(&mut request);
        self.0.send(&request, 0)?;

        let (mut replies, mut changed_meanwhile) = (Vec::new(), false);
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                changed_meanwhile |= message.flags() & NLM_F_DUMP_INTR != 0;
                match message.message_type() {
                    NLMSG_DONE if changed_meanwhile => return Err(io::ErrorKind::Interrupted.into()),
                    NLMSG_DONE => return Ok(replies),
                    NLMSG_ERROR => return acknowledgement(message.payload()).map(|()| replies),
                    _ => replies.push(Payload(message.payload().to_vec())),
                }
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// An error keeps its kind, and takes the kernel's own words where it gave some.
fn acknowledgement(payload: &[u8]) -> io::Result<()> {
    let error = match payload.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
        0 => return Ok(()),
        code => io::Error::from_raw_os_error(-code),
    };
    let words = payload.get(4 + HEADER_BYTES..).and_then(|details| Attributes(details).text(NLMSGERR_ATTR_MSG));
    Err(match words {
        Some(words) => io::Error::new(error.kind(), words),
        None => error,
    })
}
