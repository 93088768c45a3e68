//! Where the tables of one generation start.

use bytemuck::{NoUninit, Pod, Zeroable};

use super::hook::HookParams;
use crate::packet::{Depth, field::Field};

/// How many generations can have their [`Roots`] at once.
pub const ROOTS_BANKS: u32 = 4;

/// The arrays of words, which hold [trees](crate::classify::tree) and rows. Each is replaced on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordTable {
    /// What is small enough to be made anew at every change: the hooks' tree and rows, and `own_classes`.
    General,
    Classifier,
    Subscribers,
    Acl,
}

impl WordTable {
    pub const COUNT: usize = 4;
}

/// Each table is an array with room for several versions, its *banks*. This is the first index of those in force.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct BankStarts {
    pub hooks: u32,
    pub rules: u32,
    pub subscriber_classes: u32,
    /// By [`WordTable`].
    pub words: [u32; WordTable::COUNT],
}

/// A packet picks these once, and reaches every other table through them. So it sees all of a change, or none.
#[derive(Clone, Copy, Debug, NoUninit, Zeroable)]
#[repr(C)]
pub struct Roots {
    /// The keys of the first hooks, which need no search; 0 where there is none.
    pub first_hook_keys: [u32; 2],
    pub starts: BankStarts,
    /// Which of the [`ROOTS_BANKS`] this is.
    pub bank: u16,
    pub has_acl: bool,
    pub padding: u8,
    /// From the index of an account to the class that an override has given it, or to 0.
    pub own_classes: Branch,
    /// They lead to a [`leaf`](super::subscriber::leaf).
    pub subscribers: AddressRoots,
    pub first_hook: HookParams,
    pub second_hook: HookParams,
    /// From a [`hook_key`](crate::packet::Direction::hook_key) to the index of its [`HookParams`], or to [`NO_HOOK`].
    pub hook_tree: Branch,
    pub acl: AddressRoots,
    pub classifier: Classifier,
    pub end_padding: [u64; 5],
}

// So that each bank starts on a cache line.
const _: () = assert!(size_of::<Roots>().is_multiple_of(64));

pub const NO_HOOK: u64 = u32::MAX as u64;

/// One summary word covers 64 words of 64 rules.
pub const MAX_RULES: usize = 64 * 64;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Classifier {
    /// By [`Field`]. Only addresses have a tree for each family.
    pub roots: [AddressRoots; Field::ALL.len()],
    /// By [`Field`]: the rules that may match when it is unreadable.
    pub unreadable_rows: [u32; Field::ALL.len()],
    /// By [`Depth`]: the rules that name no field deeper than that.
    pub decidable_rows: [u32; Depth::Complete as usize],
}

/// A leaf with its value, or a reference to a node with all that is needed to index it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Branch(pub u64);

impl Branch {
    pub(crate) const IS_NODE: u64 = 1 << 63;
    pub(crate) const ON_HIGH_HALF: u64 = 1 << 62;
    pub const MAX_SLOTS: u64 = (1 << 24) - 1;

    /// `value` is under 2^63.
    pub fn leaf(value: u64) -> Self {
        Self(value)
    }

    pub fn node(offset: u32, slots: u32, slot_width_log2: u32, on_high_half: bool) -> Self {
        let half = if on_high_half { Self::ON_HIGH_HALF } else { 0 };
        Self(Self::IS_NODE | half | u64::from(slot_width_log2) << 56 | u64::from(slots) << 32 | u64::from(offset))
    }
}

/// One tree for each family, so that an IPv6 packet can never pose as an IPv4 address.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct AddressRoots {
    pub ipv4: Branch,
    pub ipv6: Branch,
}

impl AddressRoots {
    #[inline(always)]
    pub fn of(&self, is_ipv6: bool) -> Branch {
        if is_ipv6 { self.ipv6 } else { self.ipv4 }
    }
}
