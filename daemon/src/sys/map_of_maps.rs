//! An array of maps, and beside it a plain array with the id of each of its maps.
//!
//! The kernel waits for an RCU grace period, some 20 ms, after each change to an array of maps.
//! Linux 6.1 waits after each lookup too, and after each element of a batch. So the daemon finds
//! maps through the plain array, and makes changes on several threads, which then wait together.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    panic, thread,
};

use anyhow::Result;
use aya::maps::{MapData, MapError};
use sluis_core::word::Word;

use super::{bpf, mapped::Mapped};

const MOST_THREADS: usize = 32;

/// An id is written before its map goes in, and cleared after it has come out. So a crash can leave
/// the id of a map that is gone, but no map without an id.
pub struct MapIds(Mapped<Word>);

impl MapIds {
    pub fn new(array: &MapData) -> Result<Self> {
        Ok(Self(Mapped::new(array)?))
    }

    pub fn is_taken(&self, place: u32) -> bool {
        self.0[place as usize].get() != 0
    }

    pub fn open(&self, place: u32) -> Result<Option<MapData>> {
        match MapData::from_id(self.0[place as usize].get() as u32) {
            Err(MapError::SyscallError(error)) if error.io_error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }
}

pub struct MapOfMaps<'a> {
    pub maps: BorrowedFd<'a>,
    pub ids: MapIds,
}

impl MapOfMaps<'_> {
    /// Each map replaces what was at its place.
    pub fn insert(&self, maps: &[(u32, &MapData)]) -> Result<()> {
        for &(place, map) in maps {
            self.ids.0[place as usize].set(map.info()?.id().into());
        }
        let entries: Vec<_> = maps.iter().map(|&(place, map)| (place, map.fd().as_fd())).collect();
        Ok(side_by_side(&entries, |entries| bpf::insert_maps(self.maps, entries))?)
    }

    /// Any of `places` may be empty already.
    pub fn remove(&self, places: &[u32]) -> Result<()> {
        let remove = |&place: &u32| match bpf::remove_map(self.maps, place) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => {
                self.ids.0[place as usize].set(0);
                Ok(())
            }
        };
        Ok(side_by_side(places, |places| places.iter().try_for_each(remove))?)
    }
}

fn side_by_side<T: Sync>(items: &[T], work: impl Fn(&[T]) -> io::Result<()> + Sync) -> io::Result<()> {
    thread::scope(|scope| {
        let parts = items.chunks(items.len().div_ceil(MOST_THREADS).max(1));
        let threads: Vec<_> = parts.map(|part| thread::Builder::new().spawn_scoped(scope, || work(part))).collect();
        threads.into_iter().try_for_each(|thread| thread?.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}
