//! The kinds of value that keys share. A kind that only one table uses stands beside its keys.

use std::{fmt::Debug, ops::RangeInclusive, time::Duration};

use serde_json::{Value as Json, json};
use toml::Value as Toml;

use super::value::{Value, parse_integer};
use crate::{
    policy::{
        names,
        throttle::{Parts, WHOLE},
    },
    problem::Problem,
    units::{Burst, Rate, parse, print},
};

/// The values that a key takes, read as a `T`.
pub trait Kind<T> {
    /// Reports a bad value, and then gives `None`.
    fn read(&self, value: &Value) -> Option<T>;
    fn schema(&self) -> Json;
    /// As a policy would write it, with every digit.
    fn show(&self, value: &T) -> Toml;
}

pub struct Boolean;

impl Kind<bool> for Boolean {
    fn read(&self, value: &Value) -> Option<bool> {
        value.toml.as_bool().or_else(|| value.fail_type("true or false, without quotes"))
    }

    fn schema(&self) -> Json {
        json!({"type": "boolean"})
    }

    fn show(&self, value: &bool) -> Toml {
        Toml::Boolean(*value)
    }
}

pub struct Integer(pub RangeInclusive<i64>);

impl<T: Copy + TryFrom<i64> + TryInto<i64, Error: Debug>> Kind<T> for Integer {
    fn read(&self, value: &Value) -> Option<T> {
        let text = value.text()?;
        if let Some(number) = parse_integer(&text)
            && self.0.contains(&number)
            && let Ok(number) = T::try_from(number)
        {
            return Some(number);
        }
        let fix = format!("write a whole number from {} to {}", self.0.start(), self.0.end());
        value.fail(format!("`{}` cannot be {text}", value.key), fix)
    }

    fn schema(&self) -> Json {
        json!({"type": "integer", "minimum": self.0.start(), "maximum": self.0.end()})
    }

    fn show(&self, value: &T) -> Toml {
        Toml::Integer((*value).try_into().expect("it was read from an i64"))
    }
}

/// One of some words, each with what it stands for.
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Clone + PartialEq> Kind<T> for Choice<T> {
    fn read(&self, value: &Value) -> Option<T> {
        let text = value.text()?;
        names::find(self.0, &text).or_else(|| {
            let words: Vec<_> = self.0.iter().map(|(word, _)| format!("{word:?}")).collect();
            value.fail(format!("`{}` cannot be {text:?}", value.key), format!("write one of {}", words.join(", ")))
        })
    }

    fn schema(&self) -> Json {
        let numbers = self.0.iter().filter_map(|(word, _)| parse_integer(word)).map(Json::from);
        let words = self.0.iter().map(|(word, _)| json!(word));
        json!({"enum": numbers.chain(words).collect::<Vec<_>>()})
    }

    fn show(&self, value: &T) -> Toml {
        number_or_text(names::of(self.0, value.clone()))
    }
}

/// A string with a syntax of its own.
pub struct Text<T> {
    pub parse: fn(&str) -> Result<T, Problem>,
    pub print: fn(&T) -> String,
    pub examples: &'static [&'static str],
}

impl<T> Kind<T> for Text<T> {
    fn read(&self, value: &Value) -> Option<T> {
        value.parsed(self.parse)
    }

    fn schema(&self) -> Json {
        if self.examples.is_empty() {
            return json!({"type": "string"});
        }
        json!({"type": "string", "examples": self.examples})
    }

    fn show(&self, value: &T) -> Toml {
        Toml::String((self.print)(value))
    }
}

pub const ANY_TEXT: Text<String> = Text { parse: |text| Ok(text.to_owned()), print: String::clone, examples: &[] };

pub const RATE: Text<Rate> =
    Text { parse: parse::rate, print: |rate| print::rate(*rate), examples: &["10mbit", "1.5 Gbit/s", "200pps"] };

pub const BURST: Text<Burst> = Text {
    parse: parse::burst,
    print: |burst| match *burst {
        Burst::Tokens(unit, tokens) => print::burst(unit, tokens),
        Burst::Time { ns } => exact_time(ns),
    },
    examples: &["250ms", "64kB", "400pkt"],
};

pub const PERCENTAGE: Text<Parts> = Text {
    parse: |text| Ok((parse::percent(text)? / 100.0 * WHOLE as f64).round() as Parts),
    print: |share| format!("{}%", *share as f64 / (WHOLE / 100) as f64),
    examples: &["10%"],
};

pub struct Time(pub RangeInclusive<Duration>);

pub const SECOND: Duration = Duration::from_secs(1);
pub const DAY: Duration = Duration::from_secs(86_400);
pub const YEAR: Duration = Duration::from_secs(365 * 86_400);

impl Time {
    fn range(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|time| print::time(time.as_nanos() as u64));
        format!("from {least} to {most}")
    }
}

impl Kind<Duration> for Time {
    fn read(&self, value: &Value) -> Option<Duration> {
        let time =
            value.parsed(|text| parse::time_ns(text).map(Duration::from_nanos).or_else(|_| parse::duration(text)))?;
        if !self.0.contains(&time) {
            return value.fail(format!("`{}` is out of range", value.key), format!("write a time {}", self.range()));
        }
        Some(time)
    }

    fn schema(&self) -> Json {
        json!({"type": "string", "description": format!("A time {}.", self.range()), "examples": ["20ms", "5s", "15m"]})
    }

    fn show(&self, value: &Duration) -> Toml {
        Toml::String(exact_time(value.as_nanos() as u64))
    }
}

/// One value, or a list of at least one.
pub struct OneOrMore<T: 'static>(pub &'static dyn Kind<T>);

impl<T> Kind<Vec<T>> for OneOrMore<T> {
    fn read(&self, value: &Value) -> Option<Vec<T>> {
        value.each(|item| self.0.read(item))
    }

    fn schema(&self) -> Json {
        one_or_more(self.0.schema())
    }

    fn show(&self, values: &Vec<T>) -> Toml {
        one_or_list(values.iter().map(|value| self.0.show(value)).collect())
    }
}

pub fn one_or_more(item: Json) -> Json {
    json!({"anyOf": [item, {"type": "array", "items": item, "minItems": 1}]})
}

pub fn one_or_list(mut items: Vec<Toml>) -> Toml {
    if items.len() == 1 { items.remove(0) } else { Toml::Array(items) }
}

pub fn number_or_text(text: &str) -> Toml {
    text.parse().map_or_else(|_| Toml::from(text), Toml::Integer)
}

/// In the largest unit that leaves no fraction.
pub fn exact_time(ns: u64) -> String {
    let units =
        [(3_600_000_000_000, "h"), (60_000_000_000, "min"), (1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "us")];
    match units.into_iter().find(|&(unit_ns, _)| ns >= unit_ns && ns.is_multiple_of(unit_ns)) {
        Some((unit_ns, unit)) => format!("{} {unit}", ns / unit_ns),
        None => format!("{ns} ns"),
    }
}
