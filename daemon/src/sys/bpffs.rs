//! A BPF file system of our own for the pins. `/sys/fs/bpf` may not be mounted at all, and removing
//! our own mount leaves nothing behind.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};
use aya::maps::{Array, IterableMap, MapData};
use aya_obj::generated::BPF_F_MMAPABLE;
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::mapped::Mapped;

pub const FORMAT_NAME: &str = "format";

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

/// Pins `bytes` as a map, in one step. No disk is needed for that, and they last as long as the other pins.
pub fn write(pin: &Path, bytes: &[u8]) -> Result<()> {
    let mut words = vec![0u64; 1 + bytes.len().div_ceil(8)];
    words[0] = bytes.len() as u64;
    bytemuck::cast_slice_mut(&mut words[1..])[..bytes.len()].copy_from_slice(bytes);
    let array = Array::<_, u64>::create(words.len() as u32, BPF_F_MMAPABLE)?;
    Mapped::new(array.map())?.as_mut_slice()[..words.len()].copy_from_slice(&words);
    replace(pin, |draft| Ok(array.map().pin(draft)?))
}

/// What [`write`] has pinned there.
pub fn read(pin: &Path) -> Result<Option<Vec<u8>>> {
    if !pin.exists() {
        return Ok(None);
    }
    let words = Mapped::<u64>::new(&MapData::from_pin(pin)?)?;
    Ok(bytemuck::cast_slice(&words[1..]).get(..words[0] as usize).map(<[u8]>::to_vec))
}

/// Puts what `pin_at` pins in the place of what is there, in one step.
pub fn replace(pin: &Path, pin_at: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = pin.with_file_name("draft");
    let _ = fs::remove_file(&draft);
    pin_at(&draft)?;
    Ok(fs::rename(draft, pin)?)
}

/// Of the pins; none if there is no such folder.
pub fn names(path: &Path) -> Vec<String> {
    fs::read_dir(path)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}

pub fn unpin(path: &Path, goes: impl Fn(&str) -> bool) {
    // The kernel's own files in there cannot be removed, and need not be.
    names(path).iter().filter(|name| goes(name)).for_each(|name| drop(fs::remove_file(path.join(name))));
}

/// Releases every pin in it.
pub fn remove(path: &Path) -> Result<()> {
    if is_mounted(path) {
        // A copy of the mount in another mount namespace would keep the pins alive.
        unpin(path, |_| true);
        mount::unmount(path, UnmountFlags::DETACH).with_context(|| format!("cannot unmount {}", path.display()))?;
    }
    if path.exists() {
        fs::remove_dir(path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}
