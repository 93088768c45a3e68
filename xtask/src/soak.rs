//! `cargo xtask soak`: traffic through two nodes, while their policies, daemons, interfaces and Redis are upset at random.

use std::{
    fs, thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use rustix::process::Signal;
use sluis_lab::{
    MBIT,
    daemon::{Instance, packets, passed, rule},
    redis::{Fleet, Redis, wait_for_leases},
    udp::{self, Delivery, Flow},
};

use crate::bench::table::Table;

const ROUND_S: f64 = 20.0;
/// Each rule takes one flow: its name, its keys, and the Mbit/s that it is offered.
const RULES: [(&str, &str, u64); 4] = [
    ("test", "cir = '6mbit'; scope = 'cluster'", 8),
    ("greedy", "cir = '2mbit'; per = 'src'", 5),
    ("modest", "cir = '@mbit'", 1),
    ("shaped", "cir = '2mbit'; exceed = 'shape'", 3),
];

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value_t = 10)]
    minutes: u32,
    /// To repeat the order of the upsets
    #[arg(long)]
    seed: Option<u64>,
}

struct Soak {
    fleet: Fleet,
    redis: Redis,
    /// Only the first is ever killed, so that a leak adds up in the second.
    nodes: Vec<Instance>,
    random: u64,
}

/// What must stay flat.
#[derive(Clone, Copy, Debug)]
struct Footprint {
    memory_bytes: u64,
    descriptors: usize,
    pins: [usize; 2],
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let seed = arguments.seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    let headings = ["Round", "Upsets", "Cluster", "Greedy", "Shaped", "Modest lost", " Memory", "Descriptors", "Pins"];
    let table = Table::start(&format!("Soaking from --seed {seed}. Rates are shares of CIR."), 5, headings);
    let (mut soak, mut first) = (Soak::start(seed), None);
    for round in 1..=(f64::from(arguments.minutes) * 60.0 / ROUND_S).ceil() as u32 {
        let before = soak.counts();
        let (deliveries, upsets) = soak.run_round();
        let footprint = soak.settle();
        check_counters(&deliveries, &before, &soak.counts());
        let [cluster, greedy, shaped] = check_rates(&deliveries).map(|share| format!("{:.1}%", 100.0 * share));
        let Footprint { memory_bytes, descriptors, pins } = footprint;
        let memory = format!("{:.1} MB", memory_bytes as f64 / 1e6);
        let lost: u64 = deliveries.iter().map(|[_, _, modest, _]| modest.flow.count - modest.received()).sum();
        table.row([
            round.to_string(),
            upsets.to_string(),
            cluster,
            greedy,
            shaped,
            lost.to_string(),
            memory,
            descriptors.to_string(),
            pins[0].to_string(),
        ]);
        let first: Footprint = *first.get_or_insert(footprint);
        assert_eq!(lost, 0, "a conforming flow lost packets");
        assert!(
            memory_bytes < first.memory_bytes + (4 << 20) && descriptors <= first.descriptors + 2 && pins == first.pins,
            "from {first:?} to {footprint:?}"
        );
    }
    println!("\nEvery bound held, every packet was counted once, and nothing grew.");
    Ok(())
}

impl Soak {
    fn start(seed: u64) -> Self {
        let fleet = Fleet::new(2);
        let nodes: Vec<_> =
            (0..2).map(|node| Instance::running(&fleet.nodes[node].receiver.namespace, &policy(node, 0))).collect();
        let redis = fleet.start_redis();
        wait_for_leases(&nodes);
        Self { fleet, redis, nodes, random: seed }
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) % bound
    }

    fn run_round(&mut self) -> (Vec<[Delivery; 4]>, usize) {
        let flows = || {
            [0, 1, 2, 3].map(|rule| Flow {
                linger: Duration::from_secs(1),
                ..Flow::new(5000 + rule as u16, RULES[rule].2 * MBIT, ROUND_S)
            })
        };
        let (networks, end) = (self.fleet.nodes.clone(), Instant::now() + Duration::from_secs_f64(ROUND_S));
        thread::scope(|scope| {
            let senders: Vec<_> = networks.iter().map(|network| scope.spawn(|| udp::send(network, flows()))).collect();
            let upsets = std::iter::from_fn(|| (Instant::now() < end).then(|| self.upset())).count();
            (senders.into_iter().map(|sender| sender.join().unwrap()).collect(), upsets)
        })
    }

    fn upset(&mut self) {
        let (node, variant) = (self.below(2) as usize, self.below(1000));
        let namespace = self.nodes[node].namespace.clone();
        match self.below(16) {
            0..4 => _ = self.nodes[node].apply(&policy(node, variant), "").success(),
            4 => _ = self.nodes[node].apply("[[rule]]\nname = ", "").failure(2, "error"),
            5 => _ = self.nodes[node].sluis(&format!("set modest --cir {}mbit --for 1s", 2 + variant)).success(),
            6 => _ = self.nodes[node].sluis(&format!("block 192.0.2.{} --for 1s", variant % 256)).success(),
            7 | 8 => {
                self.nodes[0].stop_with(if node == 0 { Signal::KILL } else { Signal::USR2 });
                thread::sleep(Duration::from_millis(variant));
                self.nodes[0].start(&policy(0, variant));
            }
            // These fail when the interface is already there, or already gone.
            9 | 10 => {
                _ = namespace.try_run(&format!("ip link add spare{0} up type veth peer name other{0}", variant % 3))
            }
            11 => _ = namespace.try_run(&format!("ip link delete spare{}", variant % 3)),
            12 => _ = namespace.run(&format!("ip link set rx0 mtu {}", 1500 + variant)),
            13 => self.redis.process.signal(if variant % 4 == 0 { Signal::STOP } else { Signal::CONT }),
            14 if variant % 4 == 0 => self.restart_redis(),
            _ => _ = self.nodes[node].sluis("flows greedy").success(),
        }
        thread::sleep(Duration::from_millis(self.below(400)));
    }

    fn restart_redis(&mut self) {
        self.redis.process.signal(Signal::KILL);
        self.redis.process.wait();
        self.redis = self.fleet.start_redis();
    }

    /// Brings all back to how it started, and measures.
    fn settle(&mut self) -> Footprint {
        self.redis.process.signal(Signal::CONT);
        for (number, node) in self.nodes.iter().enumerate() {
            (0..3).for_each(|spare| _ = node.namespace.try_run(&format!("ip link delete spare{spare}")));
            node.apply(&policy(number, 0), "").success();
        }
        wait_for_leases(&self.nodes);
        thread::sleep(Duration::from_millis(2500));
        let count = |folder: String| fs::read_dir(folder).unwrap().count();
        let pins = [0, 1].map(|node| count(format!("{}/bpf", self.nodes[node].state_dir().display())));
        let daemon = self.nodes[1].daemon();
        Footprint {
            memory_bytes: daemon.memory_bytes("RssAnon"),
            descriptors: count(format!("/proc/{}/fd", daemon.id())),
            pins,
        }
    }

    /// For each node and rule: the packets that it took, and those that it passed.
    fn counts(&self) -> Vec<[[u64; 2]; 4]> {
        let count = |rule: serde_json::Value| [passed(&rule) + packets(&rule, "dropped"), passed(&rule)];
        self.nodes.iter().map(|node| RULES.map(|(name, ..)| count(node.rule(name)))).collect()
    }
}

/// The variants differ in a rate, in their order, and in rules that take nothing.
fn policy(node: usize, variant: u64) -> String {
    let own = |(port, (name, keys, _)): (u16, (&str, &str, u64))| {
        rule(
            name,
            "rx0",
            "ingress",
            &format!("match = {{ dst-port = {port} }}; {}", keys.replace('@', &(2 + variant).to_string())),
        )
    };
    let idle = |number| {
        rule(
            &format!("idle-{number}"),
            "spare*",
            "egress",
            &format!("match = {{ port = {number} }}; cir = '1mbit'; per = 'dst'; max-flows = 64"),
        )
    };
    let mut rules: Vec<_> = (5000..).zip(RULES).skip(1).map(own).chain((0..=variant % 7).map(idle)).collect();
    rules.rotate_left(variant as usize % 4);
    Fleet::policy(node, &format!("match = {{ dst-port = 5000 }}; {}", RULES[0].1), "") + &rules.concat()
}

fn check_counters(deliveries: &[[Delivery; 4]], before: &[[[u64; 2]; 4]], after: &[[[u64; 2]; 4]]) {
    for (node, rule) in (0..deliveries.len()).flat_map(|node| (0..RULES.len()).map(move |rule| (node, rule))) {
        let (counted, delivery) =
            ([0, 1].map(|kind| after[node][rule][kind] - before[node][rule][kind]), &deliveries[node][rule]);
        assert_eq!(counted, [delivery.flow.count, delivery.received()], "rule {} on node {node}", RULES[rule].0);
    }
}

/// Returns what the cluster's rule, the policer and the shaper passed.
fn check_rates(deliveries: &[[Delivery; 4]]) -> [f64; 3] {
    let share = |rule: usize, nodes: &[[Delivery; 4]], mbit: f64, least: f64| {
        let seconds = nodes.iter().map(|flows| flows[rule].sending_seconds()).fold(0.0, f64::max);
        let share = nodes.iter().map(|flows| flows[rule].received_bits()).sum::<f64>() / (mbit * 1e6 * seconds);
        // A full bucket, or a full queue, is worth 250 ms.
        assert!((least..=1.0 + 0.3 / seconds).contains(&share), "rule {} passed {share} of its rate", RULES[rule].0);
        share
    };
    let alone = |rule| deliveries.chunks(1).map(|node| share(rule, node, 2.0, 0.97)).fold(f64::MAX, f64::min);
    [share(0, deliveries, 6.0, 0.5), alone(1), alone(3)]
}
