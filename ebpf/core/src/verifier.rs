//! Keeps LLVM from optimisations that are sound, but that the BPF verifier cannot follow.

use core::hint::black_box;

/// An enum's value as an index. LLVM knows the enum's range and would drop the bounds check.
#[inline(always)]
pub fn index(discriminant: u8) -> usize {
    black_box(usize::from(discriminant))
}

/// For an element of a map. LLVM would add a field's offset to its pointer before checking that for null.
#[inline(always)]
pub fn checked<T>(element: &T) -> &T {
    black_box(element)
}
