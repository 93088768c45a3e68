//! TCP through a policer for which only `cir` is given.

use sluis_lab::{MBIT, tcp::Bulk, topology::Network};

use crate::support::{HOOKS, start_on};

fn gets_95_percent_of_cir(hooks: &[(&str, &str)], rates_mbit: &[u64]) {
    for (&hook, &mbit) in hooks.iter().flat_map(|hook| rates_mbit.iter().map(move |mbit| (hook, mbit))) {
        // A policed flow sleeps most of the time, so the two do not disturb each other.
        let run = |congestion_control| {
            let network = Network::pair();
            let _sluis = start_on(&network, hook, &[("test", &format!(r#"cir = "{mbit}mbit""#))]);
            let share = Bulk::new(congestion_control, 1, 6).run(&network).wire_bps() / (mbit * MBIT) as f64;
            println!("{congestion_control} at {mbit} Mbit/s, {hook:?}: {:.1}% of CIR", 100.0 * share);
            // Above CIR there is only the first burst.
            assert!((0.95..1.07).contains(&share));
        };
        std::thread::scope(|scope| {
            ["cubic", "bbr"]
                .map(|name| scope.spawn(move || run(name)))
                .into_iter()
                .for_each(|flow| flow.join().unwrap())
        });
    }
}

#[test]
fn burst_too_small_never_at_5_mbit() {
    gets_95_percent_of_cir(&HOOKS[..3], &[5]);
}

#[test]
fn native_burst_too_small_never_from_50_to_500_mbit() {
    gets_95_percent_of_cir(&HOOKS[..3], &[50, 300, 500]);
}

#[test]
fn native_a_local_sender_may_empty_its_bucket_at_20_and_100_mbit() {
    gets_95_percent_of_cir(&[("egress", "tc")], &[20, 100]);
}
