//! `[interface.NAME]`, and the names of interfaces.

use super::{
    description::{Absent, Key, Keys},
    kinds::{Boolean, Choice, OneOrMore, Text},
    value::Value,
};
use crate::{
    interface::Backend,
    policy::{IngressHook, InterfaceOptions, NamePattern, names},
    problem::Problem,
};

/// Of an altname, which may be longer than a name.
const MAX_INTERFACE_NAME_BYTES: usize = 127;

pub const INTERFACE_NAMES: OneOrMore<NamePattern> =
    OneOrMore(&Text { parse: parse_interface, print: |pattern| pattern.as_str().to_owned(), examples: &[] });

pub const INTERFACE_KEYS: Keys<InterfaceOptions> = Keys(&[&HOOK, &SHAPER, &REPLACE_QDISC]);

const HOOK: Key<InterfaceOptions, IngressHook> = Key {
    name: "hook",
    help: "Where ingress rules run.",
    kind: &Choice(names::HOOKS),
    absent: Absent::Default(IngressHook::Tc),
    get: |options| Some(options.ingress_hook),
};

const SHAPER: Key<InterfaceOptions, Option<Backend>> = Key {
    name: "shaper",
    help: "The qdisc that holds shaped packets.",
    kind: &Choice(names::SHAPERS),
    absent: Absent::Default(None),
    get: |options| Some(options.shaper),
};

const REPLACE_QDISC: Key<InterfaceOptions, bool> = Key {
    name: "replace-qdisc",
    help: "Whether shaping may replace a root qdisc that someone configured.",
    kind: &Boolean,
    absent: Absent::Default(false),
    get: |options| Some(options.replace_qdisc),
};

pub fn read_interface(value: &Value) -> Option<(NamePattern, InterfaceOptions)> {
    let table = value.open_table("a table such as [interface.eth0]")?;
    table.reject_unknown_keys(&INTERFACE_KEYS.names(), |inner| {
        let fix = || format!(r#"put a name with a dot in quotes: [interface."{}.{}"]"#, value.key, inner.key);
        inner.toml.is_table().then(fix)
    });
    let options = InterfaceOptions {
        ingress_hook: HOOK.read(&table)?,
        shaper: SHAPER.read(&table)?,
        replace_qdisc: REPLACE_QDISC.read(&table)?,
    };
    Some((value.parsed_key(parse_interface)?, options))
}

pub fn parse_interface(text: &str) -> Result<NamePattern, Problem> {
    let refuse = |fix: &str| Problem::new(format!("{text:?} cannot name an interface"), fix);
    let pattern = NamePattern::new(text).map_err(|error| refuse(&format!("mend the glob: {}", error.kind())))?;
    if text.is_empty() || text.contains(|c: char| c.is_whitespace() || c.is_control() || "/:@".contains(c)) {
        return Err(refuse(r#"write the name as `ip link` shows it, up to any @, or a list such as ["eth0", "eth1"]"#));
    }
    if !pattern.is_glob() && text.contains(',') {
        return Err(refuse(r#"write several as a list, such as ["eth0", "eth1"]"#));
    }
    if !pattern.is_glob() && text.len() > MAX_INTERFACE_NAME_BYTES {
        return Err(refuse(&format!("Linux allows {MAX_INTERFACE_NAME_BYTES} bytes")));
    }
    Ok(pattern)
}
