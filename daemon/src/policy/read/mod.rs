//! From files to a [`Policy`], or to all that is wrong with them.

mod actions;
mod adaptive;
mod ban;
pub(super) mod breakers;
pub(super) mod cluster;
mod controls;
pub(super) mod description;
mod files;
pub(super) mod groups;
pub(super) mod interfaces;
mod keys;
pub(super) mod kinds;
mod limit;
pub(super) mod lists;
mod matching;
pub(super) mod metrics;
mod per;
pub(super) mod plans;
pub(super) mod rule;
pub(super) mod sections;
pub(super) mod subscribers;
mod value;

use std::{cell::RefCell, collections::HashMap, path::Path, sync::Arc};

use sluis_core::{maps::roots::MAX_RULES, packet::Direction};
use toml::{Spanned, de::DeTable};

use self::{
    controls::Declared,
    description::Keys,
    files::NamedFiles,
    lists::Lists,
    sections::{BREAKER, CLUSTER, GROUP, INTERFACE, LIST, METRICS, PLAN, RULE, SECTIONS, SUBSCRIBERS},
    value::{Context, Table},
};
pub use self::{
    files::{Environment, Sources},
    interfaces::parse_interface,
    lists::parse_prefix,
    matching::parse_number,
    sections::schema,
};
use super::{
    GroupId, Policy, Rule,
    diagnostics::{Diagnostics, Place, Source},
    entries::Group,
    hierarchy::duplex_groups,
    lint::{self, RulePlaces},
};
use crate::problem::Problem;

#[derive(Debug)]
pub struct Loaded {
    pub policy: Policy,
    pub warnings: Diagnostics,
    pub sources: Sources,
}

/// Reads a policy file, or a folder of them.
pub fn load(environment: &dyn Environment, path: &Path) -> Result<Loaded, Diagnostics> {
    let mut tokens = 0;
    let mut read = |file: &Path| {
        let source = files::read_text(environment, file, files::MAX_POLICY_BYTES)?;
        tokens += toml_parser::Source::new(&source.text).lex().count();
        let cause =
            || format!("with {} the policy has more than {} words and signs", file.display(), files::MAX_POLICY_TOKENS);
        (tokens <= files::MAX_POLICY_TOKENS)
            .then_some(Arc::new(source))
            .ok_or_else(|| Problem::new(cause(), "move long lists to files of their own"))
    };
    match files::policy_files(environment, path).and_then(|files| files.iter().map(|file| read(file)).collect()) {
        Ok(toml) => read_sources(environment, Sources { toml, named: Vec::new() }),
        Err(problem) => {
            let mut errors = Diagnostics::errors();
            errors.push(None, problem);
            Err(errors)
        }
    }
}

/// Reads a policy that is in no file.
pub fn parse(environment: &dyn Environment, text: &str) -> Result<Loaded, Diagnostics> {
    let source = Source { path: "policy.toml".to_owned(), text: text.to_owned() };
    read_sources(environment, Sources { toml: vec![Arc::new(source)], named: Vec::new() })
}

/// A named file that `sources` lacks is read from `environment`.
pub fn read_sources(environment: &dyn Environment, Sources { toml, named }: Sources) -> Result<Loaded, Diagnostics> {
    let (errors, named_files) = (RefCell::new(Diagnostics::errors()), NamedFiles { environment, known: named.into() });
    let contexts: Vec<_> = toml.iter().map(|source| Context::new(source.clone(), &errors, &named_files)).collect();
    let documents: Vec<_> = contexts.iter().map(parse_toml).collect();
    let roots: Vec<_> =
        contexts.iter().zip(&documents).map(|(context, entries)| Table { context, entries, span: 0..0 }).collect();
    let sections: Vec<_> = SECTIONS.iter().map(|section| section.name).collect();
    for root in &roots {
        root.reject_unknown_keys(&sections, |value| {
            (!value.toml.is_table() && !value.toml.is_array())
                .then(|| "put a line [[rule]] above a rule's keys".to_owned())
        });
    }
    let (policy, places) = read_policy(&roots);

    let mut errors = errors.replace(Diagnostics::errors());
    lint::find_errors(&policy, &places, &mut errors);
    if errors.count() > 0 {
        return Err(errors);
    }
    let mut warnings = lint::find_warnings(&policy, &places);
    if let Some(Source { path, .. }) = toml.iter().map(|source| &**source).find(|source| source.is_blank()) {
        warnings.push(None, Problem::new(format!("{path} is empty"), "if it is meant to be, put a comment in it"));
    }
    Ok(Loaded { warnings, policy, sources: Sources { toml, named: named_files.known.take() } })
}

/// With the places of its entries.
fn read_policy(roots: &[Table]) -> (Policy, Vec<RulePlaces>) {
    let (lists, mut names) = (read_lists(roots), HashMap::new());
    let (breakers, cluster) =
        (named_tables(roots, BREAKER.name), single_table(roots, CLUSTER.name, &cluster::CLUSTER_KEYS));
    let declared =
        Declared { has_cluster: cluster.is_some(), breakers: breakers.iter().map(|table| table.key).collect() };
    let (breakers, cluster) = (breakers::read_breakers(&breakers), cluster.as_ref().and_then(cluster::read_cluster));
    let (rules, mut places): (Vec<_>, Vec<_>) = read_named(
        roots,
        RULE.name,
        &mut names,
        |rule: &Rule| rule.key_of.as_ref().map(|_| &rule.name),
        |table| rule::read_rule(table, &lists, &declared),
    );
    let (groups, group_places) =
        read_named(roots, GROUP.name, &mut names, |_| None, |table| Some(vec![groups::read_group(table, &declared)?]));
    let plan_tables = named_tables(roots, PLAN.name);
    let plans = plan_tables.iter().map(plans::read_plan).collect();
    places.extend(plan_tables.iter().flat_map(|plan| {
        vec![RulePlaces { name: plan.context.place(plan.key_span.clone()), bc: None, parent: None }; 2]
    }));
    places.extend(group_places);

    let interfaces = named_tables(roots, INTERFACE.name).iter().filter_map(interfaces::read_interface).collect();
    let metrics = single_table(roots, METRICS.name, &metrics::METRICS_KEYS).as_ref().and_then(metrics::read_metrics);
    let mut policy = Policy { rules, plans, groups, interfaces, metrics, breakers, cluster, ..Policy::default() };
    if let Some(table) = single_table(roots, SUBSCRIBERS.name, &subscribers::SUBSCRIBERS_KEYS) {
        let interfaces = subscribers::INTERFACE.read(&table).unwrap_or_default();
        policy.plans.iter_mut().for_each(|plan| plan.interfaces = interfaces.clone());
        let file = subscribers::FILE.value(&table);
        let subscribers =
            file.and_then(|file| subscribers::read_subscribers(&file, folder_of(&file), &policy.plans, &policy.groups));
        policy.subscribers = Arc::new(subscribers.unwrap_or_default());
    }
    let first_group = policy.index_of_group(GroupId(0));
    for number in duplex_groups(&policy) {
        policy.groups.push(Group { direction: Direction::Ingress, ..policy.groups[number].clone() });
        places.push(places[first_group + number].clone());
    }
    (policy, places)
}

/// Where a relative path in `value` starts.
fn folder_of<'a>(value: &'a value::Value) -> &'a Path {
    Path::new(&value.context.source.path).parent().unwrap_or(Path::new(""))
}

/// What the parser could make of the file. Its syntax errors are reported, one a line.
fn parse_toml<'a>(context: &'a Context) -> DeTable<'a> {
    let text = &context.source.text;
    // Collecting every error of a huge file would take gigabytes.
    const MAX_RECOVERED_BYTES: usize = 1 << 20;
    let (document, errors) = match (text.len() > MAX_RECOVERED_BYTES).then(|| DeTable::parse(text)) {
        None => DeTable::parse_recoverable(text),
        Some(Ok(document)) => (document, Vec::new()),
        Some(Err(first)) => (Spanned::new(0..0, DeTable::new()), vec![first]),
    };
    // Past this many it is no policy at all, and the rest would only be noise.
    const MAX_SYNTAX_ERRORS: usize = 200;
    for error in errors.iter().take(MAX_SYNTAX_ERRORS) {
        let span = error.span().unwrap_or(0..0);
        let span = text.floor_char_boundary(span.start)..text.ceil_char_boundary(span.end);
        let start = text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[start..].lines().next().unwrap_or("");
        context.report(span, Problem::new(error.message(), syntax_fix(line)));
        context.skip_errors_in(start..start + line.len());
    }
    if errors.len() > MAX_SYNTAX_ERRORS { DeTable::new() } else { document.into_inner() }
}

fn syntax_fix(line: &str) -> &'static str {
    if line.contains('\r') {
        "TOML does not take a carriage return alone as a line end: save the file with Unix or Windows line ends"
    } else if line.trim_start().starts_with("```") {
        "this is a Markdown fence: remove the line"
    } else if line.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) {
        "use straight quotes (\"), not curly ones"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "this line holds a special space, such as a no-break one: type it again"
    } else if line.trim_start().starts_with('[') {
        "start each rule with [[rule]], and name any other table once"
    } else {
        "write each key once, as key = \"value\", with text in quotes"
    }
}

/// The tables `[section.NAME]` of all files. A name that comes twice is an error.
fn named_tables<'a>(roots: &[Table<'a>], section: &str) -> Vec<value::Value<'a>> {
    let example = format!("a table [{section}.NAME]");
    let sections: Vec<_> = roots.iter().filter_map(|root| root.get(section)?.open_table(&example)).collect();
    let mut seen: HashMap<&str, Place> = HashMap::new();
    let tables: Vec<_> = sections.iter().flat_map(Table::values).collect();
    for table in &tables {
        if let Some(first) = seen.insert(table.key, table.place()) {
            table.reject_key(format!("[{section}.{}] also stands at {first}", table.key), "keep one of the two");
        }
    }
    tables
}

/// The table `[section]`, which may stand in one file only.
fn single_table<'a, Model>(roots: &[Table<'a>], section: &str, keys: &Keys<Model>) -> Option<Table<'a>> {
    let mut values = roots.iter().filter_map(|root| root.get(section));
    let first = values.next()?;
    for other in values {
        other.reject_key(format!("[{section}] also stands at {}", first.place()), "keep one of the two");
    }
    keys.open(&first, &format!("a table [{section}]"))
}

fn read_lists(roots: &[Table]) -> Lists {
    let read = |list: value::Value| (list.key.to_owned(), Arc::new(lists::read_list(&list, folder_of(&list))));
    named_tables(roots, LIST.name).into_iter().map(read).collect()
}

/// The tables `[[section]]` of all files. `seen` holds the names that are taken.
fn read_named<T>(
    roots: &[Table],
    section: &str,
    seen: &mut HashMap<String, Place>,
    name_as_key: fn(&T) -> Option<&String>,
    read: impl Fn(&Table) -> Option<Vec<T>>,
) -> (Vec<T>, Vec<RulePlaces>) {
    let values: Vec<_> = roots.iter().filter_map(|root| root.get(section)).flat_map(|tables| tables.items()).collect();
    if let Some(first_too_many) = values.get(MAX_RULES) {
        let cause = format!("a policy holds at most {MAX_RULES} {section}s, and this one has {}", values.len());
        return first_too_many.fail(cause, "merge rules with `per`, or with lists of values").unwrap_or_default();
    }
    let mut count = 0;
    let read_one = |value: value::Value| {
        let table = value.open_table(&format!("[[{section}]] above each {section}'s keys"))?;
        let entries = read(&table);
        let name = table.get(rule::NAME.name)?;
        if let Some(first) = name.toml.as_str().and_then(|text| seen.insert(text.trim().to_owned(), name.place())) {
            return name
                .fail(format!("the table at {first} has this name too"), "give each rule and group a name of its own");
        }
        let [bc, parent] = [limit::BC.name, groups::PARENT.name].map(|key| table.get(key).map(|value| value.place()));
        let (entries, places) = (entries?, RulePlaces { name: name.place(), bc, parent });
        for key in entries.iter().filter_map(name_as_key) {
            if let Some(first) = seen.insert(key.clone(), name.place()) {
                return name.fail(
                    format!("one of its `keys` becomes the rule {key:?}, which stands at {first}"),
                    "rename that one",
                );
            }
        }
        count += entries.len();
        if count > MAX_RULES {
            return name.fail(
                format!("a policy holds at most {MAX_RULES} rules, and each of `keys` is one"),
                "give those keys a plan, as subscribers",
            );
        }
        Some(entries.into_iter().map(move |entry| (entry, places.clone())))
    };
    values.into_iter().filter_map(read_one).flatten().unzip()
}
