//! TCP through a policer with default settings.

use sluis_lab::{MBIT, daemon::Instance, tcp::Bulk, topology::Network};

#[test]
fn probe() {
    for direction in std::env::var("D").unwrap().split(',') {
    for mbit in std::env::var("R").unwrap().split(',').map(|r| r.parse::<u64>().unwrap()) {
        for cc in ["cubic", "bbr"] {
            if !std::env::var("C").unwrap().contains(cc) { continue; }
            let network = Network::pair();
            let sluis = Instance::with_rule(&network, direction, &format!("cir = \"{mbit}mbit\"; {}", std::env::var("K").unwrap_or_default()));
            let t = Bulk::new(cc, 1, 5).run(&network);
            let by: Vec<_> = t.wire_bps_by_second().iter().map(|b| (b / (mbit * MBIT) as f64 * 100.0).round()).collect();
            println!("{direction} {mbit} {cc}: {:.1}% {by:?} retr {} drop {}", t.wire_bps() / (mbit * MBIT) as f64 * 100.0, t.retransmissions(), sluis.rule("test")["dropped"]["packets"]);
        }
    }}
}
