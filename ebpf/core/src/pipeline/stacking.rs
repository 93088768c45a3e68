//! Interfaces on top of each other. A packet that crosses several under one rule is charged once.
//!
//! An interface leaves a packet to its *lower devices*, which all its packets also cross, if the same rule
//! takes the packet there. A macvlan device cannot do that on egress, since what it sends to another
//! never reaches their parent. It charges the packet and stamps it, and the parent lets that pass.

use super::{Stage, Stages};
use crate::{
    error::Result,
    hash::mix,
    maps::{
        context::PacketContext,
        hook::{HookParams, NO_RULE},
        roots::WordTable,
        rule::Rule,
    },
    packet::frame::Frame,
};

/// Whether another hook charges this packet to `rule`, or has done so.
#[inline(always)]
pub fn is_charged_elsewhere(
    tables: &impl Stages,
    frame: &impl Frame,
    hook: &HookParams,
    rule: &Rule,
    context: &mut PacketContext,
) -> Result<bool> {
    let stacking = &hook.stacking;
    let limit = u64::from(rule.counters_id) ^ u64::from(context.account) << 32;
    let stamp = mix(tables.features().seeds.0[0][1] ^ limit) | 1;
    if stacking.stamps {
        frame.set_stamp(stamp);
        return Ok(false);
    }
    if frame.stamp() == stamp {
        return Ok(true);
    }

    let PacketContext { hook_index, rule_index, .. } = *context;
    let is_subscriber = context.is_subscriber(tables);
    let may_leave = match is_subscriber {
        true => stacking.leaves_subscribers,
        false if stacking.rules_row == 0 => false,
        false => {
            tables.word(WordTable::General, stacking.rules_row + 1 + rule_index / 64)? >> (rule_index % 64) & 1 != 0
        }
    };
    if !may_leave {
        return Ok(false);
    }

    // An earlier rule may take it there.
    context.hook_index = stacking.lower_devices;
    tables.call(Stage::Classify, context)?;
    let is_same_there = context.rule_index == if is_subscriber { NO_RULE } else { rule_index };
    context.hook_index = hook_index;
    context.rule_index = rule_index;
    Ok(is_same_there)
}
