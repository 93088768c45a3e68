//! Finds the first rule that matches a packet, without visiting the rules.
//!
//! Each header field leads, through a [`tree`], to a row: a bit set of the rules that
//! accept that value. The answer is the lowest bit that all the rows share. A row starts with a
//! summary word, one bit for each of its words that is not zero, so the search goes straight to
//! the words that can hold the answer.

use super::tree;
use crate::{
    error::{Error, Result},
    maps::{
        Tables,
        hook::{HookParams, NO_RULE},
        roots::WordTable,
    },
    packet::{Depth, Packet, Value128, field::Field},
    verifier::index,
};

/// Runs `$body` once for each field that a rule names, those first that tend to rule out most. Spelled out,
/// because LLVM keeps a loop as a loop, and the verifier can then no longer tell the fields apart.
macro_rules! for_each_named_field {
    ($features:expr, |$field:ident| $body:expr) => {
        if $features.classifier_steps != 0 {
            for_each_named_field!(@ $features, $field, $body, DstPort Port SrcPort Src Dst Protocol Dscp Vlan InnerVlan Mark Syn);
        }
    };
    (@ $features:expr, $field:ident, $body:expr, $($name:ident)*) => {$(
        if $features.field_heights[Field::$name as usize] != 0 {
            let $field = Field::$name;
            $body;
        }
    )*};
}

/// The offsets of the rows that a packet selects.
#[derive(Default)]
struct Rows {
    hook: u32,
    fields: [u32; Field::ALL.len()],
    /// [`Field::Port`] again, for the source port. Either of the two suffices.
    other_port: u32,
}

/// The index of the rule that takes the packet, or [`NO_RULE`].
///
/// An unreadable field matches every rule that limits, and none that lets pass. If a later rule
/// matches on the readable fields alone, the stricter of the two takes the packet. So hiding a
/// header gains the sender nothing.
#[inline(always)]
pub fn find(tables: &impl Tables, hook: &HookParams, packet: &Packet) -> Result<u32> {
    if hook.catch_all != NO_RULE {
        return Ok(hook.catch_all);
    }
    if tables.features().row_words == 1 && packet.depth == Depth::Complete {
        return classify_in_one_word(tables, hook, packet);
    }
    let rows = select_rows(tables, hook, packet)?;
    let possible = first_common_bit(tables, &rows, None)?;
    if packet.depth == Depth::Complete || possible == NO_RULE {
        return Ok(possible);
    }
    let decidable =
        *tables.roots().classifier.decidable_rows.get(index(packet.depth as u8)).ok_or(Error::MissingWord)?;
    let certain = first_common_bit(tables, &rows, Some(decidable))?;
    let is_stricter = certain != NO_RULE && tables.rule(certain)?.allowance_bps < tables.rule(possible)?.allowance_bps;
    Ok(if is_stricter { certain } else { possible })
}

/// With up to 64 rules no row need be kept, and a packet that no rule wants is let go early.
#[inline(always)]
fn classify_in_one_word(tables: &impl Tables, hook: &HookParams, packet: &Packet) -> Result<u32> {
    let mut rules = if packet.is_ipv6 { hook.first_row_words[1] } else { hook.first_row_words[0] };
    for_each_named_field!(tables.features(), |field| {
        let mut accepting =
            tables.word(WordTable::Classifier, select_row(tables, field, field.value(packet), packet)? + 1)?;
        if field == Field::Port {
            accepting |= tables.word(
                WordTable::Classifier,
                select_row(tables, field, Value128::narrow(packet.src_port), packet)? + 1,
            )?;
        }
        rules &= accepting;
        if rules == 0 {
            return Ok(NO_RULE);
        }
    });
    Ok(if rules == 0 { NO_RULE } else { rules.trailing_zeros() })
}

#[inline(always)]
fn select_rows(tables: &impl Tables, hook: &HookParams, packet: &Packet) -> Result<Rows> {
    let mut rows = Rows { hook: hook.row(packet), ..Rows::default() };
    for_each_named_field!(tables.features(), |field| {
        rows.fields[field as usize] = select_row(tables, field, field.value(packet), packet)?;
        if field == Field::Port {
            rows.other_port = select_row(tables, field, Value128::narrow(packet.src_port), packet)?;
        }
    });
    Ok(rows)
}

#[inline(always)]
fn select_row(tables: &impl Tables, field: Field, value: Value128, packet: &Packet) -> Result<u32> {
    let classifier = &tables.roots().classifier;
    if packet.depth < field.depth() {
        return Ok(classifier.unreadable_rows[field as usize]);
    }
    let root = classifier.roots[field as usize].of(packet.is_ipv6 && matches!(field, Field::Src | Field::Dst));
    Ok(tree::find(tables, WordTable::Classifier, root, tables.features().field_heights[field as usize], value)? as u32)
}

#[inline(always)]
fn first_common_bit(tables: &impl Tables, rows: &Rows, extra_row: Option<u32>) -> Result<u32> {
    let row_words = tables.features().row_words;
    let mut candidates = if row_words == 1 { 1 } else { common_bits(tables, rows, extra_row, 0)? };
    for _ in 0..row_words {
        if candidates == 0 {
            break;
        }
        let word = candidates.trailing_zeros();
        let rules = common_bits(tables, rows, extra_row, 1 + word)?;
        if rules != 0 {
            return Ok(word * 64 + rules.trailing_zeros());
        }
        candidates &= candidates - 1;
    }
    Ok(NO_RULE)
}

#[inline(always)]
fn common_bits(tables: &impl Tables, rows: &Rows, extra_row: Option<u32>, word: u32) -> Result<u64> {
    let mut common = tables.word(WordTable::General, rows.hook + word)?;
    if let Some(row) = extra_row {
        common &= tables.word(WordTable::Classifier, row + word)?;
    }
    for_each_named_field!(tables.features(), |field| {
        let other = if field == Field::Port { tables.word(WordTable::Classifier, rows.other_port + word)? } else { 0 };
        common &= tables.word(WordTable::Classifier, rows.fields[field as usize] + word)? | other;
    });
    Ok(common)
}
