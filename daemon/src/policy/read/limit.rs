//! The keys of a rule or a plan that make up its [`Limit`].

use serde_json::{Value as Json, json};
use sluis_core::meter::{Unit, bucket::MAX_BURST_TOKENS};
use toml::Value as Toml;

use super::{
    actions::{ACTION, ACTION_OR_SHAPE},
    description::{Absent, Key, Keys},
    kinds::{BURST, Boolean, Choice, Integer, Kind, RATE, exact_time},
    per::{TOTAL, read_per},
    value::{Table, Value},
};
use crate::{
    policy::limit::{Action, LONGEST_MAX_DELAY_NS, Limit, Marker, Refill},
    units::{Burst, Rate, parse, print},
};

pub const LIMIT_KEYS: Keys<Limit> =
    Keys(&[&CIR, &BC, &REFILL, &BE, &PIR, &EIR, &COLOR_AWARE, &CONFORM, &EXCEED, &VIOLATE, &OVERHEAD, &MAX_DELAY]);

pub const THIRD_COLOR_KEYS: &[&str] = &[BE.name, PIR.name, EIR.name];

pub const CIR: Key<Limit, Rate> = Key {
    name: "cir",
    help: "The committed rate.",
    kind: &RATE,
    absent: Absent::Required(r#"a rate such as cir = "10mbit", or an `action`"#),
    get: |limit| Some(limit.cir),
};

pub const BC: Key<Limit, Burst> = Key {
    name: "bc",
    help: "The committed burst. Default: 250 ms when policing, 1 ms when shaping.",
    kind: &BURST,
    absent: Absent::Unset,
    get: |limit| limit.bc,
};

pub const REFILL: Key<Limit, Refill> = Key {
    name: "refill",
    help: "With interval, Bc arrives whole, once every Tc.",
    kind: &Choice(&[("continuous", Refill::Continuous), ("interval", Refill::Interval)]),
    absent: Absent::Default(Refill::Continuous),
    get: |limit| Some(limit.refill),
};

const BE: Key<Limit, Burst> = Key {
    name: "be",
    help: "The excess burst. Alone: RFC 2697.",
    kind: &BURST,
    absent: Absent::Unset,
    get: |limit| limit.be,
};

const PIR: Key<Limit, Rate> = Key {
    name: "pir",
    help: "The peak rate: RFC 2698.",
    kind: &RATE,
    absent: Absent::Unset,
    get: |limit| if let Marker::Rfc2698 { pir } = limit.marker { Some(pir) } else { None },
};

const EIR: Key<Limit, Rate> = Key {
    name: "eir",
    help: "The excess rate: RFC 4115.",
    kind: &RATE,
    absent: Absent::Unset,
    get: |limit| if let Marker::Rfc4115 { eir } = limit.marker { Some(eir) } else { None },
};

const COLOR_AWARE: Key<Limit, bool> = Key {
    name: "color-aware",
    help: "Read the colour from the AF drop precedence.",
    kind: &Boolean,
    absent: Absent::Default(false),
    get: |limit| Some(limit.color_aware),
};

const CONFORM: Key<Limit, Action> = Key {
    name: "conform",
    help: "What happens to a packet within the committed rate.",
    kind: &ACTION,
    absent: Absent::Default(Action::Pass),
    get: |limit| Some(limit.conform),
};

const EXCEED: Key<Limit, Action> = Key {
    name: "exceed",
    help: "What happens to a packet beyond the committed rate. A rule with three colours must state it.",
    kind: &ACTION_OR_SHAPE,
    absent: Absent::Default(Action::Drop),
    get: |limit| Some(limit.exceed),
};

const VIOLATE: Key<Limit, Action> = Key {
    name: "violate",
    help: "With three colours: what happens to a packet that fits neither bucket.",
    kind: &ACTION,
    absent: Absent::Default(Action::Drop),
    get: |limit| Some(limit.violate),
};

const OVERHEAD: Key<Limit, i16> = Key {
    name: "overhead",
    help: "Bytes added to each frame.",
    kind: &Integer(-256..=1024),
    absent: Absent::Default(0),
    get: |limit| Some(limit.overhead_bytes),
};

const MAX_DELAY: Key<Limit, u64> = Key {
    name: "max-delay",
    help: "The longest that a shaped packet waits.",
    kind: &DelayNs { most: LONGEST_MAX_DELAY_NS },
    absent: Absent::Unset,
    get: |limit| limit.max_delay_ns,
};

pub fn read_limit(table: &Table) -> Option<Limit> {
    let cir = CIR.read(table);
    let counts_as_cir = |value: &Value, rate: &Rate| check_unit(value, rate.unit, cir);
    let pir = PIR.read_checked(table, counts_as_cir);
    let eir = EIR.read_checked(table, counts_as_cir);
    let marker = read_marker(table, cir, pir, eir);
    let be_rate = match marker {
        Marker::Rfc2698 { pir: rate } | Marker::Rfc4115 { eir: rate } => Some(rate),
        Marker::TwoColor | Marker::Rfc2697 => cir,
    };
    let conform = CONFORM.read(table)?;
    let exceed = EXCEED.read(table)?;
    let violate = VIOLATE.read(table)?;

    // RFC 2697 asks only that one of its bursts is above 0. RFC 2698 and RFC 4115 ask it of both.
    let be = BE.read_checked(table, |value, be| check_burst(value, *be, be_rate, (marker != Marker::Rfc2697).into()));
    let be_is_empty = be.zip(be_rate).is_some_and(|(be, rate)| be.tokens_at(rate) == 0);
    let bc_may_be_empty = exceed == Action::Shape || marker == Marker::Rfc2697 && !be_is_empty;
    let bc = BC.read_checked(table, |value, bc| check_burst(value, *bc, cir, (!bc_may_be_empty).into()));
    let refill = REFILL.read(table)?;
    let color_aware = COLOR_AWARE.read(table)?;
    let max_delay_ns = MAX_DELAY.read(table);
    let per = read_per(table, TOTAL.read_checked(table, counts_as_cir));
    let overhead_bytes = OVERHEAD.read(table)?;

    // Only now, so that a bad `cir` hides no other error.
    let cir = cir?;
    if cir.unit == Unit::Packets {
        table.forbid(&[OVERHEAD.name], "adds bytes, but this rule counts packets", "remove it");
    }
    let limit =
        Limit { cir, bc, refill, marker, be, color_aware, conform, exceed, violate, per, overhead_bytes, max_delay_ns };
    reject_what_cannot_shape(table, &limit);
    Some(limit)
}

fn reject_what_cannot_shape(table: &Table, limit: &Limit) {
    if !limit.shapes() {
        return table.forbid(&[MAX_DELAY.name], "is for shaping", r#"add exceed = "shape", or remove it"#);
    }
    table.forbid(
        THIRD_COLOR_KEYS,
        "gives a third colour, which a shaper does not have",
        "remove it, or police instead",
    );
    if limit.cir.unit == Unit::Packets {
        table.forbid(
            &[CIR.name],
            "counts packets, but a shaper counts bits",
            r#"write a rate such as "10mbit", or police instead"#,
        );
    }
    if limit.refill == Refill::Interval {
        table.forbid(&[REFILL.name], "by intervals would undo a shaper's even pace", "remove it, or police instead");
    }
    if !matches!(limit.conform, Action::Pass | Action::Dscp(_) | Action::Mark(_)) {
        table.forbid(&[CONFORM.name], "must let a shaper's packets pass", "remove it, or set a DSCP or a mark");
    }
}

fn read_marker(table: &Table, cir: Option<Rate>, pir: Option<Rate>, eir: Option<Rate>) -> Marker {
    if THIRD_COLOR_KEYS.iter().any(|key| table.has(key)) {
        table.require(EXCEED.name, r#"what happens to yellow packets, such as exceed = "pass" or { dscp = "af12" }"#);
    } else {
        table.forbid(
            &[VIOLATE.name, COLOR_AWARE.name],
            "needs a third colour",
            "add `be`, `pir` or `eir`, or remove it",
        );
    }
    if table.has(PIR.name) {
        table.forbid(&[EIR.name], "and `pir` belong to different meters", "keep `pir` (RFC 2698) or `eir` (RFC 4115)");
    }
    if pir.zip(cir).is_some_and(|(pir, cir)| pir.tokens_per_s < cir.tokens_per_s) {
        table.forbid(&[PIR.name], "is below `cir`", "the peak includes `cir`; for a rate on top of it, write `eir`");
    }
    match (pir, eir) {
        (Some(pir), _) => Marker::Rfc2698 { pir },
        (_, Some(eir)) => Marker::Rfc4115 { eir },
        _ if table.has(BE.name) => Marker::Rfc2697,
        _ => Marker::TwoColor,
    }
}

pub fn check_burst(value: &Value, burst: Burst, rate: Option<Rate>, min_tokens: u64) -> Option<()> {
    if let Burst::Tokens(unit, _) = burst {
        check_unit(value, unit, rate)?;
    }
    let rate = rate?;
    let tokens = burst.tokens_at(rate);
    if tokens < min_tokens {
        return value.fail("no packet fits in an empty bucket", format!("remove `{}` to get the default", value.key));
    }
    if tokens > MAX_BURST_TOKENS {
        return value
            .fail("this burst is too large", format!("the most is {}", print::burst(rate.unit, MAX_BURST_TOKENS)));
    }
    Some(())
}

pub fn check_unit(value: &Value, unit: Unit, cir: Option<Rate>) -> Option<()> {
    let noun = |unit| if unit == Unit::Bits { "bits" } else { "packets" };
    match cir {
        Some(cir) if cir.unit != unit => value.fail(
            format!("`{}` counts {}, but `cir` counts {}", value.key, noun(unit), noun(cir.unit)),
            format!("write it in {} too", noun(cir.unit)),
        ),
        _ => Some(()),
    }
}

/// The fix for a `tc` key.
pub fn bc_for_interval(table: &Table, tc: &Value) -> String {
    let cir = table.get(CIR.name).and_then(|cir| parse::rate(cir.toml.as_str()?).ok());
    match cir.zip(tc.toml.as_str().and_then(|text| Some((text, parse::time_ns(text).ok()?)))) {
        Some((cir, (text, tc_ns))) => {
            let bc = print::burst(cir.unit, cir.tokens_in(tc_ns)).replace(' ', "");
            format!("Tc is always Bc / CIR: for this interval write bc = {bc:?}, or bc = {text:?}")
        }
        None => r#"Tc is always Bc / CIR: give the interval as `bc`, such as bc = "500ms""#.to_owned(),
    }
}

/// A time above 0.
struct DelayNs {
    most: u64,
}

impl DelayNs {
    fn range(&self) -> String {
        format!("above 0, up to {}", print::time(self.most))
    }
}

impl Kind<u64> for DelayNs {
    fn read(&self, value: &Value) -> Option<u64> {
        let ns = value.parsed(parse::time_ns)?;
        if !(1..=self.most).contains(&ns) {
            return value.fail(format!("`{}` is out of range", value.key), format!("write a time {}", self.range()));
        }
        Some(ns)
    }

    fn schema(&self) -> Json {
        json!({"type": "string", "description": format!("A time {}.", self.range()), "examples": ["20ms", "5s"]})
    }

    fn show(&self, ns: &u64) -> Toml {
        Toml::String(exact_time(*ns))
    }
}
