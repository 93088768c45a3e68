//! One `[[rule]]`.

use super::{
    controls::{CONTROL_KEYS, Declared, read_controls},
    groups::{SHARE_KEYS, read_share},
    keys::read_keys,
    limit::{LIMIT_KEYS, bc_for_interval, read_limit},
    lists::Lists,
    matching::{MATCH_KEYS, read_match},
    value::{Table, Value},
};
use crate::{
    policy::{NamePattern, Rule, Treatment, names},
    problem::Problem,
};

const RULE_KEYS: &[&str] = &["name", "interface", "direction", "match", "action", "observe", "enabled"];
const HOT_KEY_KEYS: &[&str] = &["keys", "ban"];
const MAX_NAME_CHARACTERS: usize = 128;
/// Of an altname, which may be longer than a name.
const MAX_INTERFACE_NAME_BYTES: usize = 127;

/// The rule comes last, after those for its `keys`.
pub fn read_rule(table: &Table, lists: &Lists, declared: &Declared) -> Option<Vec<Rule>> {
    let errors_before = table.context.errors.borrow().count();
    table.reject_unknown_keys(&[RULE_KEYS, LIMIT_KEYS, SHARE_KEYS, CONTROL_KEYS, HOT_KEY_KEYS].concat(), |value| {
        match value.key {
            "tc" => Some(bc_for_interval(table, value)),
            "rate" => Some("the rate is called `cir`".to_owned()),
            "burst" => Some("the burst is called `bc`".to_owned()),
            key if MATCH_KEYS.contains(&key) => Some(format!("it belongs in `match`: match = {{ {key} = ... }}")),
            _ => None,
        }
    });
    let name = table.require("name", r#"name = "web""#).and_then(|value| value.parsed(parse_name));
    let interfaces = table.require("interface", r#"interface = "eth0""#);
    let interfaces = interfaces.and_then(|value| value.each(|item| item.parsed(parse_interface)));
    let direction = table.require("direction", r#"direction = "ingress" or "egress""#);
    let direction = direction.and_then(|value| value.choice(names::DIRECTIONS));
    let matcher = table.read("match", |value| read_match(value, lists)).unwrap_or_default();
    let treatment = match table.get("action") {
        Some(action) => {
            table.forbid(
                &[LIMIT_KEYS, SHARE_KEYS, CONTROL_KEYS, HOT_KEY_KEYS].concat(),
                "has no meaning beside `action`",
                "keep the rate or the `action`",
            );
            action
                .choice(&[("pass", true), ("drop", false)])
                .map(|passes| if passes { Treatment::Allow } else { Treatment::Deny })
        }
        None => read_limit(table).map(Treatment::Limit),
    };
    let (share, controls) = match &treatment {
        Some(Treatment::Limit(limit)) => (read_share(table, Some(limit)), read_controls(table, limit, declared)),
        _ => Default::default(),
    };
    let observe = table.read("observe", Value::boolean).unwrap_or(false);
    let enabled = table.read("enabled", Value::boolean).unwrap_or(true);

    let rule = Rule {
        interfaces: interfaces?,
        matcher,
        observe,
        enabled,
        share,
        controls,
        ..Rule::new(name?, direction?, treatment?)
    };
    let mut rules = read_keys(table, &rule).unwrap_or_default();
    rules.push(rule);
    // A rule that was read in part would draw false warnings.
    (table.context.errors.borrow().count() == errors_before).then_some(rules)
}

pub fn parse_name(text: &str) -> Result<String, Problem> {
    if !(1..=MAX_NAME_CHARACTERS).contains(&text.chars().count()) || text.contains(char::is_control) {
        let fix = format!("write 1 to {MAX_NAME_CHARACTERS} characters, none of them a control character");
        return Err(Problem::new(format!("{text:?} cannot be a name"), fix));
    }
    Ok(text.to_owned())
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
