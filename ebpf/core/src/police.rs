//! Policing: finds a packet's buckets, and gives it a colour.

use crate::{
    bucket::{Profile, refund},
    case::{Case, SHARED_SLOT, Taker},
    early_loss,
    flows::{Cells, Search, Slot},
    meter::{Algorithm, Buckets, Color, Meter},
    tables::{Rule, RuleState, Tables, checked},
    taper,
    word::Word,
};

/// Finds the slot of the packet's key too, so that the meter and the table are looked at once.
#[inline(always)]
pub fn police(tables: &impl Tables, Taker { rule, side }: Taker, case: &mut Case) -> Option<Color> {
    let layout = tables.layout();
    // The clock is read in each arm: LLVM would save a `None`'s undefined fields across that call.
    let (meter, slot) = match start_search(tables, rule, case) {
        Some(search) => {
            let meter = meter_now(tables, rule, case);
            (meter, search.finish(&meter).inspect(|slot| occupy(slot, rule, case)))
        }
        None => (meter_now(tables, rule, case), None),
    };
    let buckets = match (side, slot) {
        (Some(side), _) => &side.buckets,
        (None, Some(slot)) => &slot.cell.buckets,
        (None, None) => &checked(tables.rule_state(rule.buckets_id))?.shared,
    };
    let cost = case.cost(rule);
    if rule.loses_early && early_loss::strikes(meter.committed, buckets, case, cost)
        || rule.tapers_bursts && taper::refuses(meter.committed, &buckets.committed, case, cost)
    {
        return Some(Color::Yellow);
    }
    let is_color_aware = layout.has_three_color_rules && rule.is_color_aware;
    let color =
        meter.color(buckets, cost, if is_color_aware { Color::of_dscp(case.packet.dscp()) } else { Color::Green });

    // The key's own meter goes first, so that a greedy key cannot use up the total of the others.
    if color != meter.algorithm.worst_color()
        && let Some((profile, bucket)) = total(tables, rule)
        && !profile.at(case.now_ns).take(bucket, cost)
    {
        meter.refund(buckets, cost, color);
        return Some(meter.algorithm.worst_color());
    }
    Some(color)
}

/// Undoes [`police`] for a packet of `color` that its group has refused.
#[inline(always)]
pub fn give_back(tables: &impl Tables, case: &Case, color: Color) -> Option<()> {
    let rule = tables.rule(case.rule_index)?;
    let (state, cost) = (tables.rule_state(rule.buckets_id)?, case.cost(rule));
    meter(tables, rule, case).refund(buckets(tables, rule, state, case), cost, color);
    total(tables, rule).map(|(_, bucket)| refund(bucket, cost.charged))
}

/// Sets the slot of a packet that is to be shaped.
#[inline(always)]
pub fn find_slot(tables: &impl Tables, case: &mut Case) -> Option<()> {
    let rule = tables.rule(case.rule_index)?;
    slot_of(tables, rule, case).map(|slot| occupy(&slot, rule, case))
}

#[inline(always)]
fn occupy(slot: &Slot, rule: &Rule, case: &mut Case) {
    slot.cell.note_offered(case.size, rule.unit);
    case.slot = slot.index;
}

/// `None` if the rule has no `per`, or its table no room.
#[inline(always)]
pub(crate) fn slot_of<'t>(tables: &'t impl Tables, rule: &'t Rule, case: &Case) -> Option<Slot<'t>> {
    start_search(tables, rule, case)?.finish(&meter(tables, rule, case))
}

#[inline(always)]
fn start_search<'t, T: Tables>(
    tables: &'t T,
    rule: &'t Rule,
    case: &Case,
) -> Option<Search<'t, impl Cells<'t> + use<'t, T>>> {
    let layout = tables.layout();
    (layout.key_words != 0 && rule.keying.slots != 0).then_some(())?;
    let key = rule.keying.key(&case.packet, case.ifindex, layout.key_words);
    let hash = layout.seeds.hash_words(&key, layout.key_words);
    Search::start(&rule.keying, tables.flow_table(rule.buckets_id)?, hash, key)
}

/// The profile and the bucket of the rule's `total`.
#[inline(always)]
pub(crate) fn total<'t>(tables: &'t impl Tables, rule: &Rule) -> Option<(&'t Profile, &'t Word)> {
    (tables.layout().has_totals && rule.has_total).then_some(())?;
    let holder = checked(tables.rule(rule.total_holder))?;
    Some((&holder.profiles.total, &checked(tables.rule_state(holder.buckets_id))?.total))
}

#[inline(always)]
fn meter_now(tables: &impl Tables, rule: &Rule, case: &mut Case) -> Meter {
    case.read_clock(tables);
    meter(tables, rule, case)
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
