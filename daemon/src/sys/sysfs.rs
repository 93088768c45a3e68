//! What only sysfs tells about an interface.

use std::{io, os::unix::net::UnixDatagram};

use rustix::{
    fs::{Dir, Mode, OFlags, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
    net::netdevice::index_to_name,
};

/// Netlink tells only how many the driver has allocated.
pub fn transmit_queues_in_use(ifindex: u32) -> io::Result<u32> {
    // /sys may show another network namespace. This mount shows ours, is in no folder, and ends with its descriptor.
    let context = fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let sysfs = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;

    let path = format!("class/net/{}/queues", index_to_name(UnixDatagram::unbound()?, ifindex)?);
    let folder = openat(&sysfs, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let mut count = 0;
    for entry in Dir::new(folder)? {
        count += u32::from(entry?.file_name().to_bytes().starts_with(b"tx-"));
    }
    Ok(count)
}
