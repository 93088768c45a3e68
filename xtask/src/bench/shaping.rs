//! The shaper beside the kernel's own, on a router between two hosts.

use sluis_lab::{
    MBIT,
    daemon::Instance,
    load::UnderLoad,
    tcp::Bulk,
    topology::Network,
    udp::{self, Flow},
};

use super::table::Table;

#[derive(Clone, Copy)]
enum Shaper {
    Sluis {
        backend: &'static str,
        direction: &'static str,
    },
    /// `tc` commands, in which `RATE` stands for the rate.
    Peer {
        name: &'static str,
        commands: &'static [&'static str],
    },
}

const SHAPERS: [Shaper; 7] = [
    Shaper::Sluis { backend: "fq", direction: "egress" },
    Shaper::Sluis { backend: "fq", direction: "ingress" },
    Shaper::Sluis { backend: "htb", direction: "egress" },
    Shaper::Sluis { backend: "htb", direction: "ingress" },
    Shaper::Peer { name: "cake", commands: &["qdisc add dev out0 root cake bandwidth RATE"] },
    Shaper::Peer {
        name: "htb + fq_codel",
        commands: &[
            "qdisc add dev out0 root handle 1: htb default 1",
            "class add dev out0 parent 1: classid 1:1 htb rate RATE quantum 1514",
            "qdisc add dev out0 parent 1:1 fq_codel",
        ],
    },
    Shaper::Peer { name: "tbf", commands: &["qdisc add dev out0 root tbf rate RATE burst 16kb latency 50ms"] },
];

#[derive(Clone, Copy)]
enum Path {
    Bare,
    Delayed,
    Bottleneck,
}

pub fn run() {
    let paths = [
        (Path::Bare, "no added delay"),
        (Path::Delayed, "20 ms of round trip"),
        (Path::Bottleneck, "a bottleneck at 105% downstream"),
    ];
    for ((path, words), mbit) in paths.into_iter().flat_map(|path| [(path, 10), (path, 50)]) {
        let headings = ["", "4 CUBIC", " Jain", "Ping p95", "Queue delay", "   BBR", "    UDP"];
        let table = Table::start(&format!("Shaping to {mbit} Mbit/s, {words}"), 19, headings);
        SHAPERS.into_iter().for_each(|shaper| table.row(measure(shaper, path, mbit)));
    }
}

fn measure(shaper: Shaper, path: Path, mbit: u64) -> [String; 7] {
    let network = Network::routed();
    match path {
        Path::Bare => {}
        Path::Delayed => network.add_round_trip_ms(20),
        Path::Bottleneck => add_bottleneck(&network, mbit * 1050),
    }
    let (name, _sluis) = match shaper {
        Shaper::Sluis { backend, direction } => (
            format!("sluis, {backend}, {direction}"),
            Some(Instance::with_shaper(&network, direction, backend, &format!(r#"cir = "{mbit}mbit""#))),
        ),
        Shaper::Peer { name, commands } => {
            for command in commands {
                let router = &network.enforcer("egress").namespace;
                router.run(&format!("tc {}", command.replace("RATE", &format!("{mbit}mbit"))));
            }
            (name.to_owned(), None)
        }
    };
    let share = |bps: f64| format!("{:.1}%", 100.0 * bps / (mbit * MBIT) as f64);
    let load = UnderLoad::measure(&network, Bulk { warm_up_seconds: 2, ..Bulk::new("cubic", 4, 5) });
    let bbr = Bulk { warm_up_seconds: 1, ..Bulk::new("bbr", 1, 3) }.run(&network);
    let [paced] = udp::send(&network, [Flow::of_frames(1, 2 * mbit * MBIT, 1.5, 1514)]);
    [
        name,
        share(load.wire_bps),
        format!("{:.3}", load.fairness),
        format!("{:+.1} ms", load.ping_ms),
        format!("{:.1} ms", load.queue_delay_ms),
        share(bbr.wire_bps()),
        share(paced.steady_bps()),
    ]
}

/// A modem with a deep buffer, in front of the receiver.
fn add_bottleneck(network: &Network, kbit: u64) {
    for command in [
        "ip link add modem up type ifb",
        &format!("tc qdisc add dev modem root tbf rate {kbit}kbit burst 3028 latency 200ms"),
        "tc qdisc add dev rx0 clsact",
        "tc filter add dev rx0 ingress matchall action mirred egress redirect dev modem",
    ] {
        network.receiver.namespace.run(command);
    }
}
