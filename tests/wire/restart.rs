//! Limits that outlive their daemon.

use std::{fs, os::unix::fs::symlink, thread::sleep, time::Duration};

use aya::maps::{Array, Map, MapData, MapInfo};
use rustix::process::Signal;
use sluis_core::maps::RULE_IDS;
use sluis_lab::{
    MBIT,
    daemon::{Instance, packets, passed, rule},
    process::Process,
    topology::Network,
    udp::{self, Flow},
    wait_until,
};

use crate::support::{DIRECTIONS, configuration, directions_for, names_in, on_both_backends, policy, tcx_programs};

on_both_backends!(restart_ten_times_charges_each_packet_once_and_leaks_nothing and police);

const TEN_FRAMES: &str = r#"match = { dst-port = 1 }; cir = "1bit"; bc = "12500B""#;

fn restart_ten_times_charges_each_packet_once_and_leaks_nothing(treatment: &str) {
    for direction in directions_for(treatment) {
        let network = Network::pair();
        let host = network.enforcer(direction);
        let untouched = configuration(&host.namespace, host.interface);
        let rules = [
            ("modest", r#"match = { dst-port = 1 }; cir = "4mbit"; bc = "125kB""#),
            ("greedy", r#"match = { dst-port = 2 }; cir = "1mbit"; bc = "125kB"; per = "src"; max-flows = 8"#),
        ];
        let policy = policy(treatment, host.interface, direction, &rules);
        let mut sluis = Instance::running(&host.namespace, &policy);
        let pins = names_in(&sluis.state_dir().join("bpf"));

        let [modest, greedy] =
            udp::send_while(&network, [Flow::throughout(1, MBIT), Flow::throughout(2, 3 * MBIT)], || {
                for signal in [[Signal::KILL; 10].as_slice(), &[Signal::USR2]].concat() {
                    assert_eq!(sluis.stop_with(signal), (signal == Signal::USR2).then_some(0));
                    sleep(Duration::from_millis(100));
                    sluis.start(&policy);
                }
            });
        modest.assert_lossless();
        let excess_s = greedy.received_bits() / 1e6 - 1.0 - greedy.sending_seconds();
        assert!((-0.1..0.3).contains(&excess_s), "{excess_s} s worth more than Bc + CIR * t");
        let counted = sluis.rule("greedy");
        assert_eq!((passed(&sluis.rule("modest")), passed(&counted)), (modest.received(), greedy.received()));
        assert_eq!(passed(&counted) + packets(&counted, "dropped"), greedy.send_times.len() as u64);

        let filters = host.namespace.run(&format!("tc filter show dev {} {direction}", host.interface));
        assert_eq!(
            tcx_programs(&host.namespace, host.interface).concat().len() + filters.matches(" handle ").count(),
            1
        );
        assert_eq!(names_in(&sluis.state_dir().join("bpf")), pins);
        sluis.stop_with(Signal::KILL);
        sluis.sluis("off").success();
        assert_eq!((configuration(&host.namespace, host.interface), names_in(&sluis.state_dir())), (untouched, vec![]));
    }
}

#[test]
fn a_kill_at_any_moment_of_a_start_or_a_change_is_survived() {
    let network = Network::pair();
    let namespace = &network.receiver.namespace;
    let untouched = configuration(namespace, "rx0");
    let version = |round: u64| {
        let changing = format!(r#"cir = "{round}mbit"; per = "src"; max-flows = 8; exceed = "shape""#);
        rule("kept", "rx0", "ingress", TEN_FRAMES)
            + &rule(&format!("round-{round}"), "rx0", DIRECTIONS[round as usize % 2], &changing)
    };
    let mut sluis = Instance::running(namespace, &version(1));
    assert_eq!(udp::send(&network, [Flow::burst(1, 20)])[0].received(), 10);
    sluis.stop_with(Signal::KILL);
    for round in 2..26 {
        let daemon =
            Process::spawn(&mut sluis.command(&format!("run {}", sluis.write("policy.toml", &version(round)))));
        sleep(Duration::from_millis(round * round / 3));
        drop(daemon);
        assert_eq!(udp::send(&network, [Flow { linger: Duration::ZERO, ..Flow::burst(1, 5) }])[0].received(), 0);
    }
    sluis.start(&version(26));
    assert_eq!(packets(&sluis.rule("kept"), "dropped"), 10 + 24 * 5);
    sluis.stop_with(Signal::TERM);
    assert_eq!((configuration(namespace, "rx0"), names_in(&sluis.state_dir())), (untouched, vec![]));
}

/// The kernel's ids for the tables of the `per` rules.
fn flow_table_ids(sluis: &Instance) -> Vec<u32> {
    let pinned = MapData::from_pin(sluis.state_dir().join("bpf/FLOW_TABLE_IDS")).unwrap();
    let ids = Array::<_, u64>::try_from(Map::Array(pinned)).unwrap();
    ids.iter().take(RULE_IDS as usize).map(|id| id.unwrap() as u32).filter(|&id| id != 0).collect()
}

#[test]
fn a_new_daemon_keeps_the_tables_of_its_rules_and_frees_the_others() {
    let network = Network::pair();
    let keyed = |port: u32| {
        let keys =
            format!(r#"match = {{ dst-port = {port} }}; cir = "1bit"; bc = "12500B"; per = "src"; max-flows = 8"#);
        rule(&format!("port-{port}"), "rx0", "ingress", &keys)
    };
    let mut sluis = Instance::running(&network.receiver.namespace, &(1..=600).map(keyed).collect::<String>());
    assert_eq!(udp::send(&network, [Flow::burst(300, 6)])[0].received(), 6);
    let before = flow_table_ids(&sluis);
    assert_eq!(before.len(), 600);

    sluis.stop_with(Signal::KILL);
    sluis.start(&keyed(300));
    assert_eq!(udp::send(&network, [Flow::burst(300, 20)])[0].received(), 4);
    let kept = flow_table_ids(&sluis);
    assert_eq!(kept.len(), 1);
    wait_until("the other tables are freed", || before.iter().filter(|&&id| MapInfo::from_id(id).is_ok()).eq(&kept));
}

#[test]
fn state_of_another_format_is_not_adopted_and_its_limits_stay() {
    let network = Network::pair();
    let policy = rule("test", "rx0", "ingress", TEN_FRAMES);
    let mut sluis = Instance::running(&network.receiver.namespace, &policy);
    sluis.stop_with(Signal::USR2);
    let [journal, format, counters, totals] =
        ["kernel.json", "bpf/format", "bpf/COUNTERS", "bpf/TOTALS"].map(|name| sluis.state_dir().join(name));

    let saved = fs::read_to_string(&journal).unwrap();
    fs::write(&journal, saved.replacen(r#""format":1"#, r#""format":99"#, 1)).unwrap();
    sluis.try_run(&policy).failure(1, "has format 99");
    fs::write(&journal, saved).unwrap();
    let set_format = |number| fs::remove_file(&format).and_then(|()| symlink(number, &format)).unwrap();
    set_format("99");
    sluis.try_run(&policy).failure(1, "has format 99");
    set_format("1");
    fs::rename(totals, counters).unwrap();
    sluis.try_run(&policy).failure(1, "COUNTERS has another layout");

    assert_eq!(udp::send(&network, [Flow::burst(1, 20)])[0].received(), 10);
    sluis.sluis("off").success();
    udp::send(&network, [Flow::burst(1, 20)])[0].assert_lossless();
}

#[test]
fn limit_after_a_crash_keeps_the_dead_daemons_policy() {
    let network = Network::pair();
    let mut sluis = Instance::with_rule(&network, "ingress", TEN_FRAMES);
    udp::send(&network, [Flow::burst(1, 6)]);
    sluis.stop_with(Signal::KILL);
    sluis.sluis("limit rx0 --egress 1mbit").success();
    assert_eq!(udp::send(&network, [Flow::burst(1, 20)])[0].received(), 4);
    assert_eq!(sluis.rule("limit-rx0-egress")["cir_bps"], MBIT);
}
