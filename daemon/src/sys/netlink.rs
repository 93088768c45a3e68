//! Blocking netlink requests.
//!
//! Messages stay bytes, and callers pick out the attributes that they need. So one that sluis has no use for,
//! such as an alias that is not UTF-8, can never make a whole reply unreadable.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    sync::LazyLock,
    thread,
    time::Duration,
};

use bytemuck::Pod;
use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_ECHO, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NlasIterator,
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

const HEADER_BYTES: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;
/// How often a dump is tried again after the kernel failed in it, and after it was overtaken by a
/// change. The latter goes on for as long as interfaces come and go, such as when many containers stop.
const RETRIES_AFTER_FAILURE: u32 = 3;
const RETRIES_AFTER_CHANGE: u32 = 1000;
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// The kernel cuts a dump into datagrams as large as the reader's buffer, up to this. For each one it walks
/// its list from the start.
const DUMP_DATAGRAM_BYTES: usize = 32 << 10;

/// Of every request of this process. The kernel repeats it in the notifications that a request causes, and
/// puts 0 in its own.
pub(super) static OWN_SEQUENCE_NUMBER: LazyLock<u32> = LazyLock::new(|| RandomState::new().hash_one(()) as u32 | 1);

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
    /// The kind and the bytes of each.
    pub fn each(self) -> impl Iterator<Item = (u16, Attributes<'a>)> {
        NlasIterator::new(self.0).map_while(Result::ok).filter_map(|attribute| {
            let (kind, value_bytes) = (attribute.kind(), attribute.value_length());
            Some((kind, Attributes(attribute.into_inner().get(4..4 + value_bytes)?)))
        })
    }

    /// The attribute's bytes, which may be attributes in turn.
    pub fn get(self, kind: u16) -> Option<Attributes<'a>> {
        self.each().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    /// A copy in which `amend` has rewritten the attribute `kind`, if it is there.
    pub fn amended(self, kind: u16, amend: impl Fn(Attributes) -> Payload) -> Payload {
        let mut copy = Payload::default();
        for attribute in NlasIterator::new(self.0).map_while(Result::ok) {
            let flags = if attribute.nested_flag() { NLA_F_NESTED } else { 0 };
            let value = Attributes(attribute.value());
            let value = if attribute.kind() == kind { amend(value) } else { Payload(value.0.to_vec()) };
            copy = copy.bytes(attribute.kind() | flags, &value.0);
        }
        copy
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
        self.exchange(kind, flags | NLM_F_ACK, payload)?.map(drop)
    }

    /// Asks for one object.
    pub fn get(&self, kind: u16, payload: &Payload) -> io::Result<Payload> {
        // A qdisc comes as a notification, which the sender gets only as an echo.
        self.exchange(kind, NLM_F_ACK | NLM_F_ECHO, payload)??.pop().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// The whole list, or an error.
    pub fn dump(&self, kind: u16, payload: &Payload) -> io::Result<Vec<Payload>> {
        with_retries(|| self.exchange(kind, NLM_F_DUMP, payload))
    }

    /// The outer error is the socket's.
    fn exchange(&self, kind: u16, flags: u16, payload: &Payload) -> io::Result<Answer> {
        let mut request = [&[0; HEADER_BYTES][..], &payload.0].concat();
        let mut header = NetlinkHeader::default();
        (header.length, header.message_type, header.flags) = (request.len() as u32, kind, flags | NLM_F_REQUEST);
        header.sequence_number = *OWN_SEQUENCE_NUMBER;
        header.emit(&mut request);
        self.0.send(&request, 0)?;
        read_answer(|| self.receive())
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        let length_bytes = self.0.recv(&mut &mut [0; 0][..], libc::MSG_PEEK | libc::MSG_TRUNC)?;
        let mut datagram = Vec::with_capacity(length_bytes.max(DUMP_DATAGRAM_BYTES));
        self.0.recv(&mut datagram, 0)?;
        Ok(datagram)
    }
}

/// What the kernel said, read to its end.
type Answer = io::Result<Vec<Payload>>;

fn with_retries(mut dump: impl FnMut() -> io::Result<Answer>) -> io::Result<Vec<Payload>> {
    let (mut after_failure, mut after_change) = (RETRIES_AFTER_FAILURE, RETRIES_AFTER_CHANGE);
    loop {
        let error = match dump()? {
            Ok(replies) => return Ok(replies),
            Err(error) => error,
        };
        let retries = if error.kind() == io::ErrorKind::Interrupted { &mut after_change } else { &mut after_failure };
        *retries = retries.checked_sub(1).ok_or(error)?;
        thread::sleep(RETRY_PAUSE);
    }
}

fn read_answer(mut receive: impl FnMut() -> io::Result<Vec<u8>>) -> io::Result<Answer> {
    let (mut replies, mut changed_meanwhile) = (Vec::new(), false);
    loop {
        let datagram = receive()?;
        let mut rest = datagram.as_slice();
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            changed_meanwhile |= message.flags() & NLM_F_DUMP_INTR != 0;
            match message.message_type() {
                NLMSG_DONE if changed_meanwhile => {
                    return Ok(Err(io::Error::new(io::ErrorKind::Interrupted, "the kernel's list kept changing")));
                }
                NLMSG_DONE => return Ok(outcome(message.payload(), 0).map(|()| replies)),
                NLMSG_ERROR => return Ok(outcome(message.payload(), HEADER_BYTES).map(|()| replies)),
                _ => replies.push(Payload(message.payload().to_vec())),
            }
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// `payload` is an error code, `echoed_bytes` of the request, and attributes. An error keeps its
/// kind, and takes the kernel's own words where it gave some.
fn outcome(payload: &[u8], echoed_bytes: usize) -> io::Result<()> {
    let error = match payload.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
        0.. => return Ok(()),
        code => io::Error::from_raw_os_error(-code),
    };
    let words = payload.get(4 + echoed_bytes..).and_then(|details| Attributes(details).text(NLMSGERR_ATTR_MSG));
    Err(match words {
        Some(words) => io::Error::new(error.kind(), words),
        None => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, flags: u16, payload: &Payload) -> Vec<u8> {
        let length = (HEADER_BYTES + payload.0.len()) as u32;
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &payload.0].concat()
    }

    fn links(count: u32, flags: u16, ending: &Payload) -> Vec<Vec<u8>> {
        let links = (0..count).map(|index| message(libc::RTM_NEWLINK, flags, &Payload::with_header(&index)));
        links.chain([message(NLMSG_DONE, 0, ending)]).collect()
    }

    /// How many replies the dump gives if the kernel answers its attempts so, and how many attempts it makes.
    fn dump(answer: impl Fn(u32) -> Vec<Vec<u8>>) -> (io::Result<usize>, u32) {
        let mut attempts = 0;
        let replies = with_retries(|| {
            attempts += 1;
            let mut datagrams = answer(attempts).into_iter();
            read_answer(|| Ok(datagrams.next().unwrap()))
        });
        (replies.map(|replies| replies.len()), attempts)
    }

    #[test]
    fn a_dump_that_ends_with_an_error_is_tried_again() {
        let [whole, failed] = [0, -libc::ENOMEM].map(|code| Payload::with_header(&code));
        let (replies, attempts) = dump(|attempt| if attempt < 3 { links(1, 0, &failed) } else { links(5, 0, &whole) });
        assert_eq!((replies.unwrap(), attempts), (5, 3));
    }

    #[test]
    fn a_dump_that_keeps_failing_is_an_error_in_the_kernels_words() {
        let failed = Payload::with_header(&-libc::ENOMEM).text(NLMSGERR_ATTR_MSG, "no room");
        let (replies, attempts) = dump(|_| links(1, 0, &failed));
        let error = replies.unwrap_err();
        assert_eq!((error.kind(), error.to_string().as_str()), (io::ErrorKind::OutOfMemory, "no room"));
        assert_eq!(attempts, 1 + RETRIES_AFTER_FAILURE);
    }

    #[test]
    fn a_dump_that_changes_overtake_is_tried_again_but_not_for_ever() {
        let whole = Payload::with_header(&0);
        let (replies, attempts) = dump(|attempt| links(attempt, if attempt < 9 { NLM_F_DUMP_INTR } else { 0 }, &whole));
        assert_eq!((replies.unwrap(), attempts), (9, 9));
        let (replies, attempts) = dump(|_| links(1, NLM_F_DUMP_INTR, &whole));
        assert_eq!((replies.unwrap_err().kind(), attempts), (io::ErrorKind::Interrupted, 1 + RETRIES_AFTER_CHANGE));
    }
}
