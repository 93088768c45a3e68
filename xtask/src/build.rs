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
    let mut cargo = cargo();
    cargo
        .args(["build", "--locked", "--message-format=json-render-diagnostics"])
        .args(arguments)
        .current_dir(repository());
    let output = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    let executable = |message: Value| {
        Some(Executable {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    };
    Ok(serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().filter_map(executable).collect())
}
