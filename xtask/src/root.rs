//! Runs the parts that need root, and only those, as root.

use std::{
    env,
    ffi::OsStr,
    path::Path,
    process::{self, Command},
};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use sluis_lab::daemon::BINARY_VARIABLE;

use crate::{
    build::{self, Profile},
    tools::{self, Tool},
};

/// Debian keeps `tc` and its like off a user's path.
pub fn search_path() -> String {
    let unpacked = tools::UNPACKED.map(|name| format!(":{}/usr/bin", tools::unpacked_folder(name).display()));
    format!("{}:/usr/sbin:/sbin{}", env::var("PATH").unwrap_or_default(), unpacked.concat())
}

/// `env` as root, to be given variables and then a command.
pub fn env_as_root() -> Command {
    let mut command = Command::new(if geteuid().is_root() { "env" } else { "sudo" });
    command.args((!geteuid().is_root()).then_some("env")).arg(format!("PATH={}", search_path()));
    command
}

/// Runs `program` as root, cut off from the machine's network and with mounts of its own. When it
/// ends, however it ends, the kernel ends all that it started and removes all that it made.
pub fn isolated(program: impl AsRef<OsStr>, sluis: &Path) -> Command {
    let mut command = env_as_root();
    command.arg(format!("{BINARY_VARIABLE}={}", sluis.display()));
    command.args(["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    // The first process of a PID namespace ignores Ctrl-C, unless it asks for it as `timeout` does.
    command.args(["timeout", "--foreground", "1h"]).arg(program);
    command
}

/// Whether this is the copy that [`isolated`], or the virtual machine, runs.
pub fn is_in_lab() -> bool {
    env::var_os(BINARY_VARIABLE).is_some() && std::os::unix::process::parent_id() == 1
}

/// Builds sluis, installs `needed`, and runs `task` in an isolated copy of this very command.
pub fn in_lab(profile: Profile, needed: &[Tool], task: impl FnOnce() -> Result<()>) -> Result<()> {
    if is_in_lab() {
        return task();
    }
    let this = env::current_exe()?;
    let sluis = build::sluis(profile)?;
    tools::install_missing(needed)?;
    let status = isolated(this, &sluis).args(env::args_os().skip(1)).status().context("cannot become root")?;
    process::exit(status.code().unwrap_or(1))
}

pub fn succeed(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} failed");
    Ok(())
}
