//! `sluis doctor`: what this machine can do, and what to do about what it cannot. It changes nothing.

mod interfaces;
mod kernel;

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use tokio::task::spawn_blocking;

use super::client::{self, Silence};
use crate::{
    api::status::{FaultKind, Report},
    store::state_dir::StateDir,
    units::print::printable,
};

#[derive(Serialize)]
pub struct Diagnosis {
    #[serde(rename = "usable")]
    pub is_usable: bool,
    kernel: Vec<Finding>,
    daemon: Vec<Finding>,
    interfaces: Vec<InterfaceFindings>,
}

#[derive(Serialize)]
struct InterfaceFindings {
    name: String,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    topic: &'static str,
    severity: Severity,
    state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    advice: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Ok,
    /// Something is not possible, or needs a setting.
    Note,
    /// sluis cannot run.
    Fail,
}

impl Finding {
    fn ok(topic: &'static str, state: impl Into<String>) -> Self {
        Self { topic, severity: Severity::Ok, state: state.into(), advice: None }
    }

    fn note(topic: &'static str, state: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { severity: Severity::Note, advice: Some(advice.into()), ..Self::ok(topic, state) }
    }

    fn fail(topic: &'static str, state: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { severity: Severity::Fail, ..Self::note(topic, state, advice) }
    }
}

pub async fn examine(state_dir: &StateDir) -> Result<Diagnosis> {
    let kernel = spawn_blocking(kernel::examine);
    let daemon: Vec<_> = match client::get::<Report>(state_dir, "/v1/status").await {
        Ok(report) => {
            let running =
                Finding::ok("state", format!("runs {}", report.policy.as_deref().unwrap_or("with no policy file")));
            let faults = report
                .faults
                .iter()
                .zip(&report.fault_kinds)
                .map(|(words, kind)| Finding::note("fault", words, advice(*kind)));
            let awaited = report
                .awaited
                .iter()
                .map(|awaited| Finding::note("awaited", awaited.to_string(), "it is limited once it appears"));
            [running].into_iter().chain(faults).chain(awaited).collect()
        }
        Err(error) => {
            let words = error.to_string();
            let (state, advice) = words.split_once("; ").unwrap_or((&words, "`sluis status` needs it"));
            let finding = if error.is::<Silence>() { Finding::fail } else { Finding::note };
            vec![finding("state", state, advice)]
        }
    };
    let kernel = kernel.await?;
    let is_usable = kernel.iter().chain(&daemon).all(|finding| finding.severity != Severity::Fail);
    Ok(Diagnosis { is_usable, kernel, daemon, interfaces: interfaces::examine()? })
}

fn advice(kind: FaultKind) -> &'static str {
    match kind {
        FaultKind::Interface => "the other interfaces are limited, and this one follows once the cause is gone",
        FaultKind::Bridge => "to limit what the bridge forwards, name its ports in the policy",
        FaultKind::Policy => "mend the files, and run `sluis apply`",
        FaultKind::Storage => "the limits hold, and what is unsaved is written as soon as it can be",
        FaultKind::Cluster => "until Redis answers, this node keeps to its fallback share",
        FaultKind::Metrics | FaultKind::Daemon => "the limits hold, and the daemon keeps trying",
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let interfaces = self.interfaces.iter().map(|one| (format!("interface {}", one.name), &one.findings));
        for (title, findings) in
            [("kernel".to_owned(), &self.kernel), ("daemon".to_owned(), &self.daemon)].into_iter().chain(interfaces)
        {
            writeln!(out, "{}", printable(&title))?;
            for Finding { topic, severity, state, advice } in findings {
                let severity = match severity {
                    Severity::Ok => "ok",
                    Severity::Note => "note",
                    Severity::Fail => "FAIL",
                };
                writeln!(out, "  {severity:<5}{topic:<12}{}", printable(state))?;
                advice.iter().try_for_each(|advice| writeln!(out, "{:19}-> {}", "", printable(advice)))?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
