//! A 64-bit word that all CPUs share.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytemuck::Zeroable;

#[derive(Debug, Default, Zeroable)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // LLVM's BPF back end has no atomic load or store. An aligned 64-bit access is one anyway.
        if cfg!(sluis_bpf) {
            // SAFETY: the pointer comes from a live reference, and BPF reads the word in one piece.
            unsafe { self.0.as_ptr().read_volatile() }
        } else {
            self.0.load(SeqCst)
        }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        if cfg!(sluis_bpf) {
            // SAFETY: as in `get`; the word has interior mutability.
            unsafe { self.0.as_ptr().write_volatile(value) }
        } else {
            self.0.store(value, SeqCst);
        }
    }

    /// With no read. On the host it does nothing.
    #[inline(always)]
    pub(crate) fn clear_top_byte(&self) {
        if cfg!(sluis_bpf) {
            // SAFETY: the last of the word's eight little-endian bytes, which has interior mutability.
            unsafe { self.0.as_ptr().cast::<u8>().add(7).write_volatile(0) }
        }
    }

    /// Stores `new` if the word still holds `expected`. Returns what it held.
    #[inline(always)]
    pub fn compare_and_swap(&self, expected: u64, new: u64) -> u64 {
        let (Ok(found) | Err(found)) = self.0.compare_exchange(expected, new, SeqCst, SeqCst);
        found
    }

    /// Adds with wrap-around. Returns what the word held.
    #[inline(always)]
    pub fn add(&self, amount: i64) -> u64 {
        self.0.fetch_add(amount as u64, SeqCst)
    }
}

/// A struct that can be laid over any run of words.
///
/// # Safety
///
/// It must be `repr(C)` or an array, and be made of [`Word`]s alone.
pub unsafe trait Words: Sized {
    /// The same memory as another struct.
    #[inline(always)]
    fn view<T: Words>(&self) -> &T {
        const { assert!(size_of::<T>() == size_of::<Self>()) };
        // SAFETY: both types are the same number of words, and a word takes any value through `&`.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }

    fn words(&self) -> &[Word] {
        // SAFETY: the type is exactly this many words.
        unsafe { core::slice::from_raw_parts(core::ptr::from_ref(self).cast(), size_of::<Self>() / size_of::<Word>()) }
    }

    fn copy_from(&self, source: &Self) {
        for (word, source) in self.words().iter().zip(source.words()) {
            word.set(source.get());
        }
    }

    fn clear(&self) {
        self.words().iter().for_each(|word| word.set(0));
    }
}

// SAFETY: it is one word.
unsafe impl Words for Word {}
// SAFETY: an array has no padding.
unsafe impl<T: Words, const N: usize> Words for [T; N] {}
