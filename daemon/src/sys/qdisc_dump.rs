//! The qdiscs of all devices, from one dump. The kernel cannot list those of one device alone.

use std::{cell::OnceCell, collections::HashMap, io, sync::LazyLock};

use super::{
    netlink::Netlink,
    tc::{self, Found, Object, Position},
};

/// It is taken at its first use, if there is one, and does not follow later changes.
#[derive(Default)]
pub struct QdiscDump(OnceCell<HashMap<u32, DeviceQdiscs>>);

impl QdiscDump {
    pub fn of_device(&self, netlink: &Netlink, ifindex: u32) -> io::Result<&DeviceQdiscs> {
        static NONE: LazyLock<DeviceQdiscs> = LazyLock::new(DeviceQdiscs::default);
        let devices = match self.0.get() {
            Some(devices) => devices,
            None => {
                let devices = dump(netlink)?;
                self.0.get_or_init(|| devices)
            }
        };
        Ok(devices.get(&ifindex).unwrap_or(&NONE))
    }
}

fn dump(netlink: &Netlink) -> io::Result<HashMap<u32, DeviceQdiscs>> {
    let mut devices = HashMap::<u32, DeviceQdiscs>::new();
    for qdisc in tc::list(netlink, Object::Qdisc, tc::ALL_DEVICES, 0)? {
        devices.entry(qdisc.position.ifindex).or_default().push(qdisc);
    }
    Ok(devices)
}

#[derive(Default)]
pub struct DeviceQdiscs {
    all: Vec<Found>,
    indexes_by_parent: HashMap<u32, usize>,
}

impl DeviceQdiscs {
    pub(super) fn push(&mut self, qdisc: Found) {
        self.indexes_by_parent.insert(qdisc.position.parent, self.all.len());
        self.all.push(qdisc);
    }

    /// The root comes first.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Found> {
        self.all.iter()
    }

    /// A `position` without a handle finds any qdisc under its parent.
    pub(super) fn at(&self, position: Position) -> Option<&Found> {
        let qdisc = &self.all[*self.indexes_by_parent.get(&position.parent)?];
        if position.handle == 0 || position.handle == qdisc.position.handle { Some(qdisc) } else { None }
    }
}
