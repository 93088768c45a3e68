//! What shaping does to an interface, and that it all goes again.

use std::{io::Write, net::UdpSocket, time::Instant};

use rustix::process::Signal;
use sluis::sys::features::has_fq;
use sluis_lab::{
    MBIT,
    daemon::{Instance, packets, rule},
    frames::Ip,
    raw::create_tun,
    topology::Network,
    udp::{self, Flow},
};

use crate::support::{configuration, on_both_backends};

on_both_backends!(
    a_stop_restores_the_default_qdiscs,
    a_configured_qdisc_is_replaced_only_on_request_and_restored,
    ingress_without_ethernet_headers_is_shaped,
    keys_beyond_the_table_share_one_queue,
);

const SHAPE: &str = r#"match = { dst-port = 1 }; cir = "5mbit"; exceed = "shape""#;

#[track_caller]
fn assert_shaped(network: &Network) {
    let [shaped, other] = udp::send(network, [Flow::burst(1, 40), Flow::new(2, 20 * MBIT, 0.1)]);
    shaped.assert_lossless();
    other.assert_lossless();
    assert!((shaped.arrivals[39].received - shaped.send_times[0]).as_millis() >= 70);
}

fn a_stop_restores_the_default_qdiscs(backend: &str) {
    for queues in [1, 4] {
        let network = Network::pair_with(&format!("numtxqueues {queues} numrxqueues {queues}"));
        let namespace = &network.sender.namespace;
        let before = configuration(namespace, "tx0");
        let policy = rule("out", "*x0", "egress", SHAPE)
            + &rule("in", "*x0", "ingress", SHAPE)
            + &format!("[interface.tx0]\nshaper = {backend:?}");
        let mut sluis = Instance::running(namespace, &policy);
        assert_shaped(&network);
        let qdiscs = namespace.run("tc qdisc show dev tx0");
        assert_eq!(qdiscs.contains("qdisc mq"), backend == "fq" && queues > 1);
        assert_eq!(qdiscs.matches(&format!("qdisc {backend} ")).count(), if backend == "fq" { queues } else { 1 });
        assert!(namespace.run("ip link show type veth").contains("sluis-"));
        sluis.stop_with(Signal::TERM);
        assert_eq!(configuration(namespace, "tx0"), before);
    }
}

fn a_configured_qdisc_is_replaced_only_on_request_and_restored(backend: &str) {
    let setups = [
        &["qdisc add dev tx0 root handle 1: tbf rate 1gbit burst 128kb limit 1mb"][..],
        &[
            "qdisc add dev tx0 root handle 1: htb default 20",
            "class add dev tx0 parent 1: classid 1:1 htb rate 1gbit quantum 1514",
            "class add dev tx0 parent 1:1 classid 1:20 htb rate 100mbit ceil 1gbit prio 3 quantum 1514",
            "qdisc add dev tx0 parent 1:20 handle 20: pfifo limit 77",
            "filter add dev tx0 parent 1: protocol ip prio 7 u32 match ip dport 22 0xffff flowid 1:20",
            "filter add dev tx0 parent 1: protocol ip prio 8 u32 match ip dst 10.9.9.9 flowid 1:20",
        ],
    ];
    for setup in setups {
        let network = Network::pair();
        let mut sluis = Instance::new(&network.sender.namespace);
        setup.iter().for_each(|line| _ = sluis.namespace.run(&format!("tc {line}")));
        let before = configuration(&sluis.namespace, "tx0");
        let policy = rule("out", "tx0", "egress", SHAPE) + &format!("[interface.tx0]\nshaper = {backend:?}\n");
        sluis.try_run(&policy).failure(1, "replace-qdisc = true");
        assert_eq!(configuration(&sluis.namespace, "tx0"), before);

        sluis.start(&(policy + "replace-qdisc = true"));
        assert_shaped(&network);
        sluis.stop_with(Signal::KILL);
        sluis.sluis("off").success();
        assert_eq!(configuration(&sluis.namespace, "tx0"), before);
    }
}

fn ingress_without_ethernet_headers_is_shaped(backend: &str) {
    let network = Network::pair();
    let namespace = &network.receiver.namespace;
    let mut tun = create_tun(namespace, "tun0");
    namespace.run("ip address add 10.5.0.1/24 dev tun0");
    let _sluis = Instance::running(
        namespace,
        &(rule("in", "tun0", "ingress", SHAPE) + &format!("[interface.tun0]\nshaper = {backend:?}")),
    );
    let socket = namespace.enter(|| UdpSocket::bind("10.5.0.1:1")).unwrap();
    socket.set_read_timeout(Some(std::time::Duration::from_secs(2))).unwrap();
    let start = Instant::now();
    (0..40).for_each(|_| tun.write_all(&Ip::udp("10.5.0.2", "10.5.0.1", 9, 1, 1264).0).unwrap());
    (0..40).for_each(|_| assert_eq!(socket.recv(&mut [0; 2000]).unwrap(), 1250 - 28));
    assert!(start.elapsed().as_millis() >= 70);
}

fn keys_beyond_the_table_share_one_queue(backend: &str) {
    let network = Network::pair();
    let sluis = Instance::with_shaper(
        &network,
        "egress",
        backend,
        r#"match = { protocol = "udp" }; cir = "1mbit"; per = "flow"; max-flows = 4"#,
    );
    let deliveries = udp::send(&network, [1, 2, 3, 4, 5, 6, 7, 8].map(|port| Flow::new(port, 2 * MBIT, 2.0)));
    let bps = deliveries.iter().map(|delivery| delivery.bps_within(0.5..1.9)).sum();
    sluis_lab::assert_within("four keys and the shared bucket", bps, 5e6, 0.02);
    assert!(packets(&sluis.rule("test"), "overflow") > 0);
}

#[test]
fn limit_shapes_with_the_best_back_end_that_the_kernel_has() {
    let network = Network::pair();
    let sluis = Instance::new(&network.sender.namespace);
    sluis.sluis("limit tx0 --egress 5mbit --shape").success();
    udp::send(&network, [Flow::burst(1, 40)])[0].assert_lossless();
    assert!(packets(&sluis.rule("limit-tx0-egress"), "delayed") >= 30);
    assert!(sluis.sluis("status").success().contains(if has_fq() { ", fq) egress" } else { ", htb) egress" }));
    if !has_fq() {
        let policy = rule("in", "tx0", "ingress", SHAPE) + "[interface.tx0]\nshaper = \"fq\"";
        Instance::new(&sluis.namespace).try_run(&policy).failure(1, "this kernel has no fq");
    }
}
