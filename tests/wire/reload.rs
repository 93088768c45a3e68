//! Changing the policy under traffic.

use std::{
    net::TcpListener,
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::json;
use sluis_lab::{
    MBIT, assert_within,
    daemon::{Instance, packets, passed, rule},
    topology::Network,
    udp::{self, Flow},
    wait_until,
};

use crate::support::{configuration, directions_for, on_both_backends, policy};

on_both_backends!(
    reload_100_times_loses_no_conforming_packet_and_gives_no_burst and police,
    rate_change_neither_stalls_nor_gives_credit and police,
);

const MODEST: (&str, &str) = ("modest", r#"match = { dst-port = 1 }; cir = "4mbit"; bc = "125kB""#);
const GREEDY: (&str, &str) = ("greedy", r#"match = { dst-port = 2 }; cir = "1mbit"; bc = "125kB""#);
const KEYED: (&str, &str) =
    ("keyed", r#"match = { dst-port = 3 }; cir = "1mbit"; bc = "125kB"; per = "src"; max-flows = 8"#);
/// Twenty frames, and no more during a test.
const TWENTY_FRAMES: &str = r#"match = { dst-port = 1 }; cir = "1bit"; bc = "25kB""#;

fn reload_100_times_loses_no_conforming_packet_and_gives_no_burst(treatment: &str) {
    for direction in directions_for(treatment) {
        let network = Network::pair();
        let host = network.enforcer(direction);
        // The rules move, and another comes and goes.
        let version = |round: usize| {
            let passing =
                (format!("passing-{round}"), format!(r#"match = {{ dst-port = 9 }}; cir = "{}kbit""#, round + 1));
            let mut rules = [MODEST, GREEDY, KEYED, (&passing.0, &passing.1)];
            rules.rotate_left(round % 4);
            policy(treatment, host.interface, direction, &rules)
        };
        let mut sluis = Instance::running(&host.namespace, &version(0));
        let flows = [(1, 1), (2, 2), (3, 2)].map(|(port, mbit)| Flow::throughout(port, mbit * MBIT));
        let [modest, greedy, keyed] = udp::send_while(&network, flows, || {
            for round in 1..100 {
                assert_eq!(sluis.apply(&version(round), "--json").json()["applied"], true);
            }
            sluis.write("policy.toml", &version(100));
            sluis.daemon().signal(Signal::HUP);
            wait_until("SIGHUP has reloaded", || sluis.status()["rules"][3]["name"] == "passing-100");
            sleep(Duration::from_secs(1));
        });
        modest.assert_lossless();
        for (name, delivery) in [("modest", &modest), ("greedy", &greedy), ("keyed", &keyed)] {
            assert_eq!(passed(&sluis.rule(name)), delivery.received(), "{name}");
        }
        for delivery in [greedy, keyed] {
            // A shaper also lets out what waited at the end. One fresh burst would be a second's worth.
            let seconds = delivery.sending_seconds();
            let excess_s = delivery.received_bits() / 1e6 - 1.0 - seconds;
            assert!((-0.1..0.3).contains(&excess_s), "{excess_s} s worth more than Bc + CIR * t in {seconds} s");
        }
    }
}

fn rate_change_neither_stalls_nor_gives_credit(treatment: &str) {
    for direction in directions_for(treatment) {
        let network = Network::pair();
        network.receiver.receive_in_order();
        let host = network.enforcer(direction);
        let at = |mbit| {
            let keys = format!(r#"match = {{ dst-port = "1-2" }}; cir = "{mbit}mbit"; bc = "250kB""#);
            policy(treatment, host.interface, direction, &[("test", &keys)])
        };
        let sluis = Instance::running(&host.namespace, &at(1));
        udp::send(&network, [Flow { linger: Duration::ZERO, ..Flow::burst(2, 100) }]);
        let (start, mut marks_s) = (Instant::now(), Vec::new());
        let [delivery] = udp::send_while(&network, [Flow::throughout(1, 10 * MBIT)], || {
            for (mbit, ms) in [(100, 1500), (1, 1000), (5, 1000), (1, 1500)] {
                sluis.apply(&at(mbit), "").success();
                marks_s.push(start.elapsed().as_secs_f64());
                sleep(Duration::from_millis(ms));
            }
        });
        let within =
            |phase: usize, from_s: f64, to_s: f64| delivery.bps_within(marks_s[phase] + from_s..marks_s[phase] + to_s);
        assert_within("all that is offered", within(0, 0.7, 1.4), 10e6, 0.1);
        // The bucket is full by then. Bc lasts 0.22 s at the 9 Mbit/s that are too much, and a shaper's
        // queue 0.03 s; what 100 Mbit/s minted beyond Bc would last for seconds.
        let before_gaps = delivery.arrivals.windows(2).filter(|pair| pair[1].sequence > pair[0].sequence + 1);
        let first_loss_s = before_gaps.map(|pair| pair[0].sent.as_secs_f64()).find(|&sent_s| sent_s > marks_s[0] + 0.7);
        assert!((marks_s[0] + 1.7..marks_s[1] + 0.35).contains(&first_loss_s.unwrap()), "{first_loss_s:?} {marks_s:?}");
        assert_within("5 Mbit/s", within(2, 0.3, 0.9), 5e6, 0.1);
        assert_within("1 Mbit/s again", within(3, 0.4, 1.4), 1e6, 0.1);
        let longest_gap = delivery.arrivals.windows(2).map(|pair| pair[1].received - pair[0].received).max().unwrap();
        assert!(longest_gap < Duration::from_millis(200), "it stalled for {longest_gap:?}");
    }
}

#[test]
fn a_half_full_bucket_keeps_its_level_through_any_change() {
    let changes = [
        ("", r#"match = { dst-port = 1 }; cir = "9bit"; bc = "25kB""#),
        ("", r#"match = { port = 1 }; cir = "1bit"; bc = "25kB"; [interface.rx0]; hook = "xdp""#),
        (r#"per = "src""#, &format!(r#"{TWENTY_FRAMES}; per = "src"; max-flows = 64"#)),
    ];
    for (first_keys, second) in changes {
        let network = Network::pair();
        let sluis = Instance::with_rule(&network, "ingress", &format!("{TWENTY_FRAMES}; {first_keys}"));
        udp::send(&network, [Flow::burst(1, 10)])[0].assert_lossless();
        sluis.apply(&rule("test", "rx0", "ingress", second), "").success();
        assert_eq!(udp::send(&network, [Flow::burst(1, 30)])[0].received(), 10, "{second}");
        assert_eq!(packets(&sluis.rule("test"), "conform"), 20);
    }
}

#[test]
fn every_packet_meets_the_old_policy_or_the_new() {
    // Both policies drop every packet. Half of one with half of the other would let some pass.
    let version = |round: usize| {
        let mut rules = [(1, "drop"), (2, "pass")].map(|(port, action)| {
            rule(
                &format!("{action}-{round}"),
                "rx0",
                "ingress",
                &format!(r#"match = {{ dst-port = {port} }}; action = "{action}""#),
            )
        });
        rules.rotate_left(round % 2);
        rules.concat() + &format!("[interface.rx0]\nhook = {:?}", ["tc", "tc", "xdp-generic"][round % 3])
    };
    let network = Network::pair();
    let sluis = Instance::running(&network.receiver.namespace, &version(0));
    let [delivery] = udp::send_while(&network, [Flow::throughout(1, 40 * MBIT)], || {
        (1..20).for_each(|round| _ = sluis.apply(&version(round), "").success());
    });
    assert_eq!(delivery.received(), 0);
}

#[test]
fn a_bad_or_refused_policy_leaves_the_old_one_whole() {
    let network = Network::pair();
    let namespace = &network.receiver.namespace;
    namespace.run("ip link add br0 type bridge");
    let mut sluis = Instance::with_rule(&network, "ingress", TWENTY_FRAMES);
    udp::send(&network, [Flow::burst(1, 10)]);
    let before = configuration(namespace, "rx0");
    let _taken = namespace.enter(|| TcpListener::bind("127.0.0.1:9641")).unwrap();

    let faster = rule("test", "rx0", "ingress", r#"cir = "1gbit"; exceed = "shape""#)
        + &rule("out", "rx0", "egress", TWENTY_FRAMES);
    let on_bridge = rule("bridge", "br0", "ingress", TWENTY_FRAMES) + "[interface.br0]\nhook = \"xdp\"";
    sluis.apply(&(faster.clone() + &on_bridge), "").failure(1, "does not support XDP");
    sluis.apply(&(faster.clone() + "[metrics]\nlisten = \"127.0.0.1:9641\""), "").failure(1, "cannot serve metrics");
    sluis.sluis("apply /dev/null").failure(2, "cannot read");
    let errors = sluis.apply(&faster.replace("1gbit", "1gbps"), "").failure(2, "policy.toml:5:7");
    assert!(errors.contains("^^^"), "{errors}");
    sluis.daemon().signal(Signal::HUP);
    wait_until("the failure is logged", || sluis.daemon().output().contains("stays in force"));

    assert_eq!(configuration(namespace, "rx0"), before);
    assert_eq!(udp::send(&network, [Flow::burst(1, 30)])[0].received(), 10);
    assert_eq!(packets(&sluis.rule("test"), "conform"), 20);
}

#[test]
fn a_dry_run_shows_the_difference_of_a_folder_and_changes_nothing() {
    let network = Network::pair();
    let one = |name: &str, port: u16, cir: &str| {
        rule(name, "rx0", "ingress", &format!(r#"match = {{ port = {port} }}; cir = "{cir}""#))
    };
    let old = [one("a", 1, "1mbit"), one("b", 2, "1mbit"), one("c", 3, "1mbit"), one("d", 4, "1mbit")].concat();
    let sluis = Instance::running(&network.receiver.namespace, &old);
    assert_eq!(sluis.apply(&format!("# a comment\n{old}"), "").success(), "the policy is unchanged\n");

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("1.toml"), one("d", 4, "1mbit") + &one("a", 1, "2mbit")).unwrap();
    std::fs::write(folder.path().join("2.toml"), one("b", 2, "1mbit") + &one("e", 5, "1mbit")).unwrap();
    let apply = |options: &str| sluis.sluis(&format!("apply {} {options}", folder.path().display()));
    let answer = apply("--dry-run --json").json();
    let changes: Vec<_> =
        answer["changes"].as_array().unwrap().iter().map(|change| json!([change["kind"], change["subject"]])).collect();
    assert_eq!(
        json!(changes),
        json!([["changed", "rule a"], ["added", "rule e"], ["removed", "rule c"], ["moved", "rule d"]])
    );
    let text = apply("--dry-run").success();
    assert!(text.contains("changed rule a\n  - cir = \"1 Mbit/s\"\n  + cir = \"2 Mbit/s\"\n"), "{text}");
    assert_eq!(sluis.rule("a")["cir_bps"], MBIT);
    assert!(apply("").success().ends_with("4 changes applied\n"));
    assert_eq!(sluis.rule("a")["cir_bps"], 2 * MBIT);
}

#[test]
fn an_unconfirmed_policy_rolls_back_by_itself() {
    let network = Network::pair();
    let at = |mbit: u64| rule("test", "rx0", "ingress", &format!(r#"cir = "{mbit}mbit""#));
    let sluis = Instance::running(&network.receiver.namespace, &at(1));
    sluis.apply(&at(2), "--confirm 1h").success();
    assert!(sluis.sluis("status").success().contains("unless `sluis confirm` follows"));
    sluis.apply(&at(3), "--confirm 1s").success();
    wait_until("the last confirmed policy is back", || sluis.rule("test")["cir_bps"] == MBIT);
    sluis.sluis("confirm").failure(1, "no change waits");

    sluis.apply(&at(4), "--confirm 2s").success();
    sluis.sluis("confirm").success();
    sleep(Duration::from_millis(2400));
    assert_eq!(sluis.rule("test")["cir_bps"], 4 * MBIT);
}

#[test]
fn a_file_that_a_failed_write_has_emptied_removes_nothing_unless_forced() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "ingress", "cir = '1mbit'");
    sluis.apply("\n", "").failure(2, "policy.toml is empty");
    assert_eq!(sluis.rule("test")["cir_bps"], 1_000_000);
    assert!(sluis.apply("", "--force").success().contains("removed rule test"));
}
