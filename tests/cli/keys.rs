//! The keys of a policy: the reader, the schema, the docs and the difference agree on them.

use std::{collections::BTreeMap, fs};

use serde_json::Value;
use sluis::{
    policy::{Policy, Rule, Treatment, difference, limit::Limit},
    store::user_files::load_policy,
};
use sluis_lab::daemon::rule;

use crate::{check, repository, sluis_with};

/// The schema of each table, by its path, such as `rule.match` or `plan.a.up`.
fn tables() -> BTreeMap<String, Value> {
    fn collect(path: &str, schema: &Value, tables: &mut BTreeMap<String, Value>) {
        let inner = |key: &str| format!("{path}.{key}").trim_start_matches('.').to_owned();
        if let Some(keys) = schema["properties"].as_object() {
            tables.insert(path.to_owned(), schema.clone());
            keys.iter().for_each(|(key, schema)| collect(&inner(key), schema, tables));
        }
        if schema["additionalProperties"].is_object() {
            collect(&inner("a"), &schema["additionalProperties"], tables);
        }
        for same_place in schema["anyOf"].as_array().into_iter().flatten().chain(schema.get("items")) {
            collect(path, same_place, tables);
        }
    }
    let mut tables = BTreeMap::new();
    collect("", &sluis_with(&[], "schema").json(), &mut tables);
    assert!(tables.contains_key("plan.a.up.exceed") && tables.contains_key("rule.ban"), "{:?}", tables.keys());
    tables
}

fn keys_of(table: &Value) -> Vec<&str> {
    table["properties"].as_object().unwrap().keys().map(String::as_str).collect()
}

/// The policy with one subscriber, who has the plan `a`.
fn load(text: &str) -> Policy {
    load_with_rows(text, "ann,a,,10.0.0.1")
}

fn load_with_rows(text: &str, rows: &str) -> Policy {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy.toml");
    fs::write(&path, text.replace("; ", "\n")).unwrap();
    fs::write(folder.path().join("one.csv"), format!("id,plan,group,addresses\n{rows}")).unwrap();
    fs::write(folder.path().join("two.csv"), "id,plan,addresses\nann,a,10.0.0.2").unwrap();
    fs::write(folder.path().join("one.txt"), "10.0.0.1").unwrap();
    fs::write(folder.path().join("two.txt"), "10.0.0.2").unwrap();
    load_policy(&path).unwrap_or_else(|errors| panic!("{errors}\n{text}")).policy
}

fn shown(old: &Policy, new: &Policy) -> String {
    difference::between(old, new).iter().map(ToString::to_string).collect()
}

fn rule_with(keys: &str) -> String {
    rule("a", "eth0", "ingress", keys)
}

#[test]
fn the_schema_names_just_the_keys_that_are_read() {
    for (path, table) in tables() {
        let policy = match path.split('.').next().unwrap() {
            "" => "[zzzzzzzz]".to_owned(),
            "rule" | "group" if !path.contains('.') => format!("[[{path}]]"),
            "rule" => format!("{}[{path}]", rule_with("cir = '1mbit'")),
            "group" => format!("[[group]]\ncir = '1mbit'\n[{path}]"),
            _ => format!("[{path}]"),
        };
        let refusal = check(&format!("{policy}\nzzzzzzzz = 1")).failure(2, "the keys here are ");
        let listed = refusal.split("the keys here are ").nth(1).unwrap().lines().next().unwrap();
        let mut listed: Vec<_> = listed.split(", ").collect();
        listed.sort_unstable();
        assert_eq!(listed, keys_of(&table), "{path}");
    }
}

#[test]
fn the_schema_gives_ranges_choices_defaults_and_required_keys() {
    let tables = tables();
    let rule = &tables["rule"]["properties"];
    assert_eq!([&rule["overhead"]["minimum"], &rule["overhead"]["maximum"]], [-256, 1024]);
    assert_eq!(rule["direction"]["enum"].to_string(), r#"["ingress","egress"]"#);
    assert_eq!(rule["exceed"]["default"], "drop");
    assert_eq!(tables["rule.match"]["properties"]["vlan"]["anyOf"][0]["maximum"], 4094);
    assert_eq!(tables["rule"]["required"].to_string(), r#"["name","interface","direction"]"#);
    assert_eq!(tables["plan.a.up"]["required"].to_string(), r#"["cir"]"#);
}

#[test]
fn every_key_has_help_and_is_in_the_docs() {
    let pages = fs::read_dir(repository().join("docs")).unwrap();
    let docs: String = pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok()).collect();
    for (path, table) in tables() {
        for key in keys_of(&table) {
            assert!(table["properties"][key]["description"].as_str().unwrap().ends_with('.'), "{path}.{key}");
            let forms = [format!("`{key}`"), format!("[{key}]"), format!("[{key}.")];
            assert!(forms.iter().any(|form| docs.contains(form)), "the docs do not mention {path}.{key}");
        }
    }
}

#[test]
fn the_defaults_of_the_keys_are_those_of_a_rule_that_a_command_makes() {
    let read = load(&rule_with("cir = '1mbit'")).rules.remove(0);
    let made = Rule::new(read.name.clone(), read.direction, Treatment::Limit(Limit::plain(read.limit().unwrap().cir)));
    assert_eq!(read, Rule { interfaces: read.interfaces.clone(), ..made });
}

/// A key, the keys that it needs beside it, and two values as the difference shows them.
type Case = (&'static str, &'static str, [&'static str; 2]);

const RATES: [&str; 2] = [r#""2 Mbit/s""#, r#""2.001 Mbit/s""#];
const TIMES: [&str; 2] = [r#""15 s""#, r#""15001 ms""#];
const BOOLEANS: [&str; 2] = ["false", "true"];
const NUMBERS: [&str; 2] = ["5", "7"];
const RANGES: [&str; 2] = ["200", r#"[200, "210-220"]"#];
const ADDRESSES: [&str; 2] = [r#""10.0.0.1""#, r#"["10.0.0.0/24", "fd00::1-fd00::5"]"#];
const NAMES: [&str; 2] = [r#""one""#, r#""two""#];
const PATHS: [&str; 2] = [r#""/one""#, r#""/two""#];
const DSCPS: [&str; 2] = [r#""af11""#, r#""af12""#];

const LIMIT: &[Case] = &[
    ("cir", "", RATES),
    ("bc", "cir = '1mbit'", [r#""300 ms""#, r#""400 kbit""#]),
    ("refill", "cir = '1mbit'", [r#""continuous""#, r#""interval""#]),
    ("be", "cir = '1mbit'; exceed = 'pass'", TIMES),
    ("pir", "cir = '1mbit'; exceed = 'pass'", RATES),
    ("eir", "cir = '1mbit'; exceed = 'pass'", RATES),
    ("color-aware", "cir = '1mbit'; be = '1s'; exceed = 'pass'", BOOLEANS),
    ("conform", "cir = '1mbit'", [r#""pass""#, "{ mark = 7 }"]),
    ("exceed", "cir = '1mbit'", [r#"{ dscp = "af12" }"#, r#""shape""#]),
    ("violate", "cir = '1mbit'; be = '1s'; exceed = 'pass'", [r#""drop""#, r#""ecn""#]),
    ("overhead", "cir = '1mbit'", ["0", "-14"]),
    ("max-delay", "cir = '1mbit'; exceed = 'shape'", TIMES),
];

const SHARE_AND_CONTROLS: &[Case] = &[
    ("parent", "", NAMES),
    ("ceil", "parent = 'one'", RATES),
    ("priority", "parent = 'one'", NUMBERS),
    ("scope", "", [r#""node""#, r#""cluster""#]),
    ("adaptive.signal", "adaptive.above = '80%'", [r#""cpu""#, r#""io-pressure""#]),
    ("adaptive.above", "adaptive.signal = 'load'; adaptive.below = 1", ["2.5", "2.501"]),
    ("adaptive.below", "adaptive.signal = 'cpu'; adaptive.above = '80%'", [r#""50%""#, r#""50.01%""#]),
    ("adaptive.floor", "adaptive.signal = 'cpu'; adaptive.above = '80%'", [r#""12.5%""#, r#""20 kbit/s""#]),
    ("breaker", "fallback = '1%'", NAMES),
    ("fallback", "breaker = 'one'", [r#""1%""#, r#""20 kbit/s""#]),
];

const RULE: &[Case] = &[
    ("match.src", "", ADDRESSES),
    ("match.dst", "", ADDRESSES),
    ("match.protocol", "", [r#""udp""#, r#"["tcp", 200]"#]),
    ("match.src-port", "", RANGES),
    ("match.dst-port", "", RANGES),
    ("match.port", "", RANGES),
    ("match.dscp", "", DSCPS),
    ("match.vlan", "", RANGES),
    ("match.inner-vlan", "", RANGES),
    ("match.mark", "", RANGES),
    ("match.ip-version", "", ["4", "6"]),
    ("match.syn", "", BOOLEANS),
    ("observe", "", BOOLEANS),
    ("enabled", "", BOOLEANS),
    ("per", "", [r#""src""#, r#"["dst", "vlan"]"#]),
    ("ipv4-prefix", "per = 'src'", NUMBERS),
    ("ipv6-prefix", "per = 'src'", NUMBERS),
    ("total", "per = 'src'", RATES),
    ("max-flows", "per = 'src'", NUMBERS),
    ("keys", "per = 'vlan'", [r#"{ 7 = "2 Mbit/s" }"#, r#"{ 7 = "3 Mbit/s" }"#]),
    ("ban.above", "per = 'src'; ban.after = '1s'; ban.for = '1s'", RATES),
    ("ban.after", "per = 'src'; ban.for = '1s'", TIMES),
    ("ban.for", "per = 'src'; ban.after = '1s'", TIMES),
];

const BREAKER: &[Case] = &[
    ("interval", "", TIMES),
    ("timeout", "", TIMES),
    ("failures", "window = 9", NUMBERS),
    ("window", "", NUMBERS),
    ("open-for", "", TIMES),
    ("trickle", "", [r#""10%""#, r#""10.01%""#]),
    ("successes", "", NUMBERS),
    ("warm-up", "", TIMES),
];

const CLUSTER: &[Case] = &[
    ("sentinel", "", NAMES),
    ("sharded", "", BOOLEANS),
    ("password-file", "", PATHS),
    ("ca-file", "", PATHS),
    ("name", "", NAMES),
    ("node", "", NAMES),
    ("nodes", "", NUMBERS),
    ("forget-after", "", TIMES),
];

const INTERFACE: &[Case] = &[
    ("hook", "", [r#""tc""#, r#""xdp""#]),
    ("shaper", "", [r#""auto""#, r#""htb""#]),
    ("replace-qdisc", "", BOOLEANS),
];

#[test]
fn a_change_to_any_one_key_is_shown_with_its_old_and_new_value() {
    const NAMED: &str = "[cluster]; redis = 'redis://a'; [breaker]; one.probe = 'tcp://a:1'; two.probe = 'tcp://a:1'; \
        [[group]]; name = 'one'; cir = '9mbit'; [[group]]; name = 'two'; cir = '9mbit'; ";
    let a_rule = format!("{NAMED}{}", rule_with("cir = '1mbit'"));
    let a_group = format!("{NAMED}[[group]]; name = 'a'");
    // The path of a table, its start, what the difference puts before its keys, and the cases.
    let tables_with_cases: &[(&str, &str, &str, &[Case])] = &[
        ("rule", &rule_with(""), "", LIMIT),
        ("rule", &a_rule, "", RULE),
        ("rule", &a_rule, "", SHARE_AND_CONTROLS),
        ("rule", &rule_with(""), "", &[("action", "", [r#""pass""#, r#""drop""#])]),
        ("rule", "[[rule]]; name = 'a'; action = 'drop'", "", &[("interface", "direction = 'egress'", NAMES)]),
        (
            "rule",
            "[[rule]]; name = 'a'; action = 'drop'",
            "",
            &[("direction", "interface = 'a'", [r#""ingress""#, r#""egress""#])],
        ),
        ("group", &a_group, "", &LIMIT[..2]),
        ("group", &format!("{a_group}; cir = '1mbit'"), "", SHARE_AND_CONTROLS),
        ("plan.a.up", "[plan.a.up]", "up.", LIMIT),
        ("plan.a.down", "[plan.a.down]", "down.", LIMIT),
        ("plan.a", "[plan.a]", "", &[("priority", "", NUMBERS)]),
        ("subscribers", "[plan.a]; [subscribers]", "subscribers.", &[("interface", "file = 'one.csv'", NAMES)]),
        ("interface.a", "[interface.a]", "", INTERFACE),
        ("metrics", "[metrics]", "", &[("listen", "", [r#""127.0.0.1:1""#, r#""[::]:2""#])]),
        ("breaker.a", "[breaker.a]", "", &[("probe", "", [r#""tcp://a:1""#, r#""http://a:1/up""#])]),
        ("breaker.a", "[breaker.a]; probe = 'tcp://a:1'", "", BREAKER),
        ("cluster", "[cluster]", "", &[("redis", "", [r#""redis://a""#, r#""redis://b""#])]),
        ("cluster", "[cluster]; redis = 'rediss://a'", "", CLUSTER),
    ];
    // These change a subject or what a file holds, and have tests of their own below.
    let mut covered =
        ["rule.name", "group.name", "list.a.addresses", "list.a.file", "subscribers.file"].map(String::from).to_vec();
    for (path, start, prefix, cases) in tables_with_cases {
        for (key, beside, [old, new]) in *cases {
            let [before, after] = [old, new].map(|value| load(&format!("{start}; {beside}; {key} = {value}")));
            let changes = difference::between(&before, &after);
            assert!(!changes.is_empty(), "{path}.{key}");
            for change in changes {
                // An entry of `keys` is a rule of its own, whose `cir` it gives.
                let own = |lines: Vec<String>| Vec::from_iter(lines.into_iter().skip(usize::from(*key == "keys")));
                assert_eq!(own(change.before), [format!("{prefix}{key} = {old}")]);
                assert_eq!(own(change.after), [format!("{prefix}{key} = {new}")]);
            }
            covered.push(format!("{path}.{key}"));
        }
    }
    let tables = tables();
    for (path, table) in tables.iter().filter(|(path, _)| !path.is_empty() && !covered.contains(path)) {
        for key in keys_of(table).into_iter().map(|key| format!("{path}.{key}")) {
            assert!(covered.contains(&key) || tables.contains_key(&key), "add a case for {key}");
        }
    }
}

#[test]
fn what_is_added_or_removed_is_shown_without_its_defaults() {
    let policy = |name| {
        load(&format!(
            "[[group]]; name = 'g{name}'; cir = '9mbit'; {}",
            rule(name, "eth0", "egress", "action = 'drop'; enabled = true")
        ))
    };
    let expected = r#"added rule b
  + interface = "eth0"
  + direction = "egress"
  + action = "drop"
removed rule a
  - interface = "eth0"
  - direction = "egress"
  - action = "drop"
added group gb
  + cir = "9 Mbit/s"
removed group ga
  - cir = "9 Mbit/s"
"#;
    assert_eq!(shown(&policy("a"), &policy("b")), expected);
}

#[test]
fn a_long_list_shows_the_items_that_differ() {
    let ports = |extra: &str| {
        load(&rule_with(&format!("action = 'drop'; match.port = [2, 4, 6, 8, 10, 12, 14, 16, 18, {extra}]")))
    };
    assert_eq!(
        shown(&ports("20"), &ports("22")),
        "changed rule a\n  - match.port = [..., 20]\n  + match.port = [..., 22]\n"
    );
    assert!(shown(&Policy::default(), &ports("20")).contains("= [2, 4, 6, 8, 10, 12, 14, 16, and 2 more]\n"));
}

#[test]
fn a_rule_changes_with_the_addresses_of_its_list() {
    let policy = |list: &str| load(&rule_with(&format!("action = 'drop'; match.src = '@bad'; [list.bad]; {list}")));
    let lines = |old, new| format!("changed rule a\n  - list.bad.addresses = {old}\n  + list.bad.addresses = {new}\n");
    assert_eq!(
        shown(&policy("file = 'one.txt'"), &policy("file = 'two.txt'")),
        lines(r#"["10.0.0.1"]"#, r#"["10.0.0.2"]"#)
    );
    assert_eq!(
        shown(&policy("addresses = '10.0.0.1'"), &policy("addresses = ['10.0.0.1', 'fd00::/8']")),
        lines("[...]", r#"[..., "fd00::/8"]"#)
    );
    assert_eq!(shown(&policy("file = 'one.txt'"), &policy("addresses = '10.0.0.1'")), "");
}

#[test]
fn a_subscriber_changes_with_its_row_and_many_are_summed_up() {
    let text = |file| format!("[plan.a]; [plan.b]; [subscribers]; interface = 'eth0'; file = '{file}'");
    let one = load(&text("one.csv"));
    assert_eq!(
        shown(&one, &load(&text("two.csv"))),
        "changed subscriber ann\n  - addresses = \"10.0.0.1/32\"\n  + addresses = \"10.0.0.2/32\"\n"
    );
    assert_eq!(
        shown(&one, &load_with_rows(&text("one.csv"), "ann,b,,10.0.0.1")),
        "changed subscriber ann\n  - plan = \"a\"\n  + plan = \"b\"\n"
    );
    let rows: String = (0..150).map(|number| format!("s{number},a,,10.0.1.{number}\n")).collect();
    let many = shown(&one, &load_with_rows(&text("one.csv"), &rows));
    assert!(many.ends_with("changed 51 more subscribers\n  - 1 in all\n  + 150 in all\n"), "{many}");
}

#[test]
fn a_new_password_is_a_change_but_is_not_shown() {
    for address in ["redis://user:PASSWORD@a", "redis+unix:///a?pass=PASSWORD"] {
        let [old, new] = ["secret1", "secret2"]
            .map(|word| load(&format!("[cluster]; redis = '{}'", address.replace("PASSWORD", word))));
        for text in [shown(&old, &new), shown(&Policy::default(), &new)] {
            assert!(text.contains("  + redis = \"redis") && !text.contains("secret"), "{text}");
        }
    }
}
