//! `[breaker.NAME]`.

use std::time::Duration;

use hyper::Uri;

use super::{
    controls::{read_share, read_time},
    rule::parse_name,
    value::Value,
};
use crate::{
    policy::{
        controls::{Breaker, Probe},
        throttle::WHOLE,
    },
    problem::Problem,
};

const KEYS: &[&str] =
    &["probe", "interval", "timeout", "failures", "window", "open-for", "trickle", "successes", "warm-up"];
const MAX_BREAKERS: usize = 256;
const MAX_PROBES: i64 = 1000;

pub fn read_breakers(tables: &[Value]) -> Vec<Breaker> {
    if let Some(first_too_many) = tables.get(MAX_BREAKERS) {
        first_too_many.reject_key(format!("a policy holds at most {MAX_BREAKERS} breakers"), "let rules share one");
    }
    tables.iter().filter_map(read_breaker).collect()
}

fn read_breaker(value: &Value) -> Option<Breaker> {
    let name = parse_name(value.key).map_err(|Problem { cause, fix }| value.reject_key(cause, fix)).ok()?;
    let table = value.table("[breaker.NAME] with `probe`", KEYS)?;
    let time = |key, least_ms, default_s| {
        let range = Duration::from_millis(least_ms)..=Duration::from_secs(86_400);
        table.read(key, |value| read_time(value, range)).unwrap_or(Duration::from_secs(default_s))
    };
    let count = |key, least: usize, default| {
        table.read(key, |value| value.integer(least as i64..=MAX_PROBES)).unwrap_or(default)
    };
    let failures = count("failures", 1, 3);
    Some(Breaker {
        name,
        interval: time("interval", 10, 1),
        timeout: time("timeout", 1, 1),
        failures,
        window: count("window", failures, 2 * failures - 1),
        open_for: time("open-for", 0, 5),
        trickle: table.read("trickle", read_share).unwrap_or(WHOLE / 10),
        successes: count("successes", 1, 3),
        warm_up: time("warm-up", 0, 10),
        probe: table.require("probe", r#"probe = "http://127.0.0.1:8080/health""#)?.parsed(parse_probe)?,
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
