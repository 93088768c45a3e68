//! Puts programs on an interface's hooks, swaps them, and takes them off.

use std::{
    fmt, fs, io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::{SchedClassifier, TcAttachType};
use aya_obj::generated::{BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type};
use sluis_core::packet::Direction;

use super::{
    bpf::{self, BpfLink},
    bpffs,
    dispatch::idle_program,
    netlink::{Netlink, Payload},
    tc::{self, Object, Position},
};

/// Filters run in rising order of priority, and the newest of one priority runs first.
const FIRST_PRIORITY: u16 = 1;
const FILTER_NAME: &str = "sluis";
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
        formatter.write_str(match self {
            Self::Tcx => "tcx",
            Self::Clsact => "clsact",
            Self::Xdp => "xdp",
            Self::XdpGeneric => "xdp-generic",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hook {
    pub ifindex: u32,
    pub direction: Direction,
    pub kind: HookKind,
}

impl Hook {
    fn pin_name(self) -> String {
        format!("link-{}-{:?}-{}", self.ifindex, self.direction, self.kind).to_lowercase()
    }

    /// The hook whose link is pinned under that name.
    pub fn of_pin(name: &str) -> Option<Self> {
        let ifindex = name.split('-').nth(1)?.parse().ok()?;
        let kinds = [HookKind::Tcx, HookKind::Xdp, HookKind::XdpGeneric].into_iter();
        let mut hooks = kinds.flat_map(|kind| {
            [Direction::Ingress, Direction::Egress].map(|direction| Self { ifindex, direction, kind })
        });
        hooks.find(|hook| hook.pin_name() == name)
    }
}

/// Where our program stands on a hook.
#[derive(Debug, PartialEq, Eq)]
pub enum Precedence {
    First,
    /// With the first program that runs before it, in words.
    Behind(String),
    Gone,
}

/// The hooks of one instance of sluis.
pub struct Hooks<'a> {
    pub netlink: &'a Netlink,
    pub pins: &'a Path,
    /// Tells our clsact filters from those of another instance.
    pub filter_handle: u32,
}

impl Hooks<'_> {
    /// The id of our program there, if we have one.
    pub fn program_on(&self, hook: Hook) -> Option<u32> {
        if hook.kind != HookKind::Clsact {
            return BpfLink::from_pin(&self.pin(hook)).and_then(|link| link.attached_program()).ok()?;
        }
        let filters = filters(self.netlink, hook.ifindex, hook.direction).ok()?;
        filters.iter().find(|filter| is_ours(filter) && filter.position.handle == self.filter_handle).map(program_id)
    }

    /// `ours` is the id of the program that we have put there. On TCX this takes one system call.
    pub fn precedence(&self, hook: Hook, ours: u32) -> Precedence {
        let in_order = match hook.kind {
            HookKind::Tcx => tcx_programs(hook.ifindex, hook.direction),
            HookKind::Clsact => {
                let filters = filters(self.netlink, hook.ifindex, hook.direction).unwrap_or_default();
                filters
                    .iter()
                    .filter(|filter| filter.kind == "bpf" && filter.position.handle != 0)
                    .map(program_id)
                    .collect()
            }
            HookKind::Xdp | HookKind::XdpGeneric => Vec::from_iter(self.program_on(hook)),
        };
        let Some(position) = in_order.iter().position(|&id| id == ours) else { return Precedence::Gone };
        let mut ahead = in_order[..position].iter().map(|&id| describe_program(id));
        // Another sluis hides nothing that it passes.
        ahead.find(|name| name != "sluis").map_or(Precedence::First, Precedence::Behind)
    }

    /// Ahead of every other program on the hook. A clsact hook needs [`add_clsact`] first.
    pub fn attach(&self, hook: Hook, program: BorrowedFd) -> Result<()> {
        let (attach_type, flags) = match (hook.kind, hook.direction) {
            (HookKind::Clsact, _) => return self.put_filter(hook, program),
            (HookKind::Tcx, direction) => (tcx_type(direction), BPF_F_BEFORE),
            (HookKind::Xdp, _) => (bpf_attach_type::BPF_XDP, XDP_FLAGS_DRV_MODE),
            (HookKind::XdpGeneric, _) => (bpf_attach_type::BPF_XDP, XDP_FLAGS_SKB_MODE),
        };
        self.detach(hook)?;
        let link =
            BpfLink::create(program, hook.ifindex, attach_type, flags).map_err(|error| explain(hook.kind, error))?;
        link.pin(&self.pin(hook)).context("cannot pin the link")
    }

    /// Atomic: each packet meets the old program or the new one.
    pub fn replace_program(&self, hook: Hook, program: BorrowedFd) -> Result<()> {
        match hook.kind {
            HookKind::Clsact => self.put_filter(hook, program),
            _ => Ok(BpfLink::from_pin(&self.pin(hook))?.update(program)?),
        }
    }

    /// The limits are off only between two system calls.
    pub fn move_to_front(&self, hook: Hook, program: BorrowedFd) -> Result<()> {
        if hook.kind == HookKind::Clsact {
            return self.detach(hook).and_then(|()| self.put_filter(hook, program));
        }
        // TCX takes no program twice. So one that passes everything holds the new place, and another takes the old.
        let (front, back) = (idle_program(self.pins)?, idle_program(self.pins)?);
        let old = BpfLink::from_pin(&self.pin(hook))?;
        let new = BpfLink::create(front.as_fd(), hook.ifindex, tcx_type(hook.direction), BPF_F_BEFORE)?;
        old.update(back.as_fd())?;
        new.update(program)?;
        bpffs::replace(&self.pin(hook), |draft| Ok(new.pin(draft)?))?;
        Ok(old.detach()?)
    }

    /// Does nothing if we are not there.
    pub fn detach(&self, hook: Hook) -> Result<()> {
        if hook.kind == HookKind::Clsact {
            if let (position, true) = self.filter_position(hook)? {
                tc::delete(self.netlink, Object::Filter, position)?;
            }
        } else if let Ok(link) = BpfLink::from_pin(&self.pin(hook)) {
            link.detach()?;
            fs::remove_file(self.pin(hook))?;
        }
        Ok(())
    }

    fn pin(&self, hook: Hook) -> PathBuf {
        self.pins.join(hook.pin_name())
    }

    /// Where our filter belongs, and whether it is there.
    fn filter_position(&self, hook: Hook) -> io::Result<(Position, bool)> {
        let filters = filters(self.netlink, hook.ifindex, hook.direction)?;
        // The older `ingress` qdisc has two names, and shows all its filters under the one last used.
        let parent = filters.first().map_or(filter_parent(hook.direction), |filter| filter.position.parent);
        let position = Position::new(hook.ifindex, parent, self.filter_handle).at_priority(FIRST_PRIORITY);
        Ok((position, filters.iter().any(|filter| filter.position == position)))
    }

    fn put_filter(&self, hook: Hook, program: BorrowedFd) -> Result<()> {
        let options = Payload::default().value(TCA_BPF_FD, program.as_raw_fd()).text(TCA_BPF_NAME, FILTER_NAME);
        let options = options.value(TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT);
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

/// In running order. None on a kernel without TCX.
pub fn tcx_programs(ifindex: u32, direction: Direction) -> Vec<u32> {
    bpf::tcx_programs(ifindex, tcx_type(direction)).unwrap_or_default()
}

/// `sluis` for any of ours, and else its id and name.
pub fn describe_program(id: u32) -> String {
    match bpf::program_name(id) {
        name if name.starts_with("sluis_") => "sluis".to_owned(),
        name => format!("program {id} {name}").trim_end().to_owned(),
    }
}

/// Of any instance of sluis.
pub fn is_ours(filter: &tc::Found) -> bool {
    filter.kind == "bpf" && filter.options().text(TCA_BPF_NAME).is_some_and(|name| name == FILTER_NAME)
}

/// Of a BPF filter; else 0.
pub fn program_id(filter: &tc::Found) -> u32 {
    filter.options().value(TCA_BPF_ID).unwrap_or(0)
}

/// Filters of one priority must be of one kind, and for one protocol.
pub fn holds_our_priority(filter: &tc::Found) -> bool {
    let is_like_ours = filter.kind == "bpf" && filter.position == filter.position.at_priority(FIRST_PRIORITY);
    filter.position.priority() == FIRST_PRIORITY && !is_like_ours
}

fn tcx_type(direction: Direction) -> bpf_attach_type {
    match direction {
        Direction::Ingress => bpf_attach_type::BPF_TCX_INGRESS,
        Direction::Egress => bpf_attach_type::BPF_TCX_EGRESS,
    }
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
