//! The ways to reach Redis, and what the nodes say of each other.

use rustix::process::Signal;
use sluis_lab::{
    daemon::Instance,
    redis::{Fleet, HUB_ADDRESS, Redis, wait_for_leases},
    wait_until,
};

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
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {key} -out {certificate} -subj /CN=redis \
         -addext subjectAltName=IP:{HUB_ADDRESS} -addext basicConstraints=CA:FALSE"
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
    let says = |words: &str| wait_until(words, || nodes[0].status()["cluster"]["disagreements"].to_string() == words);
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
