//! The fq back end keeps keys apart, bounds what it holds, and leaves other traffic alone.

use std::{
    net::UdpSocket,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use rustix::{net::sockopt::set_socket_recv_buffer_size_force, process::Signal};
use serde_json::Value;
use sluis::{interface::Backend, sys::qdiscs::root_major};
use sluis_lab::{
    daemon::{Instance, packets},
    frames::Ip,
    namespace::Namespace,
    raw::{RawSocket, create_tun, open_tun_queue},
    topology::{Host, Network},
    udp::{self, Flow},
    wait_until,
};

use crate::support::{DIRECTIONS, configuration, policy};

const DEVICE_PACKETS: u64 = 262_144;
const PER_FLOW: &str = r#"match = { dst-port = 1 }; cir = "100mbit"; per = "flow""#;
const AT_1_MBIT: &str = r#"match = { dst-port = 1 }; cir = "1mbit"; bc = "0bit"; max-delay = "1s""#;

/// Those of `kind`. `device` is `dev NAME`, or empty for all.
fn qdiscs(namespace: &Namespace, device: &str, kind: &str) -> Vec<Value> {
    let all = namespace.try_run(&format!("tc -json -statistics qdisc show {device}")).json();
    all.as_array().unwrap().iter().filter(|qdisc| qdisc["kind"] == kind).cloned().collect()
}

fn fq_limits(namespace: &Namespace, device: &str) -> Vec<u64> {
    qdiscs(namespace, device, "fq").iter().map(|fq| fq["options"]["limit"].as_u64().unwrap()).collect()
}

fn listen(namespace: &Namespace, port: u16) -> UdpSocket {
    let socket = namespace.enter(|| UdpSocket::bind(("0.0.0.0", port))).unwrap();
    set_socket_recv_buffer_size_force(&socket, 4 << 20).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    socket
}

/// How many of `count` packets arrive with no pause of half a second.
fn receive(socket: &UdpSocket, count: usize) -> usize {
    (0..count).take_while(|_| socket.recv(&mut [0; 2000]).is_ok()).count()
}

#[track_caller]
fn assert_paced_at_1_mbit(network: &Network) {
    let [delivery] = udp::send(network, [Flow { linger: Duration::from_millis(300), ..Flow::burst(1, 20) }]);
    delivery.assert_lossless();
    assert!((delivery.arrivals[19].received - delivery.send_times[0]).as_millis() >= 180);
}

#[test]
#[ignore = "needs fq"]
fn no_packet_waits_for_the_flows_of_a_slow_key() {
    for direction in DIRECTIONS {
        let network = Network::pair();
        let host = network.enforcer(direction);
        let rules = [
            ("slow", r#"match = { dst-port = 1 }; cir = "8kbit""#),
            ("fast", r#"match = { dst-port = 2 }; cir = "5mbit"; bc = "0bit"; max-delay = "1s""#),
        ];
        let _sluis = Instance::running(&host.namespace, &policy("fq", host.interface, direction, &rules));
        let (sender, others) =
            (RawSocket::new(&network.sender), [2, 3].map(|port| listen(&network.receiver.namespace, port)));
        let send_flows = |port, count| {
            (1..=count).for_each(|flow| sender.send(&Ip::udp("10.0.1.1", "10.0.1.2", flow, port, 100).frame()))
        };
        send_flows(1, 100);
        assert!(qdiscs(&host.namespace, "", "fq")[0]["qlen"].as_u64().unwrap() >= 80);
        // Shaped by another rule, and by none.
        for (port, socket) in [2, 3].into_iter().zip(&others) {
            let start = Instant::now();
            send_flows(port, 300);
            assert_eq!(receive(socket, 300), 300, "{direction}, port {port}");
            assert!(start.elapsed().as_millis() < 500, "{direction}, port {port}");
        }
    }
}

#[test]
#[ignore = "needs fq"]
fn the_queues_of_a_device_share_one_bound() {
    for queues in [1, 4, 64] {
        let network = Network::pair_with(&format!("numtxqueues {queues} numrxqueues {queues}"));
        let sluis = Instance::running(&network.sender.namespace, &policy("fq", "tx0", "egress", &[("test", PER_FLOW)]));
        assert_eq!(fq_limits(&sluis.namespace, "dev tx0"), vec![DEVICE_PACKETS / queues; queues as usize]);
        // 80 ms of the rule's rate, all on one queue.
        udp::send(&network, [Flow { linger: Duration::from_millis(300), ..Flow::burst(1, 800) }])[0].assert_lossless();
    }
}

#[test]
#[ignore = "needs fq"]
fn only_the_queues_in_use_are_set_up_and_later_ones_follow() {
    let namespace = Namespace::create();
    let _first = open_tun_queue(&namespace, "tun0");
    let all = || namespace.try_run("tc -json qdisc show dev tun0").json();
    let kind = all()[1]["kind"].as_str().unwrap().to_owned();
    let _sluis = Instance::running(&namespace, &policy("fq", "tun0", "egress", &[("test", PER_FLOW)]));
    // Each prio has cost the device a deactivation.
    assert_eq!(qdiscs(&namespace, "dev tun0", "prio").len(), 1);
    assert_eq!(fq_limits(&namespace, "dev tun0"), [DEVICE_PACKETS]);
    let first_fq = qdiscs(&namespace, "dev tun0", "fq")[0]["handle"].clone();

    let _second = open_tun_queue(&namespace, "tun0");
    // The mq, and a prio with two bands for each queue.
    wait_until("the second queue is set up", || {
        all().as_array().unwrap().iter().filter(|qdisc| qdisc["kind"] != "clsact").count() == 7
    });
    assert_eq!(fq_limits(&namespace, "dev tun0"), [DEVICE_PACKETS / 2; 2]);
    assert_eq!(qdiscs(&namespace, "dev tun0", &kind).len(), 2);
    assert!(qdiscs(&namespace, "dev tun0", "fq").iter().any(|fq| fq["handle"] == first_fq));
}

#[test]
#[ignore = "needs fq"]
fn unshaped_traffic_keeps_its_kind_of_qdisc_and_its_drops_are_not_ours() {
    let namespace = Namespace::create();
    let _tun = create_tun(&namespace, "tun0");
    namespace.run("ip address add 10.5.0.1/24 dev tun0");
    let kind = namespace.try_run("tc -json qdisc show dev tun0").json()[0]["kind"].as_str().unwrap().to_owned();
    let sluis = Instance::running(&namespace, &policy("fq", "tun0", "egress", &[("test", AT_1_MBIT)]));
    let socket = namespace.enter(|| UdpSocket::bind("10.5.0.1:0")).unwrap();
    let send = |port, count| (0..count).for_each(|_| _ = socket.send_to(&[0; 1200], ("10.5.0.2", port)));
    let [unshaped, shaped] = ["1", "2"].map(|band| {
        let (namespace, prio) = (&namespace, qdiscs(&namespace, "dev tun0", "prio").remove(0));
        let parent = format!("{}{band}", prio["handle"].as_str().unwrap());
        move || {
            let all = namespace.try_run("tc -json -statistics qdisc show dev tun0").json();
            all.as_array().unwrap().iter().find(|qdisc| qdisc["parent"] == parent).unwrap().clone()
        }
    });
    assert_eq!([&unshaped()["kind"], &shaped()["kind"]], [&kind, "fq"]);

    // With the fq full, the rest still leaves at once.
    namespace.run(&format!("tc qdisc change dev tun0 handle {} fq limit 10", shaped()["handle"].as_str().unwrap()));
    send(1, 30);
    send(2, 50);
    assert_eq!([&unshaped()["packets"], &unshaped()["qlen"], &unshaped()["drops"]], [50, 0, 0]);
    let dropped = shaped()["drops"].as_u64().unwrap();
    assert!(dropped > 0);

    namespace
        .run(&format!("tc qdisc replace dev tun0 parent {} pfifo limit 0", unshaped()["parent"].as_str().unwrap()));
    send(2, 5);
    assert_eq!(unshaped()["drops"], 5);
    assert_eq!(sluis.rule("test")["qdisc_dropped_packets"], dropped);
}

#[test]
#[ignore = "needs fq"]
fn a_tree_without_prio_is_taken_over_and_a_lost_band_comes_back() {
    for queues in [1, 4] {
        let network = Network::pair_with(&format!("numtxqueues {queues} numrxqueues {queues}"));
        let namespace = &network.sender.namespace;
        let (before, policy) = (configuration(namespace, "tx0"), policy("fq", "tx0", "egress", &[("test", AT_1_MBIT)]));
        let mut sluis = Instance::running(namespace, &policy);
        sluis.stop_with(Signal::KILL);

        // As version 0.1 leaves it.
        let root = format!("{:x}:", root_major(Backend::Fq, namespace.ifindex("tx0")));
        namespace.run("tc qdisc delete dev tx0 root");
        namespace.run(&format!("tc qdisc add dev tx0 root handle {root} {}", if queues > 1 { "mq" } else { "fq" }));
        for queue in (1..=queues).filter(|_| queues > 1) {
            namespace.run(&format!("tc qdisc add dev tx0 parent {root}{queue} handle 700{queue}: fq"));
        }
        sluis.start(&policy);
        let count = |kind| qdiscs(namespace, "dev tx0", kind).len();
        assert_eq!([count("prio"), count("fq")], [queues; 2]);
        assert_paced_at_1_mbit(&network);

        let parent = qdiscs(namespace, "dev tx0", "fq")[0]["parent"].as_str().unwrap().to_owned();
        namespace.run(&format!("tc qdisc delete dev tx0 parent {parent}"));
        wait_until("the fq is back", || count("fq") == queues);
        assert_paced_at_1_mbit(&network);
        sluis.stop_with(Signal::TERM);
        assert_eq!(configuration(namespace, "tx0"), before);
    }
}

#[test]
#[ignore = "needs fq and VLAN devices"]
fn packets_of_any_priority_are_paced() {
    for (direction, priority) in
        DIRECTIONS.into_iter().flat_map(|direction| [7, 0x1_0017].map(|value| (direction, value)))
    {
        let network = Network::pair();
        // A veth clears the priority, so the receiver's VLAN device sets it again.
        for (host, number) in [(&network.sender, 1), (&network.receiver, 2)] {
            let Host { namespace, interface, .. } = host;
            namespace.run(&format!("ip link add v5 link {interface} up type vlan id 5 ingress-qos-map 0:{priority}"));
            namespace.run(&format!("ip address add 10.5.0.{number}/24 dev v5"));
        }
        let namespace = &network.enforcer(direction).namespace;
        let sluis = Instance::running(namespace, &policy("fq", "v5", direction, &[("test", AT_1_MBIT)]));
        let receiver = listen(&network.receiver.namespace, 1);
        let sender = network.sender.namespace.enter(|| UdpSocket::bind("10.5.0.1:0")).unwrap();
        // SAFETY: the pointer is to a live value of the size that is passed with it.
        let result = unsafe {
            libc::setsockopt(sender.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PRIORITY, [priority].as_ptr().cast(), 4)
        };
        assert_eq!(result, 0);
        let start = Instant::now();
        (0..20).for_each(|_| _ = sender.send_to(&[0; 1208], "10.5.0.2:1").unwrap());
        assert_eq!(receive(&receiver, 20), 20);
        assert!(start.elapsed().as_millis() >= 180, "{direction}, priority {priority}: {:?}", start.elapsed());
        assert!(packets(&sluis.rule("test"), "delayed") >= 18);
    }
}
