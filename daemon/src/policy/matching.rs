//! A rule's `match`: which packets it takes.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv6Addr},
    ptr,
    sync::{Arc, LazyLock},
};

use ipnet::{IpSubnets, Ipv4Subnets, Ipv6Subnets};
use sluis_core::packet::field::Field;

use super::{names, ranges::Ranges};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    pub fn version(self) -> u8 {
        [4, 6][self as usize]
    }

    fn all_addresses(self) -> (u128, u128) {
        [(0xffff << 32, (1 << 48) - 1), (0, u128::MAX)][self as usize]
    }
}

/// An address as the data path holds it.
pub fn address_value(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().into(),
        IpAddr::V6(address) => address.into(),
    }
}

pub fn value_address(value: u128) -> IpAddr {
    Ipv6Addr::from(value).to_canonical()
}

/// A named list, or the addresses that a rule spells out.
#[derive(Debug)]
pub struct AddressSet {
    pub list_name: Option<String>,
    /// By [`Family`].
    pub ranges: [Ranges; 2],
    /// Stands for the ranges in a comparison: a thousand rules may name one list of a million.
    digest: u64,
}

impl PartialEq for AddressSet {
    fn eq(&self, other: &Self) -> bool {
        (&self.list_name, self.digest) == (&other.list_name, other.digest)
    }
}

impl AddressSet {
    pub fn new(list_name: Option<String>, ranges: &[(IpAddr, IpAddr)]) -> Self {
        let of_family = |family| {
            let ranges = ranges.iter().filter(|(first, _)| Family::of(*first) == family);
            ranges.map(|&(first, last)| (address_value(first), address_value(last))).collect()
        };
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let ranges = Family::BOTH.map(of_family);
        Self { list_name, digest: HASHER.hash_one(&ranges), ranges }
    }

    fn describe(&self) -> Vec<String> {
        if let Some(name) = &self.list_name {
            return vec![format!("@{name}")];
        }
        let prefixes = |&(first, last): &(u128, u128)| match (value_address(first), value_address(last)) {
            (IpAddr::V4(first), IpAddr::V4(last)) => IpSubnets::from(Ipv4Subnets::new(first, last, 0)),
            _ => Ipv6Subnets::new(first.into(), last.into(), 0).into(),
        };
        let all = self.ranges.iter().flat_map(Ranges::as_slice).flat_map(prefixes);
        all.map(|net| if net.prefix_len() == net.max_prefix_len() { net.addr().to_string() } else { net.to_string() })
            .collect()
    }
}

/// A key that is `None` accepts every packet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Match {
    pub family: Option<Family>,
    pub src: Option<Vec<Arc<AddressSet>>>,
    pub dst: Option<Vec<Arc<AddressSet>>>,
    pub protocol: Option<Ranges>,
    pub src_port: Option<Ranges>,
    pub dst_port: Option<Ranges>,
    pub port: Option<Ranges>,
    pub dscp: Option<Ranges>,
    pub vlan: Option<Ranges>,
    pub inner_vlan: Option<Ranges>,
    pub mark: Option<Ranges>,
    /// 1 for a packet that opens a connection, 0 for any other.
    pub syn: Option<Ranges>,
}

impl Match {
    pub const fn key_name(field: Field) -> &'static str {
        match field {
            Field::Src => "src",
            Field::Dst => "dst",
            Field::Protocol => "protocol",
            Field::SrcPort => "src-port",
            Field::DstPort => "dst-port",
            Field::Port => "port",
            Field::Dscp => "dscp",
            Field::Vlan => "vlan",
            Field::InnerVlan => "inner-vlan",
            Field::Mark => "mark",
            Field::Syn => "syn",
        }
    }

    pub fn addresses(&self, field: Field) -> Option<&[Arc<AddressSet>]> {
        match field {
            Field::Src => self.src.as_deref(),
            Field::Dst => self.dst.as_deref(),
            _ => None,
        }
    }

    pub fn numbers(&self, field: Field) -> Option<&Ranges> {
        match field {
            Field::Src | Field::Dst => None,
            Field::Protocol => self.protocol.as_ref(),
            Field::SrcPort => self.src_port.as_ref(),
            Field::DstPort => self.dst_port.as_ref(),
            Field::Port => self.port.as_ref(),
            Field::Dscp => self.dscp.as_ref(),
            Field::Vlan => self.vlan.as_ref(),
            Field::InnerVlan => self.inner_vlan.as_ref(),
            Field::Mark => self.mark.as_ref(),
            Field::Syn => self.syn.as_ref(),
        }
    }

    pub fn names(&self, field: Field) -> bool {
        self.addresses(field).is_some() || self.numbers(field).is_some()
    }

    /// The sets whose union `field` must lie in; none if the rule does not name it.
    pub fn sets(&self, field: Field, family: Family) -> impl Iterator<Item = &Ranges> {
        let addresses = self.addresses(field).into_iter().flatten();
        addresses.map(move |set| &set.ranges[family as usize]).chain(self.numbers(field))
    }

    /// Whether any packet of `family` can match.
    pub fn accepts_family(&self, family: Family) -> bool {
        let has_addresses = |field| !self.names(field) || self.sets(field, family).any(|set| !set.is_empty());
        self.family.is_none_or(|only| only == family) && has_addresses(Field::Src) && has_addresses(Field::Dst)
    }

    /// Whether it surely accepts every packet that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let covers_numbers = |field| {
            let Some(ours) = self.numbers(field) else { return true };
            let covers = |field| other.numbers(field).is_some_and(|theirs| ours.covers(theirs));
            covers(field) || (field == Field::Port && (covers(Field::SrcPort) || covers(Field::DstPort)))
        };
        let covers_addresses = |field, family: Family| {
            let ours = || self.sets(field, family);
            if !self.names(field) || ours().any(|set| set.contains_range(family.all_addresses())) {
                return true;
            }
            let is_covered = |theirs: &Ranges| ours().any(|set| ptr::eq(set, theirs) || set.covers(theirs));
            other.names(field) && other.sets(field, family).all(is_covered)
        };
        let covers_family = |family| {
            self.accepts_family(family) && covers_addresses(Field::Src, family) && covers_addresses(Field::Dst, family)
        };
        Field::ALL.into_iter().all(covers_numbers)
            && Family::BOTH.into_iter().filter(|&family| other.accepts_family(family)).all(covers_family)
    }

    /// The values that `field` accepts, as a policy would write them.
    pub fn describe(&self, field: Field) -> Option<String> {
        const MAX_SHOWN: usize = 8;
        let number = |&(first, last): &(u128, u128)| {
            if first == last { names::of_value(field, first) } else { format!("{first}-{last}") }
        };
        let mut values: Vec<_> = match self.addresses(field) {
            Some(sets) => sets.iter().flat_map(|set| set.describe()).collect(),
            None => self.numbers(field)?.as_slice().iter().map(number).collect(),
        };
        if values.len() > MAX_SHOWN {
            let rest = values.drain(MAX_SHOWN..).count();
            values.push(format!("and {rest} more"));
        }
        Some(values.join(","))
    }
}

impl fmt::Display for Match {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let version = self.family.map(|family| format!("ip-version {}", family.version()));
        let keys = Field::ALL.map(|field| Some(format!("{} {}", Self::key_name(field), self.describe(field)?)));
        let keys: Vec<_> = [version].into_iter().chain(keys).flatten().collect();
        formatter.write_str(&if keys.is_empty() { "every IP packet".to_owned() } else { keys.join(", ") })
    }
}
