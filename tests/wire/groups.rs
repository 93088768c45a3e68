//! Groups on real traffic.

use std::thread;

use rustix::process::Signal;
use sluis_lab::{
    MBIT, assert_within,
    daemon::Instance,
    tcp::Bulk,
    terminal::Terminal,
    topology::Network,
    udp::{self, Flow},
};

use crate::support::{DIRECTIONS, configuration, on_both_backends, policy};

on_both_backends!(
    udp_gets_guarantees_priorities_and_all_of_an_idle_parent and police,
    shaped_tcp_gets_guarantees_priorities_and_all_of_an_idle_parent,
    a_policed_sibling_takes_its_share_from_a_shaped_one,
);

/// The parent has 20 Mbit/s. Each child is its CIR in Mbit/s and further keys, and takes the port
/// after the one before, from 5201 on. The group `inner` has 10 Mbit/s of the parent.
fn start(network: &Network, treatment: &str, direction: &str, children: &[(u64, &str)]) -> Instance {
    let keys = |(port, (mbit, keys)): (u16, &(u64, &str))| {
        let parent = if keys.contains("parent") { "" } else { r#"parent = "uplink""# };
        (format!("port-{port}"), format!(r#"match = {{ dst-port = {port} }}; cir = "{mbit}mbit"; {parent}; {keys}"#))
    };
    let rules: Vec<_> = (5201..).zip(children).map(keys).collect();
    let rules: Vec<_> = rules.iter().map(|(name, keys)| (name.as_str(), keys.as_str())).collect();
    let groups =
        "[[group]]\nname = 'uplink'\ncir = '20mbit'\n[[group]]\nname = 'inner'\ncir = '10mbit'\nparent = 'uplink'\n";
    let host = network.enforcer(direction);
    Instance::running(&host.namespace, &(groups.to_owned() + &policy(treatment, host.interface, direction, &rules)))
}

type Case = (&'static [(u64, &'static str)], &'static [f64]);

/// The children, all greedy, and the Mbit/s that each should get.
const CASES: [Case; 4] = [
    (&[(2, "")], &[20.0]),
    (&[(4, "priority = 0"), (4, "priority = 5")], &[16.0, 4.0]),
    (&[(2, ""), (6, ""), (2, r#"ceil = "3mbit""#)], &[4.25, 12.75, 3.0]),
    (&[(10, ""), (2, r#"parent = "inner""#), (3, r#"parent = "inner""#)], &[10.0, 4.0, 6.0]),
];

fn udp_gets_guarantees_priorities_and_all_of_an_idle_parent(treatment: &str) {
    for (direction, (children, expected)) in DIRECTIONS.into_iter().cycle().zip(CASES) {
        let network = Network::pair();
        let untouched = configuration(&network.enforcer(direction).namespace, network.enforcer(direction).interface);
        let mut sluis = start(&network, treatment, direction, children);
        // The data path decides alone.
        sluis.stop_with(Signal::KILL);
        let flow =
            |child: usize| Flow::new(5201 + child as u16, 30 * MBIT, if child < children.len() { 4.0 } else { 0.0 });
        let deliveries = udp::send(&network, [0, 1, 2].map(flow));
        for (delivery, mbit) in deliveries.iter().zip(expected) {
            assert_within(&format!("{children:?}"), delivery.bps_within(1.5..4.0), mbit * 1e6, 0.03);
        }
        sluis.sluis("off").success();
        assert_eq!(configuration(&sluis.namespace, network.enforcer(direction).interface), untouched);
    }
}

fn tcp_rates(network: &Network, flows: usize) -> Vec<f64> {
    let run = |port| {
        let transfer = Bulk { port, warm_up_seconds: 3, ..Bulk::new("cubic", 1, 6) }.run(network);
        println!("port {port}: round trip {:.1} ms, {} resent", transfer.median_rtt_ms(), transfer.retransmissions());
        transfer.wire_bps()
    };
    thread::scope(|scope| {
        let running: Vec<_> = (5201..).take(flows).map(|port| scope.spawn(move || run(port))).collect();
        running.into_iter().map(|flow| flow.join().unwrap()).collect()
    })
}

fn shaped_tcp_gets_guarantees_priorities_and_all_of_an_idle_parent(backend: &str) {
    for (direction, (children, expected)) in DIRECTIONS.into_iter().cycle().skip(1).zip(CASES) {
        let network = Network::routed();
        let _sluis = start(&network, backend, direction, children);
        for (bps, mbit) in tcp_rates(&network, children.len()).into_iter().zip(expected) {
            assert_within(&format!("{children:?}"), bps, mbit * 1e6, 0.05);
        }
    }
}

fn a_policed_sibling_takes_its_share_from_a_shaped_one(backend: &str) {
    let network = Network::routed();
    let sluis = start(&network, backend, "egress", &[(2, "priority = 1"), (2, "")]);
    let shaped = std::fs::read_to_string(sluis.state_dir().with_file_name("policy.toml")).unwrap();
    let (before, after) = shaped.rsplit_once("\"shape\"").unwrap();
    sluis.apply(&format!("{before}\"drop\"{after}"), "").success();
    let [policed] = udp::send_while(&network, [Flow::throughout(5202, 8 * MBIT)], || {
        assert_within("the shaped one", tcp_rates(&network, 1)[0], 12e6, 0.05);
    });
    assert!(policed.received() as f64 >= 0.97 * policed.send_times.len() as f64);
}

#[test]
fn native_status_and_top_show_the_tree_and_what_each_child_borrows() {
    let network = Network::pair();
    let sluis = start(&network, "police", "egress", &[(4, ""), (2, r#"parent = "inner""#)]);
    udp::send_while(&network, [Flow::throughout(5202, 30 * MBIT)], || {
        thread::sleep(std::time::Duration::from_millis(3200));
        let (status, text) = (sluis.status(), sluis.sluis("status").success());
        println!("{text}");
        assert_within("the rule borrows", status["rules"][1]["borrowed_bps"].as_f64().unwrap(), 18e6, 0.1);
        assert_within("its group borrows", status["groups"][1]["borrowed_bps"].as_f64().unwrap(), 10e6, 0.1);
        let screen = Terminal::run(&sluis.command("top"), 80, 24).wait_for("borrowed");
        println!("{screen}");
        assert!([text, screen].iter().all(|shown| shown.contains("├ port-5201") && shown.contains("  └ port-5202")));
    });
    sluis.sluis("set port-5201 --cir 11mbit").failure(2, "are guaranteed 21 Mbit/s in all");
    sluis.sluis("set uplink --cir 30mbit").success();
    assert_eq!(sluis.rule("port-5202")["ceil_bps"], 30 * MBIT);
}
