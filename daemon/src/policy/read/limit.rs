//! The keys of a rule that make up its [`Limit`].

use sluis_core::{
    meter::{Unit, bucket::MAX_BURST_TOKENS},
    packet::field::Field,
};

use super::{
    matching::parse_number,
    value::{Table, Value},
};
use crate::{
    policy::{
        limit::{Action, KeyPart, LONGEST_MAX_DELAY_NS, Limit, Marker, Per, Refill},
        names,
    },
    units::{Burst, Rate, parse, print},
};

pub const LIMIT_KEYS: &[&str] = &[
    "cir",
    "bc",
    "refill",
    "be",
    "pir",
    "eir",
    "color-aware",
    "conform",
    "exceed",
    "violate",
    "per",
    "ipv4-prefix",
    "ipv6-prefix",
    "total",
    "max-flows",
    "overhead",
    "max-delay",
];

pub const PER_KEYS: &[&str] = &["per", "ipv4-prefix", "ipv6-prefix", "total", "max-flows"];

const MAX_FLOWS: i64 = 1 << 24;

pub fn read_limit(table: &Table) -> Option<Limit> {
    let cir = table.require("cir", r#"a rate such as cir = "10mbit", or an `action`"#);
    let cir = cir.and_then(|value| value.parsed(parse::rate));
    let rate = |key| table.read(key, |value| read_rate_beside(value, cir));
    let marker = read_marker(table, cir, rate("pir"), rate("eir"));
    let be_rate = match marker {
        Marker::Rfc2698 { pir: rate } | Marker::Rfc4115 { eir: rate } => Some(rate),
        Marker::TwoColor | Marker::Rfc2697 => cir,
    };
    let refills = [("continuous", Refill::Continuous), ("interval", Refill::Interval)];

    let [conform, exceed, violate] = ["conform", "exceed", "violate"].map(|key| table.read(key, read_action));
    let shapes = exceed == Some(Action::Shape);
    // RFC 2697 asks only that one of its bursts is above 0. RFC 2698 and RFC 4115 ask it of both.
    let be = table.read("be", |value| read_burst(value, be_rate, (marker != Marker::Rfc2697).into()));
    let be_is_empty = be.zip(be_rate).is_some_and(|(be, rate)| be.tokens_at(rate) == 0);
    let bc_may_be_empty = shapes || marker == Marker::Rfc2697 && !be_is_empty;
    let bc = table.read("bc", |value| read_burst(value, cir, (!bc_may_be_empty).into()));
    let refill = table.read("refill", |value| value.choice(&refills));
    let color_aware = table.read("color-aware", Value::boolean);
    let max_delay_ns = table.read("max-delay", read_max_delay);
    let per = read_per(table, rate("total"));
    let overhead_bytes = table.read("overhead", |value| value.integer(-256..=1024));
    if cir.is_some_and(|cir| cir.unit == Unit::Packets) {
        table.forbid(&["overhead"], "adds bytes, but this rule counts packets", "remove it");
    }

    let plain = Limit::plain(cir?);
    let limit = Limit {
        max_delay_ns,
        bc,
        refill: refill.unwrap_or(plain.refill),
        marker,
        be,
        color_aware: color_aware.unwrap_or(plain.color_aware),
        conform: conform.unwrap_or(plain.conform),
        exceed: exceed.unwrap_or(plain.exceed),
        violate: violate.unwrap_or(plain.violate),
        per,
        overhead_bytes: overhead_bytes.unwrap_or(plain.overhead_bytes),
        ..plain
    };
    reject_what_cannot_shape(table, &limit);
    Some(limit)
}

fn reject_what_cannot_shape(table: &Table, limit: &Limit) {
    if !limit.shapes() {
        return table.forbid(&["max-delay"], "is for shaping", r#"add exceed = "shape", or remove it"#);
    }
    table.forbid(
        &["be", "pir", "eir"],
        "gives a third colour, which a shaper does not have",
        "remove it, or police instead",
    );
    if limit.cir.unit == Unit::Packets {
        table.forbid(
            &["cir"],
            "counts packets, but a shaper counts bits",
            r#"write a rate such as "10mbit", or police instead"#,
        );
    }
    if limit.refill == Refill::Interval {
        table.forbid(&["refill"], "by intervals would undo a shaper's even pace", "remove it, or police instead");
    }
    if !matches!(limit.conform, Action::Pass | Action::Dscp(_) | Action::Mark(_)) {
        table.forbid(&["conform"], "must let a shaper's packets pass", "remove it, or set a DSCP or a mark");
    }
}

fn read_max_delay(value: &Value) -> Option<u64> {
    match value.parsed(parse::time_ns)? {
        ns @ 1..=LONGEST_MAX_DELAY_NS => Some(ns),
        _ => value.fail(
            "`max-delay` is out of range",
            format!("write a time above 0, up to {}", print::time(LONGEST_MAX_DELAY_NS)),
        ),
    }
}

fn read_marker(table: &Table, cir: Option<Rate>, pir: Option<Rate>, eir: Option<Rate>) -> Marker {
    if ["be", "pir", "eir"].iter().any(|key| table.has(key)) {
        table.require("exceed", r#"what happens to yellow packets, such as exceed = "pass" or { dscp = "af12" }"#);
    } else {
        table.forbid(&["violate", "color-aware"], "needs a third colour", "add `be`, `pir` or `eir`, or remove it");
    }
    if table.has("pir") {
        table.forbid(&["eir"], "and `pir` belong to different meters", "keep `pir` (RFC 2698) or `eir` (RFC 4115)");
    }
    if pir.zip(cir).is_some_and(|(pir, cir)| pir.tokens_per_s < cir.tokens_per_s) {
        table.forbid(&["pir"], "is below `cir`", "the peak includes `cir`; for a rate on top of it, write `eir`");
    }
    match (pir, eir) {
        (Some(pir), _) => Marker::Rfc2698 { pir },
        (_, Some(eir)) => Marker::Rfc4115 { eir },
        _ if table.has("be") => Marker::Rfc2697,
        _ => Marker::TwoColor,
    }
}

pub fn read_rate_beside(value: &Value, cir: Option<Rate>) -> Option<Rate> {
    let rate = value.parsed(parse::rate)?;
    require_unit(value, rate.unit, cir)?;
    Some(rate)
}

pub fn read_burst(value: &Value, rate: Option<Rate>, min_tokens: u64) -> Option<Burst> {
    let burst = value.parsed(parse::burst)?;
    if let Burst::Tokens(unit, _) = burst {
        require_unit(value, unit, rate)?;
    }
    let (tokens, unit) = (burst.tokens_at(rate?), rate?.unit);
    if tokens < min_tokens {
        return value.fail("no packet fits in an empty bucket", format!("remove `{}` to get the default", value.key));
    }
    if tokens > MAX_BURST_TOKENS {
        return value.fail("this burst is too large", format!("the most is {}", print::burst(unit, MAX_BURST_TOKENS)));
    }
    Some(burst)
}

fn require_unit(value: &Value, unit: Unit, cir: Option<Rate>) -> Option<()> {
    let noun = |unit| if unit == Unit::Bits { "bits" } else { "packets" };
    match cir {
        Some(cir) if cir.unit != unit => value.fail(
            format!("`{}` counts {}, but `cir` counts {}", value.key, noun(unit), noun(cir.unit)),
            format!("write it in {} too", noun(cir.unit)),
        ),
        _ => Some(()),
    }
}

fn read_action(value: &Value) -> Option<Action> {
    const EXAMPLE: &str = r#"{ dscp = "af12" } or { mark = 7 }"#;
    if !value.toml.is_table() {
        let words = [("pass", Action::Pass), ("drop", Action::Drop), ("ecn", Action::Ecn), ("shape", Action::Shape)];
        return value.choice(if value.key == "exceed" { &words } else { &words[..3] });
    }
    let table = value.table(EXAMPLE, &["dscp", "mark"])?;
    if table.entries.len() != 1 {
        return value.fail("an action does one thing", format!("write {EXAMPLE}"));
    }
    let number = |key, field| table.read(key, |value| value.parsed(|text| parse_number(field, text)));
    number("dscp", Field::Dscp).map(|dscp| Action::Dscp(dscp as u8)).or(number("mark", Field::Mark).map(Action::Mark))
}

fn read_per(table: &Table, total: Option<Rate>) -> Option<Per> {
    const PREFIX_KEYS: &[&str] = &["ipv4-prefix", "ipv6-prefix"];
    let Some(per) = table.get("per") else {
        table.forbid(PER_KEYS, "needs `per`", r#"add per = "src", or remove it"#);
        return None;
    };
    let ipv4_prefix = table.read("ipv4-prefix", |value| value.integer(0..=32)).unwrap_or(32);
    let ipv6_prefix = table.read("ipv6-prefix", |value| value.integer(0..=128)).unwrap_or(64);
    let max_flows = table.read("max-flows", |value| value.integer(1..=MAX_FLOWS));
    let mut parts = per.each(|part| part.choice(names::KEY_PARTS))?;
    if parts.contains(&KeyPart::Flow) {
        parts.retain(|part| !matches!(part, KeyPart::Src | KeyPart::Dst));
    }
    if !parts.iter().any(|part| matches!(part, KeyPart::Src | KeyPart::Dst)) {
        table.forbid(PREFIX_KEYS, r#"groups addresses only for per = "src" or "dst""#, "remove it");
    }
    parts.sort();
    parts.dedup();
    Some(Per { parts, ipv4_prefix, ipv6_prefix, max_flows, total })
}

/// The fix for a `tc` key.
pub fn bc_for_interval(table: &Table, tc: &Value) -> String {
    let cir = table.get("cir").and_then(|cir| parse::rate(cir.toml.as_str()?).ok());
    match cir.zip(tc.toml.as_str().and_then(|text| Some((text, parse::time_ns(text).ok()?)))) {
        Some((cir, (text, tc_ns))) => {
            let bc = print::burst(cir.unit, cir.tokens_in(tc_ns)).replace(' ', "");
            format!("Tc is always Bc / CIR: for this interval write bc = {bc:?}, or bc = {text:?}")
        }
        None => r#"Tc is always Bc / CIR: give the interval as `bc`, such as bc = "500ms""#.to_owned(),
    }
}
