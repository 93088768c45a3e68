//! Changes by command, on top of the file.

use std::{thread::sleep, time::Duration};

use rustix::process::Signal;
use sluis_lab::{
    MBIT,
    daemon::{Instance, packets, rule},
    topology::Network,
    udp::{self, Flow},
    wait_until,
};

use crate::support::{HOOKS, start_on};

const TEN_FRAMES: &str = r#"match = { dst-port = 1 }; cir = "1bit"; bc = "12500B""#;

fn received(network: &Network, port: u16) -> u64 {
    udp::send(network, [Flow::burst(port, 20)])[0].received()
}

#[test]
fn overrides_show_in_status_and_survive_reloads_and_restarts() {
    let network = Network::pair();
    let policy = |mbit| {
        rule("web", "rx0", "ingress", &format!(r#"match = {{ port = 80 }}; cir = "{mbit}mbit""#))
            + &rule("ten", "rx0", "ingress", TEN_FRAMES)
    };
    let mut sluis = Instance::running(&network.receiver.namespace, &policy(1));
    for command in ["set web --cir 7mbit --for 2h", "disable ten", "block 192.0.2.0/24", "limit rx0 --egress 3mbit"] {
        sluis.sluis(command).success();
    }
    sluis.apply(&policy(2), "").success();
    for signal in [Signal::KILL, Signal::TERM] {
        sluis.stop_with(signal);
        sluis.start(&policy(2));
        let text = sluis.sluis("status").success();
        for words in
            ["CIR 7 Mbit/s", "set web --cir 7mbit, ends in ", "[disabled]", "block 192.0.2.0/24", "CIR 3 Mbit/s"]
        {
            assert!(text.contains(words), "no {words:?} in:\n{text}");
        }
        assert_eq!(received(&network, 1), 20);
    }
    sluis.sluis("enable ten").success();
    assert_eq!(received(&network, 1), 10);
    sluis.sluis("unset web").success();
    assert_eq!(sluis.rule("web")["cir_bps"], 2 * MBIT);

    sluis
        .apply(&rule("other", "rx0", "ingress", TEN_FRAMES), "")
        .failure(0, r#"`enable ten` has no effect: there is no rule "ten""#);
    assert_eq!(sluis.sluis("unset --all --json").json()["removed"].as_array().unwrap().len(), 3);
    assert_eq!(sluis.status()["rules"].as_array().unwrap().len(), 1);
}

#[test]
fn a_timed_override_ends_by_itself() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "ingress", r#"cir = "1mbit""#);
    assert_eq!(sluis.sluis("set test --cir 5mbit --for 1s --json").json()["rules"][0]["cir_bps"], 5 * MBIT);
    wait_until("it has ended", || sluis.rule("test")["cir_bps"] == MBIT);
    assert_eq!(sluis.status()["overrides"], serde_json::json!([]));

    for command in ["set test --cir", "limit rx0 --egress"] {
        sluis.sluis(&format!("{command} 2mbit")).success();
        assert_eq!(sluis.sluis(&format!("{command} 3mbit --for 1s --json")).json()["rules"][0]["cir_bps"], 3 * MBIT);
    }
    wait_until("the lasting ones are back", || {
        ["test", "limit-rx0-egress"].iter().all(|name| sluis.rule(name)["cir_bps"] == 2 * MBIT)
    });
}

#[test]
fn the_longest_prefix_blocks_or_allows_ahead_of_the_rules() {
    for hook in HOOKS {
        let network = Network::pair();
        let sluis = start_on(&network, hook, &[("ten", TEN_FRAMES)]);
        let far_end = if hook.0 == "ingress" { &network.sender } else { &network.receiver };
        sluis.sluis("block 10.0.0.0/8").success();
        assert_eq!([received(&network, 1), received(&network, 2)], [0, 0]);
        udp::send(&network, [Flow { ipv6: true, ..Flow::burst(2, 5) }])[0].assert_lossless();
        sluis.sluis(&format!("allow {}", far_end.ipv4)).success();
        assert_eq!(received(&network, 1), 20);
        assert_eq!(["blocked", "allowed"].map(|counter| packets(&sluis.status(), counter)), [40, 20]);

        sluis.sluis(&format!("block {}", far_end.ipv6)).success();
        assert_eq!(udp::send(&network, [Flow { ipv6: true, ..Flow::burst(2, 5) }])[0].received(), 0);
        sluis.sluis("unset --all").success();
        assert_eq!(received(&network, 1), 10);
    }
}

#[test]
fn a_timed_block_ends_on_time_while_the_daemon_is_down() {
    let network = Network::pair();
    // A block holds in both directions, also where the rules are for one.
    let mut sluis = Instance::running(&network.receiver.namespace, &rule("out", "rx0", "egress", TEN_FRAMES));
    sluis.sluis("block 10.0.1.1 --for 2s").success();
    sluis.stop_with(Signal::KILL);
    let [delivery] = udp::send_while(&network, [Flow::throughout(2, MBIT)], || sleep(Duration::from_millis(2500)));
    let first = delivery.arrivals[0];
    assert!((1200..2050).contains(&first.sent.as_millis()), "{first:?}");
    assert_eq!(first.sequence + delivery.received(), delivery.send_times.len() as u64);
}

#[test]
fn a_bad_override_is_refused_and_changes_nothing() {
    let network = Network::pair();
    let peaked = r#"cir = "1mbit"; pir = "2mbit"; exceed = "pass""#;
    let sluis =
        start_on(&network, HOOKS[0], &[("deny", r#"match = { port = 9 }; action = "drop""#), ("peaked", peaked)]);
    for (command, code, words) in [
        ("set peakd --cir 1mbit", 2, r#"did you mean "peaked"?"#),
        ("set peaked --cir 10mbps", 2, "bits/s or bytes/s"),
        ("set peaked --cir 3mbit", 2, "above the rule's `pir`"),
        ("set peaked --cir 3pps", 2, "between bits and packets"),
        ("set deny --cir 1mbit", 2, "has an action and no rate"),
        ("block 10.0.0.1-10.0.0.6", 2, "not an address or a prefix"),
        ("block 10.0.0.1 --for 5", 2, "such as 90s"),
        ("limit rx0 --ingress 1mbit", 1, "takes all that traffic first"),
        ("unset peaked", 1, "has no override"),
    ] {
        sluis.sluis(command).failure(code, words);
    }
    assert_eq!(sluis.status()["overrides"], serde_json::json!([]));
}

#[test]
fn the_newest_command_wins_and_one_that_hides_a_change_of_the_files_says_so() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "ingress", "cir = '1mbit'");
    for command in [
        "limit rx0 --egress 5mbit",
        "set limit-rx0-egress --cir 2mbit",
        "limit rx0 --egress 8mbit",
        "set test --cir 3mbit",
    ] {
        sluis.sluis(command).success();
    }
    assert_eq!(sluis.rule("limit-rx0-egress")["cir_bps"], 8 * MBIT);
    sluis.apply(&rule("test", "rx0", "ingress", "cir = '2mbit'"), "").failure(0, "still decides the rate");
    assert!(sluis.sluis("limit rx9 --egress 1mbit").success().contains("waiting for the interface"));
}

#[test]
fn off_keeps_the_counters_of_subscribers_even_after_a_crash() {
    let network = Network::pair();
    let mut sluis = Instance::new(&network.receiver.namespace);
    sluis.write("s.csv", "id,plan,addresses\nann,p,10.0.1.1");
    sluis.start("[plan.p]\nup = { cir = '1gbit' }\n[subscribers]\nfile = 's.csv'\ninterface = 'rx0'");
    assert_eq!(received(&network, 1), 20);
    sluis.stop_with(Signal::KILL);
    assert!(sluis.sluis("off").success().contains("counters stay in"));
    assert_eq!(sluis.sluis("subscribers --json").json()["subscribers"][0]["up"]["passed"]["packets"], 20);
}
