//! Compiles `sluis-programs` to a BPF object from a build script.
//!
//! Stable Rust has no `core` for the BPF target. So the programs are compiled to LLVM bitcode for
//! the host, which has the same integer sizes and byte order, and the BPF linker retargets that.

use std::{
    collections::BTreeSet,
    env,
    ffi::CString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use bpf_linker::{Cpu, Linker, LinkerInput, LinkerOptions, OptLevel, OutputType};

/// Optimisation is left to the linker: passes tuned for the host make code that BPF cannot express.
const RUSTFLAGS: [&str; 4] =
    ["-Cno-vectorize-loops", "-Cno-vectorize-slp", "-Cno-prepopulate-passes", "--cfg=sluis_bpf"];

/// Writes `sluis.bpf.o` into `out_dir`. `sources` is the folder of the programs' source files.
pub fn build_object(sources: &Path, out_dir: &Path) -> Result<()> {
    let bitcode = compile(out_dir)?;
    link(&bitcode, &out_dir.join("sluis.bpf.o"), &exported_symbols(sources)?)
}

/// The linker keeps only these and what they use: the programs, the global functions, and the maps. It ignores
/// a name that is no symbol.
fn exported_symbols(sources: &Path) -> Result<BTreeSet<String>> {
    let mut symbols = BTreeSet::new();
    for file in fs::read_dir(sources)? {
        let text = fs::read_to_string(file?.path())?;
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let is_exported = |word: &&str| word.starts_with("sluis_") || !word.contains(char::is_lowercase);
        symbols.extend(words.filter(is_exported).map(str::to_owned));
    }
    Ok(symbols)
}

fn compile(out_dir: &Path) -> Result<PathBuf> {
    let bitcode = out_dir.join("programs.bc");
    let status = Command::new(env::var("CARGO")?)
        .args(["rustc", "--package=sluis-programs", "--profile=ebpf", "--crate-type=staticlib"])
        .args(["--target", &env::var("HOST")?])
        .arg("--target-dir")
        .arg(out_dir.join("target"))
        .arg("--")
        .arg(format!("--emit=llvm-bc={}", bitcode.display()))
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .context("cannot run cargo")?;
    ensure!(status.success(), "the eBPF programs do not compile");
    Ok(bitcode)
}

fn link(bitcode: &Path, object: &Path, exported_symbols: &BTreeSet<String>) -> Result<()> {
    // The linker reports through `tracing` only.
    tracing_subscriber::fmt()
        .with_max_level(tracing_subscriber::filter::LevelFilter::WARN)
        .with_writer(std::io::stderr)
        .init();
    let linker = Linker::new(LinkerOptions {
        target: Some(CString::new("bpfel")?),
        cpu: Cpu::V3,
        cpu_features: CString::default(),
        optimize: OptLevel::Default,
        unroll_loops: false,
        ignore_inline_never: false,
        llvm_args: Vec::new(),
        // With that expansion on, every `memset` becomes a call, to a byte-by-byte loop.
        disable_expand_memcpy_in_order: true,
        disable_memory_builtins: true,
        btf: true,
        allow_bpf_trap: false,
    });
    let inputs = [LinkerInput::new_from_file(bitcode)];
    linker.link_to_file(inputs, object, OutputType::Object, exported_symbols.iter().map(String::as_str))?;
    ensure!(!linker.has_errors(), "LLVM cannot express the programs in BPF; see its messages above");
    Ok(())
}
