//! The ways to reach Redis, and what the nodes say of each other.

use rustix::process::Signal;
use serde_json::{Value, json};
use sluis_lab::{
    daemon::Instance,
    redis::{Fleet, HUB_ADDRESS, Redis, wait_for_leases},
    wait_until,
};

use crate::support::checked_metrics;

const RULE: &str = "cir = '12mbit'; scope = 'cluster'";
const PASSWORD: &str = "hunter2hunter2";

fn everything_shown(node: &mut Instance) -> String {
    let policy = node.state_dir().with_file_name("policy.toml");
    let commands = ["status".to_owned(), "status --json".to_owned(), format!("check {}", policy.display())];
    commands.map(|command| node.sluis(&command).success()).concat() + &node.daemon().output()
}

#[test]
fn a_unix_socket_serves_and_the_last_node_to_stop_leaves_nothing_in_it() {
    let fleet = Fleet::new(2);
    let redis = Redis::start(&fleet.hub, "port 0; save ''");
    let mut nodes =
        fleet.start_all(RULE, &format!("redis = 'redis+unix://{}'; name = 'é \"x\"'", redis.socket().display()));
    assert!(redis.run("KEYS *").contains("sluis:1:{é \"x\"}:state"));
    nodes.iter_mut().for_each(|node| assert_eq!(node.stop_with(Signal::TERM), Some(0)));
    assert_eq!(redis.run("DBSIZE"), "0");
}

#[test]
fn tls_serves_with_a_password_that_is_never_shown() {
    let fleet = Fleet::new(1);
    let mut node = Instance::new(&fleet.nodes[0].receiver.namespace);
    let [key, certificate] = ["key.pem", "certificate.pem"].map(|name| node.write(name, ""));
    fleet.hub.run(&format!(
        "openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {key} \
         -out {certificate} -subj /CN=redis -addext subjectAltName=IP:{HUB_ADDRESS} -addext basicConstraints=CA:FALSE"
    ));
    let settings = format!(
        "port 0; tls-port 6379; tls-cert-file {certificate}; tls-key-file {key}; tls-auth-clients no; requirepass {PASSWORD}"
    );
    let _redis = Redis::start(&fleet.hub, &settings);
    node.write("password", &format!("\u{feff}{PASSWORD}\r\n"));
    let policy = |store: &str| Fleet::policy(0, RULE, store);
    let (mut shown, plain) = (String::new(), format!("redis = 'rediss://{HUB_ADDRESS}'"));

    node.start(&policy(&format!("{plain}; password-file = 'password'")));
    wait_until("the certificate is refused", || {
        node.status()["cluster"]["failure"].as_str().is_some_and(|cause| cause.contains("certificate"))
    });
    for login in
        [format!("{plain}; password-file = 'password'"), format!("redis = 'rediss://:{PASSWORD}@{HUB_ADDRESS}'")]
    {
        shown += &node.apply(&policy(&format!("{login}; ca-file = 'certificate.pem'")), "").success();
        std::thread::sleep(std::time::Duration::from_millis(500));
        wait_for_leases(std::slice::from_ref(&node));
        shown += &everything_shown(&mut node);
    }
    shown += &node
        .apply(&policy(&format!("redis = 'rediss://:{PASSWORD}@{HUB_ADDRESS}:port'")), "")
        .failure(2, "no address of a Redis");
    shown += &node.apply(&policy(&format!("{plain}; password = '{PASSWORD}'")), "").failure(2, "no key `password`");
    shown +=
        &node.apply(&policy(&format!("{plain}; password-file = 'none'")), "").failure(1, "cannot read the password");
    assert!(!shown.contains(PASSWORD), "{shown}");
}

#[test]
fn a_redis_cluster_serves_from_whichever_shard_has_the_keys() {
    let fleet = Fleet::new(2);
    let shards = [(7001, "0 0"), (7002, "1 16383")].map(|(port, slots)| {
        let shard = Redis::start(
            &fleet.hub,
            &format!("port {port}; save ''; cluster-enabled yes; cluster-announce-ip {HUB_ADDRESS}"),
        );
        shard.run(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        shard
    });
    shards[0].run(&format!("CLUSTER MEET {HUB_ADDRESS} 7002"));
    wait_until("the shards agree", || {
        shards.iter().all(|shard| shard.run("CLUSTER INFO").contains("cluster_state:ok"))
    });
    let _nodes = fleet.start_all(RULE, &format!("redis = 'redis://{HUB_ADDRESS}:7001'; sharded = true"));
    assert_eq!(shards.each_ref().map(|shard| shard.run("DBSIZE")), ["0", "2"]);
}

#[test]
fn nodes_that_disagree_or_share_a_name_are_reported() {
    let fleet = Fleet::new(2);
    let (_redis, mut nodes) = (fleet.start_redis(), fleet.start_all(RULE, ""));
    let says = |words: &str| {
        wait_until(words, || nodes[0].status()["cluster"]["disagreements"] == words.parse::<Value>().unwrap())
    };
    nodes[1].sluis("set test --cir 20mbit").success();
    says(r#"["rule test has other terms on edge-2"]"#);
    nodes[1].sluis("unset test").success();
    says("[]");
    nodes[1].apply(&Fleet::policy(0, RULE, ""), "").success();
    says(r#"["2 nodes are named edge-1"]"#);
    let log = nodes[0].daemon().output();
    assert_eq!(
        ["disagree about rule test", "nodes agree about rule test again"].map(|words| log.matches(words).count()),
        [1, 1]
    );
}

#[test]
fn the_dashboard_asks_only_for_metrics_that_there_are_in_valid_queries() {
    let fleet = Fleet::new(1);
    let (_redis, nodes) =
        (fleet.start_redis(), fleet.start_all(&format!("{RULE}; [metrics]; listen = '127.0.0.1:9641'"), ""));
    let (metrics, dashboard) = (checked_metrics(&nodes[0]), include_str!("../../daemon/packaging/dashboard.json"));
    assert!(metrics.contains("sluis_cluster_members{state=\"live\"} 1"));
    for name in dashboard.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("sluis_")) {
        assert!(metrics.contains(&format!("# TYPE {name} ")), "{name}");
    }
    let dashboard: Value = serde_json::from_str(&dashboard.replace("$__rate_interval", "1m")).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = queries
        .enumerate()
        .map(|(number, query)| json!({ "record": format!("query{number}"), "expr": query["expr"] }))
        .collect();
    let file = nodes[0].write("rules.yml", &json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string());
    assert!(fleet.hub.run(&format!("promtool check rules {file}")).contains(&format!("{} rules found", rules.len())));
}

#[test]
fn a_fallback_is_a_total_over_the_cluster_and_a_stop_without_redis_keeps_the_nodes_place() {
    let fleet = Fleet::new(2);
    let (mut redis, mut nodes) = (fleet.start_redis(), fleet.start_all(RULE, ""));
    let guarded = format!(
        "{RULE}; breaker = 'b'; fallback = '2mbit'; [breaker.b]; probe = 'tcp://127.0.0.1:1'; interval = '50ms'"
    );
    nodes[1].apply(&Fleet::policy(1, &guarded, ""), "").success();
    wait_until("the node has its part of the fallback", || {
        nodes[1].rule("test")["cir_bps"].as_u64().unwrap().abs_diff(1_000_000) < 10
    });

    redis.process.signal(Signal::KILL);
    nodes[0].stop_with(Signal::TERM);
    nodes[0].start(&Fleet::policy(0, RULE, ""));
    wait_until("it has its even share", || nodes[0].rule("test")["cir_bps"] == 5_760_000);
}
