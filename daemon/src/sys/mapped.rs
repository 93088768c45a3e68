//! A BPF array as plain memory: no system call for each element.

use std::{io, ops::Deref, os::fd::AsFd, ptr, slice};

use aya::maps::MapData;
use bytemuck::Zeroable;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// `T` is either never written by a program, or made of [`Word`](sluis_core::word::Word)s.
pub struct Mapped<T> {
    start: *mut T,
    length: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread, and gives out only `&T`.
unsafe impl<T: Sync> Send for Mapped<T> {}

// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl<T: Zeroable> Mapped<T> {
    pub fn new(map: &MapData) -> io::Result<Self> {
        let info = map.info().map_err(io::Error::other)?;
        // The kernel pads each element to eight bytes.
        if info.value_size().next_multiple_of(8) as usize != size_of::<T>() {
            return Err(io::Error::other(format!(
                "a map has elements of {} bytes, not {}",
                info.value_size(),
                size_of::<T>()
            )));
        }
        let length = info.max_entries() as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let start =
            unsafe { mmap(ptr::null_mut(), length * size_of::<T>(), access, MapFlags::SHARED, map.fd().as_fd(), 0) }?;
        Ok(Self { start: start.cast(), length })
    }

    /// For a map that no program writes.
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and holds `length` elements
        // that are zeros or values that we wrote. Programs change only atomic words.
        unsafe { slice::from_raw_parts(self.start, self.length) }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no reference into it outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.length * size_of::<T>()) };
    }
}
