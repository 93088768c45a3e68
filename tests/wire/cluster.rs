//! Real daemons that share a rate through a real Redis, also while that fails.

use std::{ops::Range, thread, time::Duration};

use rustix::process::Signal;
use sluis_lab::{
    daemon::Instance,
    redis::{Fleet, HUB_ADDRESS, Redis, wait_for_leases},
    tcp::Bulk,
    udp::Delivery,
};

const RULE: &str = "cir = '12mbit'; scope = 'cluster'";
const RATE_MBIT: f64 = 12.0;

fn rates<const N: usize>(deliveries: &[[Delivery; N]], seconds: Range<f64>) -> Vec<f64> {
    let rates =
        deliveries.iter().map(|flows| flows.iter().map(|flow| flow.bps_within(seconds.clone()) / 1e6).sum()).collect();
    println!("{seconds:?} s: {rates:.2?} Mbit/s");
    rates
}

#[track_caller]
fn assert_split(rates: &[f64], expected: &[f64]) {
    let total = rates.iter().sum::<f64>() / RATE_MBIT;
    assert!((0.95..=1.02).contains(&total), "{total} of the rate: {rates:?}");
    assert!(
        rates.iter().zip(expected).all(|(rate, expected)| (rate - expected).abs() <= 0.05 * RATE_MBIT),
        "{rates:?}"
    );
}

/// No two seconds pass more than the rate and its burst.
#[track_caller]
fn assert_total_holds(deliveries: &[[Delivery; 1]], seconds: u32) {
    for start in (0..seconds - 1).map(f64::from) {
        let total: f64 = deliveries.iter().map(|[flow]| flow.bps_within(start..start + 2.0) / 1e6).sum();
        assert!(total <= RATE_MBIT * (1.02 + 0.25 / 2.0), "{total} Mbit/s from {start} s");
    }
}

fn after(seconds: f64) {
    thread::sleep(Duration::from_secs_f64(seconds));
}

#[track_caller]
fn assert_logged_once(node: &mut Instance, words: &[&str]) {
    let log = node.daemon().output();
    assert!(words.iter().all(|words| log.matches(words).count() == 1), "{log}");
}

#[test]
fn uneven_demand_gets_the_whole_rate_within_two_seconds_of_a_shift() {
    let fleet = Fleet::new(3);
    let (_redis, nodes) = (fleet.start_redis(), fleet.start_all(RULE, ""));
    let mut status = String::new();
    let deliveries = fleet.offer(&[[20, 0, 3], [2, 20, 3], [0, 9, 20]], 5.0, || {
        after(4.0);
        status = nodes[0].sluis("status").success();
    });
    for (start, expected) in [(0.0, [10.0, 2.0, 0.0]), (5.0, [0.0, 6.0, 6.0]), (10.0, [3.0, 3.0, 6.0])] {
        assert_split(&rates(&deliveries, start + 2.0..start + 5.0), &expected);
        assert!(
            rates(&deliveries, start + 2.0..start + 2.5)
                .iter()
                .zip(expected)
                .all(|(rate, expected)| (rate - expected).abs() < 1.2)
        );
    }
    println!("{status}");
    assert!(
        ["edge-1, edge-2, edge-3", "lease ", "% of 12 Mbit/s (cluster, leased); edge-2 has 1"]
            .iter()
            .all(|words| status.contains(words))
    );
}

#[test]
fn tcp_that_hides_its_demand_gets_its_share_policed_or_shaped_in_a_group() {
    let in_group =
        "cir = '1mbit'; exceed = 'shape'; parent = 'all'; [[group]]; name = 'all'; cir = '12mbit'; scope = 'cluster'";
    for keys in [RULE, in_group] {
        let fleet = Fleet::new(3);
        let (_redis, _nodes) = (fleet.start_redis(), fleet.start_all(keys, ""));
        let mut tcp_bps = 0.0;
        let deliveries = fleet.offer(&[[20], [0]], 11.0, || {
            after(1.0);
            tcp_bps = Bulk { warm_up_seconds: 3, ..Bulk::new("cubic", 1, 6) }.run(&fleet.nodes[2]).wire_bps();
        });
        println!("TCP: {:.2} Mbit/s", tcp_bps / 1e6);
        assert_split(&[rates(&deliveries, 4.0..10.0)[0], tcp_bps / 1e6], &[6.0, 6.0]);
    }
}

#[test]
fn store_down_stopped_paused_or_flushed_the_total_holds_and_no_node_starves() {
    let fleet = Fleet::new(4);
    let mut redis = fleet.start_redis();
    let mut nodes: Vec<_> = (0..3).map(|node| fleet.start_node(node, RULE, "")).collect();
    wait_for_leases(&nodes);
    let deliveries = fleet.offer(&[[20], [1], [9]], 32.0, || {
        after(1.0);
        redis.run("FLUSHALL");
        after(2.0);
        redis.process.signal(Signal::STOP);
        after(4.0);
        redis.process.signal(Signal::CONT);
        after(5.0);
        redis.process.signal(Signal::KILL);
        after(1.0);
        // One restarts meanwhile, and one is new.
        nodes[0].stop_with(Signal::KILL);
        nodes[0].start(&Fleet::policy(0, RULE, ""));
        nodes.push(fleet.start_node(3, RULE, ""));
        after(7.0);
        assert_eq!(nodes[3].rule("test")["cir_bps"], 240_000);
        assert!(nodes[1].sluis("status").success().contains(&format!("cannot reach redis://{HUB_ADDRESS}")));
        redis = fleet.start_redis();
    });
    assert_total_holds(&deliveries, 32);
    let in_outage = rates(&deliveries, 17.5..19.5);
    assert!(in_outage.iter().zip([3.84, 1.0, 3.84]).all(|(rate, expected)| (rate / expected - 1.0).abs() < 0.05));
    assert_split(&rates(&deliveries, 28.0..32.0), &[5.5, 1.0, 5.5]);
    assert_logged_once(&mut nodes[0], &["cannot reach Redis", "Redis answers"]);
}

#[test]
fn store_down_for_one_node_the_others_leave_it_its_share_until_it_is_forgotten() {
    let fleet = Fleet::new(3);
    let (_redis, mut nodes) = (fleet.start_redis(), fleet.start_all(RULE, ""));
    fleet.set_partitioned(0, true);
    let deliveries = fleet.offer(&[[20], [20], [1]], 17.0, || {
        after(9.5);
        assert!(nodes[1].sluis("status").success().contains("edge-1 (silent), edge-2, edge-3"));
        fleet.set_partitioned(0, false);
    });
    assert_total_holds(&deliveries, 17);
    assert_split(&rates(&deliveries, 7.0..9.5), &[3.84, 7.1, 1.0]);
    assert_split(&rates(&deliveries, 14.0..17.0), &[5.5, 5.5, 1.0]);
    assert_logged_once(&mut nodes[1], &["edge-1 is silent", "edge-1 is back"]);

    nodes[1].sluis("forget edge-1").failure(1, "is running");
    let deliveries = fleet.offer(&[[20, 20], [0, 20]], 5.0, || {
        after(2.0);
        nodes[0].stop_with(Signal::KILL);
    });
    assert_split(&rates(&deliveries, 7.0..10.0), &[3.84, 8.0]);
    nodes[1].sluis("forget edge-1").success();
    wait_for_leases(&nodes[1..]);
    nodes[2].stop_with(Signal::TERM);
    wait_for_leases(&nodes[1..2]);
}

#[test]
fn store_down_by_a_sentinel_failover_or_a_demotion_recovers() {
    let fleet = Fleet::new(3);
    let mut master = Redis::start(&fleet.hub, "save ''; repl-diskless-sync-delay 0");
    let replica = Redis::start(
        &fleet.hub,
        &format!("port 6380; save ''; replicaof {HUB_ADDRESS} 6379; replica-announce-ip {HUB_ADDRESS}"),
    );
    sluis_lab::wait_until("the replica follows", || replica.run("INFO replication").contains("master_link_status:up"));
    let watching =
        format!("port 26379; sentinel monitor main {HUB_ADDRESS} 6379 1; sentinel down-after-milliseconds main 1000");
    let sentinel = Redis::start(&fleet.hub, &watching);
    sluis_lab::wait_until("the sentinel knows the replica", || {
        sentinel.run("SENTINEL replicas main").contains("master-link-status\nok")
    });
    let store = format!("redis = ['redis://{HUB_ADDRESS}:26380', 'redis://{HUB_ADDRESS}:26379']; sentinel = 'main'");
    let mut nodes = fleet.start_all(RULE, &store);
    let deliveries = fleet.offer(&[[20], [1], [9]], 22.0, || {
        after(1.0);
        master.process.signal(Signal::KILL);
        after(11.0);
        replica.run(&format!("REPLICAOF {HUB_ADDRESS} 6379"));
        after(0.7);
        replica.run("REPLICAOF NO ONE");
    });
    assert_total_holds(&deliveries, 22);
    assert_split(&rates(&deliveries, 9.0..12.0), &[5.5, 1.0, 5.5]);
    assert_split(&rates(&deliveries, 19.0..22.0), &[5.5, 1.0, 5.5]);
    assert_eq!(nodes[0].daemon().output().matches("cannot reach Redis").count(), 2);
}

#[test]
fn a_key_that_is_spread_over_the_nodes_gets_its_rate_once() {
    let fleet = Fleet::new(3);
    let mut redis = fleet.start_redis();
    let _nodes = fleet.start_all(&format!("{RULE}; per = 'src'"), "");
    let holds_a_key = |redis: &Redis| redis.run("HVALS sluis:1:{default}:state").contains("ffff0a000101");
    after(1.0);
    let deliveries = fleet.offer(&[[1, 20, 20], [0, 8, 20], [0, 3, 20]], 8.0, || {
        after(7.0);
        assert!(!holds_a_key(&redis), "a light key went to Redis");
        after(5.0);
        assert!(holds_a_key(&redis));
        after(4.0);
        redis.process.signal(Signal::KILL);
    });
    assert!(deliveries[0][0].received() == deliveries[0][0].flow.count);
    let [spread, in_outage] = [10.0..16.0, 17.0..24.0].map(|seconds| rates(&deliveries, seconds));
    assert!((0.95..1.05).contains(&(spread.iter().sum::<f64>() / RATE_MBIT)));
    assert_split(&in_outage, &[3.84; 3]);
}
