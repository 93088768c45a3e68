//! Installs the programs that the tests call.

use std::env;

use anyhow::{Context, Result};

use crate::root::{env_as_root, search_path, succeed};

#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    debian_package: &'static str,
    fedora_package: &'static str,
}

const fn tool(program: &'static str, debian_package: &'static str, fedora_package: &'static str) -> Tool {
    Tool { program, debian_package, fedora_package }
}

pub const IP: Tool = tool("tc", "iproute2", "iproute-tc");
pub const IPERF3: Tool = tool("iperf3", "iperf3", "iperf3");
pub const PING: Tool = tool("ping", "iputils-ping", "iputils");
pub const KMOD: Tool = tool("depmod", "kmod", "kmod");
pub const XZ: Tool = tool("xz", "xz-utils", "xz");

pub fn is_installed(program: &str) -> bool {
    env::split_paths(&search_path()).any(|folder| folder.join(program).is_file())
}

pub fn install_missing(tools: &[Tool]) -> Result<()> {
    let missing: Vec<_> = tools.iter().filter(|tool| !is_installed(tool.program)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let programs = missing.iter().map(|tool| tool.program).collect::<Vec<_>>().join(", ");
    eprintln!("This needs {programs}, which this machine lacks. Installing them now.");
    let installed = if is_installed("apt-get") {
        let install = ["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--no-install-recommends"];
        update_apt_lists()
            .and_then(|()| succeed(env_as_root().args(install).args(missing.iter().map(|tool| tool.debian_package))))
    } else {
        succeed(env_as_root().args(["dnf", "install", "-y"]).args(missing.iter().map(|tool| tool.fedora_package)))
    };
    installed.with_context(|| format!("install {programs} by hand, and run this again"))
}

pub fn update_apt_lists() -> Result<()> {
    succeed(env_as_root().args(["apt-get", "update", "-qq"]))
}
