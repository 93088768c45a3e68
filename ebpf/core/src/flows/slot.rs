//! What the data path remembers of one key.

use bytemuck::Zeroable;

use crate::{
    meter::{Buckets, Unit},
    packet::size::Size,
    word::{Word, Words},
};

/// The lowest bit of a slot's `owner`. Clearing it holds the slot.
const MAY_BE_EVICTED: u64 = 1;

/// A hash that stands for a key. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub(super) u64);

impl Fingerprint {
    #[inline(always)]
    pub fn of_hash(hash: u64) -> Self {
        Self(hash | MAY_BE_EVICTED)
    }
}

#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Slot {
    /// The key's fingerprint, but for [`MAY_BE_EVICTED`]; 0 in a slot that was never used.
    owner: Word,
    pub state: LimitState,
    /// Since the key took the slot: bytes, or packets if the rule counts those.
    pub offered: Word,
}

/// A slot's `owner` at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner(u64);

impl Owner {
    pub(super) const NOBODY: Self = Self(0);

    #[inline(always)]
    pub fn is_nobody(self) -> bool {
        self == Self::NOBODY
    }

    #[inline(always)]
    pub fn fingerprint(self) -> Fingerprint {
        Fingerprint::of_hash(self.0)
    }

    #[inline(always)]
    pub fn is_held(self) -> bool {
        !self.is_nobody() && self.0 & MAY_BE_EVICTED == 0
    }
}

impl Slot {
    #[inline(always)]
    pub fn owner(&self) -> Owner {
        Owner(self.owner.get())
    }

    /// Gives the slot to `key` if it is still `seen`'s. Returns whose it was.
    #[inline(always)]
    pub(super) fn claim(&self, seen: Owner, key: Fingerprint) -> Owner {
        Owner(self.owner.compare_and_swap(seen.0, key.0))
    }

    /// Keeps the slot for `key` even while its buckets are full. Fails if another key has taken it.
    pub fn hold(&self, key: Fingerprint) -> bool {
        Fingerprint::of_hash(self.owner.compare_and_swap(key.0, key.0 & !MAY_BE_EVICTED)) == key
    }

    /// For when no reason to [hold](Slot::hold) it is left.
    pub fn release(&self, key: Fingerprint) {
        self.owner.compare_and_swap(key.0 & !MAY_BE_EVICTED, key.0);
    }

    /// This only ranks the keys for display, so a count lost in a race is cheaper than a lock.
    #[inline(always)]
    pub fn note_offered(&self, size: Size, unit: Unit) {
        self.offered.set(self.offered.get() + u64::from(if unit == Unit::Bits { size.bytes } else { size.frames }));
    }

    /// BPF has no prefetch, and reading the clock waits for every load before it. It waits for no store, so this
    /// stores a byte that is 0 anyway until `offered` reaches 2^56.
    #[inline(always)]
    pub(super) fn start_fetching(&self) {
        self.offered.clear_top_byte();
    }
}

/// The state of one limit: a key's, a subscriber's, or a rule's only one. Each kind of limit has its own view
/// of it. All start with the committed bucket, so its level outlives a change of kind.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct LimitState([Word; 2]);

/// Of a two-colour policer.
#[repr(C)]
pub struct PolicerState {
    pub bucket: Word,
    /// When its last [early loss](crate::fair::early_loss) began.
    pub last_loss_ns: Word,
}

#[repr(C)]
pub struct ShaperState {
    pub bucket: Word,
    /// The usage of the flow that the typical byte belongs to, in tokens.
    pub typical_usage: Word,
}

impl LimitState {
    #[inline(always)]
    pub fn committed(&self) -> &Word {
        &self.0[0]
    }

    #[inline(always)]
    pub fn of_meter(&self) -> &Buckets {
        self.view()
    }

    #[inline(always)]
    pub fn of_policer(&self) -> &PolicerState {
        self.view()
    }

    #[inline(always)]
    pub fn of_shaper(&self) -> &ShaperState {
        self.view()
    }
}

/// What the daemon needs of a slot to ban its key, or to hold it to one rate across a cluster.
#[repr(C)]
pub struct Watch {
    pub ban: Ban,
    /// These two count on when another key takes the slot.
    pub offered_tokens: Word,
    /// What the committed bucket was charged.
    pub passed_tokens: Word,
}

#[repr(C)]
pub struct Ban {
    key: Word,
    /// 0 if there is no ban.
    ends_ns: Word,
}

impl Ban {
    /// When the ban of the slot's present key ends, or has ended; 0 if it has none.
    #[inline(always)]
    pub fn ends_ns(&self, slot: &Slot) -> u64 {
        if self.key.get() == slot.owner().fingerprint().0 { self.ends_ns.get() } else { 0 }
    }

    /// It also holds the slot, since a banned key's bucket fills up. It does nothing if another key has taken that.
    pub fn start(&self, slot: &Slot, key: Fingerprint, ends_ns: u64) {
        if slot.hold(key) {
            self.ends_ns.set(ends_ns);
            self.key.set(key.0);
        }
    }

    /// The key starts again with full buckets.
    pub fn lift(&self, slot: &Slot) {
        slot.state.clear();
        self.clear();
        slot.release(slot.owner().fingerprint());
    }
}

// SAFETY: it is `repr(C)`, and its fields are made of words.
unsafe impl Words for Slot {}
// SAFETY: as above.
unsafe impl Words for LimitState {}
// SAFETY: as above.
unsafe impl Words for PolicerState {}
// SAFETY: as above.
unsafe impl Words for ShaperState {}
// SAFETY: as above.
unsafe impl Words for Watch {}
// SAFETY: as above.
unsafe impl Words for Ban {}
