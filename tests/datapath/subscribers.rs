//! Subscribers and their plans, on a virtual clock.

use sluis::{
    sys::programs::{ProgramKind, Programs},
    units::Rate,
};
use sluis_core::error::Error;
use sluis_lab::{assert_within, frames::Ip};

use crate::twin::{MS, SECOND, Twin};

fn with_subscribers(program: ProgramKind, tables: &str, rows: &str, rules: &[&str]) -> Twin {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("id,plan,group,addresses\n{rows}")).unwrap();
    Twin::with_tables(program, &format!("{tables}\n[subscribers]\ninterface = \"lo\"\nfile = {:?}", file.path()), rules)
}

#[test]
fn all_prefixes_share_one_bucket_the_longest_wins_and_rules_come_first() {
    let plan = r#"[plan.ten]
        down = { cir = "1bit", bc = "10kB" }
        up = { cir = "1bit", bc = "5kB" }"#;
    let rows = "wide,ten,,10.0.0.0/16 2001:db8::/32\nnarrow,ten,,10.0.5.0/24\n";
    for (program, burst) in [(ProgramKind::TcEgress, 10), (ProgramKind::TcIngress, 5), (ProgramKind::Xdp, 5)] {
        let mut twin = with_subscribers(program, plan, rows, &[r#"match = { dst-port = 53 }; action = "pass""#]);
        let frame = |address: &str, port| {
            let other = if address.contains(':') { "fd00::1" } else { "192.0.2.1" };
            let [src, dst] = if program == ProgramKind::TcEgress { [other, address] } else { [address, other] };
            Ip::udp(src, dst, 9, port, 1000).frame()
        };
        assert_eq!(
            ["10.0.0.1", "2001:db8:7::1", "10.0.6.0"]
                .map(|address| twin.burst(&frame(address, 9), 4))
                .iter()
                .sum::<usize>(),
            burst
        );
        assert_eq!(twin.burst(&frame("10.0.5.255", 9), 12), burst);
        assert_eq!([frame("10.0.0.1", 53), frame("10.1.0.0", 9)].map(|frame| twin.burst(&frame, 12)), [12, 12]);
        assert_eq!((twin.counters(0).conform.packets, twin.host.totals().unmatched.packets), (12, 12));

        let pages = twin.kernel.maps.account_pages().unwrap();
        for of_direction in
            pages[0][..2].iter().map(|account| &account.directions[usize::from(program == ProgramKind::TcEgress)])
        {
            assert_eq!(
                [&of_direction.passed.bytes, &of_direction.dropped.packets].map(|word| word.get() as usize),
                [1000 * burst, 12 - burst]
            );
        }
    }
}

#[test]
fn a_packet_whose_account_is_missing_counts_as_a_failed_lookup_and_not_as_unmatched() {
    for program in [ProgramKind::TcIngress, ProgramKind::Xdp] {
        let mut twin = with_subscribers(program, "[plan.p]\nup = { cir = '1bit' }", "ann,p,,10.0.0.1\n", &[]);
        twin.host.accounts.clear();
        twin.kernel = Programs::new(&twin.host.compiled.tables(), None).unwrap();
        twin.kernel.load(program).unwrap();
        twin.kernel.install(program).unwrap();
        assert_eq!(
            ["10.0.0.1", "10.0.0.2"].map(|src| twin.burst(&Ip::udp(src, "10.9.9.9", 9, 9, 1000).frame(), 5)),
            [5, 5]
        );
        let (failed, unmatched) =
            (twin.kernel.maps.errors(Error::MissingAccount).unwrap(), twin.kernel.maps.totals().unwrap().unmatched);
        assert_eq!((failed, failed.bytes, unmatched.packets), (twin.host.errors(Error::MissingAccount), 5000, 5));
    }
}

#[test]
fn a_full_group_is_shared_in_proportion_to_plan() {
    for exceed in ["drop", "shape"] {
        let plan = |mbit| {
            format!(
                "[plan.p{mbit}]\nup = {{ cir = \"1mbit\" }}\ndown = {{ cir = \"{mbit}mbit\", exceed = {exceed:?} }}\n"
            )
        };
        let tables = plan(2) + &plan(6) + "[[group]]\nname = \"tower\"\ncir = \"20mbit\"";
        let rows: String =
            (0..20).map(|number| format!("s{number:02},p{},tower,10.0.0.{number}\n", [2, 6][number % 2])).collect();
        let mut twin = with_subscribers(ProgramKind::TcEgress, &tables, &rows, &[]);
        // All offer 10 Mbit/s but two, which offer 0.25 and must get it; the rest share 19.5 by plan.
        let frames: Vec<_> =
            (0..20).map(|number| Ip::udp("192.0.2.1", &format!("10.0.0.{number}"), 9, 9, 1250).frame()).collect();
        let mut passed_bps = [0.0; 20];
        for (step, number) in (0..8000).flat_map(|step| (0..20).map(move |number| (step, number))) {
            twin.now_ns = SECOND + step * MS + number as u64 * MS / 20;
            if number >= 2 || step % 40 == 0 {
                // The kernel takes part in the first half second.
                let passes = if step < 500 {
                    twin.passes(&frames[number])
                } else {
                    twin.send_to_host_only(Twin::frame(frames[number].clone())).is_some()
                };
                passed_bps[number] += if passes && step >= 3000 { 10_000.0 / 5.0 } else { 0.0 };
            }
        }
        for (number, bps) in passed_bps.into_iter().enumerate() {
            let expected = if number < 2 { 0.25e6 } else { 19.5e6 / 72.0 * [2.0, 6.0][number % 2] };
            assert_within(&format!("{exceed}, subscriber {number}"), bps, expected, 0.03);
        }
    }
}

#[test]
fn a_subscriber_with_a_rate_of_its_own_leaves_its_neighbours_on_their_plan() {
    let rows: String = (1..=200).map(|number| format!("s{number},p,,10.0.0.{number}\n")).collect();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("subscribers.csv");
    std::fs::write(&file, format!("id,plan,group,addresses\n{rows}")).unwrap();
    let tables =
        format!("[plan.p]\nup = {{ cir = '80kbit', bc = '1s' }}\n[subscribers]\nfile = {file:?}\ninterface = 'lo'");
    let mut policy = Twin::policy(ProgramKind::TcIngress, &tables, &[""; 0]);
    let own = [1, 2, 3, 77, 200];
    for (number, rank) in own.into_iter().zip(1..) {
        policy.set_cir(&format!("s{number}"), None, Rate::bits(8000 * rank)).unwrap();
    }
    let mut twin = Twin::of_policy(ProgramKind::TcIngress, &policy);
    for number in 1..=200 {
        let expected = own.iter().position(|&other| other == number).map_or(10, |position| position + 1);
        assert_eq!(twin.burst(&Ip::udp(&format!("10.0.0.{number}"), "10.9.9.9", 9, 9, 1000).frame(), 11), expected);
    }
}
