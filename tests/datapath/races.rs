//! Every CPU on one bucket at once.

use std::{sync::Barrier, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sluis::sys::programs::ProgramKind;
use sluis_lab::frames::Ip;

use crate::twin::{SECOND, Twin, run_in_kernel};

const ROUNDS: u64 = 50;
const PACKETS_PER_CPU: u64 = 2000;

/// Each round brings a new key, and a bucket that has just become full. Returns the packets sent in one.
fn race(twin: &mut Twin) -> u64 {
    let allowed = sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    assert!(cpus.len() > 1, "a race needs two CPUs");
    for round in 0..ROUNDS {
        twin.kernel.set_virtual_time(round * 1000 * SECOND);
        let frame = Twin::frame(Ip::udp(&format!("10.0.0.{round}"), "10.0.1.1", 1, 2, 100).frame());
        let (start, program) = (Barrier::new(cpus.len()), twin.kernel.program(ProgramKind::TcIngress).unwrap());
        let racer = |cpu| {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only).unwrap();
            start.wait();
            run_in_kernel(program, frame.clone(), PACKETS_PER_CPU as u32);
        };
        thread::scope(|scope| cpus.iter().for_each(|&cpu| _ = scope.spawn(move || racer(cpu))));
    }
    cpus.len() as u64 * PACKETS_PER_CPU
}

#[test]
fn races_keep_the_bound_and_lose_no_count() {
    for per in ["", r#"per = "src"; max-flows = 16"#] {
        let mut twin = Twin::tc(&[format!(r#"cir = "1000pps"; bc = "3000pkt"; {per}"#)]);
        let sent = race(&mut twin);
        let counters = twin.kernel.maps.counters(0).unwrap();
        assert_eq!(
            (counters.conform.packets, counters.exceed.packets),
            (ROUNDS * 3000, ROUNDS * (sent - 3000)),
            "{per}"
        );
    }
}

#[test]
fn races_drop_nothing_under_the_rate() {
    let packets = u64::from(sched_getaffinity(None).unwrap().count()) * PACKETS_PER_CPU;
    let mut twin = Twin::tc(&[format!(r#"cir = "1Mpps"; bc = "{packets}pkt"; per = "src""#)]);
    let sent = race(&mut twin);
    let counters = twin.kernel.maps.counters(0).unwrap();
    assert_eq!((counters.conform.packets, counters.dropped.packets), (ROUNDS * sent, 0));
}
