//! A rule's rates, and the bursts that follow from them.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use sluis_core::{
    flows::{Key, SET_SLOTS},
    meter::{TOKENS_PER_PACKET, Unit, bucket::MAX_BURST_TOKENS},
    packet::{field::Field, protocol::has_ports},
};

use super::{matching::value_address, names};
use crate::units::{Burst, Rate, scale};

/// Longer than TCP's shortest retransmission timeout, 200 ms: a sender that falls silent for one
/// timeout then finds all the tokens that it missed.
pub const DEFAULT_BURST_NS: u64 = 250_000_000;
const DEFAULT_SHAPING_BURST_NS: u64 = 1_000_000;
const DEFAULT_MAX_DELAY_NS: RangeInclusive<u64> = 100_000_000..=250_000_000;
/// What a nearby BBR sender puts in flight whatever the rate. If a fifth of that is dropped, it
/// takes the shaper for a policer and settles under CIR.
const AGGREGATES_IN_FLIGHT_BITS: u64 = 4 * 8 * 64_000;
pub const LONGEST_MAX_DELAY_NS: u64 = 60_000_000_000;
pub const DEFAULT_MAX_FLOWS: u32 = 65_536;

#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub cir: Rate,
    pub bc: Option<Burst>,
    pub refill: Refill,
    pub marker: Marker,
    pub be: Option<Burst>,
    pub color_aware: bool,
    pub conform: Action,
    pub exceed: Action,
    pub violate: Action,
    pub per: Option<Per>,
    pub overhead_bytes: i16,
    pub max_delay_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refill {
    Continuous,
    Interval,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    TwoColor,
    Rfc2697,
    Rfc2698 { pir: Rate },
    Rfc4115 { eir: Rate },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    Drop,
    Ecn,
    Dscp(u8),
    Mark(u32),
    Shape,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Per {
    /// Sorted, each once.
    pub parts: Vec<KeyPart>,
    pub ipv4_prefix: u8,
    pub ipv6_prefix: u8,
    pub max_flows: Option<u32>,
    pub total: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyPart {
    Src,
    Dst,
    Flow,
    Interface,
    Vlan,
    InnerVlan,
    Mark,
}

/// A limit's bursts in tokens, with the defaults filled in. 0 for a bucket that it does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bursts {
    pub bc: u64,
    pub be: u64,
    pub total: u64,
}

impl Limit {
    /// What `cir` alone means.
    pub fn plain(cir: Rate) -> Self {
        Self {
            cir,
            bc: None,
            refill: Refill::Continuous,
            marker: Marker::TwoColor,
            be: None,
            color_aware: false,
            conform: Action::Pass,
            exceed: Action::Drop,
            violate: Action::Drop,
            per: None,
            overhead_bytes: 0,
            max_delay_ns: None,
        }
    }

    /// The rate that fills Be.
    pub fn be_rate(&self) -> Option<Rate> {
        match self.marker {
            Marker::TwoColor => None,
            Marker::Rfc2697 => Some(self.cir),
            Marker::Rfc2698 { pir: rate } | Marker::Rfc4115 { eir: rate } => Some(rate),
        }
    }

    pub fn total(&self) -> Option<Rate> {
        self.per.as_ref()?.total
    }

    /// What one frame of `frame_bytes` costs.
    pub fn frame_tokens(&self, frame_bytes: u32) -> u64 {
        match self.cir.unit {
            Unit::Bits => 8 * u64::from(frame_bytes.saturating_add_signed(self.overhead_bytes.into()).max(1)),
            Unit::Packets => TOKENS_PER_PACKET,
        }
    }

    /// `full_frame_bytes` is the largest frame that the rule's interfaces carry.
    pub fn bursts(&self, full_frame_bytes: u32) -> Bursts {
        let resolve = |given: Option<Burst>, rate: Rate| {
            let default = || match self.shapes() {
                true => rate.tokens_in(DEFAULT_SHAPING_BURST_NS),
                false => rate.tokens_in(DEFAULT_BURST_NS).max(2 * self.frame_tokens(full_frame_bytes)),
            };
            given.map_or_else(default, |burst| burst.tokens_at(rate)).min(MAX_BURST_TOKENS)
        };
        let bc = resolve(self.bc, self.cir);
        let be = self.be_rate().map_or(0, |rate| resolve(self.be, rate));
        // Where Bc holds no frame, a key bursts from Be.
        let of_key = if bc < self.frame_tokens(full_frame_bytes) { bc.max(be) } else { bc };
        // The total bursts for as long as one key does, within the default, and holds one key's burst.
        let total = |total: Rate| {
            scale(of_key, total.tokens_per_s, self.cir.tokens_per_s).min(total.tokens_in(DEFAULT_BURST_NS)).max(of_key)
        };
        Bursts { bc, be, total: self.total().map_or(0, total) }
    }

    pub fn shapes(&self) -> bool {
        self.exceed == Action::Shape
    }

    /// How long a full frame takes at CIR.
    pub fn frame_ns(&self, full_frame_bytes: u32) -> u64 {
        self.cir.duration_ns(self.frame_tokens(full_frame_bytes))
    }

    /// By default, also long enough for TCP's first flight of ten frames.
    pub fn max_delay_ns(&self, full_frame_bytes: u32) -> u64 {
        let for_aggregates = self.cir.duration_ns(AGGREGATES_IN_FLIGHT_BITS);
        let default = for_aggregates.clamp(*DEFAULT_MAX_DELAY_NS.start(), *DEFAULT_MAX_DELAY_NS.end());
        let for_first_flight = self.frame_ns(full_frame_bytes).saturating_mul(10).min(LONGEST_MAX_DELAY_NS);
        self.max_delay_ns.unwrap_or(default.max(for_first_flight))
    }

    pub fn uses_mark(&self) -> bool {
        [self.conform, self.exceed, self.violate].iter().any(|action| matches!(action, Action::Mark(_)))
            || self.per.as_ref().is_some_and(|per| per.parts.contains(&KeyPart::Mark))
    }
}

impl Per {
    /// The buckets that the rule holds: `max-flows`, rounded up to whole sets.
    pub fn slots(&self) -> u32 {
        self.max_flows.unwrap_or(DEFAULT_MAX_FLOWS).next_multiple_of(SET_SLOTS)
    }

    /// One of the rule's keys, for people.
    pub fn describe_key(&self, key: &Key) -> String {
        let (src, dst) = (value_address(key.src.into()), value_address(key.dst.into()));
        let (protocol, vlan, inner_vlan) = key.unpack();
        let prefix = |address: IpAddr| match (address, self.ipv4_prefix, self.ipv6_prefix) {
            (IpAddr::V4(_), 32, _) | (IpAddr::V6(_), _, 128) => address.to_string(),
            (IpAddr::V4(_), length, _) | (IpAddr::V6(_), _, length) => format!("{address}/{length}"),
        };
        let describe = |part: &KeyPart| match part {
            KeyPart::Src => prefix(src),
            KeyPart::Dst if self.parts.contains(&KeyPart::Src) => format!("> {}", prefix(dst)),
            KeyPart::Dst => prefix(dst),
            KeyPart::Flow => describe_flow(protocol, (src, key.src_port).into(), (dst, key.dst_port).into()),
            KeyPart::Interface => format!("ifindex {}", key.ifindex),
            KeyPart::Vlan => format!("vlan {vlan}"),
            KeyPart::InnerVlan => format!("inner-vlan {inner_vlan}"),
            KeyPart::Mark => format!("mark {}", key.mark),
        };
        self.parts.iter().map(describe).collect::<Vec<_>>().join(" ")
    }
}

pub fn describe_flow(protocol: u8, src: SocketAddr, dst: SocketAddr) -> String {
    let name = names::of_value(Field::Protocol, protocol.into());
    if has_ports(protocol) { format!("{name} {src} > {dst}") } else { format!("{name} {} > {}", src.ip(), dst.ip()) }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Pass => formatter.write_str("pass"),
            Self::Drop => formatter.write_str("drop"),
            Self::Ecn => formatter.write_str("ecn"),
            Self::Shape => formatter.write_str("shape"),
            Self::Dscp(dscp) => write!(formatter, "dscp {}", names::of_value(Field::Dscp, dscp.into())),
            Self::Mark(mark) => write!(formatter, "mark {mark}"),
        }
    }
}

impl fmt::Display for Per {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let parts: Vec<_> = self.parts.iter().map(|&part| names::of(names::KEY_PARTS, part)).collect();
        formatter.write_str(&parts.join(", "))?;
        if self.parts.iter().any(|part| matches!(part, KeyPart::Src | KeyPart::Dst)) {
            write!(formatter, " (IPv4 /{}, IPv6 /{})", self.ipv4_prefix, self.ipv6_prefix)?;
        }
        Ok(())
    }
}
