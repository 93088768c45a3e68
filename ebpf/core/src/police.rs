//! Policing: finds a packet's buckets, and gives it a colour.

use crate::{
    bucket::refund,
    case::{Case, SHARED_SLOT},
    early_loss,
    flows::{Cells, Slot},
    meter::{Algorithm, Buckets, Color, Meter},
    tables::{Rule, RuleState, Tables},
};

/// Finds the slot of the packet's key too, so that the meter and the table are looked at once.
#[inline(always)]
pub fn police(tables: &impl Tables, case: &mut Case) -> Option<Color> {
    let (layout, rule) = (tables.layout(), tables.rule(case.rule_index)?);
    let state = tables.rule_state(rule.buckets_id)?;
    let meter = meter(tables, rule, case);
    let buckets = match take_slot(tables, rule, case, &meter) {
        Some(slot) => &slot.cell.buckets,
        None => case.side(tables).map_or(&state.shared, |side| &side.buckets),
    };
    let cost = case.size.cost(rule.unit, rule.overhead_bytes);
    if rule.loses_early && early_loss::strikes(meter.committed, buckets, case, cost) {
        return Some(Color::Yellow);
    }
    let is_color_aware = layout.has_three_color_rules && rule.is_color_aware;
    let color =
        meter.color(buckets, cost, if is_color_aware { Color::of_dscp(case.packet.dscp()) } else { Color::Green });

    // The key's own meter goes first, so that a greedy key cannot use up the total of the others.
    let draws_on_total = layout.has_totals && rule.has_total && color != meter.algorithm.worst_color();
    if draws_on_total && !rule.profiles.total.at(case.now_ns).take(&state.total, cost) {
        meter.refund(buckets, cost, color);
        return Some(meter.algorithm.worst_color());
    }
    Some(color)
}

/// Undoes [`police`] for a packet of `color` that its group has refused.
#[inline(always)]
pub fn give_back(tables: &impl Tables, case: &Case, color: Color) -> Option<()> {
    let rule = tables.rule(case.rule_index)?;
    let (state, cost) = (tables.rule_state(rule.buckets_id)?, case.size.cost(rule.unit, rule.overhead_bytes));
    meter(tables, rule, case).refund(buckets(tables, rule, state, case), cost, color);
    rule.has_total.then(|| refund(&state.total, cost.charged))
}

/// Sets the slot of a packet that is to be shaped.
#[inline(always)]
pub fn find_slot(tables: &impl Tables, case: &mut Case) -> Option<()> {
    let rule = tables.rule(case.rule_index)?;
    take_slot(tables, rule, case, &meter(tables, rule, case)).map(drop)
}

/// `None` if the rule has no `per`, or its table no room.
#[inline(always)]
fn take_slot<'t>(tables: &'t impl Tables, rule: &Rule, case: &mut Case, meter: &Meter) -> Option<Slot<'t>> {
    let layout = tables.layout();
    (layout.key_words != 0 && rule.keying.slots != 0).then_some(())?;
    let key = rule.keying.key(&case.packet, case.ifindex, layout.key_words);
    let tag = layout.seeds.hash_words(&key, layout.key_words);
    let slot = rule.keying.slot(&tables.flow_table(rule.buckets_id)?, tag, &key, meter)?;
    // This only ranks the keys for display, so a count lost in a race is cheaper than a lock.
    slot.cell.bytes.set(slot.cell.bytes.get() + u64::from(case.size.bytes));
    case.slot = slot.index;
    Some(slot)
}

#[inline(always)]
fn meter(tables: &impl Tables, rule: &Rule, case: &Case) -> Meter {
    rule.profiles.meter(algorithm(tables, rule), case.now_ns)
}

#[inline(always)]
pub(crate) fn algorithm(tables: &impl Tables, rule: &Rule) -> Algorithm {
    if tables.layout().has_three_color_rules { rule.algorithm } else { Algorithm::TwoColor }
}

/// Those of a packet whose slot is known.
#[inline(always)]
pub(crate) fn buckets<'t>(tables: &'t impl Tables, rule: &Rule, state: &'t RuleState, case: &Case) -> &'t Buckets {
    if let Some(side) = case.side(tables) {
        return &side.buckets;
    }
    if tables.layout().key_words != 0
        && case.slot != SHARED_SLOT
        && let Some(cells) = tables.flow_table(rule.buckets_id)
        && let Some(cell) = cells.cell(case.slot)
    {
        return &cell.buckets;
    }
    &state.shared
}
