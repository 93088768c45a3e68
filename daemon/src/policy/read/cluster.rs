//! `[cluster]`.

use std::{borrow::Cow, path::PathBuf, time::Duration};

use redis::{ConnectionAddr, IntoConnectionInfo};
use serde_json::Value as Json;
use toml::Value as Toml;

use super::{
    description::{Absent, Key, Keys},
    folder_of,
    kinds::{ANY_TEXT, Boolean, DAY, Integer, Kind, OneOrMore, Text, Time, YEAR},
    rule::{NAME_TEXT, parse_name},
    value::{Table, Value},
};
use crate::{
    policy::controls::{Cluster, RedisUrl, Topology},
    problem::Problem,
};

pub const CLUSTER_KEYS: Keys<Cluster> =
    Keys(&[&REDIS, &SENTINEL, &SHARDED, &PASSWORD_FILE, &CA_FILE, &NAME, &NODE, &NODES, &FORGET_AFTER]);

const REDIS: Key<Cluster, Vec<RedisUrl>> = Key {
    name: "redis",
    help: "redis://, rediss:// or redis+unix://.",
    kind: &OneOrMore(&Text { parse: parse_url, print: RedisUrl::to_string, examples: &[] }),
    absent: Absent::Required(r#"redis = "redis://127.0.0.1:6379""#),
    get: |cluster| Some(cluster.urls.clone()),
};

const SENTINEL: Key<Cluster, String> = Key {
    name: "sentinel",
    help: "The master's name, if the addresses are sentinels.",
    kind: &ANY_TEXT,
    absent: Absent::Unset,
    get: |cluster| if let Topology::Sentinel(master) = &cluster.topology { Some(master.clone()) } else { None },
};

const SHARDED: Key<Cluster, bool> = Key {
    name: "sharded",
    help: "The addresses are of a Redis Cluster.",
    kind: &Boolean,
    absent: Absent::Default(false),
    get: |cluster| Some(cluster.topology == Topology::Sharded),
};

const PASSWORD_FILE: Key<Cluster, PathBuf> = Key {
    name: "password-file",
    help: "A file that holds the password. It is read anew for each connection.",
    kind: &FilePath,
    absent: Absent::Unset,
    get: |cluster| cluster.password_file.clone(),
};

const CA_FILE: Key<Cluster, PathBuf> = Key {
    name: "ca-file",
    help: "The certificates to trust, as PEM. Default: the system's.",
    kind: &FilePath,
    absent: Absent::Unset,
    get: |cluster| cluster.ca_file.clone(),
};

const NAME: Key<Cluster, Cow<str>> = Key {
    name: "name",
    help: "Keeps clusters on one Redis apart.",
    kind: &Text { parse: parse_cluster_name, print: Cow::to_string, examples: &[] },
    absent: Absent::Default(Cow::Borrowed("default")),
    get: |cluster| Some(cluster.name.clone().into()),
};

const NODE: Key<Cluster, String> = Key {
    name: "node",
    help: "This node's name. Default: the host name.",
    kind: &NAME_TEXT,
    absent: Absent::Unset,
    get: |cluster| Some(cluster.node.clone()),
};

const NODES: Key<Cluster, u32> = Key {
    name: "nodes",
    help: "How many nodes there should be.",
    kind: &Integer(1..=10_000),
    absent: Absent::Unset,
    get: |cluster| (cluster.nodes > 0).then_some(cluster.nodes),
};

const FORGET_AFTER: Key<Cluster, Duration> = Key {
    name: "forget-after",
    help: "How long a share is kept for a silent node.",
    kind: &Time(Duration::from_secs(10)..=YEAR),
    absent: Absent::Default(DAY),
    get: |cluster| Some(cluster.forget_after),
};

pub fn read_cluster(table: &Table) -> Option<Cluster> {
    let urls = REDIS.read(table);
    let is_sharded = SHARDED.read(table)?;
    let topology = match SENTINEL.read(table) {
        Some(master) => Topology::Sentinel(master),
        None if is_sharded => Topology::Sharded,
        None => Topology::Single,
    };
    if is_sharded {
        table.forbid(&[SENTINEL.name], "is not for a Redis Cluster", "keep `sentinel` or `sharded`");
    }
    if topology == Topology::Single && urls.as_ref().is_some_and(|urls| urls.len() > 1) {
        table.forbid(
            &[REDIS.name],
            "names several servers",
            r#"add sentinel = "MASTER", or sharded = true for a Redis Cluster"#,
        );
    }
    if urls.iter().flatten().any(|url| !has_tls(url)) {
        table.forbid(&[CA_FILE.name], "is for TLS", "start each address with rediss://");
    }
    let host_name = || table.context.named_files.environment.host_name();
    Some(Cluster {
        name: NAME.read(table)?.into_owned(),
        node: NODE.read(table).unwrap_or_else(host_name),
        topology,
        password_file: PASSWORD_FILE.read(table),
        ca_file: CA_FILE.read(table),
        nodes: NODES.read(table).unwrap_or(0),
        forget_after: FORGET_AFTER.read(table)?,
        urls: urls?,
    })
}

/// A message never quotes it, since it may hold a password.
fn parse_url(text: &str) -> Result<RedisUrl, Problem> {
    let fix = r#"write "redis://HOST:6379", "rediss://HOST:6379" for TLS, or "redis+unix:///PATH""#;
    text.into_connection_info().map_err(|_| Problem::new("this is no address of a Redis", fix))?;
    Ok(RedisUrl(text.to_owned()))
}

fn has_tls(url: &RedisUrl) -> bool {
    url.0.as_str().into_connection_info().is_ok_and(|server| matches!(server.addr(), ConnectionAddr::TcpTls { .. }))
}

/// It becomes part of Redis keys, where braces have a meaning.
fn parse_cluster_name(text: &str) -> Result<Cow<'static, str>, Problem> {
    let name = parse_name(text).ok().filter(|name| !name.contains(['{', '}']));
    name.map(Cow::Owned).ok_or_else(|| {
        Problem::new(format!("{text:?} cannot name a cluster"), r#"write a short name without braces, such as "edge""#)
    })
}

/// Relative to the policy file, and made absolute.
struct FilePath;

impl Kind<PathBuf> for FilePath {
    fn read(&self, value: &Value) -> Option<PathBuf> {
        std::path::absolute(folder_of(value).join(value.text()?)).ok()
    }

    fn schema(&self) -> Json {
        ANY_TEXT.schema()
    }

    fn show(&self, path: &PathBuf) -> Toml {
        Toml::String(path.display().to_string())
    }
}
