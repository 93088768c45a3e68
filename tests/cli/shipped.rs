//! The schema, the completions and the man pages, against the product that they describe.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{check, sluis_with};

#[test]
fn the_schema_names_just_the_keys_that_are_read() {
    let schema = sluis_with(&[], "schema").json();
    let rule = "[[rule]]\nname = 'a'\ninterface = 'a'\ndirection = 'egress'\ncir = '1mbit'\nper = 'src'\n";
    let tables = [
        ("", "[zzzzzzzz]".to_owned()),
        ("/definitions/rule", rule.to_owned()),
        ("/definitions/rule/properties/match", format!("{rule}[rule.match]")),
        ("/definitions/rule/properties/ban", format!("{rule}[rule.ban]")),
        ("/definitions/group/properties/adaptive", format!("{rule}[rule.adaptive]")),
        ("/definitions/group", "[[group]]".to_owned()),
        ("/definitions/limit", "[plan.a.up]".to_owned()),
    ];
    let named = ["plan", "list", "interface", "breaker"]
        .map(|name| (format!("/properties/{name}/additionalProperties"), format!("[{name}.a]")));
    let single = ["subscribers", "metrics", "cluster"].map(|name| (format!("/properties/{name}"), format!("[{name}]")));
    for (pointer, table) in
        tables.map(|(pointer, table)| (pointer.to_owned(), table)).into_iter().chain(named).chain(single)
    {
        let refusal = check(&format!("{table}\nzzzzzzzz = 1")).failure(2, "the keys here are ");
        let listed = refusal.split("the keys here are ").nth(1).unwrap().lines().next().unwrap();
        let described = schema.pointer(&format!("{pointer}/properties")).and_then(Value::as_object).unwrap().keys();
        assert_eq!(BTreeSet::from_iter(listed.split(", ")), described.map(String::as_str).collect(), "{pointer}");
    }
}

#[test]
fn every_command_has_a_man_page_and_is_completed() {
    let folder = tempfile::tempdir().unwrap();
    sluis_with(&[], &format!("man {}", folder.path().display())).success();
    let (help, script) = (sluis_with(&[], "help").success(), sluis_with(&[], "completions bash").success());
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|command| *command != "help").collect();
    assert!(commands.len() > 15);
    for command in commands {
        assert!(
            folder.path().join(format!("sluis-{command}.1")).exists() && script.contains(&format!("sluis,{command})")),
            "{command}"
        );
    }
}
