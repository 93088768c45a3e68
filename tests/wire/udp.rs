//! Rates on real UDP traffic.

use sluis_lab::{
    MBIT, assert_within,
    daemon::{Instance, bytes, packets, rule},
    is_emulated,
    topology::Network,
    udp::{self, Flow},
};

use crate::support::{HOOKS, start_on};

fn delivers_bc_plus_cir_times_t(mbit: u64) {
    for hook in HOOKS {
        let (network, cir) = (Network::pair(), mbit * MBIT);
        let keys = |port| format!(r#"match = {{ dst-port = {port} }}; cir = "{mbit}mbit""#);
        let sluis = start_on(&network, hook, &[("greedy", &keys(1)), ("modest", &keys(2))]);
        let [greedy, modest, unmatched] =
            udp::send(&network, [Flow::new(1, 2 * cir, 2.0), Flow::new(2, cir / 2, 2.0), Flow::new(3, MBIT, 2.0)]);

        let expected_bits = cir as f64 * (0.25 + greedy.sending_seconds());
        assert_within(&format!("{mbit} Mbit/s at {hook:?}"), greedy.received_bits(), expected_bits, 0.01);
        modest.assert_lossless();
        unmatched.assert_lossless();

        let counted = sluis.rule("greedy");
        assert_eq!(
            (packets(&counted, "conform"), bytes(&counted, "conform")),
            (greedy.received(), 1250 * greedy.received())
        );
        assert_eq!(packets(&counted, "dropped"), greedy.flow.count - greedy.received());
        assert!(packets(&sluis.status(), "unmatched") >= unmatched.received());
    }
}

#[test]
fn twice_cir_delivers_bc_plus_cir_times_t_at_1_mbit() {
    delivers_bc_plus_cir_times_t(1);
}

#[test]
fn twice_cir_delivers_bc_plus_cir_times_t_at_10_mbit() {
    delivers_bc_plus_cir_times_t(10);
}

#[test]
fn native_twice_cir_delivers_bc_plus_cir_times_t_at_100_mbit() {
    assert!(!is_emulated());
    delivers_bc_plus_cir_times_t(100);
}

#[test]
fn ipv4_and_ipv6_draw_on_one_budget() {
    let network = Network::pair();
    // Twenty frames and not one more, even if the rule also meets a multicast listener report.
    let _sluis = Instance::with_rule(&network, "ingress", r#"cir = "1bit"; bc = "26kB""#);
    let [ipv4, ipv6] = udp::send(&network, [Flow::burst(1, 15), Flow { ipv6: true, ..Flow::burst(2, 15) }]);
    assert_eq!(ipv4.received() + ipv6.received(), 20);
}

#[test]
fn each_source_has_its_own_bucket_and_status_counts_the_flows() {
    let network = Network::pair();
    network.sender.namespace.run("ip address add 10.0.1.7/24 dev tx0");
    let sluis = Instance::with_rule(
        &network,
        "ingress",
        r#"match = { protocol = "udp" }; per = "src"; cir = "1bit"; bc = "10kB""#,
    );
    let flows = [
        Flow::burst(1, 20),
        Flow { source: Some([10, 0, 1, 7].into()), ..Flow::burst(2, 20) },
        Flow { ipv6: true, ..Flow::burst(3, 20) },
    ];
    assert_eq!(udp::send(&network, flows).map(|delivery| delivery.received()), [8; 3]);
    assert_eq!(sluis.rule("test")["active_flows"], 3);
}

#[test]
fn interfaces_share_one_budget_unless_per_names_the_interface() {
    for (per, expected) in [("", 8), (r#"per = "interface""#, 16)] {
        let network = Network::routed();
        let keys = format!(r#"match = {{ protocol = "udp" }}; cir = "1bit"; bc = "10kB"; {per}"#);
        let _sluis = Instance::running(&network.enforcer("ingress").namespace, &rule("both", "*0", "ingress", &keys));
        let [forth] = udp::send(&network, [Flow::burst(1, 20)]);
        let [back] = udp::send(
            &Network { sender: network.receiver, receiver: network.sender, router: None },
            [Flow::burst(1, 20)],
        );
        assert_eq!(forth.received() + back.received(), expected);
    }
}

#[test]
fn status_shows_the_offered_and_the_passed_rate() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "egress", r#"cir = "2mbit""#);
    udp::send_while(&network, [Flow::new(1, 4 * MBIT, 3.5)], || {
        std::thread::sleep(std::time::Duration::from_millis(2600));
        let (rule, text) = (sluis.rule("test"), sluis.sluis("").success());
        assert_within("offered", rule["offered_bps"].as_f64().unwrap(), 4e6, 0.25);
        assert_within("passed", rule["passed_bps"].as_f64().unwrap(), 2e6, 0.25);
        for words in ["tx0 (", "CIR 2 Mbit/s, Bc 500 kbit, Tc 250 ms", "offered", "bytes  pass", "bytes  drop"] {
            assert!(text.contains(words), "no {words:?} in:\n{text}");
        }
    });
}
