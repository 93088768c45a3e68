//! Gives a rule, a group or a subscriber another rate.

use sluis_core::tables::Direction;

use super::{
    MAX_ENTRIES, Policy, Rule, Treatment,
    hierarchy::overbookings,
    limit::{Limit, Marker},
    subscribers::{OWN_PLAN_PREFIX, plan_entry},
};
use crate::{
    problem::Problem,
    units::{Rate, print},
};

impl Policy {
    /// The subscriber that `name` stands for, unless a rule or a group has that name.
    pub fn subscriber_named(&self, name: &str) -> Option<u32> {
        self.subscribers.find(name).filter(|_| self.rules.iter().chain(&self.groups).all(|entry| entry.name != name))
    }

    /// A burst that was given as a time, or not at all, follows the new rate. `only` picks one
    /// direction of a subscriber. On failure nothing has changed.
    pub fn set_cir(&mut self, name: &str, only: Option<Direction>, cir: Rate) -> Result<(), Problem> {
        if let Some(subscriber) = self.subscriber_named(name) {
            return self.set_subscriber_cir(subscriber, only, cir);
        }
        if only.is_some() {
            return Err(Problem::new(format!("{name:?} is no subscriber"), "leave --direction out"));
        }
        let (mut rules, mut groups) = (self.rules.clone(), self.groups.clone());
        if groups.iter().any(|group| group.name == name) {
            groups.iter_mut().filter(|group| group.name == name).try_for_each(|group| group.set_cir(cir))?;
        } else {
            rules[self.position_of(name)?].set_cir(cir)?;
        }
        let changed = Self { rules, groups, ..self.clone() };
        overbookings(&changed).into_iter().next().map_or(Ok(()), |(_, problem)| Err(problem))?;
        *self = changed;
        Ok(())
    }

    fn set_subscriber_cir(&mut self, subscriber: u32, only: Option<Direction>, cir: Rate) -> Result<(), Problem> {
        let first = plan_entry(self.plan_of(subscriber), Direction::Ingress);
        let mut sides = self.plans[first..first + 2].to_vec();
        for side in &mut sides {
            side.name = format!("{OWN_PLAN_PREFIX}{}", self.subscribers.list[subscriber as usize].id);
            match (only.is_none_or(|only| only == side.direction), &side.treatment) {
                (false, _) => {}
                (true, Treatment::Allow) => side.treatment = Treatment::Limit(Limit::plain(cir)),
                (true, _) => side.set_cir(cir)?,
            }
        }
        if cir.unit != sluis_core::size::Unit::Bits && self.subscribers.list[subscriber as usize].group.is_some() {
            return Err(Problem::new("a group counts bits, not packets", "give a rate such as 10mbit"));
        }
        if self.own_plans.contains_key(&subscriber) {
            self.plans.splice(first..first + 2, sides);
        } else if self.entries().count() + 2 <= MAX_ENTRIES {
            self.own_plans.insert(subscriber, self.plans.len() as u32 / 2);
            self.plans.extend(sides);
        } else {
            return Err(Problem::new("too many subscribers have a rate of their own", "give them a plan"));
        }
        Ok(())
    }
}

impl Rule {
    fn set_cir(&mut self, cir: Rate) -> Result<(), Problem> {
        let Treatment::Limit(limit) = &mut self.treatment else {
            return Err(Problem::new(
                format!("rule {:?} has an action and no rate", self.name),
                "change it in the policy",
            ));
        };
        let refuse = |cause: &str| Err(Problem::new(cause, format!("its CIR is {}", print::rate(limit.cir))));
        if cir.unit != limit.cir.unit {
            return refuse("a rule cannot change between bits and packets");
        }
        if matches!(limit.marker, Marker::Rfc2698 { pir } if pir.tokens_per_s < cir.tokens_per_s) {
            return refuse("this rate is above the rule's `pir`");
        }
        if let Some(ceil) = self.share.ceil.filter(|ceil| ceil.tokens_per_s < cir.tokens_per_s) {
            return Err(Problem::new("this rate is above its `ceil`", format!("give at most {}", print::rate(ceil))));
        }
        limit.cir = cir;
        if let Some(above) = self.controls.ban.as_mut().and_then(|ban| ban.above.as_mut()) {
            above.tokens_per_s = above.tokens_per_s.max(cir.tokens_per_s);
        }
        Ok(())
    }
}
