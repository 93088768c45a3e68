//! The only layer that touches the disk: the user's files, small JSON files, and the subscribers' counters in
//! SQLite. Each saved format has types of its own here, so that no change elsewhere alters it.
//!
//! A disk that is full, read-only or damaged is a fault, and never holds a change up. What cannot be
//! written waits among the pins, and what cannot be read is set aside.

pub mod accounts;
pub mod clocks;
mod files;
mod format_1;
pub mod formats;
pub mod journal;
pub mod state_dir;
pub mod user_files;

pub use self::files::{Folder, Saved, UNSAVED_PREFIX, decode, encode};
use self::state_dir::StateDir;
use crate::faults::Faults;

#[derive(Clone)]
pub struct Store {
    pub state_dir: StateDir,
    pub faults: Faults,
}

impl Store {
    pub fn new(state_dir: &StateDir) -> Self {
        Self { state_dir: state_dir.clone(), faults: Faults::default() }
    }
}
