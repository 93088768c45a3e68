//! The layers of `docs/architecture.md`: what each module may use.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::repository;

/// From the top down, each with all that it may use.
const DAEMON: &[(&str, &str)] = &[
    ("cli", "server offline dataplane store report sys policy interface api units problem"),
    ("server", "control offline dataplane store report compile sys policy faults convert interface api units problem"),
    ("control", "store policy interface api units"),
    ("offline", "store report compile policy interface api units problem"),
    ("dataplane", "store compile sys policy faults interface api units"),
    ("store", "sys policy faults api"),
    ("report", "policy interface api units problem"),
    ("compile", "sys policy interface units"),
    ("sys", "interface"),
    ("policy", "interface api units problem"),
    ("faults", "api units"),
    ("convert", "api"),
    ("interface", ""),
    ("api", ""),
    ("units", "problem"),
    ("problem", ""),
];

const CORE: &[(&str, &str)] = &[
    ("pipeline", "shape police hierarchy classify maps packet meter error hash verifier"),
    ("shape", "police hierarchy maps flows packet meter error hash word"),
    ("police", "fair maps flows meter error verifier word"),
    ("hierarchy", "maps meter error word"),
    ("classify", "maps packet error hash verifier"),
    ("fair", "maps flows packet meter word"),
    ("maps", "flows packet meter error hash verifier word"),
    ("flows", "packet meter error hash verifier word"),
    ("packet", "meter error"),
    ("meter", "word"),
    ("error", ""),
    ("hash", ""),
    ("verifier", ""),
    ("word", ""),
];

/// Words that give away a kind of access, and the only layers that may have them.
const ACCESS: &[(&[&str], &[&str])] = &[
    (&["aya::", "aya_obj::", "libc::", "rustix::", "netlink_sys::", "unsafe ", "\"/proc/", "\"/sys/"], &["sys"]),
    // For `sys` that is /proc, /sys and the BPF file system.
    (&["fs::", "File::", ".exists()", ".metadata()"], &["store", "sys"]),
    (&["rusqlite::"], &["store"]),
    (&["tokio::", "now_ns()"], &["cli", "server", "dataplane", "sys"]),
    (&["Store"], &["cli", "server", "dataplane", "store"]),
    (&["sys::netlink", "Netlink"], &["cli", "server", "dataplane", "sys"]),
];

struct Source {
    path: PathBuf,
    module: String,
    /// Without comments and unit tests.
    code: String,
}

fn sources(root: &str) -> Vec<Source> {
    let root = repository().join(root);
    let mut waiting = vec![root.clone()];
    let mut found = Vec::new();
    while let Some(path) = waiting.pop() {
        if path.is_dir() {
            waiting.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|end| end == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
            let code = lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
            let path = path.strip_prefix(&root).unwrap().to_owned();
            let module = path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs").to_owned();
            found.push(Source { path, module, code });
        }
    }
    found.retain(|source| !["lib", "main"].contains(&source.module.as_str()));
    found
}

/// The top-level modules that follow `crate::`.
fn used_modules(code: &str) -> BTreeSet<&str> {
    fn first_word(text: &str) -> &str {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    }
    let mut used = BTreeSet::new();
    for rest in code.split("crate::").skip(1) {
        used.insert(first_word(rest));
        let mut depth = 0;
        for (offset, sign) in rest.char_indices() {
            depth += i32::from(sign == '{') - i32::from(sign == '}');
            match (depth, sign) {
                (0, _) => break,
                (1, '{' | ',') => _ = used.insert(first_word(&rest[offset + 1..])),
                _ => {}
            }
        }
    }
    used.remove("");
    used
}

fn breaches(root: &str, layers: &[(&str, &str)]) -> Vec<String> {
    let mut breaches = Vec::new();
    for (position, (module, allowed)) in layers.iter().enumerate() {
        let is_below = |name: &&str| layers[position + 1..].iter().any(|(other, _)| other == name);
        breaches.extend(
            allowed
                .split_whitespace()
                .filter(|name| !is_below(name))
                .map(|name| format!("{name} is not below {module}")),
        );
    }
    for Source { path, module, code } in sources(root) {
        let (_, allowed) =
            layers.iter().find(|(name, _)| *name == module).unwrap_or_else(|| panic!("{module} is in no layer"));
        for used in used_modules(&code) {
            if used != module && !allowed.split_whitespace().any(|name| name == used) {
                breaches.push(format!("{} uses {used}", path.display()));
            }
        }
        let is_top_of_module = path.parent() == Some(Path::new("")) || path == Path::new(&module).join("mod.rs");
        if code.contains("super::super::") || is_top_of_module && code.contains("super::") {
            breaches.push(format!("{} may leave its module through `super`", path.display()));
        }
    }
    breaches
}

#[test]
fn each_module_uses_only_the_layers_below_it() {
    assert_eq!([breaches("daemon/src", DAEMON), breaches("ebpf/core/src", CORE)].concat(), [""; 0]);
}

#[test]
fn only_sys_touches_the_kernel_and_only_store_the_disk() {
    let mut breaches = Vec::new();
    for Source { path, module, code } in sources("daemon/src") {
        for (words, _) in ACCESS.iter().filter(|(_, layers)| !layers.contains(&module.as_str())) {
            let is_whole = |(start, _): (usize, _)| !code[..start].ends_with(|c: char| c.is_alphanumeric() || c == '_');
            let is_there =
                |word: &&&str| code.match_indices(**word).any(|found| word.starts_with('.') || is_whole(found));
            breaches.extend(words.iter().filter(is_there).map(|word| format!("{} has {word}", path.display())));
        }
    }
    assert_eq!(breaches, [""; 0]);
}

#[test]
fn the_api_uses_no_type_of_the_data_path_and_the_meter_knows_no_tcp() {
    let lacks = |root, module: &str, word: &str| {
        let of_module: Vec<_> = sources(root).into_iter().filter(|source| source.module == module).collect();
        !of_module.is_empty() && of_module.iter().all(|source| !source.code.to_lowercase().contains(word))
    };
    assert!(lacks("daemon/src", "api", "sluis_core"));
    assert!(lacks("ebpf/core/src", "meter", "tcp"));
}

#[test]
fn every_form_of_import_is_seen() {
    let code = "use crate::{a::{x, y}, b,\n c::z};\nuse crate::d::{e, f};\nfn g() { crate::h::i(j, k) }";
    assert_eq!(Vec::from_iter(used_modules(code)), ["a", "b", "c", "d", "h"]);
}
