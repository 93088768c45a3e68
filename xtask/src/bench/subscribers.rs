//! What many subscribers cost the daemon. Each has an IPv4 address and an IPv6 prefix.

use std::{
    net::Ipv4Addr,
    thread,
    time::{Duration, Instant},
};

use sluis_lab::{
    MBIT,
    daemon::Instance,
    percentile,
    topology::Network,
    udp::{self, Flow},
};

use super::table::Table;

const GROUPS: u32 = 20;

pub fn run() {
    let headings = ["", "In force after", "Peak memory", "A change to one", "Lost by another"];
    let table = Table::start("Subscribers, on two plans and in 20 groups", 18, headings);
    for (exceed, count) in [100_000, 1_000_000].into_iter().flat_map(|count| [("drop", count), ("shape", count)]) {
        let network = Network::routed();
        let mut sluis = Instance::new(&network.enforcer("egress").namespace);
        sluis.write("subscribers.csv", &file(count, "small"));
        let start = Instant::now();
        sluis.start(&policy(exceed));
        let start_s = start.elapsed().as_secs_f64();

        let mut times_s = Vec::new();
        let [bystander] = udp::send_while(&network, [Flow::throughout(1, 5 * MBIT)], || {
            for plan in ["large", "small", "large"] {
                sluis.write("subscribers.csv", &file(count, plan));
                thread::sleep(Duration::from_millis(1500));
                let start = Instant::now();
                assert!(sluis.sluis("apply").success().ends_with("1 change applied\n"));
                times_s.push(start.elapsed().as_secs_f64());
            }
        });
        assert_eq!(sluis.sluis("status 10.0.2.2 --json").json()["down"]["passed"]["packets"], bystander.received());
        table.row([
            format!("{count}, {exceed}"),
            format!("{start_s:.2} s"),
            format!("{:.0} MB", sluis.daemon().memory_bytes("VmHWM") as f64 / 1e6),
            format!("{:.2} s", percentile(times_s, 0.5)),
            format!("{} packets", bystander.send_times.len() as u64 - bystander.received()),
        ]);
    }
}

pub fn policy(exceed: &str) -> String {
    let plan = |(name, mbit)| {
        format!("[plan.{name}]\ndown = {{ cir = '{mbit}mbit', exceed = '{exceed}' }}\nup = {{ cir = '20mbit' }}\n")
    };
    let groups: String =
        (0..GROUPS).map(|group| format!("[[group]]\nname = 'tower-{group}'\ncir = '10gbit'\n")).collect();
    format!(
        "{}{groups}[subscribers]\nfile = 'subscribers.csv'\ninterface = 'out0'\n",
        [("small", 50), ("large", 300)].map(plan).concat()
    )
}

/// In no order, as an export may be. The first has `first_plan`, and the second is the receiver.
pub fn file(count: u32, first_plan: &str) -> String {
    let row = |number: u32| {
        let scattered = scattered(number);
        let plan = if number == 0 { first_plan } else { ["small", "large"][(number / GROUPS % 2) as usize] };
        let ipv4 = if number == 1 { Ipv4Addr::new(10, 0, 2, 2) } else { Ipv4Addr::from(0x6440_0000 + scattered) };
        let (group, high, low) = (number % GROUPS, scattered >> 8, (scattered & 0xff) << 8);
        format!("customer-{scattered},{plan},tower-{group},{ipv4} 2001:db8:{high:x}:{low:x}::/56\n")
    };
    ["id,plan,group,addresses\n".to_owned()].into_iter().chain((0..count).map(row)).collect()
}

/// The number in a subscriber's id.
pub fn scattered(number: u32) -> u32 {
    number.wrapping_mul(2_654_435_761) % (1 << 22)
}
