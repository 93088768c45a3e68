//! Finds a packet's subscriber by its address.

use super::tree;
use crate::{
    error::Result,
    maps::{Tables, context::PacketContext, roots::WordTable},
    packet::Value128,
};

/// Enough for any set of accounts: each node tells at least ten apart, and an index has 21 bits.
pub const OWN_CLASSES_HEIGHT: u32 = 7;

/// Fills in the subscriber and its plan, and tells whether the packet has one.
#[inline(always)]
pub fn find(tables: &impl Tables, context: &mut PacketContext) -> Result<bool> {
    let roots = tables.roots();
    let root = roots.subscribers.of(context.packet.is_ipv6);
    let height = tables.features().subscriber_height;
    let leaf = tree::find(tables, WordTable::Subscribers, root, height, context.remote_address())?;
    if leaf == 0 {
        return Ok(false);
    }
    context.account = leaf as u32;
    let account = Value128::narrow(context.account);
    let own_pair = tree::find(tables, WordTable::General, roots.own_classes, OWN_CLASSES_HEIGHT, account)?;
    let class_pair = if own_pair == 0 { leaf >> 32 } else { own_pair };
    context.subscriber_class = 2 * class_pair as u32 + context.direction as u32;
    context.rule_index = tables.subscriber_class(context.subscriber_class)?.rule_index;
    Ok(true)
}
