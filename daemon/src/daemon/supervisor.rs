//! The daemon's state: the policy of the files, the overrides on top of it, and the engine below.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    awaited::Awaited,
    metrics::Endpoint,
    overrides::{Override, Overrides, Setting},
    reload::Rollback,
    status::{self, Rates},
};
use crate::{
    controllers::{Controllers, Peers},
    engine::{Engine, Running, Strictness},
    kernel::system::{now_ns, release_free_memory},
    policy::Policy,
    problem::Problem,
    report::{OverrideReport, Report},
    state_dir::{Lock, Saved, StateDir},
    units::print::printable,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Supervisor {
    state_dir: StateDir,
    pub engine: Engine,
    pub controllers: Controllers,
    pub(super) peers: watch::Sender<Peers>,
    pub(super) files: Files,
    pub(super) overrides: Overrides,
    /// For each override, why it has no effect.
    idle_reasons: Vec<Option<Problem>>,
    pub(super) rollback: Option<Rollback>,
    metrics: Endpoint,
    rates: Rates,
    awaited: Awaited,
    /// Of the last attempt to enforce, if it failed or left an interface at fault.
    unfinished_at: Option<Instant>,
    /// Since the last tick.
    has_changed: bool,
}

/// A policy as its files gave it.
#[derive(Clone, Default)]
pub struct Files {
    pub origin: Origin,
    pub policy: Arc<Policy>,
}

/// Saved, so that a daemon that `sluis limit` starts after a crash enforces the same files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub path: Option<PathBuf>,
}

impl Saved for Origin {
    const FILE_NAME: &str = "origin.json";
    const FORMAT: u32 = 1;
}

impl Supervisor {
    /// A start that fails leaves the kernel as it found it.
    pub fn start(state_dir: &StateDir, lock: &Lock, files: Files, metrics: Endpoint) -> Result<Self> {
        let mut overrides = state_dir.load::<Overrides>()?.unwrap_or_default();
        overrides.remove(Override::has_ended);
        let controllers = Controllers::new(state_dir, now_ns())?;
        let engine = Engine::open(state_dir, lock)?;
        let has_adopted = engine.holds_hooks();
        let mut supervisor = Self {
            state_dir: state_dir.clone(),
            engine,
            controllers,
            peers: watch::Sender::default(),
            files: Files::default(),
            overrides: overrides.clone(),
            idle_reasons: Vec::new(),
            rollback: None,
            metrics,
            rates: Rates::default(),
            awaited: Awaited::default(),
            unfinished_at: None,
            has_changed: false,
        };
        let started = supervisor.enforce(files, overrides, Strictness::Strict);
        // A change or an awaited interface may come at once, and must not wait for the verifier.
        let readied = started.and_then(|()| supervisor.engine.ready_spare(!supervisor.awaited.is_empty()));
        if let Err(error) = readied {
            if !has_adopted {
                Engine::remove_all(state_dir, lock)?;
            }
            return Err(error);
        }
        supervisor.rates.sample(supervisor.engine.running()?)?;
        Ok(supervisor)
    }

    /// The one way by which anything changes. On failure nothing has.
    pub(super) fn enforce(&mut self, files: Files, overrides: Overrides, strictness: Strictness) -> Result<()> {
        let (mut policy, idle_reasons) = overrides.apply_to(&files.policy);
        let plan = self.controllers.prepare(&mut policy, &self.engine, now_ns())?;
        self.has_changed = true;
        let listener = self.metrics.prepare(policy.metrics)?;
        self.engine.enforce(Arc::new(policy), strictness)?;
        self.metrics.switch_to(listener);
        self.peers.send_if_modified(|peers| std::mem::replace(peers, plan.peers.clone()) != plan.peers);
        self.controllers.commit(plan, now_ns());

        let running = self.engine.running()?;
        self.awaited.update(running);
        self.unfinished_at = (!running.faults.is_empty()).then(Instant::now);
        let saved = [
            (files.origin != self.files.origin).then(|| self.state_dir.save(&files.origin)),
            (overrides != self.overrides).then(|| self.state_dir.save(&overrides)),
        ];
        for error in saved.into_iter().flatten().filter_map(Result::err) {
            log::warn!("this change is in force, but will not survive a restart: {error:#}");
        }
        (self.files, self.overrides, self.idle_reasons) = (files, overrides, idle_reasons);
        Ok(())
    }

    pub fn running(&self) -> Result<&Running> {
        self.engine.running()
    }

    /// All of them or none.
    pub fn add_overrides(&mut self, added: &mut [Override]) -> Result<()> {
        for entry in added.iter_mut() {
            if let Setting::Set { rule, .. } = &mut entry.setting {
                *rule = self.lasting_name(rule);
            }
        }
        let mut overrides = self.overrides.clone();
        added.iter().try_for_each(|entry| overrides.insert(entry.clone()))?;
        let (policy, problems) = overrides.apply_to(&self.files.policy);
        for (entry, problem) in overrides.overrides.iter().zip(problems).filter(|(entry, _)| added.contains(entry)) {
            problem.map_or(Ok(()), Err)?;
            match &entry.setting {
                Setting::Limit(limit) => {
                    let rule = limit.rule()?;
                    ensure!(
                        !policy
                            .plans
                            .iter()
                            .flat_map(|plan| &plan.interfaces)
                            .any(|name| rule.covers_interface(name.as_str()) || name.matches(&limit.interface)),
                        "a rule comes before the subscribers, so this limit would lift their plans; put them in a group instead"
                    );
                    let mut earlier = policy.rules.iter().take_while(|other| other.name != rule.name);
                    if let Some(earlier) = earlier.find(|earlier| earlier.hides(&rule)) {
                        bail!("rule {:?} takes all that traffic first; change its rate with `sluis set`", earlier.name);
                    }
                }
                Setting::Block { .. } => ensure!(
                    !policy.interface_patterns().is_empty(),
                    "a block holds on the interfaces that have a rule, and none has"
                ),
                _ => {}
            }
        }
        self.enforce(self.files.clone(), overrides, Strictness::Strict)?;
        added.iter().for_each(|entry| log::info!("override: {entry}"));
        Ok(())
    }

    /// A subscriber's id in place of its address, which may be another's tomorrow.
    pub fn lasting_name(&self, name: &str) -> String {
        let policy = &self.files.policy;
        policy.subscriber_named(name).map_or(name, |number| &policy.subscribers.list[number as usize].id).to_owned()
    }

    /// Returns those that `goes` picked.
    pub fn remove_overrides(
        &mut self,
        goes: impl Fn(&Override) -> bool,
        strictness: Strictness,
    ) -> Result<Vec<Override>> {
        if !self.overrides.overrides.iter().any(&goes) {
            return Ok(Vec::new());
        }
        let mut overrides = self.overrides.clone();
        let removed = overrides.remove(goes);
        self.enforce(self.files.clone(), overrides, strictness)?;
        removed.iter().for_each(|entry| log::info!("override ended: {}", entry.setting));
        Ok(removed)
    }

    /// Mends whatever has changed in the kernel behind our back.
    pub fn reconcile(&mut self) -> Result<()> {
        let findings = self.engine.survey()?;
        findings.iter().for_each(|finding| log::warn!("{}", printable(finding)));
        if findings.is_empty() { Ok(()) } else { self.enforce_again() }
    }

    fn enforce_again(&mut self) -> Result<()> {
        self.unfinished_at = Some(Instant::now());
        self.enforce(self.files.clone(), self.overrides.clone(), Strictness::Lenient)
    }

    /// Puts into force what the controllers allow now.
    pub fn follow_controllers(&mut self) -> Result<()> {
        if self.controllers.have_moved(now_ns()) { self.enforce_again() } else { Ok(()) }
    }

    /// Several times a second.
    pub fn meet_deadlines(&mut self) -> Result<()> {
        if self.rollback.as_ref().is_some_and(|rollback| rollback.deadline <= Instant::now()) {
            self.roll_back()?;
        }
        self.remove_overrides(Override::has_ended, Strictness::Lenient)?;
        self.follow_controllers()
    }

    /// Once a second.
    pub fn tick(&mut self) -> Result<()> {
        self.rates.sample(self.engine.running()?)?;
        if self.unfinished_at.is_some_and(|attempt| attempt.elapsed() >= RETRY_INTERVAL) {
            self.enforce_again()?;
        } else if self.engine.has_lost_link()? {
            self.reconcile()?;
        }
        if std::mem::take(&mut self.has_changed) {
            self.engine.ready_spare(!self.awaited.is_empty())?;
            release_free_memory();
        }
        self.engine.follow_htb(|rule| self.rates.per_second(rule, |counters| counters.delayed.packets) > 0)?;
        self.controllers.sample(&self.engine, now_ns())
    }

    /// What a user who has just changed something should know.
    pub fn notices(&self) -> Vec<String> {
        let idle = self.overrides.overrides.iter().zip(&self.idle_reasons).filter_map(|(entry, reason)| {
            Some(format!("`{}` has no effect: {}", entry.setting, reason.as_ref()?.cause))
        });
        self.awaited.report().iter().map(ToString::to_string).chain(idle).collect()
    }

    pub fn status(&self) -> Result<Report> {
        let report_override = |(entry, reason): (&Override, &Option<Problem>)| OverrideReport {
            entry: entry.clone(),
            idle_reason: reason.as_ref().map(|problem| problem.cause.clone()),
        };
        Ok(Report {
            policy: self.files.origin.path.as_ref().map(|path| path.display().to_string()),
            overrides: self.overrides.overrides.iter().zip(&self.idle_reasons).map(report_override).collect(),
            controls: Some(self.controllers.report(now_ns())),
            awaited: self.awaited.report(),
            rollback_in_ms: self.rollback.as_ref().map(Rollback::time_left_ms),
            ..status::report(&self.engine, &self.rates)?
        })
    }
}
