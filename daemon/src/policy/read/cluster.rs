//! `[cluster]`.

use std::time::Duration;

use redis::{ConnectionAddr, IntoConnectionInfo};

use super::{
    controls::read_time,
    folder_of,
    rule::parse_name,
    value::{Table, Value},
};
use crate::{
    policy::controls::{Cluster, RedisUrl, Topology},
    problem::Problem,
};

pub const CLUSTER_KEYS: &[&str] =
    &["redis", "sentinel", "sharded", "password-file", "ca-file", "name", "node", "nodes", "forget-after"];

const MAX_NODES: i64 = 10_000;
const DAY: Duration = Duration::from_secs(86_400);

pub fn read_cluster(table: &Table) -> Option<Cluster> {
    let urls = table
        .require("redis", r#"redis = "redis://127.0.0.1:6379""#)
        .and_then(|urls| urls.each(|url| url.parsed(parse_url)));
    let is_sharded = table.read("sharded", Value::boolean).unwrap_or(false);
    let topology = match table.read("sentinel", Value::text) {
        Some(master) => Topology::Sentinel(master),
        None if is_sharded => Topology::Sharded,
        None => Topology::Single,
    };
    if is_sharded {
        table.forbid(&["sentinel"], "is not for a Redis Cluster", "keep `sentinel` or `sharded`");
    }
    if topology == Topology::Single && urls.as_ref().is_some_and(|urls| urls.len() > 1) {
        table.forbid(
            &["redis"],
            "names several servers",
            r#"add sentinel = "MASTER", or sharded = true for a Redis Cluster"#,
        );
    }
    if urls.iter().flatten().any(|(_, has_tls)| !has_tls) {
        table.forbid(&["ca-file"], "is for TLS", "start each address with rediss://");
    }
    let path = |key| table.read(key, |value| std::path::absolute(folder_of(value).join(value.text()?)).ok());
    let host_name = || table.context.named_files.environment.host_name();
    Some(Cluster {
        name: table.read("name", |value| value.parsed(parse_cluster_name)).unwrap_or("default".to_owned()),
        node: table.read("node", |value| value.parsed(parse_name)).unwrap_or_else(host_name),
        topology,
        password_file: path("password-file"),
        ca_file: path("ca-file"),
        nodes: table.read("nodes", |value| value.integer(1..=MAX_NODES)).unwrap_or(0),
        forget_after: table
            .read("forget-after", |value| read_time(value, Duration::from_secs(10)..=365 * DAY))
            .unwrap_or(DAY),
        urls: urls?.into_iter().map(|(url, _)| url).collect(),
    })
}

/// With whether it asks for TLS. A message never quotes it, since it may hold a password.
fn parse_url(text: &str) -> Result<(RedisUrl, bool), Problem> {
    let fix = r#"write "redis://HOST:6379", "rediss://HOST:6379" for TLS, or "redis+unix:///PATH""#;
    let server = text.into_connection_info().map_err(|_| Problem::new("this is no address of a Redis", fix))?;
    Ok((RedisUrl(text.to_owned()), matches!(server.addr(), ConnectionAddr::TcpTls { .. })))
}

/// It becomes part of Redis keys, where braces have a meaning.
fn parse_cluster_name(text: &str) -> Result<String, Problem> {
    let name = parse_name(text).ok().filter(|name| !name.contains(['{', '}']));
    name.ok_or_else(|| {
        Problem::new(format!("{text:?} cannot name a cluster"), r#"write a short name without braces, such as "edge""#)
    })
}
