use sluis_lab::{daemon::{Instance, packets}, load::UnderLoad, tcp::Bulk, topology::Network};
#[test]
#[ignore]
fn probe() {
    let spec = std::env::args().find(|a| a.starts_with("zz")).unwrap();
    let p: Vec<Vec<&str>> = spec.split('/').skip(1).map(|s| s.split(',').collect()).collect();
    for backend in &p[0] { for topo in &p[1] { for direction in &p[2] { for mbit in &p[3] { for cc in &p[4] {
        let network = if topo.starts_with("pair") { Network::pair() } else { Network::routed() };
        if topo.ends_with("20") { network.add_round_trip_ms(20); }
        let sluis = Instance::with_shaper(&network, direction, backend, &format!("cir = \"{mbit}mbit\""));
        let cc = if *cc == "cubic" { "cubic" } else { "bbr" };
        let l = UnderLoad::measure(&network, Bulk { warm_up_seconds: 1, ..Bulk::new(cc, 4, 5) });
        let r = sluis.rule("test");
        println!("{backend} {topo} {direction} {mbit} {cc}: {l} drop {} delay {:.1} qd {}", packets(&r, "dropped"), r["delay_ns"].as_f64().unwrap() / packets(&r, "delayed") as f64 / 1e6, r["qdisc_dropped_packets"]);
    }}}}}
}
