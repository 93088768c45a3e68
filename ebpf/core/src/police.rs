//! Policing: finds a packet's buckets, and gives it a colour.

use crate::{
    bucket::refund,
    case::{Case, SHARED_SLOT},
    early_loss,
    flows::Cells,
    meter::{Algorithm, Buckets, Color, Meter},
    share,
    tables::{Rule, RuleState, Tables},
};

#[inline(always)]
pub fn police(tables: &impl Tables, case: &Case) -> Option<Color> {
    let (layout, rule) = (tables.layout(), tables.rule(case.rule_index)?);
    let state = tables.rule_state(rule.buckets_id)?;
    let (meter, buckets) = (meter(tables, rule, case), buckets(tables, rule, state, case));
    let cost = case.size.cost(rule.unit, rule.overhead_bytes);
    if rule.loses_early && early_loss::strikes(meter.committed, buckets, case, cost) {
        return Some(Color::Yellow);
    }
    let is_color_aware = layout.has_three_color_rules && rule.is_color_aware;
    let color =
        meter.color(buckets, cost, if is_color_aware { Color::of_dscp(case.packet.dscp()) } else { Color::Green });

    // The key's own meter goes first, so that a greedy key cannot use up the total of the others.
    if color == meter.worst_color() {
        return Some(color);
    }
    let has_total = layout.has_totals && rule.has_total;
    if !has_total || rule.profiles.total.at(case.now_ns).take(&state.total, cost) {
        if !case.has_parent(tables, rule) || share::admit(tables, rule, case)? {
            return Some(color);
        }
        if has_total {
            refund(&state.total, cost.charged);
        }
    }
    meter.refund(buckets, cost, color);
    Some(meter.worst_color())
}

/// The slot of the packet's key in its rule's flow table. `None` if there is no room.
#[inline(always)]
pub fn find_slot(tables: &impl Tables, case: &Case) -> Option<u32> {
    let rule = tables.rule(case.rule_index)?;
    let key = rule.keying.key(&case.packet, case.ifindex);
    let cells = tables.flow_table(rule.buckets_id)?;
    let slot = rule.keying.slot(&cells, &tables.layout().seeds, &key, &meter(tables, rule, case))?;
    // This only ranks the keys for display, so a count lost in a race is cheaper than a lock.
    slot.cell.bytes.set(slot.cell.bytes.get() + u64::from(case.size.bytes));
    Some(slot.index)
}

#[inline(always)]
fn meter(tables: &impl Tables, rule: &Rule, case: &Case) -> Meter {
    let algorithm = if tables.layout().has_three_color_rules { rule.algorithm } else { Algorithm::TwoColor };
    rule.profiles.meter(algorithm, case.now_ns)
}

#[inline(always)]
pub(crate) fn buckets<'t>(tables: &'t impl Tables, rule: &Rule, state: &'t RuleState, case: &Case) -> &'t Buckets {
    if let Some(side) = case.side(tables) {
        return &side.buckets;
    }
    if tables.layout().has_keyed_rules
        && case.slot != SHARED_SLOT
        && let Some(cells) = tables.flow_table(rule.buckets_id)
        && let Some(cell) = cells.cell(case.slot)
    {
        return &cell.buckets;
    }
    &state.shared
}
