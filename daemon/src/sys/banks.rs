//! A table with room for several versions, so that a new one is written where no packet looks.

use std::{
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use anyhow::Result;

/// It ends when every packet that was in a program at its start has left.
#[derive(Clone)]
pub struct GracePeriod(Arc<OnceLock<bool>>);

impl GracePeriod {
    /// `wait_for_packets` runs on a thread of its own, since it takes some 20 ms.
    pub fn start(wait_for_packets: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        let period = Self(Arc::default());
        let end = period.0.clone();
        if thread::Builder::new().spawn(move || end.set(wait_for_packets().is_ok())).is_err() {
            let _ = period.0.set(false);
        }
        period
    }

    pub fn wait(&self) {
        // Only a lack of memory makes it fail. No packet stays in a program for nearly this long.
        if !self.0.wait() {
            thread::sleep(Duration::from_millis(100));
        }
    }
}

/// Which version of one table is where.
pub struct Banks {
    /// Of each bank, in elements.
    capacity: u32,
    in_force: usize,
    /// For each bank, the grace period that began when it went out of force.
    retirements: Vec<Option<GracePeriod>>,
}

impl Banks {
    pub fn new(count: u32, capacity: u32) -> Self {
        // So that the first version goes into bank 0.
        Self { capacity, in_force: count as usize - 1, retirements: vec![None; count as usize] }
    }

    /// The first index of the bank in force.
    pub fn start(&self) -> u32 {
        self.in_force as u32 * self.capacity
    }

    /// The first index of the bank that comes next, once no packet is left in it.
    pub fn next_start(&self) -> u32 {
        let next = (self.in_force + 1) % self.retirements.len();
        self.retirements[next].iter().for_each(GracePeriod::wait);
        next as u32 * self.capacity
    }

    /// The next bank has come into force.
    pub fn advance(&mut self, retirement: Option<GracePeriod>) {
        self.retirements[self.in_force] = retirement;
        self.in_force = (self.in_force + 1) % self.retirements.len();
    }
}
