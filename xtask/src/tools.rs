//! Installs the programs that the tests call.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    build::repository,
    root::{env_as_root, search_path, succeed},
    unpack,
};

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
pub const TMUX: Tool = tool("tmux", "tmux", "tmux");
pub const NFT: Tool = tool("nft", "nftables", "nftables");
pub const NSENTER: Tool = tool("nsenter", "util-linux", "util-linux-core");
pub const SETPRIV: Tool = tool("setpriv", "util-linux", "util-linux");
pub const IPTABLES: Tool = tool("iptables-legacy", "iptables", "iptables-legacy");
pub const ETHTOOL: Tool = tool("ethtool", "ethtool", "ethtool");
pub const OPENSSL: Tool = tool("openssl", "openssl", "openssl");
/// It brings the libraries of the server.
const REDIS_CLI: Tool = tool("redis-cli", "redis-tools", "redis");
pub const DPKG: Tool = tool("dpkg-deb", "dpkg", "dpkg");
pub const CXX: Tool = tool("c++", "g++", "gcc-c++");
pub const GIT: Tool = tool("git", "git", "git");
pub const KMOD: Tool = tool("depmod", "kmod", "kmod");
pub const MKFS: Tool = tool("mkfs.ext4", "e2fsprogs", "e2fsprogs");
pub const SHELLCHECK: Tool = tool("shellcheck", "shellcheck", "ShellCheck");
pub const XZ: Tool = tool("xz", "xz-utils", "xz");

pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|folder| folder.join(program)).find(|path| path.is_file())
}

pub fn is_installed(program: &str) -> bool {
    find(program).is_some()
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

/// Those of packages that would start a server if they were installed.
pub const UNPACKED: [&str; 2] = ["promtool", "redis"];

pub fn unpacked_folder(name: &str) -> PathBuf {
    repository().join("target").join(name)
}

pub fn provide_redis() -> Result<()> {
    install_missing(&[REDIS_CLI])?;
    if !is_installed("redis-server") {
        let packages = || Ok(["redis-server", "redis-tools"].map(str::to_owned).into());
        unpack::unpack_once(&unpacked_folder("redis"), packages, |_| Ok(()))
            .context("put redis-server on the path, and run this again")?;
    }
    Ok(())
}

pub fn provide_promtool() -> Result<()> {
    if !is_installed("promtool") {
        // It became a package of its own in Debian 13.
        let is_offered = |package: &&str| {
            unpack::output(unpack::tool("apt-cache").args(["show", package])).is_ok_and(|text| !text.is_empty())
        };
        let package = || Ok(vec![Some("promtool").filter(is_offered).unwrap_or("prometheus").to_owned()]);
        unpack::unpack_once(&unpacked_folder("promtool"), package, |_| Ok(()))
            .context("put promtool on the path, and run this again")?;
    }
    Ok(())
}

pub fn update_apt_lists() -> Result<()> {
    succeed(env_as_root().args(["apt-get", "update", "-qq"]))
}
