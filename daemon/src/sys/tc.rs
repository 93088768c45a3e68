//! Qdiscs, classes and filters over netlink.

use std::io;

use bytemuck::{Pod, Zeroable};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use serde::{Deserialize, Serialize};

use super::netlink::{Attributes, Netlink, Payload};

pub const TCA_CHAIN: u16 = 11;
pub const ROOT: u32 = u32::MAX;
/// For listing qdiscs.
pub const ALL_DEVICES: u32 = 0;
/// The parent of the `clsact` qdisc, and of the older `ingress` qdisc.
pub const CLSACT: u32 = 0xffff_fff1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Object {
    Qdisc,
    Class,
    Filter,
}

impl Object {
    /// The messages to delete and to list it follow this one.
    fn new_message(self) -> u16 {
        match self {
            Self::Qdisc => libc::RTM_NEWQDISC,
            Self::Class => libc::RTM_NEWTCLASS,
            Self::Filter => libc::RTM_NEWTFILTER,
        }
    }
}

/// `struct tcmsg`: where an object sits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Position {
    family: u32,
    pub ifindex: u32,
    pub handle: u32,
    pub parent: u32,
    /// For a filter, its priority and protocol.
    pub info: u32,
}

impl Position {
    pub fn new(ifindex: u32, parent: u32, handle: u32) -> Self {
        Self { ifindex, parent, handle, ..Self::default() }
    }

    /// For a filter that sees every protocol.
    pub fn at_priority(self, priority: u16) -> Self {
        Self { info: u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be()), ..self }
    }

    pub fn priority(self) -> u16 {
        (self.info >> 16) as u16
    }
}

/// An object as the kernel reports it.
#[derive(Clone, Debug)]
pub struct Found {
    pub position: Position,
    pub kind: String,
    message: Payload,
}

impl Found {
    fn read(message: Payload) -> Option<Self> {
        let (position, attributes) = message.split::<Position>()?;
        let kind = attributes.text(libc::TCA_KIND)?;
        Some(Self { position, kind, message })
    }

    pub fn attributes(&self) -> Attributes<'_> {
        self.message.split::<Position>().map(|(_, attributes)| attributes).unwrap_or_default()
    }

    /// Of a filter.
    pub fn chain(&self) -> Option<u32> {
        self.attributes().value(TCA_CHAIN)
    }

    pub fn options(&self) -> Attributes<'_> {
        self.attributes().get(libc::TCA_OPTIONS).unwrap_or_default()
    }
}

/// Filters are listed for one `parent`, and classes for one qdisc, or for all if it is 0. Qdiscs are always
/// those of all devices.
pub fn list(netlink: &Netlink, object: Object, ifindex: u32, parent: u32) -> io::Result<Vec<Found>> {
    log::trace!("netlink dump: {object:?}");
    let replies = netlink.dump(object.new_message() + 2, &Payload::with_header(&Position::new(ifindex, parent, 0)))?;
    Ok(replies.into_iter().filter_map(Found::read).collect())
}

/// The handle that `alias` stands for among the filters with the parent, chain and priority of `filter`.
pub fn resolve_filter_handle(netlink: &Netlink, filter: &Found, alias: u32) -> io::Result<u32> {
    let request = Payload::with_header(&Position { handle: alias, ..filter.position });
    let reply = netlink.get(libc::RTM_GETTFILTER, &request.value(TCA_CHAIN, filter.chain().unwrap_or(0)))?;
    Ok(reply.split::<Position>().ok_or(io::ErrorKind::InvalidData)?.0.handle)
}

/// `None` also if the device has gone. The kernel sends the answer to all who listen for changes of qdiscs, so
/// this is not for polling an idle device.
pub fn qdisc_at(netlink: &Netlink, ifindex: u32, parent: u32) -> io::Result<Option<Found>> {
    match netlink.get(libc::RTM_GETQDISC, &Payload::with_header(&Position::new(ifindex, parent, 0))) {
        Ok(reply) => Ok(Found::read(reply)),
        Err(error) if error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Fails if something is there already.
pub fn add(netlink: &Netlink, object: Object, position: Position, kind: &str, options: &Payload) -> io::Result<()> {
    netlink.request(object.new_message(), NLM_F_CREATE | NLM_F_EXCL, &describe(position, kind, options))
}

/// Adds it, or changes or replaces what is there, in one step.
pub fn put(netlink: &Netlink, object: Object, position: Position, kind: &str, options: &Payload) -> io::Result<()> {
    put_described(netlink, object, &describe(position, kind, options))
}

/// As [`put`], for a message from [`describe`] that may have more attributes.
pub fn put_described(netlink: &Netlink, object: Object, message: &Payload) -> io::Result<()> {
    netlink.request(object.new_message(), NLM_F_CREATE | NLM_F_REPLACE, message)
}

pub fn delete(netlink: &Netlink, object: Object, position: Position) -> io::Result<()> {
    netlink.request(object.new_message() + 1, 0, &Payload::with_header(&position))
}

pub fn describe(position: Position, kind: &str, options: &Payload) -> Payload {
    let message = Payload::with_header(&position).text(libc::TCA_KIND, kind);
    if options.0.is_empty() { message } else { message.bytes(libc::TCA_OPTIONS, &options.0) }
}
