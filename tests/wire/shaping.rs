//! The shaper's rates and delays, on both back ends and in both directions.

use std::{net::UdpSocket, os::fd::AsRawFd, thread, time::Duration};

use sluis_lab::{
    MBIT, assert_within,
    daemon::{Instance, packets, passed},
    frames::Ip,
    is_emulated,
    load::{UnderLoad, ping_ms},
    percentile,
    raw::RawSocket,
    sampled,
    tcp::Bulk,
    topology::Network,
    udp::{self, Delivery, Flow},
};

use crate::support::{DIRECTIONS, on_both_backends};

on_both_backends!(
    cubic_fills_the_rate_fairly_with_little_delay,
    bbr_reaches_95_percent,
    paced_udp_gets_cir,
    no_burst_makes_a_leaky_bucket,
    each_key_is_shaped_and_a_total_caps_them,
    ecn_capable_flows_are_marked_and_not_dropped,
    bufferbloat_stays_under_max_delay_with_128_flows,
    hidden_drops_none_within_max_delay,
    foreign_timestamps_are_paced_normally,
    aggregates_at_a_low_rate_do_not_stall_the_link,
);

fn shaped(network: &Network, direction: &str, backend: &str, mbit: u64) -> Instance {
    Instance::with_shaper(network, direction, backend, &format!(r#"cir = "{mbit}mbit""#))
}

/// Each direction at each rate.
fn cases() -> impl Iterator<Item = (&'static str, u64)> {
    DIRECTIONS.into_iter().flat_map(|direction| [(direction, 10), (direction, 50)])
}

fn assert_cubic_targets(network: &Network, direction: &str, backend: &str, mbit: u64, min_share: f64) {
    let _sluis = shaped(network, direction, backend, mbit);
    let load = UnderLoad::measure(network, Bulk { warm_up_seconds: 2, ..Bulk::new("cubic", 4, 7) });
    println!("{backend}, {direction} of {}, {mbit} Mbit/s: {load}", network.enforcer(direction).interface);
    assert!((min_share..=1.01).contains(&(load.wire_bps / (mbit * MBIT) as f64)));
    assert!(load.fairness >= 0.95 && load.ping_ms <= 2.0 && load.pings_lost == 0 && load.queue_delay_ms <= 15.0);
}

fn cubic_fills_the_rate_fairly_with_little_delay(backend: &str) {
    for (turn, (direction, mbit)) in cases().enumerate() {
        for network in sampled([Network::pair(), Network::routed()], turn) {
            assert_cubic_targets(&network, direction, backend, mbit, 0.98);
        }
    }
}

#[test]
#[ignore = "needs netem and fq"]
fn the_targets_hold_with_20_ms_of_delay() {
    let on_backends =
        |(turn, case): (usize, _)| sampled(["fq", "htb"], turn + turn / 2).map(move |backend| (backend, case));
    for (backend, (direction, mbit)) in cases().enumerate().flat_map(on_backends) {
        let network = Network::routed();
        network.add_round_trip_ms(20);
        assert_cubic_targets(&network, direction, backend, mbit, 0.95);
        assert_bbr_target(&network, direction, backend, mbit);
    }
}

fn assert_bbr_target(network: &Network, direction: &str, backend: &str, mbit: u64) {
    let _sluis = shaped(network, direction, backend, mbit);
    // With a round trip of microseconds BBR overshoots every few seconds, so this takes in several such cycles.
    let transfer = Bulk::new("bbr", 1, if is_emulated() { 8 } else { 20 }).run(network);
    let share = transfer.wire_bps() / (mbit * MBIT) as f64;
    println!(
        "{backend}, {direction} of {}, {mbit} Mbit/s: BBR gets {:.1}%",
        network.enforcer(direction).interface,
        100.0 * share
    );
    assert!(share >= 0.95);
}

fn bbr_reaches_95_percent(backend: &str) {
    thread::scope(|scope| {
        for (turn, (direction, mbit)) in cases().enumerate() {
            for network in sampled([Network::routed(), Network::pair()], turn) {
                let case = scope.spawn(move || assert_bbr_target(&network, direction, backend, mbit));
                // An emulated CPU carries one at a time.
                if is_emulated() {
                    case.join().unwrap();
                }
            }
        }
    });
}

#[track_caller]
fn assert_in_order(delivery: &Delivery) {
    assert!(delivery.arrivals.is_sorted_by_key(|arrival| arrival.sequence), "the flow was reordered");
}

fn ordered_pair() -> Network {
    let network = Network::pair();
    network.receiver.receive_in_order();
    network
}

/// Until the queue has surely drained.
fn lingering(flow: Flow) -> Flow {
    Flow { linger: Duration::from_millis(300), ..flow }
}

fn assert_paced_udp(network: &Network, direction: &str, backend: &str, mbit: u64, offered_share: f64) -> Delivery {
    let (_sluis, cir) = (shaped(network, direction, backend, mbit), (mbit * MBIT) as f64);
    let [delivery] = udp::send(network, [lingering(Flow::of_frames(1, (cir * offered_share) as u64, 2.5, 1514))]);
    assert_within(&format!("{backend}, {direction}, {mbit} Mbit/s"), delivery.steady_bps(), cir, 0.005);
    delivery
}

fn paced_udp_gets_cir(backend: &str) {
    for (direction, mbit) in cases() {
        assert_in_order(&assert_paced_udp(&ordered_pair(), direction, backend, mbit, 2.0));
    }
}

#[test]
fn native_paced_udp_gets_cir_at_1_gbit() {
    for direction in DIRECTIONS {
        assert_paced_udp(&Network::pair(), direction, "auto", 1000, 1.1);
    }
}

fn no_burst_makes_a_leaky_bucket(backend: &str) {
    for direction in DIRECTIONS {
        let network = Network::pair();
        let sluis = Instance::with_shaper(
            &network,
            direction,
            backend,
            r#"match = { protocol = "udp" }; cir = "1mbit"; bc = "0bit"; max-delay = "1s""#,
        );
        let [delivery] = udp::send(&network, [Flow { linger: Duration::from_millis(600), ..Flow::burst(1, 40) }]);
        delivery.assert_lossless();
        let gaps_ms =
            delivery.arrivals.windows(2).map(|pair| (pair[1].received - pair[0].received).as_secs_f64() * 1e3);
        assert_within("the usual gap", percentile(gaps_ms, 0.5), 10.0, 0.05);
        let rule = sluis.rule("test");
        assert_eq!([packets(&rule, "conform"), packets(&rule, "exceed"), packets(&rule, "delayed")], [1, 39, 39]);
        assert_eq!(rule["hooks"][0]["shaper"], backend);
    }
}

fn each_key_is_shaped_and_a_total_caps_them(backend: &str) {
    for (direction, (total, each_bps)) in
        DIRECTIONS.into_iter().flat_map(|direction| [(direction, ("", 4e6)), (direction, (r#"total = "9mbit""#, 3e6))])
    {
        let network = ordered_pair();
        let sluis =
            Instance::with_shaper(&network, direction, backend, &format!(r#"cir = "4mbit"; per = "flow"; {total}"#));
        let deliveries = udp::send(&network, [1, 2, 3].map(|port| lingering(Flow::new(port, 5 * MBIT, 2.0))));
        let rates = deliveries.each_ref().map(|delivery| delivery.bps_within(0.5..2.0));
        assert_within("all keys", rates.iter().sum(), 3.0 * each_bps, 0.02);
        assert!(rates.iter().all(|&bps| bps < 4.08e6));
        deliveries.iter().for_each(assert_in_order);
        assert_eq!(sluis.rule("test")["max_flows"], if backend == "htb" { 1024 } else { 65_536 });
    }
}

fn ecn_capable_flows_are_marked_and_not_dropped(backend: &str) {
    let network = Network::routed();
    network.sender.namespace.set_sysctl("net/ipv4/tcp_ecn", "1");
    let sluis = Instance::with_shaper(&network, "egress", backend, r#"cir = "20mbit"; max-delay = "1s""#);
    let transfer = Bulk { warm_up_seconds: 2, ..Bulk::new("cubic", 2, 2) }.run(&network);
    let rule = sluis.rule("test");
    assert!(
        packets(&rule, "ecn_marked") > 0 && transfer.retransmissions() == 0 && transfer.median_rtt_ms() < 15.0,
        "{rule}"
    );
    assert!(sluis.sluis("status").success().contains("ECN"));
}

fn bufferbloat_stays_under_max_delay_with_128_flows(backend: &str) {
    for direction in DIRECTIONS {
        let network = ordered_pair();
        let _sluis = Instance::with_shaper(&network, direction, backend, r#"cir = "10mbit"; max-delay = "50ms""#);
        let flows: [Flow; 128] =
            std::array::from_fn(|port| lingering(Flow::new(1 + port as u16, 150_000 + 1000 * port as u64, 3.0)));
        let deliveries = udp::send(&network, flows);
        let arrivals = || deliveries.iter().flat_map(|delivery| &delivery.arrivals);
        let delay_ms =
            percentile(arrivals().map(|arrival| (arrival.received - arrival.sent).as_secs_f64() * 1e3), 0.95);
        assert!((20.0..55.0).contains(&delay_ms), "{delay_ms} ms");
        // If dropped packets were charged, this would be far less.
        assert_within("128 flows", deliveries.iter().map(|delivery| delivery.bps_within(0.5..2.5)).sum(), 10e6, 0.02);
        deliveries.iter().for_each(assert_in_order);
    }
}

fn hidden_drops_none_within_max_delay(backend: &str) {
    for direction in DIRECTIONS {
        let network = Network::pair();
        let sluis = Instance::with_shaper(&network, direction, backend, r#"cir = "10mbit"; max-delay = "600ms""#);
        let burst = || udp::send(&network, [Flow { linger: Duration::from_millis(700), ..Flow::burst(1, 500) }]);
        burst()[0].assert_lossless();
        assert_eq!(sluis.rule("test")["qdisc_dropped_packets"], 0);

        // Somebody shortens the qdisc's queue behind our back.
        let qdiscs = sluis.namespace.try_run("tc -json qdisc show").json();
        let is_ours = |qdisc: &&serde_json::Value| qdisc["kind"] == "fq" || qdisc["kind"] == "bfifo";
        for qdisc in qdiscs.as_array().unwrap().iter().filter(is_ours) {
            let [device, handle, kind] = ["dev", "handle", "kind"].map(|key| qdisc[key].as_str().unwrap());
            sluis.namespace.run(&format!(
                "tc qdisc change dev {device} handle {handle} {kind} limit {}",
                if kind == "fq" { 100 } else { 125_000 }
            ));
        }
        let lost = 500 - burst()[0].received();
        assert!(lost > 0);
        assert_eq!(sluis.rule("test")["qdisc_dropped_packets"], lost);
    }
}

fn foreign_timestamps_are_paced_normally(backend: &str) {
    for direction in DIRECTIONS {
        let network = Network::routed();
        // While any socket wants timestamps, the kernel puts the wall clock on every packet that comes in.
        let listener = network.enforcer(direction).namespace.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        // SAFETY: the pointer is to a live value of the size that is passed with it.
        let result = unsafe {
            libc::setsockopt(listener.as_raw_fd(), libc::SOL_SOCKET, libc::SO_TIMESTAMP, [1i32].as_ptr().cast(), 4)
        };
        assert_eq!(result, 0);
        let _sluis = shaped(&network, direction, backend, 10);
        let [delivery] = udp::send(&network, [lingering(Flow::burst(1, 80))]);
        delivery.assert_lossless();
        let took = delivery.arrivals[79].received - delivery.send_times[0];
        assert!((75..250).contains(&took.as_millis()), "{took:?}");
    }
}

fn aggregates_at_a_low_rate_do_not_stall_the_link(backend: &str) {
    for direction in DIRECTIONS {
        let network = Network::pair();
        let sluis = shaped(&network, direction, backend, 1);
        let (socket, aggregate) =
            (RawSocket::new(&network.sender), Ip::tcp("10.0.1.1", "10.0.9.9", 1, 2, 0x10, 64_000).frame());
        // Each takes over half a second at this rate.
        let pings = thread::scope(|scope| {
            scope.spawn(|| {
                (0..250)
                    .for_each(|_| (socket.send_aggregate(&aggregate, 1448), thread::sleep(Duration::from_millis(10))).0)
            });
            thread::sleep(Duration::from_millis(100));
            ping_ms(&network, 100)
        });
        assert!(pings.len() == 100 && percentile(pings.clone(), 0.95) < 5.0, "{pings:?}");
        let rule = sluis.rule("test");
        let aggregates = passed(&rule) / 45;
        assert!((5..=9).contains(&aggregates), "{rule}");

        let load = UnderLoad::measure(&network, Bulk { warm_up_seconds: 2, ..Bulk::new("cubic", 2, 4) });
        println!("{backend}, {direction}, 1 Mbit/s: {load}");
        assert!(load.wire_bps > 0.9e6 && load.ping_ms <= 2.0 && load.pings_lost == 0);
    }
}
