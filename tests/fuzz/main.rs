//! No input may crash sluis or get past its books. These runs are short and seeded; `cargo xtask fuzz` makes them long.

mod mutate;

use std::{fs, path::Path};

use sluis::{
    api::{counters::RuleCounters, status::Report},
    interface::Interface,
    offline::simulation::{HostFrame, Simulation},
    policy::{EntryId, Policy, difference, throttle::Throttle},
    units::{parse, print},
};
use sluis_core::packet::{Depth, Direction, Packet, frame::Frame};
use sluis_lab::frames::Ip;

use crate::mutate::{Random, fuzz};

fn words(text: &'static str) -> Vec<&'static [u8]> {
    text.split('|').map(str::as_bytes).collect()
}

const VALUES: &str = "0|1|-1|4094|65535|65536|4294967295|18446744073709551615|1e309|nan|0.001|.|1bit|1tbit|0bit|\
    0.001pps|1Gpps|1ns|60s|1h|10years|1B|8TB|1pkt|100%|0.000001%|::/0|0.0.0.0/0|::ffff:0:0/96|255.255.255.255|\
    ffff::-ffff::1|@|*|[|]|{|}|[]|{}|\"|'|\\|\r|\0|\u{1b}[2J|\u{feff}|é|\u{a0}|,|;|\t|#|true|shape|reject|flow|cluster";

fn frames() -> Vec<Vec<u8>> {
    let plain = [
        Ip::udp("10.0.0.1", "100.64.0.1", 9, 53, 80),
        Ip::udp("2001:db8:0:100::1", "fd00::2", 9, 53, 90),
        Ip::syn("198.51.100.9", "10.0.0.2", 9, 443, b""),
        Ip::syn("fd00::1", "fd00::2", 9, 443, b""),
        Ip::other("fe80::1", "ff02::1", 58, &[135, 0, 0, 0]),
    ];
    plain.iter().map(Ip::frame).collect()
}

/// Every packet is counted once.
fn send(simulation: &Simulation, bytes: &[u8], direction: Direction, now_ns: u64) {
    let counted = || {
        let by_rules = (0..simulation.compiled.rules.len())
            .map(|rule| RuleCounters::from(simulation.counters(rule)).offered().packets);
        by_rules.sum::<u64>() + simulation.totals().unmatched.packets
    };
    let before = counted();
    simulation.decide(&mut HostFrame::new(bytes[..bytes.len().min(1500)].to_vec(), 1), direction, now_ns);
    assert_eq!(counted(), before + 1);
}

#[test]
fn packets() {
    let rule = |name, keys| sluis_lab::daemon::rule(name, "eth0", "ingress", keys);
    let rules = [
        rule("a", "match = { dst-port = 53 }; per = 'flow'; max-flows = 64; cir = '1mbit'; exceed = { dscp = 'af12' }"),
        rule("b", "match = { syn = true }; cir = '1mbit'; breaker = 'b'; fallback = 'reject'"),
        rule("c", "per = 'src'; cir = '1mbit'; exceed = 'shape'; [breaker.b]; probe = 'tcp://b:1'"),
    ];
    let mut policy = sluis::store::user_files::parse_policy(&rules.concat()).unwrap().policy;
    policy.throttle(&[(EntryId::Rule("b".to_owned()), Throttle { rejects: true, ..Throttle::default() })].into(), &[]);
    let (simulation, mut now_ns) = (Simulation::new(&policy, &[Interface::ethernet(1, "eth0")]), 0);
    let headers: &[u8] =
        b"\x81\0\0\x05|\x88\xa8\0\0|\x88\x64\x11\0\0\x01\0\x40\0\x21|\x88\x47\0\0\x01\x40|\x08\0|\x86\xdd|\
        \x2c\0\0\x01\0\0\0\x07|\x06\0\0\x08\0\0\0\x07|\x3c\xff|\x4f|\x40|\x20\0|\x33|\0|\xff\xff";
    fuzz(frames(), &Vec::from_iter(headers.split(|&byte| byte == b'|')), 200_000, |bytes, random| {
        now_ns += random.below(1_000_000) as u64;
        send(&simulation, bytes, Direction::Ingress, now_ns);
        let (frame, mut whole, mut quick) = (HostFrame::new(bytes.to_vec(), 1), Packet::default(), Packet::default());
        frame.parse(true, &mut whole);
        assert!(
            !frame.parse_plain(&mut quick) || quick == whole,
            "the short cut reads {quick:?}, and the parser {whole:?}"
        );
        whole.depth == Depth::Complete
    });
}

#[test]
fn units() {
    let corpus =
        words("10mbit|1.5 Gbit/s|10MB/s|200pps|64KiB|400pkt|20ms|1.5s|80%|15m").into_iter().map(Vec::from).collect();
    fuzz(corpus, &words(VALUES), 200_000, |bytes, _| {
        let text = String::from_utf8_lossy(bytes);
        if let Ok(rate) = parse::rate(&text) {
            assert_eq!(parse::rate(&print::rate(rate)), Ok(rate));
        }
        [
            parse::rate(&text).is_ok(),
            parse::burst(&text).is_ok(),
            parse::time_ns(&text).is_ok(),
            parse::percent(&text).is_ok(),
            parse::duration(&text).is_ok(),
        ]
        .contains(&true)
    });
}

/// Mangles the examples whose name ends in `ending`. Each is saved as `name`, beside the others, and `policy` is loaded.
fn fuzz_files(ending: &str, name: &str, policy: &str, quick_runs: u64) {
    let (folder, mut corpus) = (tempfile::tempdir().unwrap(), Vec::new());
    let mut examples: Vec<_> = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../policies"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    examples.sort();
    for path in examples {
        fs::copy(&path, folder.path().join(path.file_name().unwrap())).unwrap();
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.lines().filter_map(|line| line.split('#').next()).filter(|line| !line.is_empty());
        corpus.extend(
            path.to_string_lossy()
                .ends_with(ending)
                .then(|| lines.flat_map(|line| [line, "\n"]).collect::<String>().into_bytes()),
        );
    }
    fuzz(corpus, &words(VALUES), quick_runs, |bytes, random| {
        fs::write(folder.path().join(name), bytes).unwrap();
        let loaded = sluis::store::user_files::load_policy(&folder.path().join(policy));
        let shown = loaded.as_ref().map_or_else(|errors| errors.render(), |loaded| loaded.warnings.render());
        assert!(!shown.contains("\u{1b}[2J") && (loaded.is_ok() || !shown.is_empty()));
        loaded.map(|loaded| compile_and_run(loaded.policy, random)).is_ok()
    });
}

fn compile_and_run(mut policy: Policy, random: &mut Random) {
    let interfaces = [Interface::ethernet(1, ["eth0", "eth1"][random.below(2)])];
    assert!(difference::between(&policy, &policy, &interfaces).is_empty());
    let mut share = || 10u64.pow(random.below(10) as u32);
    let throttles = policy
        .entries()
        .map(|entry| (entry.id(), Throttle { all: share(), each_key: share(), ..Throttle::default() }))
        .collect();
    policy.throttle(&if random.below(2) == 0 { throttles } else { Default::default() }, &interfaces);
    assert!(!Report::of_policy(&policy, &interfaces).to_string().contains('\u{1b}'));
    let (simulation, mut now_ns) = (Simulation::new(&policy, &interfaces), 0);
    for frame in frames().iter().cycle().take(30) {
        now_ns += 1 << random.below(50);
        send(&simulation, frame, [Direction::Ingress, Direction::Egress][random.below(2)], now_ns);
    }
}

#[test]
fn policies() {
    fuzz_files(".toml", "mangled.toml", "mangled.toml", 4000);
}

#[test]
fn subscribers() {
    fuzz_files(".csv", "subscribers.csv", "small-isp.toml", 2000);
}
