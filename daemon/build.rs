//! Builds the eBPF object that the binary embeds.

use std::{env, path::Path};

fn main() -> anyhow::Result<()> {
    println!("cargo::rerun-if-changed=../ebpf/core/src");
    println!("cargo::rerun-if-changed=../ebpf/programs");
    println!("cargo::rerun-if-changed=../Cargo.lock");
    sluis_build::build_object(Path::new("../ebpf/programs/src"), Path::new(&env::var("OUT_DIR")?))
}
