//! `[list.NAME]`, and the addresses in it, in its file and in rules.

use std::{collections::HashMap, net::IpAddr, path::Path, sync::Arc};

use ipnet::IpNet;
use serde_json::{Value as Json, json};
use toml::Value as Toml;

use super::{
    description::{CustomKey, Keys},
    files::MAX_LIST_BYTES,
    kinds::{ANY_TEXT, Kind, one_or_list, one_or_more},
    value::Value,
};
use crate::{
    policy::matching::{AddressSet, address_value, value_address},
    problem::{Problem, closest},
};

pub const MAX_LIST_ENTRIES: usize = 1 << 20;

pub type Lists = HashMap<String, Arc<AddressSet>>;

pub const LIST_KEYS: Keys<AddressSet> = Keys(&[&ADDRESSES, &FILE]);

pub const ADDRESSES: CustomKey<AddressSet> = CustomKey {
    name: "addresses",
    help: "Addresses, prefixes or ranges.",
    required: None,
    schema: || json!({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
    // There may be a million, so the difference picks those that come and go.
    show: |_| None,
};

const FILE: CustomKey<AddressSet> = CustomKey {
    name: "file",
    help: "A file of addresses, prefixes or ranges, relative to the policy file.",
    required: None,
    schema: || ANY_TEXT.schema(),
    // What it holds counts among `addresses`.
    show: |_| None,
};

/// `folder` is where a relative `file` is looked for.
pub fn read_list(list: &Value, folder: &Path) -> AddressSet {
    let mut ranges = Vec::new();
    if let Some(table) = LIST_KEYS.open(list, "[list.NAME] with `addresses` or `file`") {
        let addresses = ADDRESSES.value(&table).map(|addresses| addresses.items()).unwrap_or_default();
        ranges.extend(addresses.iter().filter_map(|address| address.parsed(parse_addresses)));
        if let Some(file) = FILE.value(&table) {
            read_list_file(&file, folder, &mut ranges);
        }
        if table.entries.is_empty() {
            list.reject_key("this list has no `addresses` and no `file`", "for an empty list, write addresses = []");
        }
    }
    if ranges.len() > MAX_LIST_ENTRIES {
        list.reject_key(
            format!("this list has more than {MAX_LIST_ENTRIES} entries"),
            "merge them into wider prefixes",
        );
        ranges.clear();
    }
    AddressSet::new(Some(list.key.to_owned()), &ranges)
}

/// Entries stand apart by line ends, blanks, commas or semicolons. A comment starts at `#`, or at
/// a `;` that no address follows, as in the lists that Spamhaus publishes.
fn read_list_file(file: &Value, folder: &Path, ranges: &mut Vec<(IpAddr, IpAddr)>) -> Option<()> {
    let context = file.parsed(|name| file.context.open(&folder.join(name), MAX_LIST_BYTES))?;
    let source = &context.source;
    for line in source.text.split(['\n', '\r']) {
        let line = line.split('#').next().unwrap_or("");
        for (position, part) in line.split(';').enumerate() {
            let entries =
                || part.split(|c: char| c.is_whitespace() || ",\"'".contains(c)).filter(|text| !text.is_empty());
            if position > 0 && entries().next().is_some_and(|entry| parse_addresses(entry).is_err()) {
                break;
            }
            for entry in entries() {
                let start = entry.as_ptr().addr() - source.text.as_ptr().addr();
                match parse_addresses(entry) {
                    Ok(range) => ranges.push(range),
                    Err(problem) => context.report(start..start + entry.len(), problem),
                }
                if ranges.len() > MAX_LIST_ENTRIES {
                    return None;
                }
            }
        }
    }
    Some(())
}

/// The value of `src` or `dst`.
pub fn read_addresses(value: &Value, lists: &Lists) -> Option<Vec<Arc<AddressSet>>> {
    let (mut sets, mut spelled_out) = (Vec::new(), Vec::new());
    value.each(|item| {
        item.parsed(|text| {
            match text.strip_prefix('@') {
                Some(name) => sets.push(lists.get(name).cloned().ok_or_else(|| unknown_list(name, lists))?),
                None if lists.contains_key(text) => {
                    return Err(Problem::new("a list's name starts with @", format!("write \"@{text}\"")));
                }
                None => spelled_out.push(parse_addresses(text)?),
            }
            Ok(())
        })
    })?;
    if !spelled_out.is_empty() {
        sets.push(Arc::new(AddressSet::new(None, &spelled_out)));
    }
    Some(sets)
}

pub fn addresses_schema() -> Json {
    let mut schema = one_or_more(ANY_TEXT.schema());
    schema["description"] = json!("Addresses, prefixes, ranges, or @list.");
    schema
}

pub fn show_addresses(sets: &[Arc<AddressSet>]) -> Toml {
    let mut items = Vec::new();
    for set in sets {
        match &set.list_name {
            Some(name) => items.push(Toml::String(format!("@{name}"))),
            None => items.extend(set.ranges.iter().flat_map(|ranges| ranges.as_slice()).map(show_range)),
        }
    }
    one_or_list(items)
}

/// As an address or a prefix, if it is one.
pub fn show_range(&(first, last): &(u128, u128)) -> Toml {
    let first = value_address(first);
    let last = value_address(last);
    Toml::String(match as_prefix(first, last) {
        _ if first == last => first.to_string(),
        Some(prefix) => prefix.to_string(),
        None => format!("{first}-{last}"),
    })
}

fn unknown_list(name: &str, lists: &Lists) -> Problem {
    let fix = match closest(name, lists.keys().map(String::as_str)) {
        Some(known) => format!("did you mean \"@{known}\"?"),
        None => format!("add a table [list.{name}]"),
    };
    Problem::new(format!("there is no list {name:?}"), fix)
}

/// The first and last address of an address, a prefix, or a range `first-last`.
pub fn parse_addresses(text: &str) -> Result<(IpAddr, IpAddr), Problem> {
    // The standard parser refuses leading zeros, which some programs read as octal.
    let address = |text: &str| text.trim().parse::<IpAddr>().ok();
    let range = if let Some((first, length)) = text.split_once('/') {
        let net =
            address(first).zip(length.trim().parse().ok()).and_then(|(first, length)| IpNet::new(first, length).ok());
        net.map(|net| (net.network(), net.broadcast()))
    } else {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        address(first).zip(address(last)).filter(|(first, last)| first.is_ipv4() == last.is_ipv4() && first <= last)
    };
    // Servers log IPv4 clients as ::ffff:a.b.c.d; on the wire they are IPv4.
    let as_on_the_wire = |(first, last): (IpAddr, IpAddr)| match (first.to_canonical(), last.to_canonical()) {
        both @ (IpAddr::V4(_), IpAddr::V4(_)) => both,
        _ => (first, last),
    };
    range.map(as_on_the_wire).ok_or_else(|| {
        Problem::new(
            format!("{text:?} is not an address or a prefix"),
            "write one such as 192.0.2.1, 192.0.2.0/24, 2001:db8::/32 or 192.0.2.10-192.0.2.20",
        )
    })
}

/// An address or a prefix, but no other range.
pub fn parse_prefix(text: &str) -> Result<IpNet, Problem> {
    let refusal = || {
        Problem::new(
            format!("{text:?} is not an address or a prefix"),
            "write one such as 192.0.2.1, 192.0.2.0/24 or 2001:db8::/32",
        )
    };
    let (first, last) = parse_addresses(text).map_err(|_| refusal())?;
    as_prefix(first, last).ok_or_else(refusal)
}

fn as_prefix(first: IpAddr, last: IpAddr) -> Option<IpNet> {
    let host_bits = (address_value(first) ^ address_value(last)).count_ones() as u8;
    let prefix = IpNet::new(first, IpNet::from(first).max_prefix_len().checked_sub(host_bits)?).ok()?;
    (prefix.network() == first && prefix.broadcast() == last).then_some(prefix)
}
