//! Puts programs on an interface's hooks, swaps them, and takes them off.

use std::{
    fmt, fs, io,
    os::fd::{AsRawFd, BorrowedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::{SchedClassifier, TcAttachType};
use aya_obj::generated::{BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type};
use serde::{Deserialize, Serialize};
use sluis_core::tables::Direction;

use super::{
    bpf::Link,
    datapath::ProgramKind,
    netlink::{Netlink, Payload},
    tc::{self, Object, Position},
};

/// Filters run in rising order of priority, and the newest of one priority runs first.
const FIRST_PRIORITY: u16 = 1;
const FILTER_NAME: &str = "sluis";
const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HookKind {
    Tcx,
    Clsact,
    Xdp,
    XdpGeneric,
}

impl HookKind {
    /// TCX came with Linux 6.6.
    pub fn for_tc() -> Self {
        if SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok() { Self::Tcx } else { Self::Clsact }
    }

    pub fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp | Self::XdpGeneric)
    }
}

impl fmt::Display for HookKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Hook {
    pub ifindex: u32,
    pub direction: Direction,
    pub kind: HookKind,
}

impl Hook {
    pub fn idle_program(self) -> ProgramKind {
        if self.kind.is_xdp() { ProgramKind::IdleXdp } else { ProgramKind::IdleTc }
    }
}

/// The hooks of one instance of sluis.
pub struct Hooks<'a> {
    pub netlink: &'a Netlink,
    pub pins: &'a Path,
    /// Tells our clsact filters from those of another instance.
    pub filter_handle: u32,
}

impl Hooks<'_> {
    pub fn is_attached(&self, hook: Hook) -> bool {
        match hook.kind {
            HookKind::Clsact => self.filter_position(hook).is_ok_and(|(_, is_there)| is_there),
            _ => Link::from_pin(&self.pin(hook)).and_then(|link| link.is_attached()).unwrap_or(false),
        }
    }

    /// Ahead of every other program on the hook. A clsact hook needs [`add_clsact`] first.
    pub fn attach(&self, hook: Hook, program: BorrowedFd) -> Result<()> {
        let (attach_type, flags) = match (hook.kind, hook.direction) {
            (HookKind::Clsact, _) => return self.put_filter(hook, program, None),
            (HookKind::Tcx, Direction::Ingress) => (bpf_attach_type::BPF_TCX_INGRESS, BPF_F_BEFORE),
            (HookKind::Tcx, Direction::Egress) => (bpf_attach_type::BPF_TCX_EGRESS, BPF_F_BEFORE),
            (HookKind::Xdp, _) => (bpf_attach_type::BPF_XDP, XDP_FLAGS_DRV_MODE),
            (HookKind::XdpGeneric, _) => (bpf_attach_type::BPF_XDP, XDP_FLAGS_SKB_MODE),
        };
        self.detach(hook)?;
        let link =
            Link::create(program, hook.ifindex, attach_type, flags).map_err(|error| explain(hook.kind, error))?;
        link.pin(&self.pin(hook)).context("cannot pin the link")
    }

    /// Atomic: each packet meets the old program or the new one. With `mirred_to`, a clsact filter
    /// redirects what the program matches to that device.
    pub fn switch(&self, hook: Hook, program: BorrowedFd, mirred_to: Option<u32>) -> Result<()> {
        match hook.kind {
            HookKind::Clsact => self.put_filter(hook, program, mirred_to),
            _ => Ok(Link::from_pin(&self.pin(hook))?.switch_to(program)?),
        }
    }

    /// Does nothing if we are not there.
    pub fn detach(&self, hook: Hook) -> Result<()> {
        if hook.kind == HookKind::Clsact {
            if let (position, true) = self.filter_position(hook)? {
                tc::delete(self.netlink, Object::Filter, position)?;
            }
        } else if let Ok(link) = Link::from_pin(&self.pin(hook)) {
            link.detach()?;
            fs::remove_file(self.pin(hook))?;
        }
        Ok(())
    }

    fn pin(&self, hook: Hook) -> PathBuf {
        self.pins.join(format!("link-{}-{:?}-{}", hook.ifindex, hook.direction, hook.kind).to_lowercase())
    }

    /// Where our filter belongs, and whether it is there.
    fn filter_position(&self, hook: Hook) -> io::Result<(Position, bool)> {
        let filters = filters(self.netlink, hook.ifindex, hook.direction)?;
        // The older `ingress` qdisc has two names, and shows all its filters under the one last used.
        let parent = filters.first().map_or(filter_parent(hook.direction), |filter| filter.position.parent);
        let position = Position::new(hook.ifindex, parent, self.filter_handle).at_priority(FIRST_PRIORITY);
        Ok((position, filters.iter().any(|filter| filter.position == position)))
    }

    fn put_filter(&self, hook: Hook, program: BorrowedFd, mirred_to: Option<u32>) -> Result<()> {
        let options = Payload::default().value(TCA_BPF_FD, program.as_raw_fd()).text(TCA_BPF_NAME, FILTER_NAME);
        let options = match mirred_to {
            Some(ifindex) => options.nested(TCA_BPF_ACT, &redirect_action(ifindex)),
            None => options.value(TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT),
        };
        let (position, _) = self.filter_position(hook)?;
        let Err(error) = tc::put(self.netlink, Object::Filter, position, "bpf", &options) else { return Ok(()) };
        match filters(self.netlink, hook.ifindex, hook.direction)?.into_iter().find(holds_our_priority) {
            Some(rival) => {
                bail!("a {} filter holds priority 1, which sluis needs to run first; move it to 2 or later", rival.kind)
            }
            None => Err(error.into()),
        }
    }
}

/// Of any instance of sluis.
pub fn is_ours(filter: &tc::Found) -> bool {
    filter.kind == "bpf" && filter.options().text(TCA_BPF_NAME).is_some_and(|name| name == FILTER_NAME)
}

/// Filters of one priority must be of one kind, and for one protocol.
pub fn holds_our_priority(filter: &tc::Found) -> bool {
    let is_like_ours = filter.kind == "bpf" && filter.position == filter.position.at_priority(FIRST_PRIORITY);
    filter.position.priority() == FIRST_PRIORITY && !is_like_ours
}

/// A list of one action: `mirred egress redirect`.
fn redirect_action(ifindex: u32) -> Payload {
    const TCA_ACT_KIND: u16 = 1;
    const TCA_ACT_OPTIONS: u16 = 2;
    const TCA_MIRRED_PARMS: u16 = 2;
    const TC_ACT_STOLEN: u32 = 4;
    const TCA_EGRESS_REDIR: u32 = 1;
    // `struct tc_mirred`.
    let parameters = Payload::default().value(TCA_MIRRED_PARMS, [0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, ifindex]);
    Payload::default().nested(1, &Payload::default().text(TCA_ACT_KIND, "mirred").nested(TCA_ACT_OPTIONS, &parameters))
}

/// Whether the interface lacks a qdisc for filters in `direction`, and can be given one.
pub fn lacks_clsact(netlink: &Netlink, ifindex: u32, direction: Direction) -> Result<bool> {
    match tc::qdisc_at(netlink, ifindex, tc::CLSACT)? {
        Some(qdisc) if qdisc.kind != "clsact" && direction == Direction::Egress => {
            bail!("its `{}` qdisc has no egress hook and leaves no room for one; replace it with `clsact`", qdisc.kind)
        }
        found => Ok(found.is_none()),
    }
}

pub fn add_clsact(netlink: &Netlink, ifindex: u32) -> io::Result<()> {
    tc::add(netlink, Object::Qdisc, Position::new(ifindex, tc::CLSACT, 0xffff_0000), "clsact", &Payload::default())
}

/// Leaves it if someone has put a filter of their own on it since.
pub fn remove_unused_clsact(netlink: &Netlink, ifindex: u32) -> io::Result<()> {
    let is_unused = |direction| filters(netlink, ifindex, direction).map(|filters| filters.is_empty());
    match tc::qdisc_at(netlink, ifindex, tc::CLSACT)? {
        Some(qdisc) if qdisc.kind == "clsact" && is_unused(Direction::Ingress)? && is_unused(Direction::Egress)? => {
            tc::delete(netlink, Object::Qdisc, Position::new(ifindex, tc::CLSACT, 0))
        }
        _ => Ok(()),
    }
}

pub fn filters(netlink: &Netlink, ifindex: u32, direction: Direction) -> io::Result<Vec<tc::Found>> {
    tc::list(netlink, Object::Filter, ifindex, filter_parent(direction))
}

fn filter_parent(direction: Direction) -> u32 {
    match direction {
        Direction::Ingress => 0xffff_fff2,
        Direction::Egress => 0xffff_fff3,
    }
}

fn explain(kind: HookKind, error: io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EBUSY | libc::EEXIST) if kind.is_xdp() => {
            anyhow!(r#"another XDP program is there, and XDP takes only one; set hook = "tc""#)
        }
        Some(libc::EOPNOTSUPP) if kind == HookKind::Xdp => {
            anyhow!(r#"its driver does not support XDP; set hook = "tc" or "xdp-generic""#)
        }
        Some(libc::ERANGE | libc::EINVAL) if kind == HookKind::Xdp => {
            anyhow!(r#"its driver refuses XDP at this MTU or queue count; set hook = "tc" or "xdp-generic""#)
        }
        _ => error.into(),
    }
}
