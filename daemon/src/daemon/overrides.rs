//! Changes made by command, on top of the policy's files.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sluis_core::{size::Unit, tables::Direction};

use crate::{
    policy::{
        Policy, Rule, Treatment,
        limit::{Action, Limit},
        matching::Match,
        names, parse_interface,
    },
    problem::Problem,
    state_dir::Saved,
    units::parse,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides {
    pub limits: Vec<InterfaceLimit>,
}

impl Saved for Overrides {
    const FILE_NAME: &str = "overrides.json";
    const FORMAT: u32 = 1;
}

/// What `sluis limit` sets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterfaceLimit {
    pub interface: String,
    pub direction: Direction,
    pub cir: String,
    #[serde(default)]
    pub shape: bool,
}

impl InterfaceLimit {
    pub fn rule_name(&self) -> String {
        format!("limit-{}-{}", self.interface, names::of(names::DIRECTIONS, self.direction))
    }

    pub fn rule(&self) -> Result<Rule, Problem> {
        let cir = parse::rate(&self.cir)?;
        if self.shape && cir.unit == Unit::Packets {
            return Err(Problem::new(
                "a shaper counts bits, not packets",
                "give a rate such as 10mbit, or leave --shape out",
            ));
        }
        let exceed = if self.shape { Action::Shape } else { Action::Drop };
        Ok(Rule {
            name: self.rule_name(),
            interfaces: vec![parse_interface(&self.interface)?],
            direction: self.direction,
            matcher: Match::default(),
            treatment: Treatment::Limit(Limit { exceed, ..Limit::plain(cir) }),
            observe: false,
            enabled: true,
        })
    }
}

impl Overrides {
    /// Replaces the limit on the same interface and direction.
    pub fn set_limit(&mut self, limit: InterfaceLimit) {
        self.limits.retain(|other| other.rule_name() != limit.rule_name());
        self.limits.push(limit);
    }

    /// Limits go last, so that they open no way round a rule of the files.
    pub fn apply_to(&self, files: &Policy) -> Result<Policy, Problem> {
        let mut policy = files.clone();
        for limit in &self.limits {
            policy.push_rule(limit.rule()?)?;
        }
        Ok(policy)
    }
}
