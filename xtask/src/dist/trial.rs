//! Installs sluis outside the checkout by each route, and has it police a veth pair.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::{
    build::{self, repository},
    root::{self, succeed},
    tools,
    unpack::tool,
    vm::{Clock, Kernel, Machine},
};

pub fn run(tarball: &Path, package: &Path) -> Result<()> {
    tools::install_missing(&[tools::IP, tools::PING, tools::GIT])?;
    let script = |name| repository().join("tests/installed").join(name);
    let scratch = tempfile::tempdir()?;
    succeed(tool("tar").args(["--strip-components=1", "-xzf"]).arg(tarball).current_dir(&scratch))?;
    for (route, sluis) in
        [("the tarball", scratch.path().join("bin/sluis")), ("cargo install", install_from_git(scratch.path())?)]
    {
        println!("== from {route}");
        succeed(root::isolated(script("polices.sh"), &sluis).current_dir(&scratch))?;
    }
    println!("== from the package, under systemd");
    let machine = Machine::prepare(Kernel::Linux6_12)?;
    let systemd = machine.unpack_systemd()?.display().to_string();
    machine.run(&script("systemd.sh"), &[&systemd], &[], package, Clock::Real)
}

/// Of the working tree as it is, through a repository made for the purpose.
fn install_from_git(scratch: &Path) -> Result<PathBuf> {
    let (clone, prefix) = (scratch.join("sluis.git"), scratch.join("cargo"));
    succeed(tool("git").args(["init", "--quiet", "--bare"]).arg(&clone))?;
    for step in [
        "add --all",
        "-c user.name=trial -c user.email=trial@localhost -c commit.gpgsign=false commit --quiet --message trial",
    ] {
        succeed(
            tool("git")
                .env("GIT_DIR", &clone)
                .env("GIT_WORK_TREE", repository())
                .args(step.split(' '))
                .current_dir(repository()),
        )?;
    }
    let mut cargo = build::cargo();
    cargo
        .args(["install", "--quiet", "--locked", "--git", &format!("file://{}", clone.display()), "sluis", "--root"])
        .arg(&prefix);
    // The release build has most of the dependencies ready.
    let target = env::var_os("CARGO_TARGET_DIR").map_or(repository().join("target"), PathBuf::from);
    succeed(cargo.arg("--target-dir").arg(target).current_dir(scratch))?;
    Ok(prefix.join("bin/sluis"))
}
