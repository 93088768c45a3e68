//! Rates, sizes and times, as people write them and as sluis prints them.

pub mod parse;
pub mod print;

use sluis_core::meter::{Unit, clock::NS_PER_S};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub unit: Unit,
    pub tokens_per_s: u64,
}

impl Rate {
    pub fn bits(bits_per_s: u64) -> Self {
        Self { unit: Unit::Bits, tokens_per_s: bits_per_s }
    }

    /// The tokens minted in `duration_ns`, rounded down.
    pub fn tokens_in(self, duration_ns: u64) -> u64 {
        scale(self.tokens_per_s, duration_ns, NS_PER_S)
    }

    /// How long `tokens` take to mint, rounded down.
    pub fn duration_ns(self, tokens: u64) -> u64 {
        scale(tokens, NS_PER_S, self.tokens_per_s)
    }
}

/// `value * numerator / denominator`, saturating.
pub fn scale(value: u64, numerator: u64, denominator: u64) -> u64 {
    u64::try_from(u128::from(value) * u128::from(numerator) / u128::from(denominator)).unwrap_or(u64::MAX)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Burst {
    Tokens(Unit, u64),
    /// What the rate mints in this time.
    Time {
        ns: u64,
    },
}

impl Burst {
    pub fn tokens_at(self, rate: Rate) -> u64 {
        match self {
            Self::Tokens(_, tokens) => tokens,
            Self::Time { ns } => rate.tokens_in(ns),
        }
    }
}
