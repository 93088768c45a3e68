//! The keys by which a rule or a group follows a controller.

use std::{ops::RangeInclusive, time::Duration};

use super::{
    limit::read_rate_beside,
    value::{Table, Value},
};
use crate::{
    policy::{
        controls::{Adaptive, Ban, Controls, Fallback, Portion, Signal},
        limit::{KeyPart, Limit, Marker},
        names,
        throttle::{Parts, WHOLE},
    },
    problem::{Problem, closest},
    units::{parse, print},
};

pub const CONTROL_KEYS: &[&str] = &["scope", "adaptive", "breaker", "fallback"];

const DEFAULT_FLOOR: Portion = Portion::Share(WHOLE / 10);
/// Between the two thresholds the rate stays as it is.
const DEFAULT_BELOW_SHARE_OF_ABOVE: f64 = 0.85;

/// What the rest of the policy has for these keys to refer to.
pub struct Declared<'a> {
    pub has_cluster: bool,
    pub breakers: Vec<&'a str>,
}

pub fn read_controls(table: &Table, limit: &Limit, declared: &Declared) -> Controls {
    let is_cluster_wide =
        table.read("scope", |value| value.choice(&[("node", false), ("cluster", true)])).unwrap_or(false);
    if is_cluster_wide {
        reject_what_cannot_span_nodes(table, limit, declared);
    }
    if !table.has("per") {
        table.forbid(&["ban"], "needs `per`", r#"add per = "src", or remove it"#);
    }
    Controls {
        is_cluster_wide,
        adaptive: table.read("adaptive", |value| read_adaptive(value, limit)),
        breaker: read_breaker(table, limit, declared),
        ban: table.read("ban", |value| read_ban(value, limit)),
    }
}

fn reject_what_cannot_span_nodes(table: &Table, limit: &Limit, declared: &Declared) {
    let refuse = |reason, fix| table.forbid(&["scope"], reason, fix);
    if !declared.has_cluster {
        refuse("needs a cluster", r#"add a table [cluster] with redis = "redis://HOST:6379""#);
    }
    if table.has("parent") {
        refuse("is for the top of a tree", "put it on the group that has no `parent`");
    }
    let Some(per) = &limit.per else { return };
    if per.parts.contains(&KeyPart::Interface) {
        refuse("cannot follow an interface across nodes", "take `interface` out of `per`");
    }
    if limit.marker != Marker::TwoColor {
        refuse("holds one rate for each key, not two", "remove `be`, `pir` and `eir`, or `per`");
    }
}

fn read_adaptive(value: &Value, limit: &Limit) -> Option<Adaptive> {
    let table =
        value.table(r#"a table such as { signal = "cpu", above = "80%" }"#, &["signal", "above", "below", "floor"])?;
    let signal = table.require("signal", r#"signal = "cpu""#)?.choice(names::SIGNALS)?;
    let threshold = |value: &Value| value.parsed(if signal == Signal::Load { parse_load } else { parse::percent });
    let above =
        threshold(&table.require("above", if signal == Signal::Load { "above = 8" } else { r#"above = "80%""# })?)?;
    let below = table.read("below", threshold).unwrap_or(DEFAULT_BELOW_SHARE_OF_ABOVE * above);
    if below >= above {
        table.forbid(&["below"], "is not under `above`", "lower it, or remove it");
    }
    let floor = table.read("floor", |floor| read_portion(floor, limit)).unwrap_or(DEFAULT_FLOOR);
    Some(Adaptive { signal, above, below, floor })
}

fn parse_load(text: &str) -> Result<f64, Problem> {
    let load = text.parse().ok().filter(|load: &f64| load.is_finite() && *load > 0.0);
    load.ok_or_else(|| {
        Problem::new(format!("{text:?} is not a load average"), "write a number as `uptime` shows it, such as 7.5")
    })
}

fn read_breaker(table: &Table, limit: &Limit, declared: &Declared) -> Option<(String, Fallback)> {
    let Some(value) = table.get("breaker") else {
        table.forbid(&["fallback"], "needs a breaker", "add `breaker`, or remove it");
        return None;
    };
    let name = value.text()?;
    if !declared.breakers.contains(&name.as_str()) {
        let similar = closest(&name, declared.breakers.iter().copied());
        let fix = similar.map_or(format!("add a table [breaker.{name}]"), |known| format!("did you mean {known:?}?"));
        return value.fail(format!("there is no breaker {name:?}"), fix);
    }
    let fallback =
        table.require("fallback", r#"what holds while it is open: fallback = "10%", "1mbit" or "reject""#)?;
    let rejects = fallback.text()?.eq_ignore_ascii_case("reject");
    Some((name, if rejects { Fallback::Reject } else { Fallback::Slow(read_portion(&fallback, limit)?) }))
}

fn read_portion(value: &Value, limit: &Limit) -> Option<Portion> {
    match value.text()?.ends_with('%') {
        true => read_share(value).map(Portion::Share),
        false => read_rate_beside(value, Some(limit.cir)).map(Portion::Rate),
    }
}

pub fn read_share(value: &Value) -> Option<Parts> {
    value.parsed(parse::percent).map(|percent| (percent / 100.0 * WHOLE as f64).round() as Parts)
}

fn read_ban(value: &Value, limit: &Limit) -> Option<Ban> {
    let table = value.table(r#"a table such as { after = "10s", for = "15m" }"#, &["above", "after", "for"])?;
    let time = |key, example, most_s| {
        read_time(&table.require(key, example)?, Duration::from_secs(1)..=Duration::from_secs(most_s))
    };
    let (after, lasts) = (time("after", r#"after = "10s""#, 86_400), time("for", r#"for = "15m""#, 365 * 86_400));
    let above = table.read("above", |above| read_rate_beside(above, Some(limit.cir)));
    if above.is_some_and(|above| above.tokens_per_s < limit.cir.tokens_per_s) {
        table.forbid(&["above"], "is under `cir`, so it would ban keys that conform", "raise it, or remove it");
    }
    Some(Ban { above, after: after?, lasts: lasts? })
}

pub fn read_time(value: &Value, range: RangeInclusive<Duration>) -> Option<Duration> {
    let time =
        value.parsed(|text| parse::time_ns(text).map(Duration::from_nanos).or_else(|_| parse::duration(text)))?;
    let [least, most] = [range.start(), range.end()].map(|time| print::time(time.as_nanos() as u64));
    Some(time).filter(|time| range.contains(time)).or_else(|| {
        value.fail(format!("`{}` is out of range", value.key), format!("write a time from {least} to {most}"))
    })
}
