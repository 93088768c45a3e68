//! Saves the root qdisc that someone configured, with its classes and filters, and puts it back.

use std::io;

use serde::{Deserialize, Serialize};

use super::{
    netlink::{Netlink, Payload},
    qdiscs::{HTB_VERSION, TCA_HTB_INIT},
    tc::{self, Found, Object, Position},
};

/// Empty for a device that has only the kernel's default qdiscs: those come back by themselves.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Displaced(Vec<Item>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Item {
    object: Object,
    position: Position,
    kind: String,
    /// As the kernel reported them, which is how it takes them.
    options: Vec<u8>,
}

impl Displaced {
    pub fn read(netlink: &Netlink, ifindex: u32) -> io::Result<Self> {
        let mut qdiscs = tc::list(netlink, Object::Qdisc, ifindex, 0)?;
        // A qdisc that the kernel made has no handle.
        qdiscs.retain(|qdisc| qdisc.position.parent != tc::CLSACT && qdisc.position.handle != 0);
        if qdiscs.is_empty() {
            return Ok(Self::default());
        }
        let classes = tc::list(netlink, Object::Class, ifindex, 0)?;
        let mut filters = Vec::new();
        for parent in qdiscs.iter().chain(&classes) {
            filters.extend(tc::list(netlink, Object::Filter, ifindex, parent.position.handle)?);
        }
        // Other classes come with their qdisc, and so do the tables of a filter.
        let is_added = |class: &&Found| ["htb", "hfsc", "drr", "qfq"].contains(&class.kind.as_str());
        let is_filter = |filter: &&Found| !filter.options().0.is_empty() && filter.position.handle != 0x8000_0000;
        let items = (qdiscs.iter().map(|qdisc| Item::new(Object::Qdisc, qdisc)))
            .chain(classes.iter().filter(is_added).map(|class| Item::new(Object::Class, class)))
            .chain(filters.iter().filter(is_filter).map(|filter| Item::new(Object::Filter, filter)));
        Ok(Self(items.collect()))
    }

    /// The kind of the topmost qdisc; `None` if nobody configured one.
    pub fn kind(&self) -> Option<&str> {
        self.0.first().map(|item| item.kind.as_str())
    }

    /// Restores all that it can, and reports the first part that it cannot.
    pub fn restore(&self, netlink: &Netlink) -> io::Result<()> {
        // The kernel lists children before their parents too, so go round until nothing more fits.
        let mut waiting: Vec<_> = self.0.iter().collect();
        loop {
            let (count_before, mut first_error) = (waiting.len(), None);
            waiting.retain(|item| {
                let outcome = tc::put(netlink, item.object, item.position, &item.kind, &Payload(item.options.clone()));
                outcome
                    .map_err(|error| _ = first_error.get_or_insert(io::Error::other(format!("{}: {error}", item.kind))))
                    .is_err()
            });
            if waiting.len() == count_before {
                return first_error.map_or(Ok(()), Err);
            }
        }
    }
}

impl Item {
    fn new(object: Object, found: &Found) -> Self {
        let mut options = found.options().0.to_vec();
        // HTB reports a version number that it does not accept.
        if object == Object::Qdisc
            && found.kind == "htb"
            && let Some(settings) = found.options().get(TCA_HTB_INIT)
        {
            let start = settings.0.as_ptr().addr() - found.options().0.as_ptr().addr();
            options[start..start + 4].copy_from_slice(&HTB_VERSION.to_ne_bytes());
        }
        let Position { ifindex, parent, handle, .. } = found.position;
        let position = if object == Object::Filter { found.position } else { Position::new(ifindex, parent, handle) };
        Self { object, position, kind: found.kind.clone(), options }
    }
}
