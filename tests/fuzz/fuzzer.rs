//! Hands one target to libFuzzer, which brings `main`.

#![no_main]

mod arrivals;
mod seeds;
mod targets;

use std::{env, fs, path::PathBuf, sync::OnceLock};

use sluis_lab::CORPUS_VARIABLE;

use crate::targets::Target;

static TARGET: OnceLock<Target> = OnceLock::new();

/// It runs before libFuzzer reads the corpus.
fn choose_and_seed() -> Target {
    let corpus = PathBuf::from(env::var_os(CORPUS_VARIABLE).expect("run this through `cargo xtask fuzz`"));
    let name = corpus.file_name().unwrap().to_str().unwrap();
    let target = Target::named(name);
    for (number, seed) in (target.seeds)().iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
    target
}

libfuzzer_sys::fuzz_target!(init: TARGET.get_or_init(choose_and_seed), |input: &[u8]| {
    (TARGET.wait().check)(input);
});
