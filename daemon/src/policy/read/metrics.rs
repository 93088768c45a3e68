//! `[metrics]`.

use std::net::SocketAddr;

use super::{
    description::{Absent, Key, Keys},
    kinds::Text,
    value::Table,
};
use crate::problem::Problem;

pub const METRICS_KEYS: Keys<SocketAddr> = Keys(&[&LISTEN]);

const LISTEN: Key<SocketAddr, SocketAddr> = Key {
    name: "listen",
    help: "An address and a port.",
    kind: &Text { parse: parse_listen, print: SocketAddr::to_string, examples: &["127.0.0.1:9641", "[::]:9641"] },
    absent: Absent::Required(r#"listen = "127.0.0.1:9641""#),
    get: |address| Some(*address),
};

pub fn read_metrics(table: &Table) -> Option<SocketAddr> {
    LISTEN.read(table)
}

fn parse_listen(text: &str) -> Result<SocketAddr, Problem> {
    text.parse().ok().filter(|address: &SocketAddr| address.port() != 0).ok_or_else(|| {
        let fix = r#"write "127.0.0.1:9641", or "[::]:9641" for every address"#;
        Problem::new(format!("{text:?} is not an IP address with a port"), fix)
    })
}
