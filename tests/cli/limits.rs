//! Input past a stated limit is refused in words, within a cap on memory.

use std::{fs, process::Command};

use sluis_lab::{
    daemon::{binary, rule},
    process::Outcome,
};

const CAP_KIB: u32 = 1 << 20;

fn check_capped(policy: &str, data: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    [("policy.toml", policy), ("data", data)]
        .iter()
        .for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let script = format!("ulimit -v {CAP_KIB} && exec \"$0\" check policy.toml");
    Outcome::of(Command::new("sh").args(["-c", &script]).arg(binary()).current_dir(&folder))
}

#[test]
fn a_file_without_end_is_refused() {
    check_capped("[list.a]\nfile = '/dev/zero'", "").failure(2, "is larger than 128 MiB");
    check_capped("[subscribers]\ninterface = 'a'\nfile = '/dev/zero'", "").failure(2, "is larger than 256 MiB");
    check_capped(&"#\n".repeat(5 << 20), "").failure(2, "more than 5242880 words and signs");
}

#[test]
fn the_densest_policy_that_fits_is_refused() {
    let dense =
        |start: &str, item: &str, end: &str| format!("{start}{}{end}", item.repeat(((5 << 20) - 20) / item.len()));
    check_capped(&dense("rule = [", "{},", "]"), "").failure(2, "at most 4096 rules");
    for policy in [dense("a = [", "0,", "]"), dense("a = ", "[", ""), dense("", "a.", "a = 1"), dense("", "=\n", "")] {
        check_capped(&policy, "").failure(2, "error");
    }
}

#[test]
fn too_many_entries_or_keys_are_refused() {
    check_capped("[list.a]\nfile = 'data'", &"10.0.0.1\n".repeat(3 << 20)).failure(2, "more than 1048576 entries");
    let keys: String = (0..5000).map(|mark| format!("{mark} = '1mbit'; ")).collect();
    check_capped(&rule("a", "a", "egress", &format!("cir = '1mbit'; per = 'mark'; [rule.keys]; {keys}")), "")
        .failure(2, "has too many");
}
