//! Which HTB class a shaped packet waits in.
//!
//! Each key of a rule has its own classes, by its slot in the flow table. There are too many subscribers for
//! that, so one takes an *HTB slot* only while it has packets waiting.

use crate::{
    error::Result,
    hash::{mix, reduce},
    maps::{
        Tables,
        context::{PacketContext, SHARED_SLOT},
    },
    word::Word,
};

const SLOTS_SEARCHED: u32 = 8;
/// HTB may hold a packet somewhat longer than the program thinks.
const GRACE_NS: u64 = 100_000_000;
/// A slot's word holds its account under the time, in units of this, until which it is in use.
const TIME_LOG2_NS: u32 = 24;
const ACCOUNT_BITS: u32 = 24;

/// Each key has a class that holds its rate, and under that a bulk band and a sparse band.
pub const CLASSES_PER_KEY: u32 = 3;

/// The first class is for the rule's total, and the next three for its shared bucket.
#[inline(always)]
pub fn key_minor(first_minor: u32, slot: u32) -> u32 {
    const { assert!(SHARED_SLOT.wrapping_add(1) == 0) };
    first_minor + 1 + CLASSES_PER_KEY * slot.wrapping_add(1)
}

#[inline(always)]
pub fn band_minor(first_minor: u32, slot: u32, is_sparse: bool) -> u32 {
    key_minor(first_minor, slot) + 1 + u32::from(is_sparse)
}

/// The account that last took an HTB slot.
pub fn slot_account(word: &Word) -> Option<u32> {
    (word.get() != 0).then(|| word.get() as u32 % (1 << ACCOUNT_BITS))
}

/// The HTB slot for a subscriber's packet. It is [`SHARED_SLOT`] if the packet need not wait, or no slot is
/// free; the bucket then keeps the rate by what it admits.
#[inline(always)]
pub fn find_slot(tables: &impl Tables, context: &PacketContext) -> Result<u32> {
    let class = tables.subscriber_class(context.subscriber_class)?;
    if class.htb_slots == 0 {
        return Ok(SHARED_SLOT);
    }
    let start = reduce(mix(context.account.into()) as u32, class.htb_slots);
    let in_use_until_ns = context.now_ns + context.decision.delay_ns + GRACE_NS;
    let claim = in_use_until_ns >> TIME_LOG2_NS << ACCOUNT_BITS | u64::from(context.account);
    let word_of = |slot| tables.htb_slot(key_minor(class.first_minor, slot));
    let (mut free_slot, mut free_word) = (SHARED_SLOT, 0);
    for step in 0..SLOTS_SEARCHED {
        let slot = (start + step) % class.htb_slots;
        let word = word_of(slot)?;
        let seen = word.get();
        if seen != 0 && seen & ((1 << ACCOUNT_BITS) - 1) == u64::from(context.account) {
            word.compare_and_swap(seen, seen.max(claim));
            return Ok(slot);
        }
        if seen >> ACCOUNT_BITS <= context.now_ns >> TIME_LOG2_NS {
            (free_slot, free_word) = (slot, seen);
        }
    }
    if context.decision.delay_ns == 0 || free_slot == SHARED_SLOT {
        return Ok(SHARED_SLOT);
    }
    let has_won = word_of(free_slot)?.compare_and_swap(free_word, claim) == free_word;
    Ok(if has_won { free_slot } else { SHARED_SLOT })
}
