//! Looking into a running daemon: flows, top, explain, doctor, the metrics and the API.

use std::{fs::File, io::Write, net::TcpStream, os::unix::net::UnixStream, process::Command};

use sluis_lab::{
    MBIT, assert_within,
    daemon::{Instance, exchange, rule},
    process::Outcome,
    terminal::Terminal,
    topology::Network,
    udp::{self, Flow},
    wait_until,
};

use crate::support::{HOOKS, configuration, start_on};

const PER_FLOW: &str = r#"match = { protocol = "udp" }; per = "flow"; cir = "2mbit""#;

#[test]
fn flows_ranks_the_keys_and_shows_their_buckets() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "ingress", PER_FLOW);
    let flows = [Flow::throughout(1, MBIT), Flow { ipv6: true, ..Flow::throughout(2, 8 * MBIT) }, Flow::burst(3, 2)];
    udp::send_while(&network, flows, || {
        let report = sluis.sluis("flows test -n 2 --json").json();
        let [heaviest, second] = &report["flows"].as_array().unwrap()[..] else { panic!("{report}") };
        assert_eq!(report["keys"], 3);
        assert!(heaviest["key"].as_str().unwrap().ends_with("> [fd00:1::2]:2"), "{report}");
        assert!(second["key"].as_str().unwrap().starts_with("udp 10.0.1.1:"), "{report}");
        assert_within("offered", heaviest["offered_bps"].as_f64().unwrap(), 8e6, 0.3);
        assert!(heaviest["fullness"].as_f64() < Some(0.5) && second["fullness"].as_f64() > Some(0.5), "{report}");
        assert!(sluis.sluis("flows test").success().contains("500 kbit (100%)"));
    });
    sluis.sluis("flows nothing").failure(2, "there is no rule");
}

#[test]
fn native_top_shows_rules_graph_and_flows_in_any_terminal() {
    let network = Network::pair();
    let shaped = r#"match = { dst-port = 1 }; cir = "1mbit"; exceed = "shape""#;
    let sluis = start_on(&network, HOOKS[1], &[("uplink", shaped), ("clients", PER_FLOW)]);
    sluis.sluis("top").failure(2, "needs a terminal");
    udp::send_while(&network, [Flow::throughout(1, 2 * MBIT), Flow::throughout(2, 4 * MBIT)], || {
        for (columns, rows) in [(80, 24), (160, 40)] {
            let terminal = Terminal::run(&sluis.command("top"), columns, rows);
            terminal.wait_for("bucket: owes");
            terminal.press("Down");
            let screen = terminal.wait_for("> 10.0.1.2:2");
            println!("{screen}");
            assert!(["> clients", "2 Mbit/s", " ms", "of 1 key", "q quit"].iter().all(|words| screen.contains(words)));
            assert!(screen.contains(|dots| ('\u{2801}'..='\u{28ff}').contains(&dots)), "there is no graph");
            terminal.press("q");
            wait_until("top ends", || terminal.has_closed());
        }
        Terminal::run(&sluis.command("top"), 20, 3).wait_for("q quit");
    });
}

#[test]
fn explain_without_a_file_sees_the_overrides() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "ingress", PER_FLOW);
    let explain = || sluis.sluis("explain --src 192.0.2.1 --protocol udp --json").json();
    assert_eq!(explain()["rule"]["name"], "test");
    sluis.sluis("disable test").success();
    assert_eq!(sluis.sluis("explain --interface rx0 --json").json()["skipped"][0]["reason"], "it is disabled");
    sluis.sluis("enable test").success();
    sluis.sluis("block 192.0.2.0/24 --for 1h").success();
    assert_eq!(explain()["outcome"], "blocked");
}

#[test]
fn native_metrics_pass_promtool_and_follow_the_policy() {
    let network = Network::pair();
    let namespace = &network.receiver.namespace;
    let connect = || namespace.enter(|| TcpStream::connect("127.0.0.1:9641"));
    let rules =
        rule(r#"a "b" \ {é}"#, "rx0", "ingress", r#"match = { port = 1 }; cir = "1bit"; bc = "12500B"; per = "src""#)
            + &rule("shaped", "rx0", "egress", r#"cir = "1mbit"; exceed = "shape""#);
    let sluis = Instance::running(namespace, &rules);
    assert!(connect().is_err());
    sluis.apply(&format!("{rules}[metrics]\nlisten = \"127.0.0.1:9641\""), "").success();
    udp::send(&network, [Flow::burst(1, 25)]);

    let _idle_clients: Vec<_> = (0..100).map(|_| connect().unwrap()).collect();
    let (status, text) = exchange(connect().unwrap(), "GET /metrics", "");
    assert_eq!(status, 200);
    assert!(text.contains(r#"sluis_rule_packets_total{rule="a \"b\" \\ {é}",color="exceed"} 15"#), "{text}");
    assert!(!text.contains("10.0.1.1"));
    let file = File::open(sluis.write("metrics.txt", &text)).unwrap();
    Outcome::of(Command::new("promtool").args(["check", "metrics"]).stdin(file)).success();
    assert_eq!(exchange(connect().unwrap(), "POST /metrics", "").0, 405);
    assert_eq!(exchange(connect().unwrap(), "POST /v1/stop", "").0, 404);

    sluis.apply(&rules, "").success();
    wait_until("the port is closed", || connect().is_err());
}

#[test]
fn slow_and_garbage_clients_do_not_stall_the_api() {
    let network = Network::pair();
    let sluis = Instance::with_rule(&network, "ingress", PER_FLOW);
    let connect = || UnixStream::connect(sluis.state_dir().join("control.sock")).unwrap();
    let openings: [&[u8]; 4] =
        [b"", b"GET /v1/sta", b"POST /v1/apply HTTP/1.1\r\nContent-Length: 99\r\n\r\n{", b"\0\xff\r\n\r\n"];
    let open = |opening: &&[u8]| Some(connect()).inspect(|mut stream| _ = stream.write_all(opening));
    let _clients: Vec<_> = openings.iter().cycle().take(400).map(open).collect();

    let set = r#"{"overrides": [{"kind": "set", "rule": "test", "cir": "5mbit"}], "for": "1h"}"#;
    assert_eq!(exchange(connect(), "POST /v1/override", set).0, 200);
    assert_eq!(sluis.rule("test")["cir_bps"], 5 * MBIT);
    for (request, body, expected) in
        [("POST /v1/apply", "{", 400), ("POST /v1/apply", r#"{"dry-run": true}"#, 400), ("GET /v2", "", 404)]
    {
        let (status, answer) = exchange(connect(), request, body);
        assert!(status == expected && answer.starts_with(r#"{"error":"#), "{status} {answer}");
    }
}

#[test]
fn doctor_names_who_else_is_attached_and_changes_nothing() {
    let network = Network::pair();
    for words in [
        "qdisc add dev rx0 root handle 1: pfifo",
        "qdisc add dev rx0 clsact",
        "filter add dev rx0 ingress prio 7 u32 match u8 0 0",
    ] {
        network.receiver.namespace.run(&format!("tc {words}"));
    }
    let sluis = Instance::with_rule(&network, "ingress", PER_FLOW);
    let before = configuration(&sluis.namespace, "rx0");
    let text = sluis.sluis("doctor").success();
    println!("{text}");
    for words in [
        "pass the verifier",
        "sluis, then a u32 filter at priority 7",
        "pfifo, configured by someone else",
        "replace-qdisc = true",
    ] {
        assert!(text.contains(words), "no {words:?} in:\n{text}");
    }
    assert_eq!(sluis.sluis("doctor --json").json()["usable"], true);
    assert_eq!(configuration(&sluis.namespace, "rx0"), before);
}
