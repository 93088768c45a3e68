//! Policing: finds a packet's buckets, and gives it a colour.

use crate::{
    error::Result,
    fair,
    flows::{Blocks, FoundSlot, Search},
    maps::{
        Tables,
        context::{Matched, PacketContext, SHARED_SLOT},
        rule::Rule,
    },
    meter::{
        Algorithm, Color, Meter,
        bucket::{Profile, refund},
    },
    verifier::checked,
    word::Word,
};

/// Finds the slot of the packet's key too, so that the meter and the table are looked at once.
#[inline(always)]
pub fn police(tables: &impl Tables, matched: Matched, context: &mut PacketContext) -> Result<Color> {
    let rule = matched.rule;
    // The clock is read in each arm: LLVM would save a `None`'s undefined fields across that call.
    let (meter, found) = if is_keyed(tables, rule) {
        let search = start_search(tables, rule, context)?;
        let meter = meter_now(tables, rule, context);
        (meter, search.finish(&meter)?.inspect(|found| occupy(found, rule, context)))
    } else {
        (meter_now(tables, rule, context), None)
    };
    let state = match (matched.subscriber, found) {
        (Some(subscriber), _) => &subscriber.state,
        (None, Some(found)) => &found.slot.state,
        (None, None) => &checked(tables.rule_state(rule.buckets_id)?).shared,
    };

    let cost = context.cost(rule);
    if fair::refuses(rule, meter.committed, state.of_policer(), context, cost) {
        return Ok(Color::Yellow);
    }
    let is_color_aware = tables.features().has_three_color_rules && rule.is_color_aware;
    let arrival = if is_color_aware { Color::of_dscp(context.packet.dscp()) } else { Color::Green };
    let color = meter.color(state.of_meter(), cost, arrival);

    // The key's own meter goes first, so that a greedy key cannot use up the total of the others.
    let worst = meter.algorithm.worst_color();
    if color != worst && has_total(tables, rule) {
        let (profile, bucket) = total(tables, rule)?;
        if !profile.at(context.now_ns).take(bucket, cost) {
            meter.refund(state.of_meter(), cost, color);
            return Ok(worst);
        }
    }
    Ok(color)
}

/// Undoes [`police`] for a packet that its group has refused.
#[inline(always)]
pub fn refund_refused(tables: &impl Tables, context: &PacketContext) -> Result<()> {
    let rule = tables.rule(context.rule_index)?;
    let cost = context.cost(rule);
    let state = context.limit_state(tables, rule)?;
    meter(tables, rule, context).refund(state.of_meter(), cost, context.decision.color);
    if has_total(tables, rule) {
        refund(total(tables, rule)?.1, cost.charged);
    }
    Ok(())
}

/// Sets the slot of a packet that is to be shaped, or whose key may be banned.
#[inline(always)]
pub fn find_slot(tables: &impl Tables, context: &mut PacketContext) -> Result<()> {
    let rule = tables.rule(context.rule_index)?;
    if is_keyed(tables, rule)
        && context.slot == SHARED_SLOT
        && let Some(found) = start_search(tables, rule, context)?.finish(&meter(tables, rule, context))?
    {
        occupy(&found, rule, context);
    }
    Ok(())
}

/// Whether the rule has `per`.
#[inline(always)]
pub(crate) fn is_keyed(tables: &impl Tables, rule: &Rule) -> bool {
    tables.features().key_words != 0 && rule.keying.slots != 0
}

#[inline(always)]
fn occupy(found: &FoundSlot, rule: &Rule, context: &mut PacketContext) {
    // The slot of a watched key is found twice.
    if context.slot == SHARED_SLOT {
        found.slot.note_offered(context.size, rule.unit);
    }
    context.slot = found.index;
}

#[inline(always)]
fn start_search<'t, T: Tables>(
    tables: &'t T,
    rule: &'t Rule,
    context: &PacketContext,
) -> Result<Search<'t, impl Blocks<'t> + use<'t, T>>> {
    let features = tables.features();
    let key = rule.keying.key(&context.packet, context.ifindex, features.key_words);
    let hash = features.seeds.hash_words(&key, features.key_words);
    Search::start(tables.flow_table(rule)?, hash, key)
}

#[inline(always)]
pub(crate) fn has_total(tables: &impl Tables, rule: &Rule) -> bool {
    tables.features().has_totals && rule.has_total
}

/// The profile and the bucket of the rule's `total`.
#[inline(always)]
pub(crate) fn total<'t>(tables: &'t impl Tables, rule: &Rule) -> Result<(&'t Profile, &'t Word)> {
    let holder = checked(tables.rule(rule.total_holder)?);
    Ok((&holder.profiles.total, &checked(tables.rule_state(holder.buckets_id)?).total))
}

#[inline(always)]
fn meter_now(tables: &impl Tables, rule: &Rule, context: &mut PacketContext) -> Meter {
    context.read_clock(tables);
    meter(tables, rule, context)
}

#[inline(always)]
fn meter(tables: &impl Tables, rule: &Rule, context: &PacketContext) -> Meter {
    rule.profiles.meter(algorithm(tables, rule), context.now_ns)
}

#[inline(always)]
pub(crate) fn algorithm(tables: &impl Tables, rule: &Rule) -> Algorithm {
    if tables.features().has_three_color_rules { rule.algorithm } else { Algorithm::TwoColor }
}
