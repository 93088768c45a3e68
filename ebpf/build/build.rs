//! Links the BPF linker against the LLVM that ships inside the Rust toolchain.

use std::{env, error::Error, fs, path::Path, process::Command};

/// The LLVM whose C API `bpf-linker` is built for.
const LIBRARY_PREFIX: &str = "libLLVM-22-";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?;
    let folder = Path::new(str::from_utf8(&sysroot.stdout)?.trim()).join("lib");
    let library = fs::read_dir(&folder)?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .find(|name| name.starts_with(LIBRARY_PREFIX) && name.ends_with(".so"));
    let Some(library) = library else {
        println!(
            "cargo::error=sluis links its eBPF with the toolchain's own LLVM 22, and {} holds none. \
             Rust 1.95 from rustup does: run `rustup toolchain install 1.95`, then `cargo +1.95 build`.",
            folder.display()
        );
        return Ok(());
    };
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=dylib={}", &library["lib".len()..library.len() - ".so".len()]);
    Ok(())
}
