//! Meters: one or two token buckets that give a packet its colour. They know only costs and times.

pub mod bucket;
pub mod clock;

use bytemuck::{NoUninit, Zeroable};

use self::bucket::{Cost, Supply, refund};
use crate::word::{Word, Words};

/// In a packet rate a token is a thousandth of a packet, so that `0.5pps` is exact.
pub const TOKENS_PER_PACKET: u64 = 1000;

/// What a rule's rates count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(u8)]
pub enum Unit {
    Bits = 0,
    Packets,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Color {
    /// Conforms.
    #[default]
    Green,
    /// Exceeds.
    Yellow,
    /// Violates.
    Red,
}

impl Color {
    /// The drop precedence of an Assured Forwarding code point (RFC 2597). Any other is green.
    #[inline(always)]
    pub fn of_dscp(dscp: u8) -> Self {
        match (dscp >> 3, dscp & 0b111) {
            (1..=4, 0b100) => Self::Yellow,
            (1..=4, 0b110) => Self::Red,
            _ => Self::Green,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(u8)]
pub enum Algorithm {
    /// One bucket: green or yellow.
    TwoColor = 0,
    /// Single rate, three colours. The second bucket holds Tc + Te, at CIR, up to Bc + Be: what
    /// overflows the committed bucket then lands in the excess one by itself.
    Rfc2697,
    /// Two rates, three colours. The second bucket is the peak bucket.
    Rfc2698,
    /// Two rates, three colours. The second bucket is the excess bucket.
    Rfc4115,
}

impl Algorithm {
    /// The colour of a packet that finds no tokens.
    #[inline(always)]
    pub fn worst_color(self) -> Color {
        if self == Self::TwoColor { Color::Yellow } else { Color::Red }
    }
}

/// The state of one meter.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Buckets {
    pub committed: Word,
    /// The excess or the peak bucket. [`Algorithm::TwoColor`] never touches it.
    pub second: Word,
}

// SAFETY: it is `repr(C)`, and both fields are words.
unsafe impl Words for Buckets {}

/// A meter's parameters at one instant.
#[derive(Clone, Copy, Debug)]
pub struct Meter {
    pub algorithm: Algorithm,
    pub committed: Supply,
    pub second: Supply,
}

impl Meter {
    /// Colours a packet that arrived as `arrival` (green when colour-blind), and charges for it.
    #[inline(always)]
    pub fn color(&self, buckets: &Buckets, cost: Cost, arrival: Color) -> Color {
        if arrival == Color::Red {
            return Color::Red;
        }
        if self.algorithm == Algorithm::Rfc2698 && !self.second.take(&buckets.second, cost) {
            return Color::Red;
        }
        if arrival == Color::Green && self.committed.take(&buckets.committed, cost) {
            if self.algorithm == Algorithm::Rfc2697 {
                self.second.charge(&buckets.second, cost.charged);
            }
            return Color::Green;
        }
        let needed = match self.algorithm {
            Algorithm::TwoColor | Algorithm::Rfc2698 => return Color::Yellow,
            Algorithm::Rfc2697 => cost.needed + self.committed.level(&buckets.committed),
            Algorithm::Rfc4115 => cost.needed,
        };
        if self.second.take(&buckets.second, Cost { needed, ..cost }) { Color::Yellow } else { Color::Red }
    }

    /// Gives back what [`Meter::color`] charged for a packet that was refused after all.
    #[inline(always)]
    pub fn refund(&self, buckets: &Buckets, cost: Cost, color: Color) {
        if color == Color::Green {
            refund(&buckets.committed, cost.charged);
        }
        let second_was_charged = match self.algorithm {
            Algorithm::TwoColor => false,
            Algorithm::Rfc2697 | Algorithm::Rfc2698 => true,
            Algorithm::Rfc4115 => color == Color::Yellow,
        };
        if second_was_charged {
            refund(&buckets.second, cost.charged);
        }
    }

    /// The tokens that have spilled since the buckets were last used; negative unless all are full.
    #[inline(always)]
    pub fn idle_tokens(&self, buckets: &Buckets) -> i64 {
        if self.algorithm != Algorithm::TwoColor && !self.second.is_full(&buckets.second) {
            return -1;
        }
        self.committed.spilled(&buckets.committed)
    }
}
