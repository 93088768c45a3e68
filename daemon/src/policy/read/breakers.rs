//! `[breaker.NAME]`.

use std::time::Duration;

use hyper::Uri;

use super::{
    description::{Absent, Key, Keys},
    kinds::{DAY, Integer, Kind, PERCENTAGE, SECOND, Text, Time},
    rule::parse_name,
    value::Value,
};
use crate::{
    policy::{
        controls::{Breaker, Probe, without_passwords},
        throttle::{Parts, WHOLE},
    },
    problem::Problem,
};

const MAX_BREAKERS: usize = 256;
const MAX_PROBES: i64 = 1000;

pub const BREAKER_KEYS: Keys<Breaker> =
    Keys(&[&PROBE, &INTERVAL, &TIMEOUT, &FAILURES, &WINDOW, &OPEN_FOR, &TRICKLE, &SUCCESSES, &WARM_UP]);

const PROBE: Key<Breaker, Probe> = Key {
    name: "probe",
    help: "tcp://HOST:PORT or http://HOST:PORT/PATH.",
    kind: &Text { parse: parse_probe, print: |probe| without_passwords(&probe.to_string()), examples: &[] },
    absent: Absent::Required(r#"probe = "http://127.0.0.1:8080/health""#),
    get: |breaker| Some(breaker.probe.clone()),
};

const INTERVAL: Key<Breaker, Duration> = Key {
    name: "interval",
    help: "From one probe to the next.",
    kind: &Time(Duration::from_millis(10)..=DAY),
    absent: Absent::Default(SECOND),
    get: |breaker| Some(breaker.interval),
};

const TIMEOUT: Key<Breaker, Duration> = Key {
    name: "timeout",
    help: "A slower answer is a failure.",
    kind: &Time(Duration::from_millis(1)..=DAY),
    absent: Absent::Default(SECOND),
    get: |breaker| Some(breaker.timeout),
};

const FAILURES: Key<Breaker, usize> = Key {
    name: "failures",
    help: "It opens at this many in the window.",
    kind: &Integer(1..=MAX_PROBES),
    absent: Absent::Default(3),
    get: |breaker| Some(breaker.failures),
};

const WINDOW: Key<Breaker, usize> = Key {
    name: "window",
    help: "How many of the last probes count: at least `failures`. Default: twice `failures`, less one.",
    kind: &Integer(1..=MAX_PROBES),
    absent: Absent::Unset,
    get: |breaker| Some(breaker.window),
};

const OPEN_FOR: Key<Breaker, Duration> = Key {
    name: "open-for",
    help: "How long it stays open before it is half-open.",
    kind: &Time(Duration::ZERO..=DAY),
    absent: Absent::Default(Duration::from_secs(5)),
    get: |breaker| Some(breaker.open_for),
};

const TRICKLE: Key<Breaker, Parts> = Key {
    name: "trickle",
    help: "The percentage of the rate that passes while it is half-open.",
    kind: &PERCENTAGE,
    absent: Absent::Default(WHOLE / 10),
    get: |breaker| Some(breaker.trickle),
};

const SUCCESSES: Key<Breaker, usize> = Key {
    name: "successes",
    help: "It closes after this many in a row.",
    kind: &Integer(1..=MAX_PROBES),
    absent: Absent::Default(3),
    get: |breaker| Some(breaker.successes),
};

const WARM_UP: Key<Breaker, Duration> = Key {
    name: "warm-up",
    help: "How long the rate takes to climb back once it has closed.",
    kind: &Time(Duration::ZERO..=DAY),
    absent: Absent::Default(Duration::from_secs(10)),
    get: |breaker| Some(breaker.warm_up),
};

pub fn read_breakers(tables: &[Value]) -> Vec<Breaker> {
    if let Some(first_too_many) = tables.get(MAX_BREAKERS) {
        first_too_many.reject_key(format!("a policy holds at most {MAX_BREAKERS} breakers"), "let rules share one");
    }
    tables.iter().filter_map(read_breaker).collect()
}

fn read_breaker(value: &Value) -> Option<Breaker> {
    let name = value.parsed_key(parse_name)?;
    let table = BREAKER_KEYS.open(value, "[breaker.NAME] with `probe`")?;
    let failures = FAILURES.read(&table)?;
    let window = table.get(WINDOW.name).and_then(|window| Integer(failures as i64..=MAX_PROBES).read(&window));
    Some(Breaker {
        name,
        interval: INTERVAL.read(&table)?,
        timeout: TIMEOUT.read(&table)?,
        failures,
        window: window.unwrap_or(2 * failures - 1),
        open_for: OPEN_FOR.read(&table)?,
        trickle: TRICKLE.read(&table)?,
        successes: SUCCESSES.read(&table)?,
        warm_up: WARM_UP.read(&table)?,
        probe: PROBE.read(&table)?,
    })
}

fn parse_probe(text: &str) -> Result<Probe, Problem> {
    let probe = text.parse::<Uri>().ok().and_then(|uri| {
        let authority =
            uri.authority().filter(|authority| !authority.as_str().contains('@') && !authority.host().is_empty())?;
        let (default_port, http_path) = match uri.scheme_str()?.to_lowercase().as_str() {
            "tcp" if uri.path_and_query().is_none_or(|path| path == "/") => (None, None),
            "http" => (Some(80), Some(uri.path_and_query().map_or("/", |path| path.as_str()).to_owned())),
            _ => return None,
        };
        let port = if authority.as_str() == authority.host() { default_port } else { authority.port_u16() };
        Some(Probe { address: format!("{}:{}", authority.host(), port.filter(|&port| port != 0)?), http_path })
    });
    let fix =
        r#"write "tcp://HOST:PORT" or "http://HOST:PORT/PATH", with no password; for HTTPS, probe its port by tcp"#;
    probe.ok_or_else(|| Problem::new("this is no address to probe", fix))
}
