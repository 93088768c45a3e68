//! `sluis explain` on a file.

use serde_json::json;
use sluis_lab::{daemon::rule, process::Outcome};

use crate::sluis_with;

fn explain(arguments: &str) -> Outcome {
    let policy = [
        rule("elsewhere", "eth1", "ingress", r#"action = "drop""#),
        rule("outbound", "eth0", "egress", r#"action = "drop""#),
        rule("off", "eth0", "ingress", r#"action = "drop"; enabled = false"#),
        rule("partners", "eth*", "ingress", r#"match = { src = "192.0.2.0/24", vlan = 7 }; action = "pass""#),
        rule("web", "eth0", "ingress", r#"match = { ip-version = 6, port = [80, 443], syn = true }; cir = "9pps""#),
        rule("dns", "eth0", "ingress", r#"match = { protocol = "udp", dst-port = 53 }; cir = "2mbit""#),
    ];
    sluis_with(&[("p.toml", policy.concat().as_bytes())], &format!("explain p.toml {arguments}"))
}

#[test]
fn each_earlier_rule_gets_its_reason() {
    let answer = explain(
        "--interface eth0 --direction ingress --src 198.51.100.1 --protocol udp --src-port 9 --dst-port 53 --json",
    )
    .json();
    let reasons: Vec<_> = answer["skipped"].as_array().unwrap().iter().map(|skipped| &skipped["reason"]).collect();
    let expected = json!([
        "it is not on eth0",
        "it is for egress",
        "it is disabled",
        "src is 198.51.100.1, not 192.0.2.0/24; vlan is absent, not 7",
        "ip-version is 4, not 6; syn is false, not true; port is 9 or 53, not 80,443",
    ]);
    assert_eq!((json!(reasons), &answer["rule"]["name"]), (expected, &json!("dns")));
}

#[test]
fn the_text_ends_with_the_verdict() {
    let place = "--interface eth0 --direction ingress";
    assert!(explain(&format!("{place} --src ::1 --src-port 443 --syn")).success().contains("taken by rule web"));
    assert!(explain(&format!("{place} --protocol icmp")).success().ends_with("no rule takes it, so it passes\n"));
}

#[test]
fn an_unclear_packet_is_refused() {
    explain("").failure(2, "--interface");
    explain("--interface eth0").failure(2, "--direction");
    explain("--interface eth1 --src ::1 --dst 10.0.0.1").failure(2, "one family");
    explain("--interface eth1 --protocol udpp").failure(2, r#"did you mean "udp"?"#);
}
