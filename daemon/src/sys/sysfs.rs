//! What only sysfs tells about an interface.

use std::{io, os::fd::OwnedFd, sync::OnceLock};

use rustix::{
    fs::{AtFlags, Dir, Mode, OFlags, openat, statat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};

use crate::interface::Interface;

/// /sys may show another network namespace. This mount shows ours, is in no folder, and ends with its descriptor.
/// It is made at its first use.
#[derive(Default)]
pub struct Sysfs(OnceLock<Option<OwnedFd>>);

impl Sysfs {
    /// Netlink tells only how many the driver has allocated. Without sysfs, all of those count.
    pub fn transmit_queues_in_use(&self, interface: &Interface) -> u32 {
        if interface.transmit_queues <= 1 {
            return 1;
        }
        self.count_transmit_queues(&interface.name).unwrap_or(interface.transmit_queues)
    }

    /// Much cheaper than counting them.
    pub fn uses_more_transmit_queues_than(&self, interface: &Interface, count: u32) -> bool {
        if count >= interface.transmit_queues {
            return false;
        }
        let Some(root) = self.root() else { return false };
        statat(root, format!("class/net/{}/queues/tx-{count}", interface.name), AtFlags::empty()).is_ok()
    }

    fn count_transmit_queues(&self, name: &str) -> io::Result<u32> {
        let root = self.root().ok_or(io::ErrorKind::Unsupported)?;
        let folder =
            openat(root, format!("class/net/{name}/queues"), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let mut count = 0;
        for entry in Dir::new(folder)? {
            count += u32::from(entry?.file_name().to_bytes().starts_with(b"tx-"));
        }
        // A device that is being removed shows none.
        Ok(count.max(1))
    }

    fn root(&self) -> Option<&OwnedFd> {
        self.0.get_or_init(|| mount().ok()).as_ref()
    }
}

fn mount() -> io::Result<OwnedFd> {
    let context = fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?)
}
