//! Which tests run in QEMU. A test takes many times as long there, so one that runs natively is
//! repeated only on a kernel that does its work in another way.

use std::{path::Path, thread};

use anyhow::Result;
use rustix::system::uname;
use sluis_lab::ABRIDGED_VARIABLE;

use super::{Arguments, all_of, list};
use crate::vm::{Clock, Kernel, Machine};

/// Tests with one of these in their name send more than an emulated CPU can carry, or need what the guest lacks.
pub const NATIVE_ONLY: &[&str] = &["native_", "guards::", "secondary::", "storage::"];

/// These use nothing that differs between kernels, or have a twin on fq that does.
const ALIKE_ON_EVERY_KERNEL: &[&str] = &[
    "changes::the_counters_take_room",
    "cluster::",
    "following::a_misspelt_interface",
    "groups::",
    "insight::",
    "lifecycle::a_second_daemon",
    "overrides::",
    "reacting::a_b",
    "reload::a_dry_run",
    "reload::a_file_that_a_failed_write_has_emptied",
    "reload::an_unconfirmed_policy",
    "restart::a_kill_at_any_moment",
    "shaping::",
    "stores::",
    "subscribers::",
    "tcp::",
    "udp::status_shows",
    "udp::twice_cir",
];

/// Of these, the twin on fq stands for those that police or use HTB.
const ONE_TWIN_SUFFICES: &[&str] = &["following::", "reacting::", "reload::", "restart::"];

/// These need fq, but nothing of it that the tests of shaping do not try on both kernels.
const ONLY_ON_THE_NEWER_FQ: &[&str] = &["groups::", "subscribers::"];

/// These depend on more than the kind of hook: on netfilter, on qdiscs, or on kinds of device.
const REPEATED_ON_EVERY_KERNEL: &[&str] = &["displaced::", "firewall::", "fq::", "qdiscs::limit_shapes", "stacked::"];

/// A guest with a counted clock has one CPU, so the wire tests are dealt out to several.
const COUNTED_GUESTS: usize = 2;

pub fn run(machine: &Machine, program: &Path, is_wire: bool, sluis: &Path, arguments: &Arguments) -> Result<()> {
    let filters: Vec<_> = arguments.filters.iter().map(String::as_str).collect();
    let (mut names, ignored) = (list(program, &filters)?, list(program, &["--ignored"])?);
    let has_hooks_of_host =
        matches!(machine.kernel(), Kernel::Linux6_12) && has_tcx(&uname().release().to_string_lossy());
    // Whoever names tests wants to see them run.
    let runs_all = arguments.thorough || !filters.is_empty();
    let is_oldest = matches!(machine.kernel(), Kernel::Linux6_1);
    names.retain(|name| match (ignored.contains(name), is_wire) {
        (true, _) => runs_all || !(is_oldest && is_among(name, ONLY_ON_THE_NEWER_FQ)),
        _ if is_native_only(name) => false,
        (false, true) => runs_all || is_repeated(name, has_hooks_of_host),
        // An older kernel and a newer one have run the same programs, so only the verifier is left to differ.
        (false, false) => runs_all || !has_hooks_of_host || name.contains("the_verifier"),
    });

    let (clock, guests) = if is_wire { (Clock::Counted, COUNTED_GUESTS) } else { (Clock::Real, 1) };
    let switches = Vec::from_iter((!arguments.thorough).then_some(ABRIDGED_VARIABLE));
    let run_share = |guest: usize| {
        let mut options = vec!["--include-ignored", "--exact", "--test-threads=1", "--color=never"];
        options.extend(arguments.verbose.then_some("--nocapture"));
        options.extend(names.iter().skip(guest).step_by(guests).map(String::as_str));
        machine.run(program, &options, &switches, sluis, clock)
    };
    thread::scope(|scope| all_of((0..guests.min(names.len())).map(|guest| scope.spawn(move || run_share(guest)))))
}

fn is_native_only(name: &str) -> bool {
    NATIVE_ONLY.iter().any(|part| name.contains(part))
}

fn is_repeated(name: &str, has_hooks_of_host: bool) -> bool {
    let has_twin = is_among(name, ONE_TWIN_SUFFICES) && (name.ends_with("::police") || name.ends_with("::htb"));
    is_among(name, REPEATED_ON_EVERY_KERNEL)
        || !(has_hooks_of_host || has_twin || is_among(name, ALIKE_ON_EVERY_KERNEL))
}

fn is_among(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}

fn has_tcx(release: &str) -> bool {
    let mut numbers =
        release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().unwrap_or(0u32));
    (numbers.next(), numbers.next()) >= (Some(6), Some(6))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_test_is_repeated_where_the_hooks_differ_from_the_hosts() {
        assert_eq!([false, true].map(|are_alike| is_repeated("new::test", are_alike)), [true, false]);
        assert!(is_repeated("firewall::test", true) && !is_repeated("stores::test", false));
        assert_eq!(["6.1.0-37-amd64", "6.6", "6.12.9+bpo", "7.0-rc1"].map(has_tcx), [false, true, true, true]);
    }
}
