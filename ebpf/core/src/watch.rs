//! What the daemon must know of each key to ban it or to hold it to one rate across a cluster.

use crate::{
    case::{Case, Fate, Ruling, SHARED_SLOT},
    flows::{Cell, Cells, Keying},
    meter::Color,
    police::slot_of,
    tables::{RuleKind, Tables},
    word::Word,
};

/// Of a table whose keys are watched. The last is the [`Watch`].
pub const CELLS_PER_SLOT: u32 = 4;

/// It stays with the slot, whichever key has that.
#[derive(Clone, Copy)]
pub struct Watch<'t> {
    pub banned_tag: &'t Word,
    pub ban_ends_ns: &'t Word,
    pub offered_tokens: &'t Word,
    /// What the key's committed bucket was charged.
    pub passed_tokens: &'t Word,
}

impl Watch<'_> {
    #[inline(always)]
    pub fn bans(&self, slot: &Cell, now_ns: u64) -> bool {
        now_ns < self.ban_ends_ns.get() && self.banned_tag.get() == slot.tag.get()
    }
}

impl Keying {
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.cells_per_slot == CELLS_PER_SLOT
    }

    #[inline(always)]
    pub fn watch<'t>(&self, cells: &impl Cells<'t>, slot: u32) -> Option<Watch<'t>> {
        (self.is_watched() && slot != SHARED_SLOT).then_some(())?;
        let [banned_tag, ban_ends_ns, offered_tokens, passed_tokens] = cells.cell(3 * self.slots + slot)?.words();
        Some(Watch { banned_tag, ban_ends_ns, offered_tokens, passed_tokens })
    }
}

/// `None` unless the packet's key is banned.
#[inline(always)]
pub fn find_ban(tables: &impl Tables, case: &Case) -> Option<()> {
    let rule = tables.rule(case.rule_index)?;
    let slot = slot_of(tables, rule, case)?;
    let watch = rule.keying.watch(&tables.flow_table(rule.buckets_id)?, slot.index)?;
    watch.bans(slot.cell, case.now_ns).then(|| slot.cell.note_offered(case.size, rule.unit))
}

#[inline(always)]
pub fn record(tables: &impl Tables, case: &Case, ruling: &Ruling) -> Option<()> {
    let rule = tables.rule(case.rule_index)?;
    let (watch, tokens) =
        (rule.keying.watch(&tables.flow_table(rule.buckets_id)?, case.slot)?, case.cost(rule).charged);
    // A count lost in a race only makes a flood look a little smaller.
    watch.offered_tokens.set(watch.offered_tokens.get().wrapping_add_signed(tokens));
    if ruling.fate != Fate::Drop && (ruling.color == Color::Green || rule.kind == RuleKind::Shape) {
        watch.passed_tokens.add(tokens);
    }
    Some(())
}
