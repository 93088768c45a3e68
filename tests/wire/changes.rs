//! What a change leaves alone: the hooks, the programs, the bans, and whoever asks for the status.

use std::{fs, thread::sleep, time::Duration};

use aya::maps::MapInfo;
use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::Signal,
};
use sluis::sys::{
    hooks::{self, HookKind},
    interfaces::xdp_programs,
    netlink::Netlink,
};
use sluis_core::packet::Direction;
use sluis_lab::{
    MBIT,
    daemon::{Instance, blocks_request, packets, rule},
    process::Process,
    redis::{Fleet, wait_for_leases},
    topology::Network,
    udp::{self, Flow},
    wait_until,
};

use crate::support::names_in;

const TEN_FRAMES: &str = "cir = '1bit'; bc = '12500B'";

/// The ids of the programs on the hooks of `rx0`.
fn on_hooks(sluis: &Instance) -> Vec<u32> {
    let ifindex = sluis.namespace.ifindex("rx0");
    sluis.namespace.enter(|| {
        let netlink = Netlink::connect().unwrap();
        let mut ids = Vec::from_iter(xdp_programs(&netlink).unwrap().remove(&ifindex));
        for direction in [Direction::Ingress, Direction::Egress] {
            ids.extend(hooks::tcx_programs(ifindex, direction));
            if HookKind::for_tc() == HookKind::Clsact {
                ids.extend(hooks::filters(&netlink, ifindex, direction).unwrap().iter().map(hooks::program_id));
            }
        }
        ids.retain(|&id| id != 0);
        ids
    })
}

fn received_of_20(network: &Network, port: u16) -> u64 {
    udp::send(network, [Flow::burst(port, 20)])[0].received()
}

#[test]
fn only_a_new_structure_loads_a_program_and_nothing_touches_a_hook() {
    let network = Network::pair();
    let policy = |keys: &str| {
        let rules = rule("in", "rx0", "ingress", keys) + &rule("out", "rx0", "egress", "cir = '1gbit'");
        rules + "[interface.rx0]\nhook = 'xdp-generic'"
    };
    let mut sluis = Instance::running(&network.receiver.namespace, &policy("match = { dst-port = 1 }; cir = '1gbit'"));
    let (hooks, programs) = (on_hooks(&sluis), sluis.installed_programs());
    assert_eq!((hooks.len(), programs.len()), (2, 4));

    // More changes than there are banks.
    for command in ["set in --cir 2gbit", "disable in", "enable in", "allow 10.7.7.7", "block 10.0.1.1 --for 1h"] {
        sluis.sluis(command).success();
    }
    assert_eq!(received_of_20(&network, 1), 0);
    sluis.sluis("unset --all").success();
    sluis.apply(&policy(&format!("match = {{ dst-port = 2 }}; {TEN_FRAMES}")), "").success();
    assert_eq!(received_of_20(&network, 1), 20);
    assert_eq!((on_hooks(&sluis), sluis.installed_programs()), (hooks.clone(), programs.clone()));

    let other_structure = policy(&format!("per = 'flow'; {TEN_FRAMES}"));
    sluis.apply(&other_structure, "").success();
    assert!(sluis.installed_programs().iter().all(|id| !programs.contains(id)));
    sluis.stop_with(Signal::KILL);
    sluis.start(&other_structure);
    assert_eq!((on_hooks(&sluis), received_of_20(&network, 3)), (hooks, 10));
}

#[test]
fn native_a_lease_at_xdp_changes_no_program() {
    let fleet = Fleet::new(2);
    let _redis = fleet.start_redis();
    let keys = "cir = '12mbit'; scope = 'cluster'; [interface.rx0]; hook = 'xdp'";
    let mut nodes = vec![fleet.start_node(0, keys, "")];
    let before = (on_hooks(&nodes[0]), nodes[0].installed_programs());
    wait_until("the first has the whole rate", || nodes[0].rule("test")["cir_bps"].as_u64() > Some(11 * MBIT));
    nodes.push(fleet.start_node(1, keys, ""));
    wait_for_leases(&nodes);
    wait_until("it has given half away", || nodes[0].rule("test")["cir_bps"].as_u64() < Some(7 * MBIT));
    assert_eq!((on_hooks(&nodes[0]), nodes[0].installed_programs()), before);
}

#[test]
fn native_23_000_blocks_are_one_line_in_the_status_and_in_the_log() {
    let network = Network::pair();
    let mut sluis = Instance::with_rule(&network, "ingress", "cir = '1gbit'");
    assert_eq!(sluis.post("/v1/override", &blocks_request(23_000)).0, 200);
    assert_eq!(received_of_20(&network, 1), 20);
    let status = sluis.sluis("status").success();
    assert!(status.contains("override   23000 blocks;") && status.lines().count() < 20, "{status}");
    assert_eq!(sluis.status()["overrides"].as_array().unwrap().len(), 23_000);

    sluis.sluis("block 10.0.1.1").success();
    assert_eq!(received_of_20(&network, 1), 0);
    assert_eq!(sluis.sluis("unset --all").success(), "removed: 23001 blocks\n");
    let log = sluis.daemon().output();
    assert!(log.contains("override: 23000 blocks") && log.lines().count() < 10, "{log}");
}

#[test]
fn native_readers_are_answered_while_a_change_is_stuck() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "ingress", "per = 'src'; cir = '1mbit'");
    // The daemon waits for this list until it is written.
    let list = sluis.state_dir().with_file_name("list");
    mkfifoat(CWD, &list, Mode::RWXU).unwrap();
    let policy = rule("test", "rx0", "ingress", "match = { src = '@slow' }; cir = '2mbit'; [list.slow]; file = 'list'");
    let mut apply = Process::spawn(&mut sluis.command(&format!("apply {}", sluis.write("next.toml", &policy))));
    let mut writer = fs::File::create(&list).unwrap();

    assert_eq!(sluis.rule("test")["cir_bps"], MBIT);
    for command in ["flows test", "bans", "explain --src 10.0.1.1"] {
        sluis.sluis(command).success();
    }
    assert!(!apply.has_exited());
    std::io::Write::write_all(&mut writer, b"10.0.1.1\n").unwrap();
    drop(writer);
    assert!(apply.wait().success());
    assert_eq!(sluis.rule("test")["cir_bps"], 2 * MBIT);
}

#[test]
fn native_a_kill_during_set_keeps_the_bans_and_the_buckets() {
    let network = Network::pair();
    let policy =
        rule(
            "guard",
            "rx0",
            "ingress",
            "match = { dst-port = 1 }; per = 'src'; cir = '1mbit'; ban = { after = '1s', for = '1h' }",
        ) + &rule("spent", "rx0", "ingress", &format!("match = {{ dst-port = 2 }}; per = 'src'; {TEN_FRAMES}"));
    let mut sluis = Instance::running(&network.receiver.namespace, &policy);
    let bans = |sluis: &Instance| sluis.sluis("bans --json").json()["bans"].as_array().unwrap().len();
    wait_until("the sender is banned", || {
        udp::send(&network, [Flow::new(1, 8 * MBIT, 1.0)]);
        bans(&sluis) == 1
    });
    assert_eq!(received_of_20(&network, 2), 10);

    let clocks = sluis.state_dir().join("bpf/clocks");
    let clocks_id = || MapInfo::from_pin(&clocks).unwrap().id();
    for round in 0..16 {
        let sets = format!(
            r#"{{"overrides":[{{"kind":"set","rule":"guard","cir":"{0}mbit"}},{{"kind":"set","rule":"spent","cir":"{0}bit"}}]}}"#,
            round + 2
        );
        let before = clocks_id();
        let _connection = sluis.send_request("/v1/override", &sets);
        // The new clocks are pinned just before their commit.
        for _ in (0..100_000).take_while(|_| clocks_id() == before) {
            std::thread::yield_now();
        }
        sleep(Duration::from_micros(round * round * 10));
        sluis.stop_with(Signal::KILL);
        sluis.start(&policy);
        let [guarded, spent] =
            udp::send(&network, [1, 2].map(|port| Flow { linger: Duration::ZERO, ..Flow::burst(port, 5) }));
        assert_eq!((bans(&sluis), guarded.received(), spent.received()), (1, 0, 0), "round {round}");
    }
    assert_eq!(packets(&sluis.rule("spent"), "dropped"), 10 + 16 * 5);
}

#[test]
fn the_counters_take_room_for_the_rules_in_use_and_lose_nothing_when_they_grow() {
    let network = Network::pair();
    let policy = |count: u16| -> String {
        let one = |port| {
            rule(&format!("port-{port}"), "rx0", "ingress", &format!("match = {{ dst-port = {port} }}; cir = '1gbit'"))
        };
        (1..=count).map(one).collect()
    };
    let mut sluis = Instance::running(&network.receiver.namespace, &policy(1));
    let pins = sluis.state_dir().join("bpf");
    let room = || -> u32 {
        let counters = names_in(&pins).into_iter().filter(|name| name.starts_with("COUNTERS"));
        counters.map(|name| MapInfo::from_pin(pins.join(name)).unwrap().max_entries()).sum()
    };
    assert_eq!((room(), received_of_20(&network, 1)), (16, 20));

    sluis.apply(&policy(40), "").success();
    assert_eq!((room(), received_of_20(&network, 1), received_of_20(&network, 40)), (16 + 64, 20, 20));
    sluis.stop_with(Signal::KILL);
    sluis.start(&policy(40));
    assert_eq!(["port-1", "port-40"].map(|name| packets(&sluis.rule(name), "conform")), [40, 20]);

    // A new rule gets the place of one that has gone, and must not find its counts there.
    sluis.apply(&rule("other", "rx0", "ingress", "cir = '1gbit'"), "").success();
    sluis.apply(&policy(1), "").success();
    assert_eq!(packets(&sluis.rule("port-1"), "conform"), 0);
}
