//! Many simulated nodes against one real Redis. They keep the daemon's pace, and take each grant at once.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use sluis_lab::{
    namespace::Namespace,
    percentile,
    redis::{Client, Redis},
};

use super::table::Table;

const SCRIPT: &str = include_str!("../../../daemon/src/control/cluster/exchange.lua");
const WHOLE: f64 = 1e9;
const MAX_ROUNDS: u32 = 60;

struct Node {
    /// For each rule: the share, and the fallback.
    held: Vec<[f64; 2]>,
    epoch: Value,
    roster_version: Value,
}

struct Simulation {
    client: Client,
    script_digest: String,
    nodes: Vec<Node>,
    interval: Duration,
    answer_times_ms: Vec<f64>,
}

pub fn run() {
    let headings = [
        "Nodes and rules",
        "Interval",
        "Redis CPU",
        "Its memory",
        "Answer p50",
        "Answer p99",
        "Settles in",
        "Most given out",
    ];
    let table = Table::start("A third of the nodes is greedy for each rule, and then another third", 15, headings);
    for (size, rules) in [(3, 1), (50, 100), (500, 100)] {
        let redis = Redis::start(&Namespace::create(), "port 0; save ''");
        let mut simulation = Simulation::new(&redis, size, rules);
        simulation.settle(0);
        let statistic = |name: &str| {
            redis
                .run("INFO")
                .lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse::<f64>().ok())
                .unwrap()
        };
        let (start, busy_s) = (Instant::now(), || statistic("used_cpu_user") + statistic("used_cpu_sys"));
        let busy_before_s = busy_s();
        simulation.answer_times_ms.clear();
        let most_given = simulation.settle(1);
        let elapsed_s = start.elapsed().as_secs_f64();
        let [median, slow] =
            [0.5, 0.99].map(|share| format!("{:.2} ms", percentile(simulation.answer_times_ms.clone(), share)));
        table.row([
            format!("{size} and {rules}"),
            format!("{:?}", simulation.interval),
            format!("{:.0}%", 100.0 * (busy_s() - busy_before_s) / elapsed_s),
            format!("{:.1} MB", statistic("used_memory") / 1e6),
            median,
            slow,
            format!("{elapsed_s:.1} s"),
            format!("{:.1}%", 100.0 * most_given),
        ]);
    }
}

impl Simulation {
    fn new(redis: &Redis, size: usize, rules: usize) -> Self {
        let mut client = redis.client();
        let node = |_| Node { held: vec![[WHOLE / 50.0; 2]; rules], epoch: 0.into(), roster_version: 0.into() };
        let interval = (Duration::from_micros(20) * (size * rules) as u32)
            .clamp(Duration::from_millis(100), Duration::from_secs(1));
        Self {
            script_digest: client.call(&["SCRIPT", "LOAD", SCRIPT]),
            client,
            nodes: (0..size).map(node).collect(),
            interval,
            answer_times_ms: Vec::new(),
        }
    }

    /// Until every share is within 2% of fair. Returns the most of a rate that was given out after any turn.
    fn settle(&mut self, shift: usize) -> f64 {
        let (size, rules, start, mut most_given) = (self.nodes.len(), self.nodes[0].held.len(), Instant::now(), 0f64);
        let modest = 0.25 * WHOLE / size as f64;
        let is_greedy = |node: usize, rule: usize| (node + rule + shift).is_multiple_of(3);
        let greedy_counts: Vec<_> =
            (0..rules).map(|rule| (0..size).filter(|&node| is_greedy(node, rule)).count() as f64).collect();
        let fair = |node, rule: usize| {
            if is_greedy(node, rule) {
                (WHOLE - modest * (size as f64 - greedy_counts[rule])) / greedy_counts[rule]
            } else {
                modest
            }
        };
        for round in 0..MAX_ROUNDS {
            for node in 0..size {
                thread::sleep(
                    (self.interval * round + self.interval * node as u32 / size as u32).saturating_sub(start.elapsed()),
                );
                self.take_turn(node, |rule| if is_greedy(node, rule) { WHOLE } else { modest });
                most_given =
                    most_given.max(self.nodes.iter().map(|other| other.held[node % rules][0]).sum::<f64>() / WHOLE);
            }
            let is_fair = |(node, held): (usize, &Node)| {
                held.held.iter().enumerate().all(|(rule, [share, _])| (share / fair(node, rule) - 1.0).abs() < 0.02)
            };
            if self.nodes.iter().enumerate().all(is_fair) {
                return most_given;
            }
        }
        panic!("{size} nodes did not settle in {MAX_ROUNDS} rounds");
    }

    fn take_turn(&mut self, number: usize, demand: impl Fn(usize) -> f64) {
        let node = &mut self.nodes[number];
        let claim = |(rule, [share, fallback]): (usize, &[f64; 2])| {
            (format!("rule-{rule}"), json!([7, demand(rule) as u64, *share as u64, *fallback as u64]))
        };
        let request = json!({
            "id": format!("{number:016x}"), "name": format!("edge-{number}"),
            "epoch": node.epoch, "roster_version": node.roster_version,
            "expected_nodes": 0, "forget_after_ms": 86_400_000, "forget": [], "usage": {},
            "claims": node.held.iter().enumerate().map(claim).collect::<serde_json::Map<_, _>>(),
        })
        .to_string();
        let start = Instant::now();
        let reply = self.client.call(&["EVALSHA", &self.script_digest, "2", "state", "deadlines", &request]);
        self.answer_times_ms.push(start.elapsed().as_secs_f64() * 1e3);
        let reply: Value = serde_json::from_str(&reply).unwrap();
        (node.epoch, node.roster_version) = (reply["epoch"].clone(), reply["roster_version"].clone());
        for (rule, held) in node.held.iter_mut().enumerate() {
            let grant = &reply["grants"][format!("rule-{rule}")];
            *held = ["share", "fallback"].map(|part| grant[part].as_f64().unwrap());
        }
    }
}
