//! The daemon's state: the policy of the files, the overrides on top of it, and the engine below.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::{
    overrides::{InterfaceLimit, Overrides},
    status::{self, Rates},
};
use crate::{
    engine::{Engine, require_interface},
    policy::Policy,
    report::Report,
    state_dir::{Lock, StateDir},
};

pub struct Supervisor {
    state_dir: StateDir,
    engine: Engine,
    files: Policy,
    overrides: Overrides,
    rates: Rates,
}

impl Supervisor {
    /// A start that fails leaves the kernel as it found it.
    pub fn start(state_dir: &StateDir, lock: &Lock, files: Policy) -> Result<Self> {
        let overrides = state_dir.load::<Overrides>()?.unwrap_or_default();
        let engine = Engine::open(state_dir, lock)?;
        let has_adopted = engine.holds_hooks();
        let mut supervisor =
            Self { state_dir: state_dir.clone(), engine, files, overrides: overrides.clone(), rates: Rates::default() };
        if let Err(error) = supervisor.enforce(overrides) {
            if !has_adopted {
                Engine::remove_all(state_dir, lock)?;
            }
            return Err(error);
        }
        Ok(supervisor)
    }

    fn enforce(&mut self, overrides: Overrides) -> Result<()> {
        let policy = overrides.apply_to(&self.files)?;
        let interfaces = self.engine.interfaces()?;
        let patterns = policy.rules.iter().filter(|rule| rule.enabled).flat_map(|rule| &rule.interfaces);
        patterns
            .filter(|pattern| !pattern.is_glob())
            .try_for_each(|name| require_interface(name.as_str(), &interfaces))?;
        self.engine.enforce(Arc::new(policy), interfaces)?;
        self.overrides = overrides;
        Ok(())
    }

    pub fn limit(&mut self, limits: Vec<InterfaceLimit>) -> Result<()> {
        let mut overrides = self.overrides.clone();
        for limit in limits {
            let rule = limit.rule()?;
            if let Some(earlier) = self.files.rules.iter().find(|earlier| earlier.hides(&rule)) {
                bail!("rule {:?} already takes all that traffic, so this limit would see none of it", earlier.name);
            }
            overrides.set_limit(limit);
        }
        self.enforce(overrides)?;
        self.state_dir.save(&self.overrides)
    }

    /// Once a second.
    pub fn tick(&mut self) -> Result<()> {
        self.rates.sample(self.engine.running()?)?;
        self.engine.charge_htb_lateness(|name| self.rates.per_second(name, |counters| counters.delayed.packets) > 0)
    }

    pub fn status(&self) -> Result<Report> {
        status::report(&self.engine, &self.rates)
    }
}
