//! The dispatchers: the programs that stay on the hooks, and jump to those of the policy.
//!
//! They are pinned, so the next daemon finds the very same ones, and has no hook to touch.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::Ebpf;
use bytemuck::Zeroable;

use super::{
    bpf,
    programs::{OBJECT, ProgramKind, load_named, loader},
    state_maps::counters_capacity,
};

pub struct Dispatcher {
    program: OwnedFd,
    /// The kernel's number for it.
    pub id: u32,
}

impl AsFd for Dispatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }
}

impl Dispatcher {
    /// The pinned one. The first call for its kind loads and pins it.
    pub fn open(kind: ProgramKind, pins: &Path) -> Result<Self> {
        let name = match kind {
            ProgramKind::TcIngress => "sluis_ingress",
            ProgramKind::TcEgress => "sluis_egress",
            ProgramKind::Xdp => "sluis_xdp",
            ProgramKind::DetourEntry => "sluis_entry",
            ProgramKind::DetourExit => "sluis_exit",
        };
        let pin = pins.join(name);
        if !pin.exists() {
            bpf::pin(load(name, pins)?.as_fd(), &pin).context("cannot pin a program")?;
        }
        let program = bpf::open_pin(&pin)?;
        Ok(Self { id: bpf::program_id(program.as_fd())?, program })
    }
}

/// A new TC program that passes everything.
pub fn idle_program(pins: &Path) -> Result<OwnedFd> {
    load("sluis_idle", pins)
}

fn load(name: &str, pins: &Path) -> Result<OwnedFd> {
    let features = Zeroable::zeroed();
    let mut ebpf: Ebpf = loader(&features, Some(pins), counters_capacity(0, Some(pins))).load(OBJECT)?;
    load_named(&mut ebpf, name)?;
    Ok(ebpf.program(name).context("no such program")?.fd()?.as_fd().try_clone_to_owned()?)
}
