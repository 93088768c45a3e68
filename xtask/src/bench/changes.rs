//! Changes that must cost little, beside much that they leave alone.

use std::{
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use sluis_lab::{
    daemon::{Instance, blocks_request, rule},
    namespace::Namespace,
    percentile,
    redis::{Fleet, wait_for_leases},
    topology::Network,
    wait_until,
};

use super::{subscribers, table::Table};

const ROUNDS: usize = 21;
const INTERFACES: usize = 1000;

type Row<'t> = &'t dyn Fn(&str, Vec<f64>, u32);

pub fn run() {
    let table =
        Table::start("Changes, until they are in force and saved", 58, ["", "  Median", " Slowest", "  Target"]);
    let row = |label: &str, times_ms: Vec<f64>, target_ms: u32| {
        let [median, slowest] = [0.5, 1.0].map(|share| format!("{:.0} ms", percentile(times_ms.clone(), share)));
        table.row([label, &median, &slowest, &format!("{target_ms} ms")]);
    };
    for exceed in ["drop", "shape"] {
        beside_a_million_subscribers(exceed, &row);
    }
    many_blocks(&row);
    many_interfaces(&row);
}

fn beside_a_million_subscribers(exceed: &str, row: Row) {
    const KEYS: &str = "match = { port = 9 }; cir = '12mbit'; scope = 'cluster'";
    let fleet = Fleet::new(2);
    let _redis = fleet.start_redis();
    let mut sluis = Instance::new(&fleet.nodes[0].receiver.namespace);
    sluis.variables.push(("SLUIS_LOG", "sluis=debug".to_owned()));
    sluis.write("subscribers.csv", &subscribers::file(1_000_000, "small"));
    sluis.start(&(Fleet::policy(0, KEYS, "") + &subscribers::policy(exceed).replace("out0", "rx0")));
    // The first save of all accounts takes a CPU.
    thread::sleep(Duration::from_secs(5));

    let label = |what: &str| format!("1,000,000 subscribers, {exceed}: {what}");
    let rounds = |command: &dyn Fn(usize) -> String| {
        (1..=ROUNDS).map(|round| time_ms(|| sluis.sluis(&command(round)).success())).collect()
    };
    row(&label("`set` on a rule"), rounds(&|round| format!("set test --cir {round}mbit")), 20);
    let customer = |round: usize| subscribers::scattered(1000 * round as u32);
    row(&label("`set` on a subscriber"), rounds(&|round| format!("set customer-{} --cir 9mbit", customer(round))), 20);
    row(&label("`block`"), rounds(&|round| format!("block 192.0.2.{round}")), 20);
    sluis.sluis("unset test").success();

    sluis.write("subscribers.csv", &subscribers::file(1_000_000, "large"));
    row(
        &label("`status` during an `apply`"),
        status_times_ms_during(&sluis, || drop(sluis.sluis("apply").success())),
        200,
    );

    // A node that joins and leaves moves the lease.
    let logged_bytes = sluis.daemon().output().len();
    let mut nodes = vec![sluis];
    for _ in 0..3 {
        nodes.push(fleet.start_node(1, KEYS, ""));
        wait_for_leases(&nodes);
        nodes.pop().unwrap().stop_with(Signal::TERM);
        wait_for_leases(&nodes);
    }
    let log = nodes[0].daemon().output();
    let logged_ms =
        |line: &str| line.split_once("the controllers' rates are in force after ")?.1.strip_suffix(" ms")?.parse().ok();
    row(&label("a lease, by the log"), log[logged_bytes..].lines().filter_map(logged_ms).collect(), 20);
}

fn many_blocks(row: Row) {
    let request = blocks_request(23_000);
    let mut times_ms = Vec::new();
    let mut status_times_ms = Vec::new();
    for _ in 0..5 {
        let network = Network::pair();
        let sluis = Instance::with_rule(&network, "ingress", "cir = '1gbit'");
        status_times_ms.extend(status_times_ms_during(&sluis, || {
            times_ms.push(time_ms(|| assert_eq!(sluis.post("/v1/override", &request).0, 200)));
        }));
    }
    row("23,000 blocks in one request", times_ms, 500);
    row("`status` meanwhile", status_times_ms, 200);
}

fn many_interfaces(row: Row) {
    let namespace = Namespace::create();
    let mut sluis = Instance::new(&namespace);
    let pair = |number| format!("link add tap{number} up type veth peer name tap{}\n", number + INTERFACES / 2);
    namespace.run(&format!("ip -batch {}", sluis.write("links", &(0..INTERFACES / 2).map(pair).collect::<String>())));
    sluis.start(&rule("test", "tap*", "ingress", "per = 'interface'; cir = '1mbit'"));
    let set = |round| time_ms(|| sluis.sluis(&format!("set test --cir {round}mbit")).success());
    row("1,000 interfaces: `set`", (1..=ROUNDS).map(set).collect(), 20);

    thread::sleep(Duration::from_secs(2));
    let before = sluis.daemon().cpu_time();
    thread::sleep(Duration::from_secs(10));
    row(
        "1,000 interfaces: CPU time in each idle second",
        vec![(sluis.daemon().cpu_time() - before).as_secs_f64() * 100.0],
        10,
    );

    sluis.daemon().signal(Signal::TERM);
    let lifted_ms = time_ms(|| wait_until("the limits are lifted", || sluis.installed_programs().is_empty()));
    let ended_ms = lifted_ms + time_ms(|| assert_eq!(sluis.stop_with(Signal::TERM), Some(0)));
    row("1,000 interfaces: a stop, until the limits are lifted", vec![lifted_ms], 3000);
    row("1,000 interfaces: a stop, until the daemon has ended", vec![ended_ms], 3000);
}

fn status_times_ms_during(sluis: &Instance, change: impl FnOnce() + Send) -> Vec<f64> {
    thread::scope(|scope| {
        let change = scope.spawn(change);
        let mut times_ms = Vec::new();
        while times_ms.is_empty() || !change.is_finished() {
            times_ms.push(time_ms(|| sluis.sluis("status").success()));
            thread::sleep(Duration::from_millis(20));
        }
        times_ms
    })
}

fn time_ms<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}
