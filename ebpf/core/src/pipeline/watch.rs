//! The bans and the usage of the keys that the daemon [watches](crate::flows::Watch).

use crate::{
    error::Result,
    maps::{
        Tables,
        context::{AqmVerdict, Decision, PacketContext, SHARED_SLOT},
        rule::RuleKind,
    },
    meter::Color,
};

/// For a packet whose slot has been looked for.
#[inline(always)]
pub fn is_banned(tables: &impl Tables, context: &PacketContext) -> Result<bool> {
    if context.slot == SHARED_SLOT {
        return Ok(false);
    }
    let table = tables.flow_table(tables.rule(context.rule_index)?)?;
    Ok(context.now_ns < table.watch(context.slot)?.ban.ends_ns(table.slot(context.slot)?))
}

/// For a packet whose key has a slot.
#[inline(always)]
pub fn record_usage(tables: &impl Tables, context: &PacketContext) -> Result<()> {
    let rule = tables.rule(context.rule_index)?;
    let watch = tables.flow_table(rule)?.watch(context.slot)?;
    let tokens = context.cost(rule).charged;
    // A count lost in a race only makes a flood look a little smaller.
    watch.offered_tokens.set(watch.offered_tokens.get().wrapping_add_signed(tokens));
    let Decision { color, aqm, .. } = context.decision;
    if aqm != AqmVerdict::Drop && (color == Color::Green || rule.kind == RuleKind::Shape) {
        watch.passed_tokens.add(tokens);
    }
    Ok(())
}
