//! Turns a rule, a plan or a group into the form that the data path reads.

use bytemuck::Zeroable;
use sluis_core::{
    fair::early_loss,
    flows::{Columns, Key, Keying},
    hash::mix,
    maps::{
        class::ClassParams,
        rule::{self, ActionKind, Profiles, Rule, RuleKind},
        shaper::Shaping,
    },
    meter::{Algorithm, TOKENS_PER_PACKET, Unit, bucket::Profile, clock::Clock},
};

use super::{Machine, queues::htb_slots};
use crate::{
    interface::STANDARD_FRAME_BYTES,
    policy::{
        Entry,
        hierarchy::Node,
        limit::{Action, KeyPart, Limit, Marker, Per, Refill},
    },
    units::{Rate, scale},
};

/// The queue delay that a shaper holds bulk flows to, unless one frame takes longer.
const TARGET_DELAY_NS: u64 = 5_000_000;
/// A flow's usage of a shaper is measured over this long, or over 32 frames if they take longer.
const USAGE_WINDOW_NS: u64 = 1 << 27;

/// Both its ids are the index of `node`.
pub fn compile(entry: Entry, node: &Node, params: ClassParams, machine: &Machine) -> Rule {
    let position = node.entry as u32;
    let full_frame_bytes = entry.full_frame_bytes(machine.interfaces);
    let blank = Rule {
        counters_id: position,
        buckets_id: position,
        total_holder: position,
        observes: entry.observes(),
        rejects: entry.throttle().rejects,
        class: params,
        clock_epoch: machine.now_ns + u64::from(position) + 1,
        ..Zeroable::zeroed()
    };
    let compiled = match entry.limit() {
        None if entry.denies() => Rule { kind: RuleKind::Deny, exceed: action(Action::Drop), ..blank },
        None => Rule { kind: RuleKind::Allow, conform: action(Action::Pass), ..blank },
        Some(limit) => Rule {
            kind: if limit.shapes() { RuleKind::Shape } else { RuleKind::Police },
            shaping: if limit.shapes() {
                shaping(limit, peak_rate(limit, node), full_frame_bytes)
            } else {
                Shaping::default()
            },
            overhead_bytes: limit.overhead_bytes,
            algorithm: algorithm(limit.marker),
            unit: limit.cir.unit,
            is_color_aware: limit.color_aware,
            has_total: limit.total().is_some(),
            loses_early: is_left_to_us(limit, node) && limit.bursts(full_frame_bytes).bc >= early_loss::MIN_BURST_BITS,
            tapers_bursts: is_left_to_us(limit, node),
            conform: action(limit.conform),
            exceed: action(limit.exceed),
            violate: action(limit.violate),
            allowance_bps: allowance_bps(limit.cir),
            profiles: profiles(limit, node, full_frame_bytes, machine.now_ns),
            keying: limit.per.as_ref().map_or_else(Keying::default, |per| {
                keying(
                    per,
                    if entry.holds_packets() && machine.is_on_htb(entry) {
                        htb_slots(limit, per.slots())
                    } else {
                        per.slots()
                    },
                    entry.watches_keys(),
                )
            }),
            ..blank
        },
    };
    // After a crash, a program that the journal does not know may still charge the buckets that these get.
    let scattered =
        |profile: &Profile| Profile::new(profile.clock.scattered(mix(compiled.clock_epoch)), profile.burst_tokens);
    let compiled = Rule { profiles: Profiles::from_array(compiled.profiles.each().map(scattered)), ..compiled };
    if entry.restricts() { compiled } else { Rule { allowance_bps: u64::MAX, ..compiled } }
}

/// Such a policer may bend its bucket for TCP's sake. One with a stated `bc` is the textbook's.
fn is_left_to_us(limit: &Limit, node: &Node) -> bool {
    let is_plain = Limit { per: None, overhead_bytes: 0, ..limit.clone() } == Limit::plain(limit.cir);
    is_plain && node.parent.is_none() && limit.cir.unit == Unit::Bits
}

fn algorithm(marker: Marker) -> Algorithm {
    match marker {
        Marker::TwoColor => Algorithm::TwoColor,
        Marker::Rfc2697 => Algorithm::Rfc2697,
        Marker::Rfc2698 { .. } => Algorithm::Rfc2698,
        Marker::Rfc4115 { .. } => Algorithm::Rfc4115,
    }
}

fn action(action: Action) -> rule::Action {
    let (kind, value) = match action {
        Action::Pass | Action::Shape => (ActionKind::Pass, 0),
        Action::Drop => (ActionKind::Drop, 0),
        Action::Ecn => (ActionKind::Ecn, 0),
        Action::Dscp(dscp) => (ActionKind::Dscp, dscp.into()),
        Action::Mark(mark) => (ActionKind::Mark, mark),
    };
    rule::Action { kind, value }
}

fn allowance_bps(cir: Rate) -> u64 {
    match cir.unit {
        Unit::Bits => cir.tokens_per_s,
        Unit::Packets => scale(cir.tokens_per_s, 8 * u64::from(STANDARD_FRAME_BYTES), TOKENS_PER_PACKET),
    }
}

fn profiles(limit: &Limit, node: &Node, full_frame_bytes: u32, start_ns: u64) -> Profiles {
    let bursts = limit.bursts(full_frame_bytes);
    let profile = |rate: Option<Rate>, burst_tokens, lot_tokens| {
        let lot_tokens = if limit.refill == Refill::Interval { lot_tokens } else { 0 };
        Profile::new(Clock::new(start_ns, rate.map_or(0, |rate| rate.tokens_per_s), lot_tokens), burst_tokens)
    };
    let alone = Profiles {
        committed: profile(Some(limit.cir), bursts.bc, bursts.bc),
        second: match limit.marker {
            Marker::Rfc2697 => profile(Some(limit.cir), bursts.bc + bursts.be, bursts.bc),
            _ => profile(limit.be_rate(), bursts.be, bursts.be),
        },
        total: profile(limit.total(), bursts.total, bursts.total),
        guarantee: profile(None, 0, 0),
    };
    if node.parent.is_none() && node.height == 0 {
        return alone;
    }
    let (guarantee_bits, ceil_bits) = node.bursts(limit, full_frame_bytes);
    let guarantee = profile(Some(Rate::bits(node.guarantee_bps)), guarantee_bits, 0);
    let ceil = profile(Some(Rate::bits(node.ceil_bps)), ceil_bits, 0);
    match limit.per {
        Some(_) => Profiles { total: ceil, guarantee, ..alone },
        None => Profiles { committed: ceil, guarantee, ..alone },
    }
}

/// The most that one bucket of the rule sends at.
fn peak_rate(limit: &Limit, node: &Node) -> Rate {
    if node.parent.is_some() && limit.per.is_none() { Rate::bits(node.ceil_bps) } else { limit.cir }
}

fn shaping(limit: &Limit, peak: Rate, full_frame_bytes: u32) -> Shaping {
    let frame_ns = peak.duration_ns(limit.frame_tokens(full_frame_bytes));
    let window_ns = USAGE_WINDOW_NS.max(32 * frame_ns).next_power_of_two();
    Shaping {
        max_delay_ns: limit.max_delay_ns(full_frame_bytes),
        target_ns: TARGET_DELAY_NS.max(frame_ns * 3 / 2),
        window_tokens: peak.tokens_in(window_ns),
        window_log2_ns: window_ns.ilog2(),
        first_minor: 0,
    }
}

fn keying(per: &Per, slots: u32, is_watched: bool) -> Keying {
    let has = |part| per.parts.contains(&part);
    let ones_if = |condition: bool| if condition { u128::MAX } else { 0 };
    let mask = |prefix_length: u8| {
        let prefix = !u128::MAX.checked_shr(prefix_length.into()).unwrap_or(0);
        let flow = ones_if(has(KeyPart::Flow));
        let [vlan, inner_vlan] = [KeyPart::Vlan, KeyPart::InnerVlan].map(|part| ones_if(has(part)) as u16);
        Key {
            src: (flow | prefix & ones_if(has(KeyPart::Src))).into(),
            dst: (flow | prefix & ones_if(has(KeyPart::Dst))).into(),
            src_port: flow as u16,
            dst_port: flow as u16,
            protocol_and_vlans: Key::pack(flow as u8, vlan, inner_vlan),
            ifindex: ones_if(has(KeyPart::Interface)) as u32,
            mark: ones_if(has(KeyPart::Mark)) as u32,
        }
    };
    let is_wide = per.parts.iter().any(|part| !matches!(part, KeyPart::Src | KeyPart::Dst));
    Keying {
        masks: [mask(96 + per.ipv4_prefix), mask(per.ipv6_prefix)],
        slots,
        columns: match (is_watched, is_wide) {
            (true, _) => Columns::Watch,
            (false, true) => Columns::WholeKey,
            (false, false) => Columns::Addresses,
        },
    }
}
