//! Runs each fuzz target on its seeds, and on the inputs in `findings/TARGET` that once broke it.

mod arrivals;
mod seeds;
mod targets;

use std::{fs, path::Path};

use crate::targets::Target;

fn check(name: &str) {
    let target = Target::named(name);
    let seeds = (target.seeds)();
    assert!(!seeds.is_empty());
    for seed in seeds {
        assert!((target.check)(&seed), "sluis refuses the seed \"{}\"", seed.escape_ascii());
    }
    assert!(!(target.check)(b"not a valid input"), "the target takes anything for valid");

    // A target has no folder until it has a finding.
    let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/findings").join(name);
    if findings.exists() {
        for file in fs::read_dir(findings).unwrap() {
            let path = file.unwrap().path();
            println!("{}", path.display());
            (target.check)(&fs::read(path).unwrap());
        }
    }
}

#[test]
fn packets() {
    check("packets");
}

#[test]
fn units() {
    check("units");
}

#[test]
fn policies() {
    check("policies");
}

#[test]
fn subscribers() {
    check("subscribers");
}

#[test]
fn lists() {
    check("lists");
}

#[test]
fn captures() {
    check("captures");
}
