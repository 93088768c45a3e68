//! The commands that need no root.

mod check;
mod controls;
mod examples;
mod explain;
mod groups;
mod keys;
mod layers;
mod limits;
mod replay;
mod shipped;
mod subscribers;

use std::{fs, path::Path, process::Command};

use sluis_lab::{daemon::binary, process::Outcome};

/// Runs sluis in a new folder that holds `files`.
fn sluis_with(files: &[(&str, &[u8])], arguments: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, contents)).unwrap();
    }
    Outcome::of(
        Command::new(binary()).current_dir(&folder).env("SLUIS_STATE_DIR", "state").args(arguments.split_whitespace()),
    )
}

fn check(policy: &str) -> Outcome {
    sluis_with(&[("policy.toml", policy.as_bytes())], "check policy.toml --json")
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}
