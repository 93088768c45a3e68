//! What shaping does to an interface, and that it all goes again.

use std::{
    io::Write,
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use sluis::sys::features::has_fq;
use sluis_lab::{
    MBIT,
    daemon::{Instance, packets, rule},
    frames::Ip,
    namespace::Namespace,
    raw::create_tun,
    topology::Network,
    udp::{self, Flow},
};

use crate::support::{DIRECTIONS, configuration, on_both_backends};

on_both_backends!(
    a_stop_restores_the_default_qdiscs,
    a_configured_qdisc_is_replaced_only_on_request_and_restored,
    ingress_without_ethernet_headers_is_shaped,
    keys_beyond_the_table_share_one_queue,
    a_command_dumps_the_qdiscs_at_most_once,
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
    socket.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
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

fn a_command_dumps_the_qdiscs_at_most_once(backend: &str) {
    let namespace = Namespace::create();
    // They stay down, so that no late news of a link makes the daemon look.
    namespace.run_ip_batch((0..3).map(|number| format!("tuntap add tap{number} mode tap multi_queue")));
    let shapers: String = (0..3).map(|number| format!("[interface.tap{number}]\nshaper = {backend:?}\n")).collect();
    let policer = rule("policer", "tap*", "ingress", r#"cir = "1mbit""#);
    let mut sluis = Instance::new(&namespace);
    sluis.variables.push(("SLUIS_LOG", "sluis=trace".to_owned()));
    sluis.start(&(rule("shaper", "tap*", "egress", SHAPE) + &policer + &shapers));

    let mut dumps_of = |command: &str| {
        let count =
            |log: String| ["Qdisc", "Class"].map(|object| log.matches(&format!("netlink dump: {object}")).count());
        let before = count(sluis.daemon().output());
        sluis.sluis(command).success();
        // For a survey that the command's own notifications might set off.
        thread::sleep(Duration::from_millis(100));
        let after = count(sluis.daemon().output());
        [after[0] - before[0], after[1] - before[1]]
    };
    // Whatever the start has set off ends meanwhile.
    dumps_of("status");
    assert_eq!(dumps_of("status"), [1, 0]);
    assert_eq!(dumps_of("set policer --cir 2mbit"), [0, 0]);
    assert_eq!(dumps_of("set shaper --cir 50mbit"), [usize::from(backend == "fq"), 0]);
    assert_eq!(dumps_of("off"), [0, 0]);
    assert!(!namespace.run("tc qdisc show").contains(backend));
}

#[test]
fn native_htb_has_classes_only_for_the_keys_that_an_interface_can_have() {
    // The rule's top class, and three for each of 16 slots and for the shared one.
    const MOST_CLASSES_PER_INTERFACE: usize = 1 + 3 * 17;
    for direction in DIRECTIONS {
        let network = Network::pair();
        let host = network.enforcer(direction);
        let keys = format!(r#"{SHAPE}; per = "interface"; [interface.{}]; shaper = "htb""#, host.interface);
        // On ingress, all share one qdisc.
        host.namespace.run_ip_batch(["tuntap add ax0 mode tap", "tuntap add bx0 mode tap"].map(String::from));
        let others = "[interface.ax0]\nshaper = \"htb\"\n[interface.bx0]\nshaper = \"htb\"";
        let _sluis = Instance::running(&host.namespace, &(rule("test", "*x0", direction, &keys) + others));
        assert_shaped(&network);
        let links = host.namespace.try_run("ip -json link show").json();
        let classes_of = |link: &serde_json::Value| {
            host.namespace.run(&format!("tc class show dev {}", link["ifname"].as_str().unwrap())).lines().count()
        };
        let classes: usize = links.as_array().unwrap().iter().map(classes_of).sum();
        assert!(classes <= 3 * MOST_CLASSES_PER_INTERFACE, "{direction}: {classes}");
    }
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
