//! Who may spend when a policer's tokens are short. All that the data path knows of TCP's habits with a
//! policer is here. It only ever refuses a packet that would fit, so the bucket's bound always holds.

pub mod early_loss;
pub mod taper;

use crate::{
    flows::PolicerState,
    maps::{context::PacketContext, rule::Rule},
    meter::bucket::{Cost, Supply},
};

/// Whether to refuse this packet before the meter sees it.
#[inline(always)]
pub fn refuses(rule: &Rule, supply: Supply, state: &PolicerState, context: &PacketContext, cost: Cost) -> bool {
    rule.loses_early && early_loss::strikes(supply, state, context, cost)
        || rule.tapers_bursts && taper::refuses(supply, &state.bucket, context, cost)
}
