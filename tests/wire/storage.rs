//! Nothing is removed until it is saved.

use std::{
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, SystemTime},
};

use rustix::process::Signal;
use serde_json::{Value, json};
use sluis_lab::{
    daemon::{Instance, packets, rule},
    disk::Disk,
    topology::Network,
    udp::{self, Flow},
    wait_until,
};

use crate::support::{configuration, faults, names_in};

const POLICY: &str =
    "[plan.p]\nup = { cir = '1bit', bc = '12500B' }\n[subscribers]\nfile = 'subscribers.csv'\ninterface = 'rx0'\n";
/// As format 1 wrote it at a stop.
const OLD_COUNTERS: &str = r#"{"format":1,"subscribers":{
    "ann":{"down":{"passed":{"packets":7,"bytes":700},"dropped":{"packets":0,"bytes":0}},
           "up":{"passed":{"packets":100,"bytes":9000},"dropped":{"packets":3,"bytes":30}}},
    "gone":{"down":{"passed":{"packets":1,"bytes":60},"dropped":{"packets":0,"bytes":0}},
            "up":{"passed":{"packets":0,"bytes":0},"dropped":{"packets":0,"bytes":0}}}}}"#;

/// With a data folder of its own, and no daemon yet. The sender is `ann`, one of a thousand.
fn with_subscribers(network: &Network) -> (Instance, PathBuf) {
    let mut sluis = Instance::new(&network.receiver.namespace);
    let others = (1..1000).map(|number| format!("s{number},p,10.9.{}.{}\n", number / 256, number % 256));
    sluis.write("subscribers.csv", &format!("id,plan,addresses\nann,p,10.0.1.1\n{}", others.collect::<String>()));
    let data_dir = sluis.state_dir().with_file_name("data");
    sluis.variables.push(("SLUIS_DATA_DIR", data_dir.display().to_string()));
    (sluis, data_dir)
}

fn row(sluis: &Instance, id: &str) -> Value {
    let statement = sluis.sluis("subscribers --json").json();
    statement["subscribers"].as_array().unwrap().iter().find(|row| row["id"] == id).expect("no such row").clone()
}

/// What `ann` has had passed and dropped on the way up.
fn uploaded(sluis: &Instance) -> [u64; 2] {
    let row = row(sluis, "ann");
    ["passed", "dropped"].map(|counter| packets(&row["up"], counter))
}

fn received_of(network: &Network, count: u64) -> u64 {
    udp::send(network, [Flow::burst(1, count)])[0].received()
}

/// When the counters were last written. `None` before the first save, and during one.
fn last_save(data_dir: &Path) -> Option<SystemTime> {
    let database = data_dir.join("counters.db").metadata().ok().filter(|file| file.len() > 0)?;
    database.modified().ok().filter(|_| !data_dir.join("counters.db-journal").exists())
}

/// What a reboot leaves: no pins, and an empty state folder.
fn lose_the_state_folder(sluis: &Instance) {
    let pins = sluis.state_dir().join("bpf");
    names_in(&pins).iter().for_each(|pin| drop(fs::remove_file(pins.join(pin))));
    let _ = rustix::mount::unmount(&pins, rustix::mount::UnmountFlags::DETACH);
    fs::remove_dir_all(sluis.state_dir()).unwrap();
}

#[test]
fn counters_and_overrides_outlive_reboots() {
    let network = Network::pair();
    let (mut sluis, _) = with_subscribers(&network);
    sluis.start(POLICY);
    sluis.sluis("block 192.0.2.0/24 --for 1h").success();
    let since = row(&sluis, "ann")["since"].clone();
    assert!(since.as_str().unwrap().ends_with('Z'), "{since}");
    sleep(Duration::from_secs(1));
    for boot in 1..=4 {
        assert_eq!(received_of(&network, 12), 10);
        assert_eq!(sluis.stop_with(Signal::TERM), Some(0));
        lose_the_state_folder(&sluis);
        assert_eq!(uploaded(&sluis), [10 * boot, 2 * boot]);
        sluis.start(POLICY);
    }
    assert_eq!(packets(&sluis.sluis("status ann --json").json()["up"], "passed"), 40);
    assert_eq!([&row(&sluis, "ann")["since"], &row(&sluis, "s1")["since"]], [&since; 2]);
    assert_eq!(sluis.status()["overrides"][0]["address"], "192.0.2.0/24");
}

#[test]
fn a_power_cut_loses_no_more_than_30_seconds() {
    let network = Network::pair();
    let (mut sluis, data_dir) = with_subscribers(&network);
    sluis.start(POLICY);
    wait_until("the accounts are saved", || last_save(&data_dir).is_some());
    let first = last_save(&data_dir);
    assert_eq!(received_of(&network, 12), 10);
    // This gives up after 30 s.
    wait_until("they are saved again", || last_save(&data_dir) > first);
    sluis.stop_with(Signal::KILL);
    lose_the_state_folder(&sluis);
    sluis.start(POLICY);
    assert_eq!(uploaded(&sluis), [10, 2]);
}

#[test]
fn a_stop_that_cannot_save_removes_the_limits_and_keeps_the_counters() {
    let mishaps = [(Disk::set_full as fn(&Disk, bool), "full"), (Disk::set_read_only, "readonly")];
    for ((mishap, cause), is_one_folder) in mishaps.into_iter().flat_map(|one| [(one, false), (one, true)]) {
        let network = Network::pair();
        let (mut sluis, data_dir) = with_subscribers(&network);
        if is_one_folder {
            sluis.variables.clear();
        }
        let disk = Disk::at(&if is_one_folder { sluis.state_dir() } else { data_dir });
        sluis.start(POLICY);
        wait_until("the first save is over", || last_save(&disk.path).is_some());
        mishap(&disk, true);
        assert_eq!(received_of(&network, 12), 10);

        if is_one_folder {
            assert_eq!(sluis.stop_with(Signal::TERM), Some(1));
        } else {
            // systemd would undo this if the daemon failed too.
            sluis.sluis("off").failure(1, cause);
            assert_eq!(sluis.daemon().wait().code(), Some(0));
        }
        assert!(sluis.daemon().output().contains(cause), "{}", sluis.daemon().output());
        assert_eq!(received_of(&network, 30), 30);
        sluis.sluis("off").failure(1, cause);
        assert_eq!(uploaded(&sluis), [10, 2]);

        mishap(&disk, false);
        if is_one_folder {
            sluis.start(POLICY);
        }
        sluis.sluis("off").success();
        assert!(!sluis.state_dir().join("bpf").exists());
        assert_eq!(uploaded(&sluis), [10, 2]);
    }
}

#[test]
fn two_instances_cannot_share_a_data_folder() {
    let network = Network::pair();
    let ((mut first, _), (mut second, _)) = (with_subscribers(&network), with_subscribers(&network));
    first.start(POLICY);
    second.variables = first.variables.clone();
    second.try_run(POLICY).failure(1, "another instance uses");
}

#[test]
fn a_start_that_fails_after_a_crash_removes_no_counters() {
    let network = Network::pair();
    let (mut sluis, _) = with_subscribers(&network);
    sluis.start(POLICY);
    received_of(&network, 12);
    sluis.namespace.run("ip link delete rx0");
    wait_until("it is awaited", || sluis.status()["awaited"] != json!([]));
    sluis.stop_with(Signal::KILL);
    // A bridge has no XDP.
    sluis.namespace.run("ip link add rx0 type bridge");
    sluis.try_run(&format!("{POLICY}[interface.rx0]\nhook = 'xdp'")).failure(1, "does not support XDP");
    // The pins know their data folder.
    sluis.variables.clear();
    assert_eq!(uploaded(&sluis), [10, 2]);
    assert!(sluis.sluis("off").success().contains("data/counters.db"));
}

#[test]
fn what_format_1_stored_is_taken_over_from_either_folder() {
    for is_in_data_dir in [false, true] {
        let network = Network::pair();
        let (mut sluis, data_dir) = with_subscribers(&network);
        let folder = if is_in_data_dir { data_dir.clone() } else { sluis.state_dir() };
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("subscribers.json"), OLD_COUNTERS).unwrap();
        fs::write(
            folder.join("overrides.json"),
            r#"{"format":1,"overrides":[{"kind":"block","address":"192.0.2.1"}]}"#,
        )
        .unwrap();
        assert_eq!(uploaded(&sluis), [100, 3]);

        sluis.start(POLICY);
        received_of(&network, 12);
        assert_eq!(uploaded(&sluis), [110, 5]);
        sluis.stop_with(Signal::TERM);
        assert!(data_dir.join("overrides.json").exists() && !sluis.state_dir().join("overrides.json").exists());
        // As after a power cut between saving its counters and renaming it.
        fs::rename(folder.join("subscribers.json.migrated"), folder.join("subscribers.json")).unwrap();
        sluis.start(POLICY);
        let statement = sluis.sluis("subscribers").success();
        assert_eq!(
            statement.lines().skip(1).take(2).collect::<Vec<_>>(),
            ["ann,p,7,700,0,0,110,21500,5,2530,", "gone,,1,60,0,0,0,0,0,0,"]
        );
        assert_eq!(sluis.status()["overrides"][0]["address"], "192.0.2.1");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_set_aside_and_named_and_never_deleted() {
    let later_format = OLD_COUNTERS.replacen(":1", ":9", 1);
    let files = [
        ("subscribers.json", &OLD_COUNTERS[..200]),
        ("subscribers.json", &later_format),
        ("counters.db", &later_format),
        ("overrides.json", "{"),
    ];
    for (name, contents) in files {
        let network = Network::pair();
        let (mut sluis, data_dir) = with_subscribers(&network);
        fs::create_dir(&data_dir).and_then(|()| fs::write(data_dir.join(name), contents)).unwrap();
        sluis.start(POLICY);
        wait_until("it is named", || faults(&sluis).contains(&format!("{name}.set-aside-")));
        assert_eq!(received_of(&network, 12), 10);
        sluis.sluis("off").success();
        let set_aside = names_in(&data_dir).into_iter().find(|file| file.starts_with(&format!("{name}.set-aside-")));
        assert_eq!(fs::read_to_string(data_dir.join(set_aside.unwrap())).unwrap(), contents);
        assert_eq!(uploaded(&sluis), [10, 2]);
    }
}

#[test]
fn a_lost_journal_loses_neither_limits_nor_counters_and_off_still_removes_all() {
    let shapers =
        ["ingress", "egress"].map(|way| rule(way, "rx0", way, "match = { port = 2 }; cir = '1mbit'; exceed = 'shape'"));
    let policy = format!("{POLICY}[interface.rx0]\nshaper = 'htb'\n{}", shapers.concat());
    let damages: [fn(PathBuf); 2] = [|file| fs::remove_file(file).unwrap(), |file| fs::write(file, "{\"form").unwrap()];
    // Format 1 has no journal among its pins.
    for (damage, has_pinned_journal) in damages.into_iter().flat_map(|damage| [(damage, true), (damage, false)]) {
        let network = Network::pair();
        let untouched = configuration(&network.receiver.namespace, "rx0");
        let (mut sluis, _) = with_subscribers(&network);
        let crash_and_damage = |sluis: &mut Instance| {
            sluis.stop_with(Signal::KILL);
            damage(sluis.state_dir().join("kernel.json"));
            if !has_pinned_journal {
                fs::remove_file(sluis.state_dir().join("bpf/record")).unwrap();
            }
        };
        sluis.start(&policy);
        udp::send(&network, [Flow::burst(1, 4), Flow::burst(2, 3)]);
        crash_and_damage(&mut sluis);
        sluis.start(&policy);
        assert_eq!(received_of(&network, 20), if has_pinned_journal { 6 } else { 10 });
        assert_eq!(uploaded(&sluis).iter().sum::<u64>(), 24);
        assert_eq!(sluis_lab::daemon::passed(&sluis.rule("ingress")), if has_pinned_journal { 3 } else { 0 });

        crash_and_damage(&mut sluis);
        sluis.sluis("off").success();
        assert_eq!((configuration(&sluis.namespace, "rx0"), uploaded(&sluis).iter().sum::<u64>()), (untouched, 24));
    }
}
