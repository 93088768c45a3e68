//! A packet's path: parse, classify, meter, act, count.

use crate::{
    bucket::Profile,
    classify::classify,
    clock::Clock,
    early_loss, fragments,
    frame::Frame,
    meter::{Algorithm, Buckets, Color, Meter},
    packet::{Depth, Packet, Wide},
    parse::parse,
    remark,
    size::{Size, Unit},
    tables::{ActionKind, Direction, Rule, RuleKind, RuleState, Tables},
    tree,
};

/// IPv6 neighbour discovery does for IPv6 what ARP does for IPv4, so a rule must not starve it.
/// But anyone can dress data up as it, so only this much goes round each rule: 64 kbit/s.
const NEIGHBOR_DISCOVERY_ALLOWANCE: Profile = Profile::new(Clock::new(0, 64_000, 0), 64_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Drop,
}

/// A packet together with the rule that took it.
struct Case<'a> {
    packet: &'a Packet,
    size: Size,
    ifindex: u32,
    rule: &'a Rule,
    state: &'a RuleState,
}

#[inline(always)]
pub fn decide(tables: &impl Tables, frame: &mut impl Frame, direction: Direction) -> Verdict {
    let mut size = Size::of_single_frame(frame);
    apply_rules(tables, frame, direction, &mut size).unwrap_or_else(|| {
        tables.count_total(|totals| totals.unmatched.count(size));
        Verdict::Pass
    })
}

/// `None` if no rule takes the packet.
#[inline(always)]
fn apply_rules(tables: &impl Tables, frame: &mut impl Frame, direction: Direction, size: &mut Size) -> Option<Verdict> {
    let layout = tables.layout();
    let ifindex = frame.ifindex();
    let link_key = Wide::narrow(direction.link_key(ifindex));
    let link = tables.link(tree::find(tables, layout.link_root, layout.link_height, link_key)?)?;

    let mut packet = parse(frame, link.has_ethernet_header)?;
    fragments::track(tables, &mut packet);
    *size = Size::of(frame, &packet, link.mtu_bytes);
    if packet.depth != Depth::Complete {
        tables.count_total(|totals| totals.unparsable.count(*size));
    }

    let rule = classify(tables, link, &packet)?;
    let case = Case { packet: &packet, size: *size, ifindex, rule, state: tables.rule_state(rule.buckets_id)? };
    if packet.is_neighbor_discovery {
        let allowance = NEIGHBOR_DISCOVERY_ALLOWANCE.at(tables.now_ns());
        if allowance.take(&case.state.neighbor_discovery, size.cost(Unit::Bits, 0)) {
            return None;
        }
    }

    let color = match rule.kind {
        RuleKind::Allow => Color::Green,
        RuleKind::Deny => Color::Yellow,
        RuleKind::Police => police(tables, &case),
    };
    Some(act(tables, frame, &case, color))
}

#[inline(always)]
fn police(tables: &impl Tables, case: &Case) -> Color {
    let (layout, rule) = (tables.layout(), case.rule);
    let now_ns = tables.now_ns();
    let algorithm = if layout.has_three_color_rules { rule.algorithm } else { Algorithm::TwoColor };
    let meter = rule.profiles.meter(algorithm, now_ns);
    let is_color_aware = layout.has_three_color_rules && rule.is_color_aware;
    let arrival = if is_color_aware { Color::of_dscp(case.packet.dscp()) } else { Color::Green };

    let cost = case.size.cost(rule.unit, rule.overhead_bytes);
    let buckets = find_buckets(tables, case, &meter);
    if rule.loses_early && early_loss::strikes(meter.committed, buckets, case.packet, case.size, cost, now_ns) {
        return Color::Yellow;
    }
    let color = meter.color(buckets, cost, arrival);

    // The key's own meter goes first, so that a greedy key cannot use up the total of the others.
    let draws_on_total = layout.has_totals && rule.has_total && color != meter.worst_color();
    if draws_on_total && !rule.profiles.total.at(now_ns).take(&case.state.total, cost) {
        meter.refund(buckets, cost, color);
        return meter.worst_color();
    }
    color
}

#[inline(always)]
fn find_buckets<'t>(tables: &'t impl Tables, case: &Case<'t>, meter: &Meter) -> &'t Buckets {
    let (layout, keying) = (tables.layout(), &case.rule.keying);
    if !layout.has_keyed_rules || keying.slots == 0 {
        return &case.state.shared;
    }
    let key = keying.key(case.packet, case.ifindex);
    if let Some(cells) = tables.flow_table(case.rule.buckets_id)
        && let Some(slot) = keying.slot(&cells, &layout.seeds, &key, meter)
    {
        // This only ranks the keys for display, so a count lost in a race is cheaper than a lock.
        slot.cell.bytes.set(slot.cell.bytes.get() + u64::from(case.size.bytes));
        return &slot.cell.buckets;
    }
    tables.count(case.rule.counters_id, |counters| counters.overflow.count(case.size));
    &case.state.shared
}

/// Carries out the action for `color`. Every packet that a rule takes is counted here.
#[inline(always)]
fn act(tables: &impl Tables, frame: &mut impl Frame, case: &Case, color: Color) -> Verdict {
    let Case { packet, size, rule, .. } = *case;
    let action = match color {
        Color::Green => rule.conform,
        Color::Yellow => rule.exceed,
        Color::Red => rule.violate,
    };
    let passes = match action.kind {
        ActionKind::Pass => true,
        ActionKind::Drop => false,
        ActionKind::Ecn if rule.observes => remark::is_ecn_capable(packet),
        ActionKind::Dscp | ActionKind::Mark if rule.observes => true,
        ActionKind::Ecn => remark::set_congestion_experienced(frame, packet),
        ActionKind::Dscp => remark::set_dscp(frame, packet, action.value as u8),
        ActionKind::Mark => {
            frame.set_mark(action.value);
            true
        }
    };
    tables.count(rule.counters_id, |counters| {
        match color {
            Color::Green => counters.conform.count(size),
            Color::Yellow => counters.exceed.count(size),
            Color::Red => counters.violate.count(size),
        }
        match (passes, rule.observes) {
            (false, false) => counters.dropped.count(size),
            (false, true) => counters.spared.count(size),
            (true, false) if action.kind == ActionKind::Ecn => counters.ecn_marked.count(size),
            (true, _) => {}
        }
    });
    if passes || rule.observes { Verdict::Pass } else { Verdict::Drop }
}
