//! This process: its privileges, its memory, and its ties to others.

use std::{
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    process::Command,
};

use anyhow::{Result, ensure};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::Mode,
    thread::{CapabilitySet, capabilities},
};

pub fn require_privilege() -> Result<()> {
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    ensure!(
        capabilities(None)?.effective.contains(needed),
        "this needs root (CAP_NET_ADMIN and CAP_SYS_ADMIN), so run it with sudo"
    );
    Ok(())
}

/// A reload needs much memory for a moment, on whichever thread runs it. glibc would keep that much for each thread.
pub fn use_one_heap() {
    // SAFETY: this only sets a parameter of the allocator, under its own lock.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

pub fn release_free_memory() {
    // SAFETY: it touches only memory that is free, under the allocator's own lock.
    unsafe { libc::malloc_trim(0) };
}

pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Nobody else may use the files that it makes from now on.
pub fn keep_files_private() {
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
}

/// Frees the child from our terminal.
pub fn start_in_own_session(command: &mut Command) {
    // SAFETY: `setsid` is safe to call between fork and exec.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

/// Whether the other end has closed both halves of the connection.
pub fn has_hung_up(connection: impl AsFd) -> io::Result<bool> {
    let mut watched = [PollFd::new(&connection, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default()))?;
    Ok(watched[0].revents().contains(PollFlags::HUP))
}
