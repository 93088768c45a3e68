//! A BPF file system of our own for the pins. `/sys/fs/bpf` may not be mounted at all, and removing
//! our own mount leaves nothing behind.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, UnmountFlags};

const FORMAT_NAME: &str = "format";

pub fn is_mounted(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_type == libc::BPF_FS_MAGIC)
}

pub fn mount(path: &Path) -> Result<()> {
    fs::create_dir_all(path)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("sluis", path, "bpf", flags, c"mode=0700")
        .with_context(|| format!("cannot mount a BPF file system on {}", path.display()))
}

/// A BPF file system holds no plain files, so the number is the target of a symbolic link.
pub fn set_format(path: &Path, format: u32) -> io::Result<()> {
    symlink(format.to_string(), path.join(FORMAT_NAME))
}

pub fn format(path: &Path) -> Option<u32> {
    fs::read_link(path.join(FORMAT_NAME)).ok()?.to_str()?.parse().ok()
}

/// Releases every pin in it.
pub fn remove(path: &Path) -> Result<()> {
    if is_mounted(path) {
        // A copy of the mount in another mount namespace would keep the pins alive.
        for entry in fs::read_dir(path)? {
            // The kernel's own files in there cannot be removed, and need not be.
            let _ = fs::remove_file(entry?.path());
        }
        mount::unmount(path, UnmountFlags::DETACH).with_context(|| format!("cannot unmount {}", path.display()))?;
    }
    if path.exists() {
        fs::remove_dir(path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}
