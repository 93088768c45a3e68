//! What each interface supports, and who is attached to it.

use anyhow::Result;
use sluis_core::packet::Direction;

use super::{Finding, InterfaceFindings};
use crate::{
    interface::{Backend, Framing, Interface},
    policy::names,
    sys::{
        features,
        hooks::{self, HookKind},
        interfaces,
        netlink::Netlink,
        qdiscs::root_major,
        tc::{self, Found, Object},
    },
};

pub fn examine() -> Result<Vec<InterfaceFindings>> {
    let netlink = Netlink::connect()?;
    let qdiscs = tc::list(&netlink, Object::Qdisc, tc::ALL_DEVICES, 0)?;
    let (native_xdp, xdp_programs) = (features::native_xdp().unwrap_or_default(), interfaces::xdp_programs(&netlink)?);
    let examine_one = |interface: Interface| {
        let qdisc_at = |parent| {
            qdiscs.iter().find(|qdisc| (qdisc.position.ifindex, qdisc.position.parent) == (interface.index, parent))
        };
        let mut findings = vec![link(&interface)];
        if interface.framing != Framing::Unsupported {
            findings.push(xdp(native_xdp.get(&interface.index).copied(), xdp_programs.get(&interface.index).copied()));
            for direction in [Direction::Ingress, Direction::Egress] {
                findings.push(tc_hook(&netlink, &interface, direction, qdisc_at(tc::CLSACT))?);
            }
            findings.push(root_qdisc(&interface, qdisc_at(tc::ROOT)));
        }
        Ok(InterfaceFindings { name: interface.name, findings })
    };
    interfaces::list(&netlink)?.into_iter().map(examine_one).collect()
}

fn link(interface: &Interface) -> Finding {
    let Interface { mtu_bytes, transmit_queues, .. } = interface;
    let usable =
        |framing| Finding::ok("link", format!("{framing}, MTU {mtu_bytes}, transmit queues {transmit_queues}"));
    match interface.framing {
        Framing::Ethernet => usable("Ethernet"),
        Framing::RawIp => usable("IP with no link header"),
        Framing::Unsupported => Finding::note("link", "neither Ethernet nor plain IP", "no rule can run on it"),
    }
}

fn xdp(is_native: Option<bool>, attached: Option<u32>) -> Finding {
    let program = attached.map(hooks::describe_program);
    match (program, is_native) {
        (Some(name), _) if name == "sluis" => Finding::ok("XDP", "sluis is attached"),
        (Some(name), _) => {
            Finding::note("XDP", format!("{name} is attached, and XDP takes only one"), r#"keep hook = "tc""#)
        }
        (None, Some(true)) => Finding::ok("XDP", r#"the driver supports hook = "xdp""#),
        (None, Some(false)) => {
            Finding::ok("XDP", r#"the driver has none; "xdp-generic" works, but gains little over "tc""#)
        }
        (None, None) => Finding::ok("XDP", "this kernel does not tell whether the driver supports it"),
    }
}

fn tc_hook(netlink: &Netlink, interface: &Interface, direction: Direction, qdisc: Option<&Found>) -> Result<Finding> {
    let topic = names::of(names::DIRECTIONS, direction);
    let has_no_egress = direction == Direction::Egress && qdisc.is_some_and(|qdisc| qdisc.kind != "clsact");
    let programs = hooks::tcx_programs(interface.index, direction);
    let mut filters = if has_no_egress { Vec::new() } else { hooks::filters(netlink, interface.index, direction)? };
    // Each priority starts with an entry that is no filter.
    filters.retain(|filter| filter.position.handle != 0);

    let filter_name = |filter: &Found| match hooks::is_ours(filter) {
        true => "sluis".to_owned(),
        false => format!("a {} filter at priority {}", filter.kind, filter.position.priority()),
    };
    let mut in_order: Vec<_> =
        programs.into_iter().map(hooks::describe_program).chain(filters.iter().map(filter_name)).collect();
    in_order.dedup();
    let state = if in_order.is_empty() { "nothing is attached".to_owned() } else { in_order.join(", then ") };
    let needs_clsact = HookKind::for_tc() == HookKind::Clsact;
    let advice = if needs_clsact && has_no_egress {
        "its `ingress` qdisc leaves no room for an egress hook; replace it with `clsact`"
    } else if needs_clsact && filters.iter().any(hooks::holds_our_priority) {
        "sluis needs priority 1 to run first; move that filter to 2 or later"
    } else if in_order.iter().position(|name| name == "sluis").is_some_and(|position| position > 0) {
        "what runs before sluis can hide packets from it; have that program attach behind the others"
    } else {
        return Ok(Finding::ok(topic, state));
    };
    Ok(Finding::note(topic, state, advice))
}

fn root_qdisc(interface: &Interface, root: Option<&Found>) -> Finding {
    let Some(root) = root else { return Finding::ok("qdisc", "none while it is down") };
    let ours = [Backend::Fq, Backend::Htb].map(|backend| root_major(backend, interface.index));
    match (root.position.handle >> 16) as u16 {
        0 => Finding::ok("qdisc", format!("{}, the default; shaping on egress replaces it", root.kind)),
        major if ours.contains(&major) => Finding::ok("qdisc", format!("{}, made by sluis", root.kind)),
        _ => Finding::note(
            "qdisc",
            format!("{}, configured by someone else", root.kind),
            "to shape on egress, remove it or set replace-qdisc = true; policing leaves it alone",
        ),
    }
}
