//! Builds the workspace, as the user who called us, and finds what came out.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
    Release,
}

pub struct Executable {
    pub name: String,
    pub path: PathBuf,
    pub is_test: bool,
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the repository")
}

pub fn sluis(profile: Profile) -> Result<PathBuf> {
    let arguments = match profile {
        Profile::Dev => ["--workspace", "--bins"],
        Profile::Release => ["--release", "--package=sluis"],
    };
    sluis_among(&cargo_build(&arguments)?)
}

pub fn with_tests() -> Result<Vec<Executable>> {
    let mut executables = cargo_build(&["--workspace", "--bins", "--tests"])?;
    executables.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(executables)
}

pub fn fuzzer(rustflags: &[&str]) -> Result<PathBuf> {
    let mut cargo = cargo();
    cargo.args(["rustc", "--package=sluis-lab", "--example=fuzzer", "--crate-type=bin"]);
    cargo.arg("--features=libfuzzer-sys/link_libfuzzer");
    // With a target named, the flags do not reach build scripts, and the usual build stays as it is.
    cargo.arg("--target=host-tuple").env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"));
    let messages = messages_of(&mut cargo)?;
    // Cargo names no `executable` for what the manifest calls a library.
    let built = messages.iter().find(|message| message["target"]["name"] == "fuzzer");
    let path = built.and_then(|message| message["filenames"][0].as_str());
    Ok(path.context("cargo built no fuzzer")?.into())
}

pub fn sluis_among(executables: &[Executable]) -> Result<PathBuf> {
    let binary = executables.iter().find(|executable| executable.name == "sluis" && !executable.is_test);
    Ok(binary.context("cargo built no sluis")?.path.clone())
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // What `cargo run` set for xtask would make build scripts think that their inputs have changed.
    for (name, _) in env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start))
    }) {
        cargo.env_remove(name);
    }
    cargo
}

fn cargo_build(arguments: &[&str]) -> Result<Vec<Executable>> {
    let executable = |message: Value| {
        Some(Executable {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    };
    Ok(messages_of(cargo().arg("build").args(arguments))?.into_iter().filter_map(executable).collect())
}

fn messages_of(cargo: &mut Command) -> Result<Vec<Value>> {
    cargo.args(["--locked", "--message-format=json-render-diagnostics"]).current_dir(repository());
    let output = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    Ok(serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().collect())
}
