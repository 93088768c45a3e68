//! What can go wrong with a packet in the data path. Each kind has its own counter.

use bytemuck::Contiguous;

pub type Result<T> = core::result::Result<T, Error>;

/// A `Missing` one is a failed look-up in a map, which only a bug or a tampered map can cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u32)]
pub enum Error {
    MissingRoots,
    MissingWord,
    MissingHook,
    MissingRule,
    MissingRuleState,
    MissingFlowTable,
    MissingSubscriberClass,
    MissingAccount,
    MissingHtbSlot,
    MissingShaperFlow,
    MissingFragment,
    MissingOwnFlow,
    MissingContext,
    /// The DSCP or the ECN bits could not be written.
    RewriteFailed,
    /// A shaped packet of an ingress could not be sent to its queue, or back from there.
    DetourFailed,
}

impl core::error::Error for Error {}

impl core::fmt::Display for Error {
    fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
        write!(out, "the data path failed: {self:?}")
    }
}

impl Error {
    /// The size of their pinned map, which new ones must not change.
    pub const MAX_COUNT: usize = 64;

    pub fn all() -> impl Iterator<Item = Self> {
        (0..=Self::MAX_VALUE).filter_map(Self::from_integer)
    }

    /// Else the packet passes with no limit, so that a fault of ours never cuts a host off.
    #[inline(always)]
    pub fn drops_packet(self) -> bool {
        match self {
            Self::MissingRoots
            | Self::MissingWord
            | Self::MissingHook
            | Self::MissingRule
            | Self::MissingRuleState
            | Self::MissingFlowTable
            | Self::MissingSubscriberClass
            | Self::MissingAccount
            | Self::MissingHtbSlot
            | Self::MissingShaperFlow
            | Self::MissingFragment
            | Self::MissingOwnFlow
            | Self::MissingContext => false,
            Self::RewriteFailed | Self::DetourFailed => true,
        }
    }
}
