//! Mistakes in the keys of the controllers.

use sluis_lab::daemon::rule;

use crate::check;

#[test]
fn each_mistake_is_named_once() {
    const TABLES: &str =
        "[cluster]; redis = 'redis://a'; [breaker.db]; probe = 'tcp://db:1'; [[group]]; name = 'g'; cir = '9mbit'";
    for (keys, tables, words) in [
        ("scope = 'cluster'", "", "needs a cluster"),
        ("scope = 'cluster'; parent = 'g'", TABLES, "top of a tree"),
        ("scope = 'cluster'; per = 'interface'", TABLES, "cannot follow an interface"),
        ("", "[cluster]; redis = 'localhost:6379'", "no address of a Redis"),
        ("", "[cluster]; redis = ':secret@localhost:6379'", "no address of a Redis"),
        ("", "[cluster]; redis = 'redis:/:secret@localhost'", "no address of a Redis"),
        ("", "[cluster]; redis = 'redis://a'; pass   = 'secret'", "no key `pass`"),
        ("", "[cluster]; redis = ['redis://:secret@a', 'redis://b']", "names several servers"),
        ("", "[cluster]; redis = 'redis://a'; name = '{a}'", "cannot name a cluster"),
        ("adaptive = { signal = 'cpu', above = 0.8 }", "", "not a percentage"),
        ("adaptive = { signal = 'load', above = 4, below = 5 }", "", "not under `above`"),
        ("adaptive = { signal = 'cpu', above = '80 %', floor = '5pps' }", "", "counts packets"),
        ("breaker = 'bd'; fallback = 'reject'", TABLES, "did you mean \"db\""),
        ("breaker = 'db'", TABLES, "`fallback` is missing"),
        ("breaker = 'db'; fallback = 'reject'; [interface.eth0]; hook = 'xdp'", TABLES, "no resets from XDP"),
        ("", "[breaker.db]; probe = 'https://db/'", "probe its port by tcp"),
        ("", "[breaker.db]; probe = 'tcp://db'", "no address to probe"),
        ("ban = { after = '5s', for = '1h' }", "", "needs `per`"),
        ("per = 'src'; ban = { after = '5s', for = '1h', above = '1kbit' }", "", "keys that conform"),
        ("per = 'flow'; keys = { '10.0.0.1' = '2mbit' }", "", "needs `per` to be one of"),
        ("per = 'src'; keys = { 10.0.0.1 = '2mbit' }", "", "put the address in quotes"),
        ("per = 'src'; keys = { 'fd00::1' = '2mbit', 'fd00::2' = '3mbit' }", "", "fd00::/64 is named twice"),
        ("per = 'src'; match = { src = '10.0.0.0/8' }; keys = { '11.0.0.1' = '2mbit' }", "", "never takes 11.0.0.1"),
    ] {
        let errors =
            check(&rule("a", "eth0", "ingress", &format!("cir = '1mbit'; {keys}; {tables}"))).failure(2, words);
        assert!(errors.matches("error: ").count() == 1 && !errors.contains("secret"), "{errors}");
    }
}

#[test]
fn a_named_key_is_a_rule_whose_burst_and_ban_keep_their_proportion() {
    let keys = "per = 'vlan'; cir = '1mbit'; bc = '100kB'; keys = { 208 = '5mbit' }; ban = { above = '2mbit', after = '5s', for = '1m' }";
    let rules = check(&rule("a", "eth0", "ingress", keys)).json()["rules"].take();
    assert_eq!([&rules[0]["name"], &rules[0]["match"], &rules[1]["name"]], ["a/208", "vlan 208", "a"]);
    assert_eq!([&rules[0]["cir_bps"], &rules[0]["bc_bits"]], [5_000_000, 4_000_000]);
    assert_eq!(rules[0]["controls"]["ban"], "for 1m 0s, after 5s above 10 Mbit/s");
}
