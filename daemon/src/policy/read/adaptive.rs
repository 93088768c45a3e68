//! The table `adaptive` of a rule or a group.

use serde_json::{Value as Json, json};
use toml::Value as Toml;

use super::{
    controls::{PORTION, check_portion},
    description::{Absent, CustomKey, Key, Keys, TableKey},
    kinds::Choice,
    value::Table,
};
use crate::{
    policy::{
        controls::{Adaptive, Controls, Portion, Signal},
        limit::Limit,
        names,
        throttle::WHOLE,
    },
    problem::Problem,
    units::parse,
};

/// Between the two thresholds the rate stays as it is.
const DEFAULT_BELOW_SHARE_OF_ABOVE: f64 = 0.85;

pub const ADAPTIVE: TableKey<Controls, Adaptive> = TableKey {
    name: "adaptive",
    help: "Follow the host's load.",
    example: r#"a table such as { signal = "cpu", above = "80%" }"#,
    keys: Keys(&[&SIGNAL, &ABOVE, &BELOW, &FLOOR]),
    get: |controls| controls.adaptive.as_ref(),
};

const SIGNAL: Key<Adaptive, Signal> = Key {
    name: "signal",
    help: "What the rate follows.",
    kind: &Choice(names::SIGNALS),
    absent: Absent::Required(r#"signal = "cpu""#),
    get: |adaptive| Some(adaptive.signal),
};

const ABOVE: CustomKey<Adaptive> = CustomKey {
    name: "above",
    help: "Over this the rate falls.",
    required: Some(r#"above = "80%""#),
    schema: threshold_schema,
    show: |adaptive| Some(show_threshold(adaptive.signal, adaptive.above)),
};

const BELOW: CustomKey<Adaptive> = CustomKey {
    name: "below",
    help: "Under this the rate climbs. Default: 85% of `above`.",
    required: None,
    schema: threshold_schema,
    show: |adaptive| Some(show_threshold(adaptive.signal, adaptive.below)),
};

const FLOOR: Key<Adaptive, Portion> = Key {
    name: "floor",
    help: "The least that the rate falls to: a percentage or a rate.",
    kind: &PORTION,
    absent: Absent::Default(Portion::Share(WHOLE / 10)),
    get: |adaptive| Some(adaptive.floor),
};

pub fn read_adaptive(owner: &Table, limit: &Limit) -> Option<Adaptive> {
    let table = ADAPTIVE.open(owner)?;
    let signal = SIGNAL.read(&table)?;
    let parse_threshold = if signal == Signal::Load { parse_load } else { parse::percent };
    let above = if signal == Signal::Load { table.require(ABOVE.name, "above = 8") } else { ABOVE.value(&table) };
    let above = above?.parsed(parse_threshold)?;
    let below = BELOW.value(&table).and_then(|below| below.parsed(parse_threshold));
    let below = below.unwrap_or(DEFAULT_BELOW_SHARE_OF_ABOVE * above);
    if below >= above {
        table.forbid(&[BELOW.name], "is not under `above`", "lower it, or remove it");
    }
    let floor = FLOOR.read_checked(&table, |value, floor| check_portion(value, floor, limit))?;
    Some(Adaptive { signal, above, below, floor })
}

fn parse_load(text: &str) -> Result<f64, Problem> {
    let load = text.parse().ok().filter(|load: &f64| load.is_finite() && *load > 0.0);
    load.ok_or_else(|| {
        Problem::new(format!("{text:?} is not a load average"), "write a number as `uptime` shows it, such as 7.5")
    })
}

fn threshold_schema() -> Json {
    json!({"type": ["string", "number"], "description": "A percentage, or for load a number."})
}

fn show_threshold(signal: Signal, level: f64) -> Toml {
    // The default of `below` is a product, with noise in its last digits.
    let level = (level * 1e9).round() / 1e9;
    if signal == Signal::Load { Toml::Float(level) } else { Toml::String(format!("{level}%")) }
}
