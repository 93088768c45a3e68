//! Living beside other people's programs, filters and qdiscs.

use rustix::process::Signal;
use sluis::sys::hooks::HookKind;
use sluis_lab::{
    daemon::{Instance, rule},
    namespace::Namespace,
    topology::Network,
    udp::{self, Flow},
};

use crate::support::{DIRECTIONS, ForeignProgram, configuration, start_on};

const EIGHT_FRAMES: &str = r#"match = { protocol = "udp" }; cir = "1bit"; bc = "10kB""#;

fn has_tcx(namespace: &Namespace) -> bool {
    namespace.enter(HookKind::for_tc) == HookKind::Tcx
}

#[test]
fn shadowing_by_an_earlier_program_does_not_happen_either_way() {
    for name in DIRECTIONS {
        let network = Network::pair();
        let host = network.enforcer(name);
        for kind in [HookKind::Clsact, host.namespace.enter(HookKind::for_tc)] {
            let foreign = ForeignProgram::load();
            let _attached = foreign.attach_as(host, name, kind);

            let sluis = Instance::with_rule(&network, name, EIGHT_FRAMES);
            let before = foreign.packets_seen();
            let [delivery] = udp::send(&network, [Flow::burst(1, 100)]);
            let seen = foreign.packets_seen() - before;
            drop(sluis);
            assert_eq!(delivery.received(), 8);
            // The interface may still be announcing its multicast groups.
            assert!((8..12).contains(&seen), "the other program saw {seen} packets");
        }
    }
}

#[test]
fn trampling_none_on_foreign_filters_and_qdiscs() {
    let filter = "protocol ip prio 5 u32 match ip dst 10.9.9.9 flowid 1:1";
    let setups = [
        vec![],
        vec!["qdisc add dev rx0 root handle 1: tbf rate 1gbit burst 1mb limit 1mb".to_owned()],
        vec!["qdisc add dev rx0 clsact".to_owned()],
        vec![
            "qdisc add dev rx0 clsact".to_owned(),
            format!("filter add dev rx0 ingress {filter}"),
            format!("filter add dev rx0 egress {filter}"),
        ],
        vec!["qdisc add dev rx0 ingress".to_owned(), format!("filter add dev rx0 parent ffff: {filter}")],
    ];
    for (setup, hook) in setups.iter().flat_map(|setup| [(setup, "tc"), (setup, "xdp")]) {
        let network = Network::pair();
        let namespace = &network.receiver.namespace;
        setup.iter().for_each(|line| _ = namespace.run(&format!("tc {line}")));
        let before = configuration(namespace, "rx0");
        let mut sluis = start_on(&network, ("ingress", hook), &[("test", EIGHT_FRAMES)]);
        assert_eq!(udp::send(&network, [Flow::burst(1, 20)])[0].received(), 8);
        assert_eq!(sluis.stop_with(Signal::TERM), Some(0));
        assert_eq!(configuration(namespace, "rx0"), before, "{setup:?}");
    }
}

#[test]
fn trampling_a_real_conflict_is_named_and_tcx_has_none() {
    let conflicts = [
        (&["qdisc add dev rx0 ingress"][..], "its `ingress` qdisc has no egress hook"),
        (
            &["qdisc add dev rx0 clsact", "filter add dev rx0 egress protocol ip prio 1 u32 match ip dst 10.9.9.9"],
            "a u32 filter holds priority 1",
        ),
    ];
    for (setup, words) in conflicts {
        let network = Network::pair();
        let namespace = &network.receiver.namespace;
        setup.iter().for_each(|line| _ = namespace.run(&format!("tc {line}")));
        let (before, policy) = (
            configuration(namespace, "rx0"),
            rule("in", "rx0", "ingress", EIGHT_FRAMES) + &rule("out", "rx0", "egress", EIGHT_FRAMES),
        );
        if has_tcx(namespace) {
            drop(Instance::running(namespace, &policy));
        } else {
            Instance::new(namespace).try_run(&policy).failure(1, words);
        }
        assert_eq!(configuration(namespace, "rx0"), before);
    }
}

#[test]
fn two_instances_share_a_tc_hook_but_not_xdp() {
    let network = Network::pair();
    let loose = start_on(&network, ("ingress", "xdp"), &[("loose", r#"cir = "1gbit""#)]);
    let policy = rule("test", "rx0", "ingress", EIGHT_FRAMES);
    Instance::new(&loose.namespace)
        .try_run(&format!("{policy}[interface.rx0]\nhook = \"xdp\""))
        .failure(1, "another XDP program is there");

    let (first, _second) = (Instance::running(&loose.namespace, &policy), Instance::running(&loose.namespace, &policy));
    drop(first);
    assert_eq!(udp::send(&network, [Flow::burst(1, 20)])[0].received(), 8);
}
