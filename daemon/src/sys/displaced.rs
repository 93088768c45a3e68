//! Saves the root qdisc that someone configured, with its classes and filters, and puts it back.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fmt, io,
};

use serde::{Deserialize, Serialize};

use super::{
    netlink::{Attributes, Netlink, Payload},
    qdisc_dump::DeviceQdiscs,
    qdiscs::{HTB_VERSION, TCA_HTB_INIT},
    tc::{self, Found, Object, Position},
    tc_tables::{with_rate_tables, with_size_table},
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Displaced(Vec<Item>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Item {
    object: Object,
    position: Position,
    kind: String,
    /// As the kernel reported them, which is how it takes them.
    options: Vec<u8>,
    /// A qdisc's size table, as the kernel reported it.
    #[serde(default)]
    stab: Option<Vec<u8>>,
    /// The chain of a filter.
    #[serde(default)]
    chain: Option<u32>,
}

impl Displaced {
    pub fn read(netlink: &Netlink, ifindex: u32, found: &DeviceQdiscs) -> io::Result<Self> {
        // A qdisc that the kernel made has no handle.
        let is_configured = |qdisc: &&Found| qdisc.position.parent != tc::CLSACT && qdisc.position.handle != 0;
        let qdiscs: Vec<_> = found.iter().filter(is_configured).cloned().collect();
        if qdiscs.is_empty() {
            return Ok(Self::default());
        }
        let classes = tc::list(netlink, Object::Class, ifindex, 0)?;
        let mut filters = Vec::new();
        // The root class of HFSC has the handle of its qdisc.
        let parents: BTreeSet<_> = qdiscs.iter().chain(&classes).map(|parent| parent.position.handle).collect();
        for parent in parents {
            filters.extend(tc::list(netlink, Object::Filter, ifindex, parent)?);
        }
        let filters = without_u32_echoes(netlink, filters)?;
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

    /// Restores all that it can. The error names each part that it cannot.
    pub fn restore(&self, netlink: &Netlink) -> io::Result<()> {
        // The kernel lists children before their parents too, so go round until nothing more fits.
        let mut waiting: Vec<_> = self.0.iter().filter(|item| !item.comes_with_its_qdisc()).collect();
        loop {
            let (count_before, mut failures) = (waiting.len(), Vec::new());
            waiting
                .retain(|item| item.put(netlink).map_err(|error| failures.push(format!("{item}: {error}"))).is_err());
            if failures.is_empty() {
                return Ok(());
            }
            if failures.len() == count_before {
                return Err(io::Error::other(summary(&failures)));
            }
        }
    }
}

fn summary(failures: &[String]) -> String {
    const MOST_NAMED: usize = 5;
    match failures.split_at(failures.len().min(MOST_NAMED)) {
        (named, []) => named.join("; "),
        (named, others) => format!("{}; and {} more", named.join("; "), others.len()),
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
        let stab = found.attributes().get(libc::TCA_STAB).map(|stab| stab.0.to_vec());
        Self { object, position, kind: found.kind.clone(), options, stab, chain: found.chain() }
    }

    /// As the root class of HFSC does, unless someone has given it a curve.
    fn comes_with_its_qdisc(&self) -> bool {
        self.object == Object::Class && self.options.is_empty()
    }

    fn put(&self, netlink: &Netlink) -> io::Result<()> {
        let options = match self.object {
            Object::Filter => with_rate_tables(&self.kind, Attributes(&self.options)),
            Object::Qdisc | Object::Class => Payload(self.options.clone()),
        };
        let mut message = tc::describe(self.position, &self.kind, &options);
        if let Some(stab) = &self.stab {
            message = message.nested(libc::TCA_STAB, &with_size_table(Attributes(stab)));
        }
        if let Some(chain) = self.chain {
            message = message.value(tc::TCA_CHAIN, chain);
        }
        tc::put_described(netlink, self.object, &message)
    }
}

/// With the numbers that `tc` shows.
impl fmt::Display for Item {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { kind, position: Position { handle, parent, .. }, .. } = self;
        match self.object {
            Object::Qdisc => write!(out, "the {kind} qdisc {:x}:", handle >> 16),
            Object::Class => write!(out, "the {kind} class {:x}:{:x}", handle >> 16, handle & 0xffff),
            Object::Filter => {
                let priority = self.position.priority();
                write!(out, "the {kind} filter at priority {priority} of {:x}:{:x}", parent >> 16, parent & 0xffff)
            }
        }
    }
}

/// The kernel lists a u32 filter again under each other chain and class of its qdisc that has one of the same priority.
fn without_u32_echoes(netlink: &Netlink, mut filters: Vec<Found>) -> io::Result<Vec<Found>> {
    let place = |filter: &Found| (filter.position.parent, filter.chain(), filter.position.priority());
    let mut own_tables = BTreeMap::new();
    for filter in filters.iter().filter(|filter| is_in_own_u32_table(filter)) {
        if let Entry::Vacant(entry) = own_tables.entry(place(filter)) {
            entry.insert(tc::resolve_filter_handle(netlink, filter, TC_U32_ROOT)?);
        }
    }
    filters.retain(|filter| {
        let table = filter.position.handle & TC_U32_ROOT;
        let is_elsewhere = || own_tables[&place(filter)] != table && own_tables.values().any(|&other| other == table);
        !(is_in_own_u32_table(filter) && is_elsewhere())
    });
    Ok(filters)
}

/// Each u32 priority gets a table from the kernel, whose number may differ next time.
fn is_in_own_u32_table(filter: &Found) -> bool {
    filter.kind == "u32" && filter.position.handle >= 0x8000_0000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_without_size_tables_and_chains_is_read() {
        let position = r#"{"family": 0, "ifindex": 2, "handle": 65536, "parent": 4294967295, "info": 0}"#;
        let text =
            format!(r#"[{{"object": "Qdisc", "position": {position}, "kind": "pfifo", "options": [77, 0, 0, 0]}}]"#);
        let Displaced(items) = serde_json::from_str(&text).unwrap();
        assert_eq!(
            (items[0].to_string().as_str(), &items[0].stab, items[0].chain),
            ("the pfifo qdisc 1:", &None, None)
        );
    }
}
