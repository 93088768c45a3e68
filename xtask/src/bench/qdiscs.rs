//! What it costs to set qdiscs up, to change them and to remove them.

use std::{
    thread,
    time::{Duration, Instant},
};

use sluis_lab::{
    daemon::{Instance, rule},
    is_emulated,
    namespace::Namespace,
    topology::Network,
    udp::{self, Flow},
};

use super::table::Table;

const SHAPE: &str = r#"cir = "10mbit"; exceed = "shape""#;

/// HTB on the host's kernel, and fq in QEMU.
pub fn run() {
    if is_emulated() {
        loss_at_a_start();
        commands_on_fq();
    } else {
        starts_on_htb();
    }
}

fn starts_on_htb() {
    let table = Table::start("HTB", 44, ["", "   Start", "Its CPU time", "Removal"]);
    let row = |label: String, taps: usize, rules: String| {
        let namespace = Namespace::create();
        namespace.run_ip_batch((0..taps).map(|number| format!("tuntap add tap{number} mode tap")));
        namespace.run_ip_batch((0..taps).map(|number| format!("link set tap{number} up")));
        let shapers: String = (0..taps).map(|number| format!("[interface.tap{number}]\nshaper = \"htb\"\n")).collect();
        let policy = rules + &shapers;
        let start = Instant::now();
        let mut sluis = Instance::running(&namespace, &policy);
        let start_time = start.elapsed();
        let cpu_time = sluis.daemon().cpu_time();
        // Unlike a stop, this keeps the hooks, which take longer to remove than the qdiscs.
        let removal = Instant::now();
        sluis.apply(&policy.replace(r#""shape""#, r#""drop""#), "").success();
        table.row([label, seconds(start_time), seconds(cpu_time), seconds(removal.elapsed())]);
        assert!(!namespace.run("tc qdisc show").contains("htb"));
    };
    for taps in [20, 40, 80] {
        let rules = rule("test", "tap*", "egress", &format!(r#"{SHAPE}; per = "interface""#));
        row(format!("A rule with `per = \"interface\"` on {taps} taps"), taps, rules);
    }
    for taps in [250, 1000] {
        row(format!("A rule without `per` on {taps} taps"), taps, rule("test", "tap*", "egress", SHAPE));
    }
    for count in [1, 2, 5] {
        let one = |port| {
            let keys = format!(r#"{SHAPE}; per = "dst"; match = {{ dst-port = {port} }}"#);
            rule(&format!("rule-{port}"), "tap0", "egress", &keys)
        };
        row(format!("Rules with `per = \"dst\"` on one tap: {count}"), 1, (1..=count).map(one).collect());
    }
}

fn loss_at_a_start() {
    const PACKETS_PER_MS: u64 = 2;
    const FRAME_BYTES: usize = 125;
    let table =
        Table::start("Installing fq on 768 allocated queues", 14, ["Queues in use", "Deactivations", "Traffic lost"]);
    for in_use in [1, 8, 64] {
        let network = Network::pair_with("numtxqueues 768 numrxqueues 768");
        let namespace = &network.sender.namespace;
        namespace.run(&format!("ethtool --set-channels tx0 tx {in_use}"));
        let policy = rule("test", "tx0", "egress", &format!("{SHAPE}; match = {{ dst-port = 1 }}"));
        let rate_bps = PACKETS_PER_MS * 1000 * 8 * FRAME_BYTES as u64;
        // That takes the carrier away for a moment.
        thread::sleep(Duration::from_secs(2));
        let unshaped = Flow { ends_with_work: true, ..Flow::of_frames(2, rate_bps, 120.0, FRAME_BYTES) };
        let mut sluis = Instance::new(namespace);
        let [delivery] = udp::send_while(&network, [unshaped], || sluis.start(&policy));
        let lost_packets = delivery.send_times.len() as u64 - delivery.received();
        // One for mq, and one for each child.
        let deactivations = 1 + namespace.run("tc qdisc show dev tx0").matches("qdisc prio").count();
        table.row([in_use.to_string(), deactivations.to_string(), format!("{} ms", lost_packets / PACKETS_PER_MS)]);
    }
}

fn commands_on_fq() {
    let table = Table::start("fq on 32 devices with 64 queues each", 30, ["", "The daemon's CPU time"]);
    let namespace = Namespace::create();
    let queues = "numtxqueues 64 numrxqueues 64";
    namespace
        .run_ip_batch((0..16).map(|pair| format!("link add v{pair}a {queues} type veth peer name v{pair}b {queues}")));
    let policy = rule("shaper", "v*", "egress", SHAPE) + &rule("policer", "v*", "ingress", r#"cir = "1mbit""#);
    let mut sluis = Instance::running(&namespace, &policy);
    // By then it has its spare program.
    thread::sleep(Duration::from_secs(5));
    for command in ["status", "set policer --cir 2mbit", "set shaper --cir 50mbit"] {
        let before = sluis.daemon().cpu_time();
        sluis.sluis(command).success();
        table.row([format!("`{command}`"), seconds(sluis.daemon().cpu_time() - before)]);
    }
}

fn seconds(time: Duration) -> String {
    format!("{:.2} s", time.as_secs_f64())
}
