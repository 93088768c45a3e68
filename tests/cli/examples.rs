//! The example policies, and every policy in the docs.

use std::{fs, path::PathBuf};

use crate::{check, repository, sluis_with};

fn files_in(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

#[test]
fn every_example_is_valid_and_only_the_textbook_draws_a_warning() {
    let examples = files_in("policies", "toml");
    assert!(examples.len() >= 4);
    for path in examples {
        let report = sluis_with(&[], &format!("check --json {}", path.display())).json();
        assert!(report["rules"][0]["name"].is_string() || report["plans"][0]["name"].is_string());
        assert_eq!(
            report["warnings"].is_array(),
            path.ends_with("textbook.toml"),
            "{}: {}",
            path.display(),
            report["warnings"]
        );
    }
}

#[test]
fn the_textbook_example_has_a_tc_of_500_ms() {
    let rule = &check(&fs::read_to_string(repository().join("policies/textbook.toml")).unwrap()).json()["rules"][0];
    assert_eq!([&rule["cir_bps"], &rule["bc_bits"], &rule["tc_ns"]], [8000, 4000, 500_000_000]);
}

#[test]
fn every_policy_in_the_docs_is_valid() {
    let pages = [files_in(".", "md"), files_in("docs", "md")]
        .concat()
        .into_iter()
        .map(|path| fs::read_to_string(path).unwrap());
    let policies: Vec<String> = pages
        .flat_map(|page| {
            page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect::<Vec<_>>()
        })
        .collect();
    assert!(!policies.is_empty());
    for policy in policies {
        let files = [("policy.toml", policy.as_bytes()), ("subscribers.csv", b"id,plan,addresses")];
        assert_eq!(
            sluis_with(&files, "check policy.toml --json").json()["warnings"],
            serde_json::Value::Null,
            "{policy}"
        );
    }
}
