//! What an instance holds in the kernel and in the daemon, and what it does when idle.

use std::{
    collections::HashMap,
    fs,
    os::fd::{AsFd, AsRawFd},
    thread,
    time::{Duration, Instant},
};

use sluis_lab::{daemon::Instance, topology::Network};

use super::table::Table;

const SLOTS: u64 = 1 << 20;

pub fn run() {
    let table = Table::start("Memory, and an idle daemon", 42, ["", "Measured", " Target"]);
    let network = Network::pair();
    let start = |slots| {
        let before = kernel_objects();
        let sluis =
            Instance::with_rule(&network, "ingress", &format!(r#"per = "src"; cir = "1mbit"; max-flows = {slots}"#));
        // By then it has given back the memory of its start.
        thread::sleep(Duration::from_secs(2));
        (
            sluis,
            kernel_objects()
                .into_iter()
                .filter(|(id, _)| !before.contains_key(id))
                .map(|(_, bytes)| bytes)
                .sum::<u64>(),
        )
    };
    let (mut small, small_bytes) = start(65_536);
    let (_large, large_bytes) = start(65_536 + SLOTS);
    table.row(["A flow slot, with address keys", &format!("{} B", (large_bytes - small_bytes) / SLOTS), "64 B"]);
    table.row(["One rule with 65,536 slots, in the kernel", &format!("{:.1} MB", small_bytes as f64 / 1e6), "16 MB"]);
    table.row([
        "The same, in the daemon",
        &format!("{:.1} MB", small.daemon().memory_bytes("VmRSS") as f64 / 1e6),
        "20 MB",
    ]);

    let (before, since) = (small.daemon().cpu_time(), Instant::now());
    thread::sleep(Duration::from_secs(10));
    let percent = 100.0 * (small.daemon().cpu_time() - before).div_duration_f64(since.elapsed());
    table.row(["An idle daemon, of one core", &format!("{percent:.2}%"), "0.5%"]);
}

/// The bytes of each map and each program, by whether it is a program and by its id.
fn kernel_objects() -> HashMap<(bool, u32), u64> {
    let maps =
        aya::maps::loaded_maps().flatten().filter_map(|map| Some(((false, map.id()), locked_bytes(map.fd().ok()?))));
    let programs = aya::programs::loaded_programs().flatten();
    maps.chain(programs.filter_map(|program| Some(((true, program.id()), locked_bytes(program.fd().ok()?))))).collect()
}

fn locked_bytes(object: impl AsFd) -> u64 {
    let details = fs::read_to_string(format!("/proc/self/fdinfo/{}", object.as_fd().as_raw_fd())).unwrap();
    details.lines().find_map(|line| line.strip_prefix("memlock:")).unwrap().trim().parse().unwrap()
}
