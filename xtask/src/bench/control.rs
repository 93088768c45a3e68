//! How long the daemon's commands take, from the start of the command to its end.

use std::time::Instant;

use sluis_lab::{
    daemon::{Instance, rule},
    frames::Ip,
    percentile,
    raw::RawSocket,
    topology::Network,
};

use super::table::Table;

const ROUNDS: usize = 21;

pub fn run() {
    let table = Table::start("Commands, until their change is in force", 46, ["", "  Median", " Slowest"]);
    let row = |label: &str, times_ms: Vec<f64>| {
        let [median, slowest] = [0.5, 1.0].map(|share| format!("{:.0} ms", percentile(times_ms.clone(), share)));
        table.row([label, &median, &slowest]);
    };
    let network = Network::pair();
    let sluis = Instance::running(&network.receiver.namespace, &thousand_rules(0, 0));
    let apply = |policy: String| {
        let path = sluis.write("policy.toml", &policy);
        time_ms(&sluis, &format!("apply {path}"), "1 change applied")
    };
    row(
        "`apply`, a new rate for one of 1,000 rules",
        (1..=ROUNDS).map(|round| apply(thousand_rules(round, 0))).collect(),
    );
    row(
        "`apply`, a new match for one of 1,000 rules",
        (1..=ROUNDS).map(|round| apply(thousand_rules(ROUNDS, round))).collect(),
    );
    let set = |round| time_ms(&sluis, &format!("set rule-7 --cir {round}mbit"), "in force");
    row("`set`, on one of 1,000 rules", (1..=ROUNDS).map(set).collect());
    drop(sluis);

    let sluis = Instance::with_rule(&network, "ingress", r#"per = "src"; cir = "1bit"; max-flows = 2000000"#);
    let socket = RawSocket::new(&network.sender);
    for source in 0..1_000_000u32 {
        socket
            .send(&Ip::udp(&std::net::Ipv4Addr::from(0x0b00_0000 + source).to_string(), "10.0.9.9", 1, 2, 60).frame());
    }
    assert!(sluis.sluis("flows test --json").json()["keys"].as_u64() > Some(990_000));
    row("`flows`, with 1,000,000 keys", (0..5).map(|_| time_ms(&sluis, "flows test", "the heaviest 20")).collect());
}

fn time_ms(sluis: &Instance, command: &str, expected: &str) -> f64 {
    let start = Instant::now();
    let output = sluis.sluis(command).success();
    assert!(output.contains(expected), "{output}");
    start.elapsed().as_secs_f64() * 1e3
}

/// The steps are added to the rate and to the port of the middle rule.
fn thousand_rules(rate_step: usize, port_step: usize) -> String {
    let one = |number: usize| {
        let (mbit, port) = if number == 500 { (10 + rate_step, 1500 + port_step) } else { (10, 1000 + number) };
        let keys = format!(
            r#"match = {{ src = "10.{}.{}.0/24", protocol = "tcp", dst-port = {port} }}; cir = "{mbit}mbit""#,
            100 + number / 256,
            number % 256
        );
        rule(&format!("rule-{number}"), "rx0", "ingress", &keys)
    };
    (0..1000).map(one).collect()
}
