//! `sluis check` on groups.

use serde_json::json;
use sluis_lab::daemon::rule;

use crate::check;

fn group(name: &str, mbit: u32, parent: &str) -> String {
    let parent = if parent.is_empty() { String::new() } else { format!("parent = {parent:?}\n") };
    format!("[[group]]\nname = {name:?}\ncir = \"{mbit}mbit\"\n{parent}")
}

fn child(keys: &str) -> String {
    rule("child", "eth0", "egress", &format!(r#"parent = "a"; {keys}"#))
}

#[test]
fn a_ceiling_defaults_to_that_of_the_parent_and_never_passes_it() {
    let groups = group("root", 100, "") + &group("a", 20, "root") + "ceil = \"60mbit\"\n";
    for (keys, ceil_bps) in [("", 60_000_000), (r#"ceil = "30mbit""#, 30_000_000), (r#"ceil = "1gbit""#, 60_000_000)] {
        let report = check(&(groups.clone() + &child(&format!(r#"cir = "5mbit"; {keys}"#)))).json();
        assert_eq!([&report["rules"][0]["cir_bps"], &report["rules"][0]["ceil_bps"]], [5_000_000, ceil_bps]);
        assert_eq!(
            report["groups"][0],
            json!({ "name": "root", "cir_bps": 100_000_000, "bc_bits": 25_000_000, "subscribers": 0 })
        );
    }
}

#[test]
fn a_tree_that_cannot_keep_its_promises_is_refused() {
    let (a, chain) = (
        group("a", 10, ""),
        ["a", "b", "c", "d", "e"].windows(2).map(|pair| group(pair[1], 1, pair[0])).collect::<String>(),
    );
    for (policy, words) in [
        (group("a", 1, "b") + &group("b", 1, "a"), "cycle: a > b > a"),
        (group("a", 1, "a"), "cycle: a > a"),
        (a.clone() + &chain, "at most 4 levels"),
        (
            a.clone() + &group("b", 6, "a") + &child(r#"cir = "5mbit""#),
            "guaranteed 11 Mbit/s in all, but its `cir` is 10 Mbit/s",
        ),
        (group("ab", 1, "") + &child(r#"cir = "1mbit""#), r#"there is no group "a""#),
        (a.clone() + &child(r#"cir = "5mbit"; ceil = "4mbit""#), "`ceil` is below the guarantee"),
        (a.clone() + &child(r#"cir = "5mbit"; priority = 8"#), "from 0 to 7"),
        (a.clone() + &child(r#"cir = "5pps""#), "a group counts bits"),
        (a.clone() + &child(r#"cir = "1mbit"; per = "src""#), "`total` is missing"),
        (a.clone() + "ceil = \"20mbit\"", "needs a group to borrow from"),
        (a.clone() + &group("child", 1, "") + &child(r#"cir = "1mbit""#), "has this name too"),
    ] {
        check(&policy).failure(2, words);
    }
}
