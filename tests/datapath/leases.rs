//! The nodes' leases and the script in a real Redis, on a virtual clock, with traffic as a fluid.

use proptest::prelude::*;
use sluis::{
    control::cluster::{
        demand::{Demand, Throughput},
        lease::{Leases, Scope},
        protocol::{Request, SCRIPT},
    },
    policy::throttle::WHOLE,
    server::redis::keys,
};
use sluis_lab::{
    namespace::Namespace,
    redis::{Client, Redis},
};

use crate::twin::{MS, SECOND, seeded};

const STEP_NS: u64 = 10 * MS;
const LEASE: &str = "a \"rule\" {with} \\ odd\ttext";
/// A node that nobody knows of yet takes this much.
const NEWCOMER: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Whole,
    Cut,
    /// Its requests arrive.
    Deaf,
    /// Its daemon has died, and its data path goes on.
    Dead,
}

struct Node {
    leases: Leases,
    demand: Demand,
    usage: Throughput,
    /// Of the whole rate.
    offered: f64,
    link: Link,
    skew_ns: u64,
    turn_ns: u64,
}

struct Cluster {
    _server: Redis,
    client: Client,
    script_digest: String,
    is_up: bool,
    now_ns: u64,
    store_skew_ms: i64,
    expected_nodes: u32,
    nodes: Vec<Node>,
    /// The most that the nodes could have sent at one moment.
    highest_total: f64,
}

impl Cluster {
    /// Settled.
    fn new(offers: &[f64], expected_nodes: u32) -> Self {
        let server = Redis::start(&Namespace::create(), "port 0; save ''");
        let mut client = server.client();
        let script_digest =
            client.call(&["SCRIPT", "LOAD", &SCRIPT.replace("redis.call('TIME')", "{ 0, ARGV[2] * 1000 }")]);
        let (is_up, now_ns, store_skew_ms, nodes, highest_total) = (true, 0, 1_800_000_000_000, Vec::new(), 0.0);
        let mut cluster = Self {
            _server: server,
            client,
            script_digest,
            is_up,
            now_ns,
            store_skew_ms,
            expected_nodes,
            nodes,
            highest_total,
        };
        offers.iter().for_each(|&offered| cluster.join(offered));
        cluster.run(3.0);
        cluster
    }

    /// Each node's clock is 10 s ahead of the one before.
    fn join(&mut self, offered: f64) {
        let number = self.nodes.len() as u64;
        let (skew_ns, turn_ns) = (10 * SECOND * number, self.now_ns + number * 3 * STEP_NS % (100 * MS));
        let leases = Leases::new(format!("node {number}"), self.now_ns + skew_ns);
        self.nodes.push(Node {
            leases,
            demand: Demand::default(),
            usage: Throughput::default(),
            offered,
            link: Link::Whole,
            skew_ns,
            turn_ns,
        });
    }

    fn share(&self, node: &Node) -> f64 {
        let latest_ns = if node.link == Link::Dead { node.leases.ends_ns() } else { u64::MAX };
        let lease =
            node.leases.lease(LEASE, Scope::Overall, self.expected_nodes, (self.now_ns + node.skew_ns).min(latest_ns));
        lease.share as f64 / WHOLE as f64
    }

    fn rates(&self) -> Vec<f64> {
        self.nodes.iter().map(|node| self.share(node).min(node.offered)).collect()
    }

    fn run(&mut self, seconds: f64) -> &mut Self {
        for _ in 0..(seconds * 1e9) as u64 / STEP_NS {
            self.now_ns += STEP_NS;
            for (number, rate) in self.rates().into_iter().enumerate() {
                let node = &mut self.nodes[number];
                node.usage.passed_tokens += (rate * STEP_NS as f64) as u64;
                node.usage.is_saturated |= rate < node.offered;
                if node.turn_ns <= self.now_ns && node.link != Link::Dead {
                    self.take_turn(number);
                }
            }
            self.highest_total = self.highest_total.max(self.nodes.iter().map(|node| self.share(node)).sum());
        }
        self
    }

    fn take_turn(&mut self, number: usize) {
        let node = &mut self.nodes[number];
        let now_ns = self.now_ns + node.skew_ns;
        let lease = node.leases.lease(LEASE, Scope::Overall, self.expected_nodes, now_ns);
        let demand = node.demand.update(node.usage, SECOND, now_ns);
        let request = Request {
            name: node.leases.id.clone(),
            expected_nodes: self.expected_nodes,
            forget_after_ms: 60_000,
            claims: [(LEASE.to_owned(), node.leases.claim(lease, 7, Some(demand), lease.share))].into(),
            ..node.leases.request()
        };
        let ([state, deadlines], time_ms) =
            (keys("test"), ((self.now_ns / MS) as i64 + self.store_skew_ms).to_string());
        let words = [
            "EVALSHA",
            &self.script_digest,
            "2",
            &state,
            &deadlines,
            &serde_json::to_string(&request).unwrap(),
            &time_ms,
        ];
        match (self.is_up && node.link != Link::Cut)
            .then(|| self.client.call(&words))
            .filter(|_| node.link == Link::Whole)
        {
            Some(reply) => node.leases.accept(&serde_json::from_str(&reply).unwrap(), now_ns),
            None => node.leases.note_failure(),
        }
        (node.usage.is_saturated, node.turn_ns) = (false, self.now_ns + node.leases.interval().as_nanos() as u64);
    }

    fn offer(&mut self, offers: &[f64]) -> &mut Self {
        self.nodes.iter_mut().zip(offers).for_each(|(node, offered)| node.offered = *offered);
        self
    }

    #[track_caller]
    fn assert_fair(&self) {
        let mut offers: Vec<_> = self.nodes.iter().map(|node| node.offered).collect();
        offers.sort_by(f64::total_cmp);
        let even = |served: usize| (1.0 - offers[..served].iter().sum::<f64>()) / (offers.len() - served) as f64;
        let level = (0..offers.len()).find(|&served| offers[served] > even(served)).map_or(f64::MAX, even);
        let (rates, fair) = (self.rates(), self.nodes.iter().map(|node| node.offered.min(level)).collect::<Vec<_>>());
        let is_close = rates.iter().zip(&fair).all(|(rate, fair)| (rate - fair).abs() <= 0.05);
        assert!(
            is_close && rates.iter().sum::<f64>() >= 0.94 * fair.iter().sum::<f64>(),
            "{rates:.3?} against {fair:.3?}"
        );
    }

    #[track_caller]
    fn assert_rates(&self, expected: &[f64]) {
        assert!(
            self.rates().iter().zip(expected).all(|(rate, expected)| (rate - expected).abs() < 0.015),
            "{:.3?}",
            self.rates()
        );
    }

    #[track_caller]
    fn assert_total_held(&self, newcomers: f64) {
        assert!(self.highest_total <= 1.0001 + newcomers * NEWCOMER, "{} was given out", self.highest_total);
    }
}

#[test]
fn native_clock_skew_and_a_store_whose_time_steps_do_not_break_the_total() {
    let mut cluster = Cluster::new(&[2.0, 0.1, 0.0], 0);
    for (step_ms, offers) in
        [(-10_000, [0.0, 2.0, 2.0]), (3_600_000_000, [2.0, 0.0, 0.2]), (-7_200_000_000, [0.1, 0.1, 2.0])]
    {
        cluster.store_skew_ms += step_ms;
        cluster.offer(&offers).run(5.0).assert_fair();
    }
    cluster.assert_total_held(0.0);
}

#[test]
fn native_store_down_gives_even_shares_and_a_newcomer_a_little() {
    let mut cluster = Cluster::new(&[2.0, 0.0, 0.0], 0);
    cluster.is_up = false;
    cluster.offer(&[2.0; 3]).run(7.0).assert_rates(&[0.32; 3]);
    cluster.join(2.0);
    cluster.run(100.0).assert_rates(&[0.32, 0.32, 0.32, NEWCOMER]);
    cluster.is_up = true;
    cluster.run(4.0).assert_fair();
    cluster.assert_total_held(0.0);
}

#[test]
fn native_store_down_gives_an_expected_newcomer_its_even_share() {
    let mut cluster = Cluster::new(&[2.0, 0.0], 3);
    cluster.assert_rates(&[0.665, 0.0]);
    cluster.is_up = false;
    cluster.join(2.0);
    cluster.offer(&[2.0; 3]).run(7.0).assert_rates(&[0.32; 3]);
    cluster.assert_total_held(0.0);
}

#[test]
fn native_a_silent_node_keeps_its_share_through_a_flush_until_it_is_forgotten() {
    let mut cluster = Cluster::new(&[0.0, 2.0, 0.0], 0);
    cluster.nodes[0].link = Link::Cut;
    cluster.offer(&[2.0, 2.0, 0.0]).run(7.0).assert_rates(&[0.32, 0.665, 0.0]);
    cluster.client.call(&["FLUSHALL"]);
    cluster.run(20.0).assert_rates(&[0.32, 0.665, 0.0]);
    cluster.assert_total_held(0.0);
    cluster.offer(&[0.0]).run(45.0).assert_rates(&[0.0, 0.985, 0.0]);
}

#[test]
fn native_the_share_of_a_dead_daemon_lapses_before_others_get_it() {
    let mut cluster = Cluster::new(&[2.0, 0.0, 0.0], 0);
    cluster.nodes[0].link = Link::Dead;
    cluster.offer(&[2.0; 3]).run(5.0).assert_rates(&[0.32, 0.34, 0.34]);
    cluster.assert_total_held(0.0);
}

#[derive(Clone, Debug)]
enum Event {
    Offer(Vec<f64>),
    Link(usize, Link),
    Store { is_up: bool },
    Flush,
    TimeStep { ms: i64 },
}

fn offers() -> impl Strategy<Value = Vec<f64>> {
    prop::collection::vec(prop_oneof![Just(0.0), 0.0..0.4, Just(2.0)], 6)
}

fn events() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => offers().prop_map(Event::Offer),
        4 => (0..6usize, prop::sample::select(vec![Link::Whole, Link::Whole, Link::Cut, Link::Deaf])).prop_map(|(node, link)| Event::Link(node, link)),
        2 => prop::bool::weighted(0.6).prop_map(|is_up| Event::Store { is_up }),
        1 => Just(Event::Flush),
        1 => (-20_000..20_000i64).prop_map(|ms| Event::TimeStep { ms }),
    ]
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn native_the_split_is_max_min_fair_within_two_seconds_of_a_shift(size in 1..=6usize, first in offers(), second in offers()) {
        let mut cluster = Cluster::new(&first[..size], 0);
        cluster.assert_fair();
        cluster.offer(&second).run(2.0).assert_fair();
        cluster.assert_total_held(size as f64);
    }

    #[test]
    fn native_the_total_holds_through_any_faults_and_the_cluster_recovers(
        size in 2..=6usize,
        first in offers(),
        events in prop::collection::vec((events(), 0.05..4.0), 12),
    ) {
        let mut cluster = Cluster::new(&first[..size], 0);
        cluster.highest_total = 0.0;
        for (event, seconds) in events {
            match event {
                Event::Offer(offers) => _ = cluster.offer(&offers),
                Event::Link(node, link) => cluster.nodes[node % size].link = link,
                Event::Store { is_up } => cluster.is_up = is_up,
                Event::Flush => _ = cluster.client.call(&["FLUSHALL"]),
                Event::TimeStep { ms } => cluster.store_skew_ms += ms,
            }
            cluster.run(seconds).assert_total_held(0.0);
        }
        cluster.is_up = true;
        cluster.nodes.iter_mut().for_each(|node| node.link = Link::Whole);
        cluster.run(5.5).assert_fair();
        cluster.assert_total_held(0.0);
    }
}
