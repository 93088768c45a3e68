//! Saves the root qdisc that someone configured, with its classes and filters, and puts it back.

use std::io;

use serde::{Deserialize, Serialize};

use super::{
    netlink::{Netlink, Payload},
    qdiscs::{HTB_VERSION, TCA_HTB_INIT},
    tc::{self, Found, Object, Position},
};

const TCA_U32_HASH: u16 = 2;
const TCA_U32_FLAGS: u16 = 11;
const TCA_FLOWER_FLAGS: u16 = 22;
const TCA_MATCHALL_FLAGS: u16 = 3;
const TC_U32_ROOT: u32 = 0xfff0_0000;
const U32_NODE_MASK: u32 = 0xfff;
/// `skip_hw` and `skip_sw`. The other flags tell what became of the request.
const OFFLOAD_REQUEST_FLAGS: u32 = 0b11;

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
        let is_filter = |filter: &&Found| {
            !filter.options().0.is_empty()
                && (!is_in_own_u32_table(filter) || filter.position.handle & U32_NODE_MASK != 0)
        };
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
    /// The kernel reports a few values that it does not accept back.
    fn new(object: Object, found: &Found) -> Self {
        let mut options = found.options().0.to_vec();
        let mut amend = |attribute: u16, amended: fn(u32) -> u32| {
            if let Some((inside, value)) = found.options().get(attribute).zip(found.options().value(attribute)) {
                let start = inside.0.as_ptr().addr() - found.options().0.as_ptr().addr();
                options[start..start + 4].copy_from_slice(&amended(value).to_ne_bytes());
            }
        };
        let as_requested = |flags| flags & OFFLOAD_REQUEST_FLAGS;
        match (object, found.kind.as_str()) {
            (Object::Qdisc, "htb") => amend(TCA_HTB_INIT, |_| HTB_VERSION),
            (Object::Filter, "u32") => amend(TCA_U32_FLAGS, as_requested),
            (Object::Filter, "flower") => amend(TCA_FLOWER_FLAGS, as_requested),
            (Object::Filter, "matchall") => amend(TCA_MATCHALL_FLAGS, as_requested),
            _ => {}
        }
        let mut position = found.position;
        if object != Object::Filter {
            position.info = 0;
        } else if is_in_own_u32_table(found) {
            amend(TCA_U32_HASH, |_| TC_U32_ROOT);
            position.handle &= U32_NODE_MASK;
        }
        Self { object, position, kind: found.kind.clone(), options }
    }
}

/// Each u32 priority gets a table from the kernel, whose number may differ next time.
fn is_in_own_u32_table(filter: &Found) -> bool {
    filter.kind == "u32" && filter.position.handle >= 0x8000_0000
}
