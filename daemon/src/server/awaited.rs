//! The interfaces that the policy names and that are not there, and since when.

use std::{collections::BTreeMap, time::Instant};

use crate::{
    api::status::AwaitedReport,
    dataplane::Snapshot,
    interface::{Framing, Interface},
    policy::NamePattern,
    problem::closest,
    units::print::printable,
};

/// By name or glob: since when, and a hint.
#[derive(Clone, Default)]
pub struct Awaited(BTreeMap<String, (Instant, Option<String>)>);

impl Awaited {
    pub fn update(&mut self, running: &Snapshot) {
        let usable = || running.interfaces.iter().filter(|interface| interface.framing != Framing::Unsupported);
        let mut missing = running.policy.interface_patterns();
        missing.retain(|pattern| !usable().any(|interface| pattern.names(interface)));
        let entry = |pattern: &NamePattern| {
            let (name, hint) = (pattern.as_str().to_owned(), hint(pattern, &running.interfaces));
            let since = self.0.get(&name).map(|(since, _)| *since).unwrap_or_else(|| {
                let hint = hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default();
                log::warn!("{}", printable(&format!("waiting for interface {name}{hint}")));
                Instant::now()
            });
            (name, (since, hint))
        };
        self.0 = missing.into_iter().map(entry).collect();
    }

    pub fn report(&self) -> Vec<AwaitedReport> {
        let report = |(interface, (since, hint)): (&String, &(Instant, Option<String>))| AwaitedReport {
            interface: interface.clone(),
            for_ms: since.elapsed().as_millis() as u64,
            hint: hint.clone(),
        };
        self.0.iter().map(report).collect()
    }
}

fn hint(pattern: &NamePattern, interfaces: &[Interface]) -> Option<String> {
    match closest(pattern.as_str(), interfaces.iter().map(|interface| interface.name.as_str()))? {
        name if name == pattern.as_str() => {
            Some("the one of that name carries neither Ethernet nor plain IP".to_owned())
        }
        similar => Some(format!("did you mean {similar:?}?")),
    }
}
