//! What must hold for any input. A target keeps no state, so one input is enough to repeat a finding.

use std::{
    fs, io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use rustix::fs::{MemfdFlags, memfd_create};
use sluis::{
    api::{counters::RuleCounters, explain::HookChoice, status::Report},
    interface::{Framing, Interface},
    offline::{
        replay,
        simulation::{HostFrame, Simulation},
    },
    policy::{self, EntryId, Environment, Policy, difference, throttle::Throttle},
    units::{parse, print},
};
use sluis_core::{
    error::Error,
    packet::{
        Depth, Direction, Packet,
        frame::{Frame, Segmentation},
    },
};

use crate::{
    arrivals::{self, Arrival},
    seeds,
};

pub struct Target {
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics on a finding. Tells whether sluis accepted the input.
    pub check: fn(&[u8]) -> bool,
}

impl Target {
    pub fn named(name: &str) -> Self {
        match name {
            "packets" => Self { seeds: seeds::packets, check: packets },
            "units" => Self { seeds: seeds::units, check: units },
            "policies" => Self { seeds: seeds::policies, check: policies },
            "subscribers" => Self { seeds: seeds::subscribers, check: subscribers },
            "lists" => Self { seeds: seeds::lists, check: lists },
            "captures" => Self { seeds: seeds::captures, check: captures },
            _ => panic!("there is no fuzz target {name:?}"),
        }
    }
}

/// All that a policy can read, so that no outcome depends on the machine.
struct Files<'a> {
    toml: &'a [u8],
    subscribers: &'a [u8],
    list: &'a [u8],
}

const EXAMPLES: Files = Files {
    toml: include_bytes!("../../policies/small-isp.toml"),
    subscribers: include_bytes!("../../policies/subscribers.csv"),
    list: include_bytes!("../../policies/abusers.txt"),
};

impl Environment for Files<'_> {
    fn list_folder(&self, _path: &Path) -> Option<io::Result<Vec<PathBuf>>> {
        None
    }

    fn read_file(&self, path: &Path, _most_bytes: u64) -> io::Result<Vec<u8>> {
        match path.to_str() {
            Some("policy.toml") => Ok(self.toml.to_vec()),
            Some("subscribers.csv") => Ok(self.subscribers.to_vec()),
            Some("abusers.txt") => Ok(self.list.to_vec()),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn host_name(&self) -> String {
        "host".to_owned()
    }
}

/// With its breaker open, so that SYNs are answered with resets.
static POLICY_FOR_PACKETS: LazyLock<Policy> = LazyLock::new(|| {
    let toml = include_bytes!("traffic.toml");
    let mut policy = read(&Files { toml, ..EXAMPLES }).expect("traffic.toml has an error");
    let open = Throttle { rejects: true, ..Throttle::default() };
    policy.throttle(&[(EntryId::Rule("guarded".to_owned()), open)].into(), &[]);
    policy
});

fn packets(input: &[u8]) -> bool {
    let ethernet = Interface::ethernet(1, "eth0");
    let tunnel = Interface { framing: Framing::RawIp, ..Interface::ethernet(2, "tun0") };
    let simulation = Simulation::new(&POLICY_FOR_PACKETS, &[ethernet, tunnel]);
    let mut now_ns = 0;
    let mut any_is_complete = false;
    for arrival in arrivals::decode(input) {
        let frame = frame_of(&arrival);
        let mut whole = Packet::default();
        frame.parse(!arrival.is_raw_ip, &mut whole);
        any_is_complete |= whole.depth == Depth::Complete;

        let mut quick = Packet::default();
        if !arrival.is_raw_ip && frame.parse_plain(&mut quick) {
            assert_eq!(quick, whole, "the short cut and the parser disagree");
        }

        now_ns += arrival.gap_ns;
        let direction = if arrival.is_egress { Direction::Egress } else { Direction::Ingress };
        send(&simulation, frame, direction, now_ns);
    }
    any_is_complete
}

fn frame_of(arrival: &Arrival) -> HostFrame {
    let mut frame = HostFrame::new(arrival.bytes.to_vec(), if arrival.is_raw_ip { 2 } else { 1 });
    frame.length_bytes += arrival.missing_bytes;
    frame.offloaded_tag = arrival.offloaded_tag;
    frame.segmentation = Segmentation { payload_bytes: arrival.segment_bytes, segments: 0 };
    frame
}

/// Every packet is counted: a single frame once, and an aggregate at least once.
fn send(simulation: &Simulation, mut frame: HostFrame, direction: Direction, now_ns: u64) {
    let is_single = frame.length_bytes <= 1500 && !frame.is_marked_as_aggregate();
    let before = counted_packets(simulation);
    simulation.decide(&mut frame, direction, now_ns);
    let counted = counted_packets(simulation) - before;
    assert!(counted == 1 || (counted > 1 && !is_single), "a packet counts as {counted}");
    for error in Error::all() {
        assert_eq!(simulation.errors(error).packets, 0, "{error:?}");
    }
}

fn counted_packets(simulation: &Simulation) -> u64 {
    let offered = |rule| RuleCounters::from(simulation.counters(rule)).offered().packets;
    let by_rules = (0..simulation.compiled.rules.len()).map(offered);
    by_rules.sum::<u64>() + simulation.totals().unmatched.packets
}

fn units(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let rate = parse::rate(&text);
    if let Ok(rate) = rate {
        assert_eq!(parse::rate(&print::rate(rate)), Ok(rate), "a rate changes when it is printed and read again");
    }
    let accepted = [
        rate.is_ok(),
        parse::burst(&text).is_ok(),
        parse::time_ns(&text).is_ok(),
        parse::percent(&text).is_ok(),
        parse::duration(&text).is_ok(),
    ];
    accepted.contains(&true)
}

fn policies(input: &[u8]) -> bool {
    let Some(mut policy) = read(&Files { toml: input, ..EXAMPLES }) else { return false };
    run(&policy);

    // From a billionth of each rate to all of it.
    let share = 10u64.pow(input.len() as u32 % 10);
    let throttle = Throttle { all: share, each_key: share, ..Throttle::default() };
    let throttles = policy.entries().map(|entry| (entry.id(), throttle)).collect();
    policy.throttle(&throttles, &interfaces());
    run(&policy);
    true
}

fn subscribers(input: &[u8]) -> bool {
    let Some(policy) = read(&Files { subscribers: input, ..EXAMPLES }) else { return false };
    for (number, subscriber) in (0..).zip(&policy.subscribers.list) {
        assert_eq!(policy.subscribers.by_id(&subscriber.id), Some(number), "an id leads to someone else");
        for prefix in &subscriber.addresses {
            let text = prefix.to_string();
            // An id that looks like a prefix comes first.
            if policy.subscribers.by_id(&text).is_none() {
                assert_eq!(policy.subscribers.find(&text), Some(number), "{text} leads to someone else");
            }
        }
    }
    run(&policy);
    true
}

fn lists(input: &[u8]) -> bool {
    let rule = sluis_lab::daemon::rule("listed", "eth0", "ingress", "match = { src = '@abusers' }; action = 'drop'");
    let toml = format!("list.abusers.file = 'abusers.txt'\n{rule}");
    let Some(policy) = read(&Files { toml: toml.as_bytes(), list: input, ..EXAMPLES }) else { return false };
    run(&policy);
    true
}

/// A refusal gives a reason, and no message lets the input clear the terminal.
fn read(files: &Files) -> Option<Policy> {
    let outcome = policy::load(files, Path::new("policy.toml"));
    let shown = match &outcome {
        Ok(loaded) => loaded.warnings.render(),
        Err(errors) => errors.render(),
    };
    assert!(outcome.is_ok() || !shown.is_empty(), "a refusal gives no reason");
    assert!(!shown.contains("\u{1b}[2J"), "a message holds the input's escape sequence");
    Some(outcome.ok()?.policy)
}

fn interfaces() -> [Interface; 2] {
    [Interface::ethernet(1, "eth0"), Interface::ethernet(2, "eth1")]
}

/// Whatever was accepted can be compared, printed and compiled, and takes packets.
fn run(policy: &Policy) {
    static FRAMES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(seeds::plain_frames);
    let interfaces = interfaces();
    assert!(difference::between(policy, policy).is_empty(), "a policy differs from itself");
    assert!(!Report::of_policy(policy, &interfaces).to_string().contains('\u{1b}'), "the report holds an escape");

    let simulation = Simulation::new(policy, &interfaces);
    // At once, after a millisecond, and after 13 days.
    for now_ns in [0, 1 << 20, 1 << 50] {
        for interface in &interfaces {
            for bytes in &*FRAMES {
                for direction in [Direction::Ingress, Direction::Egress] {
                    send(&simulation, HostFrame::new(bytes.clone(), interface.index), direction, now_ns);
                }
            }
        }
    }
}

fn captures(input: &[u8]) -> bool {
    let file = memfd_create("capture", MemfdFlags::CLOEXEC).unwrap();
    let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    fs::write(&path, input).unwrap();
    let hook = HookChoice { interface: Some("eth0".to_owned()), direction: Some("ingress".to_owned()) };

    let Ok(whole) = replay::run(&POLICY_FOR_PACKETS, &path, &hook, None, Some(Path::new("/dev/null"))) else {
        return false;
    };
    let split = replay::run(&POLICY_FOR_PACKETS, &path, &hook, Some(1500), None).expect("--mtu makes it unreadable");
    // The first line sums up the capture.
    assert_eq!(whole.to_string().lines().next(), split.to_string().lines().next(), "--mtu changes what was captured");
    true
}
