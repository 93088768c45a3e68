//! How the packet rate grows with a second CPU.

use std::{thread, time::Instant};

use rustix::thread::{CpuSet, sched_setaffinity};
use sluis_lab::{
    blast::{Blaster, FRAME_BYTES, Sources},
    daemon::{bytes, packets},
};

use super::{
    contender::{Contender, PER_SOURCE},
    spread::Spread,
    table::Table,
};

const ROUNDS: usize = 61;
const PACKETS_PER_ROUND: usize = 32_768;

/// Runs `work` on a thread that stays on `cpu`.
pub fn pin_to<T: Send>(cpu: usize, work: impl FnOnce() -> T + Send) -> T {
    let pinned = || {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).expect("this needs two CPUs");
        work()
    };
    thread::scope(|scope| scope.spawn(pinned).join()).unwrap_or_else(|cause| std::panic::resume_unwind(cause))
}

fn sources(cpu: u32) -> Sources {
    Sources { first: 5000 * cpu, count: 5000, ipv6: false }
}

pub fn run() {
    let table = Table::start(
        "Packets a second on two CPUs, against one: median (quartiles)",
        32,
        ["", "               Ratio", "Target"],
    );
    let mut contenders = [
        (Contender::bare(sources(0)), ""),
        (Contender::sluis_rule("separate keys", sources(0), PER_SOURCE), "1.8"),
        (Contender::sluis_rule("one bucket, under its rate", sources(0), r#"cir = "10gbit""#), "1.0"),
        (Contender::sluis_rule("one bucket, flooded", sources(0), r#"cir = "100mbit""#), "1.0"),
    ];
    let (start, mut ratios) = (Instant::now(), contenders.each_ref().map(|_| Vec::new()));
    let mut seconds = contenders.each_ref().map(|(contender, _)| Blaster::new(&contender.network, sources(1)));
    for _ in 0..ROUNDS {
        for (((contender, _), second), ratios) in contenders.iter_mut().zip(&mut seconds).zip(&mut ratios) {
            let alone_ns = pin_to(0, || contender.blaster.send_ns(PACKETS_PER_ROUND));
            let together_ns = thread::scope(|scope| {
                let other = scope.spawn(|| pin_to(1, || second.send_ns(PACKETS_PER_ROUND)));
                pin_to(0, || contender.blaster.send_ns(PACKETS_PER_ROUND)).max(other.join().unwrap())
            });
            ratios.push(2.0 * alone_ns / together_ns);
        }
    }
    for ((contender, target), ratios) in contenders.iter().zip(ratios) {
        table.row([contender.name, &format!("{:.2}", Spread::of(ratios)), target]);
    }
    let sent = (3 * ROUNDS * PACKETS_PER_ROUND) as u64;
    assert!(
        contenders[..3].iter().all(|(contender, _)| contender.metered_packets() >= sent),
        "a packet under the rate was lost"
    );
    let flooded = contenders[3].0.sluis.rule("test");
    assert!(packets(&flooded, "conform") + packets(&flooded, "exceed") >= sent);
    let bound_bytes = 100e6 / 8.0 * (0.25 + start.elapsed().as_secs_f64()) + FRAME_BYTES as f64;
    assert!(bytes(&flooded, "conform") as f64 <= bound_bytes, "the flood passed its bound");
}
