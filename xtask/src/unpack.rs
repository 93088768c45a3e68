//! Unpacks packages from Debian's archive without installing anything.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    root::{search_path, succeed},
    tools::{is_installed, update_apt_lists},
};

/// `folder` appears only once it is complete.
pub fn unpack_once(
    folder: &Path,
    packages: impl FnOnce() -> Result<Vec<String>>,
    finish: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    if folder.exists() {
        return Ok(folder.to_owned());
    }
    ensure!(is_installed("apt-get"), "{} comes from Debian's packages, and this machine has no apt", folder.display());
    eprintln!("Fetching Debian packages into {}.", folder.display());
    update_apt_lists()?;
    let cache = folder.parent().context("the cache has no parent")?;
    fs::create_dir_all(cache)?;
    let scratch = tempfile::tempdir_in(cache)?;
    succeed(
        tool("apt-get")
            .args(["download", "-qq", "-o", "APT::Sandbox::User=root"])
            .args(packages()?)
            .current_dir(&scratch),
    )?;
    let tree = scratch.path().join("tree");
    for package in fs::read_dir(&scratch)?.collect::<Result<Vec<_>, _>>()? {
        succeed(tool("dpkg-deb").arg("--extract").arg(package.path()).arg(&tree))?;
    }
    finish(&tree)?;
    fs::rename(tree, folder)?;
    Ok(folder.to_owned())
}

pub fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path()).env("LC_ALL", "C");
    command
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
