//! A seeded hash. The seeds are secret, so nobody outside can choose keys that collide.

use bytemuck::{Pod, Zeroable};

pub const KEY_WORDS: usize = 6;
/// A [`Key`](crate::flows::Key), as the hash takes it.
pub type KeyWords = [u64; KEY_WORDS];
pub const ALL_WORDS: u8 = (1 << KEY_WORDS) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Seeds(pub [[u64; 2]; KEY_WORDS]);

impl Seeds {
    /// A multilinear hash of the key's 32-bit halves: two given keys collide for at most one
    /// choice of seeds in 2^33, and two typical ones for about one in 2^60.
    #[inline(always)]
    pub fn hash(&self, key: &[u64; KEY_WORDS]) -> u64 {
        self.hash_words(key, ALL_WORDS)
    }

    /// The same, of a key whose words outside the bit set `words` are 0.
    #[inline(always)]
    pub fn hash_words(&self, key: &[u64; KEY_WORDS], words: u8) -> u64 {
        let term = |position: usize| {
            let ([high, low], word) = (self.0[position], key[position]);
            if words >> position & 1 == 0 {
                0
            } else {
                (word >> 32).wrapping_mul(high).wrapping_add((word & 0xffff_ffff).wrapping_mul(low))
            }
        };
        mix([term(0), term(1), term(2), term(3), term(4), term(5)].into_iter().fold(0, u64::wrapping_add))
    }
}

/// One to one, so it adds no collision. It makes every bit of the result depend on all of `value`.
#[inline(always)]
pub fn mix(value: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let value = (value ^ value >> 32).wrapping_mul(GOLDEN_RATIO);
    let value = (value ^ value >> 29).wrapping_mul(GOLDEN_RATIO);
    value ^ value >> 32
}

/// Maps `hash` evenly onto `0..count`, without a division.
#[inline(always)]
pub fn reduce(hash: u32, count: u32) -> u32 {
    ((u64::from(hash) * u64::from(count)) >> 32) as u32
}
