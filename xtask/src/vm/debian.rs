//! QEMU and kernels from Debian's archive. They are only unpacked: installing QEMU can conflict
//! with a `qemu-utils` from backports.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    root::succeed,
    unpack::{output, tool, unpack_once},
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kernel {
    /// No TCX, and the oldest verifier that sluis supports
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
}

pub struct Unpacked {
    pub folder: PathBuf,
    pub series: &'static str,
    release: String,
}

impl Unpacked {
    pub fn image(&self) -> PathBuf {
        self.folder.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// What `modprobe` looks names up in.
    pub fn module_indexes(&self) -> [PathBuf; 4] {
        let folder = self.folder.join("lib/modules").join(&self.release);
        ["alias", "builtin", "dep", "symbols"].map(|index| folder.join(format!("modules.{index}.bin")))
    }

    /// The files of `modules` and of all that they need, in loading order.
    pub fn modules_for(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let mut modprobe = tool("modprobe");
        modprobe.args(["--config=/dev/null", "--show-depends", "--all", "--set-version", &self.release]);
        let steps = output(modprobe.arg("--dirname").arg(&self.folder).args(modules))?;
        let mut files = Vec::new();
        for file in steps.lines().filter_map(|step| step.strip_prefix("insmod ")).map(|file| PathBuf::from(file.trim()))
        {
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

pub fn emulator(cache: &Path) -> Result<PathBuf> {
    let programs = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"];
    unpack_once(&cache.join("qemu"), || with_missing_libraries(&programs), |_| Ok(()))
}

pub fn systemd(cache: &Path) -> Result<PathBuf> {
    unpack_once(&cache.join("systemd"), || with_missing_libraries(&["systemd", "libsystemd-shared"]), |_| Ok(()))
}

/// Those that the first of `packages` needs.
fn with_missing_libraries(packages: &[&str]) -> Result<Vec<String>> {
    let plan = output(tool("apt-get").args(["install", "--simulate", "--no-install-recommends", packages[0]]))?;
    let new_packages = plan.lines().filter_map(|step| step.strip_prefix("Inst ")?.split(' ').next());
    let libraries = new_packages.filter(|package| package.starts_with("lib") && !packages.contains(package));
    Ok(libraries.chain(packages.iter().copied()).map(str::to_owned).collect())
}

pub fn kernel(cache: &Path, kernel: Kernel) -> Result<Unpacked> {
    let (series, meta_package) = match kernel {
        Kernel::Linux6_1 => ("6.1", "linux-image-amd64"),
        Kernel::Linux6_12 => ("6.12", "linux-image-6.12-amd64"),
    };
    let packages = || {
        let dependencies = output(tool("apt-cache").args(["depends", meta_package]))?;
        let package = dependencies.split_whitespace().find(|word| word.starts_with(&format!("linux-image-{series}.")));
        Ok(vec![package.with_context(|| format!("apt offers no Linux {series}; Debian 12 does"))?.to_owned()])
    };
    let index_modules = |folder: &Path| succeed(tool("depmod").arg("--basedir").arg(folder).arg(release_in(folder)?));
    let folder = unpack_once(&cache.join(format!("linux-{series}")), packages, index_modules)?;
    Ok(Unpacked { release: release_in(&folder)?, series, folder })
}

fn release_in(folder: &Path) -> Result<String> {
    let modules = fs::read_dir(folder.join("lib/modules"))?.next().context("the kernel has no modules")??;
    Ok(modules.file_name().to_string_lossy().into_owned())
}
