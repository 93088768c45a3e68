//! `cargo xtask demo`.

use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use sluis_lab::{
    MBIT,
    daemon::{Instance, rule},
    load::ping_ms,
    redis::Fleet,
    tcp::Bulk,
    topology::Network,
    udp::{self, Delivery, Flow},
};

const SECONDS: u64 = 5;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Scene {
    /// UDP through a policer, and TCP policed and shaped
    #[default]
    Node,
    /// Three nodes that share one rate through Redis
    Cluster,
}

pub fn run(scene: Scene) -> Result<()> {
    if scene == Scene::Cluster {
        share_a_rate();
    } else {
        police_udp();
        police_and_shape_tcp();
    }
    Ok(())
}

fn share_a_rate() {
    const PHASE_S: u64 = 5;
    const OFFERS_MBIT: [[u64; 4]; 3] = [[40, 40, 40, 40], [0, 5, 5, 5], [0, 0, 40, 40]];
    let (fleet, keys) = (Fleet::new(3), r#"cir = "30mbit"; scope = "cluster""#);
    println!(
        "Three nodes and a Redis, each in a network namespace. The first runs this policy:\n\n{}",
        Fleet::policy(0, keys, "")
    );
    let (mut redis, nodes) = (fleet.start_redis(), fleet.start_all(keys, ""));
    println!("Sending UDP for {} s; Redis is killed after {} s...\n", 4 * PHASE_S, 3 * PHASE_S - 2);
    let mut status = String::new();
    let deliveries = fleet.offer(&OFFERS_MBIT, PHASE_S as f64, || {
        std::thread::sleep(Duration::from_secs(3 * PHASE_S - 2));
        status = nodes[0].sluis("status").success();
        redis.process.signal(Signal::KILL);
    });
    println!("Mbit/s  {:>22}{:>22}{:>22}", "edge-1", "edge-2", "edge-3");
    println!("second  {}{:>11}", format!("{:>11}{:>11}", "offered", "delivered").repeat(3), "in all");
    for second in 0..4 * PHASE_S {
        let flows = || deliveries.iter().map(|flows| &flows[(second / PHASE_S) as usize]);
        let total_mbit: f64 = flows().map(|flow| flow.bps_within(second as f64..second as f64 + 1.0) / 1e6).sum();
        println!(
            "{:>6}  {}{total_mbit:>11.2}",
            second + 1,
            flows().map(|flow| rates_in(flow, second)).collect::<String>()
        );
    }
    println!("\nWithout Redis, a node keeps its lease for 3 s, and then at most an even share.");
    println!("\n$ sluis status    # on edge-1, before that\n{status}");
}

fn police_and_shape_tcp() {
    println!("One CUBIC flow for {SECONDS} s through cir = \"20mbit\", first policed, then shaped...\n");
    let seconds: String = (1..=SECONDS).map(|second| format!("{:>7}", format!("{second} s"))).collect();
    println!("{:<18}{seconds}{:>12}{:>12}", "Mbit/s in", "resent", "pings lost");
    for exceed in ["drop", "shape"] {
        let network = Network::pair();
        let _sluis = Instance::with_rule(&network, "ingress", &format!(r#"cir = "20mbit"; exceed = "{exceed}""#));
        let (pings, mut answered) = (200, 0);
        let transfer =
            Bulk::new("cubic", 1, SECONDS as u32).run_while(&network, || answered = ping_ms(&network, pings).len());
        let rates: String = transfer.wire_bps_by_second().iter().map(|bps| format!("{:>7.1}", bps / 1e6)).collect();
        println!(
            "{:<18}{rates}{:>12}{:>12}",
            format!("exceed = {exceed:?}"),
            transfer.retransmissions(),
            pings - answered
        );
    }
}

fn police_udp() {
    let network = Network::pair();
    let policy = rule(
        "per-flow",
        "rx0",
        "ingress",
        r#"match = { protocol = "udp", dst-port = "5001-5002" }; per = "flow"; cir = "10mbit""#,
    );
    println!("Two network namespaces, joined by a veth pair. The receiver runs sluis with this policy:\n\n{policy}");
    let sluis = Instance::running(&network.receiver.namespace, &policy);

    println!("Sending three UDP flows for {SECONDS} s...\n");
    let flows = [(5001, 30), (5002, 6), (9000, 30)].map(|(port, mbit)| Flow::new(port, mbit * MBIT, SECONDS as f64));
    let mut status = String::new();
    let deliveries = udp::send_while(&network, flows, || {
        std::thread::sleep(Duration::from_secs(SECONDS - 1));
        status = sluis.sluis("status").success();
    });
    println!("Mbit/s  {:>22}{:>22}{:>22}", "5001: over its rate", "5002: under its rate", "9000: no rule");
    println!("second  {}", format!("{:>11}{:>11}", "offered", "delivered").repeat(3));
    for second in 0..SECONDS {
        println!("{:>6}  {}", second + 1, deliveries.each_ref().map(|delivery| rates_in(delivery, second)).concat());
    }
    println!("\nThe bucket starts full, so the first second also carries Bc: 250 ms worth.");
    println!("\n$ sluis status\n{status}");
}

fn rates_in(delivery: &Delivery, second: u64) -> String {
    let offered = delivery.send_times.iter().filter(|sent| sent.as_secs() == second).count();
    let delivered = delivery.arrivals.iter().filter(|arrival| arrival.sent.as_secs() == second).count();
    [offered, delivered]
        .map(|frames| format!("{:>11.2}", (frames * delivery.flow.frame_bytes * 8) as f64 / 1e6))
        .concat()
}
