//! Gives a rule, a group or a subscriber another rate.

use sluis_core::{meter::Unit, packet::Direction};

use super::{
    MAX_ENTRIES, PlanId, Policy, Rule, Treatment,
    entries::Entry,
    hierarchy::overbookings,
    limit::{Limit, Marker},
    subscribers::OWN_PLAN_PREFIX,
};
use crate::{
    problem::Problem,
    units::{Rate, print},
};

impl Policy {
    /// The subscriber that `name` stands for, unless a rule or a group has that name.
    pub fn subscriber_named(&self, name: &str) -> Option<u32> {
        let is_taken = self.entries().any(|entry| !matches!(entry, Entry::Plan(..)) && entry.name() == name);
        if is_taken { None } else { self.subscribers.find(name) }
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
        let mut changed = self.clone();
        if self.groups.iter().any(|group| group.name == name) {
            for group in changed.groups.iter_mut().filter(|group| group.name == name) {
                group.limit.set_cir(cir, group.share.ceil)?;
            }
        } else {
            changed.rules[self.position_of(name)?].set_cir(cir)?;
        }
        if let Some((_, problem)) = overbookings(&changed).into_iter().next() {
            return Err(problem);
        }
        *self = changed;
        Ok(())
    }

    fn set_subscriber_cir(&mut self, number: u32, only: Option<Direction>, cir: Rate) -> Result<(), Problem> {
        let subscriber = &self.subscribers.list[number as usize];
        let mut plan = self.plan(self.plan_of(number)).clone();
        plan.name = format!("{OWN_PLAN_PREFIX}{}", subscriber.id);
        for (direction, limit) in [(Direction::Ingress, &mut plan.up), (Direction::Egress, &mut plan.down)] {
            if only.is_none_or(|only| only == direction) {
                limit.get_or_insert(Limit::plain(cir)).set_cir(cir, None)?;
            }
        }
        if cir.unit != Unit::Bits && subscriber.group.is_some() {
            return Err(Problem::new("a group counts bits, not packets", "give a rate such as 10mbit"));
        }
        if let Some(&PlanId(own)) = self.own_plans.get(&number) {
            self.plans[own as usize] = plan;
        } else if self.entry_count() + 2 <= MAX_ENTRIES {
            self.own_plans.insert(number, PlanId(self.plans.len() as u32));
            self.plans.push(plan);
        } else {
            return Err(Problem::new("too many subscribers have a rate of their own", "give them a plan"));
        }
        Ok(())
    }
}

impl Rule {
    fn set_cir(&mut self, cir: Rate) -> Result<(), Problem> {
        let Treatment::Limit(limit) = &mut self.treatment else {
            let cause = format!("rule {:?} has an action and no rate", self.name);
            return Err(Problem::new(cause, "change it in the policy"));
        };
        limit.set_cir(cir, self.share.ceil)?;
        if let Some(above) = self.controls.ban.as_mut().and_then(|ban| ban.above.as_mut()) {
            above.tokens_per_s = above.tokens_per_s.max(cir.tokens_per_s);
        }
        Ok(())
    }
}

impl Limit {
    fn set_cir(&mut self, cir: Rate, ceil: Option<Rate>) -> Result<(), Problem> {
        let refuse = |cause: &str| Err(Problem::new(cause, format!("its CIR is {}", print::rate(self.cir))));
        if cir.unit != self.cir.unit {
            return refuse("a rule cannot change between bits and packets");
        }
        if matches!(self.marker, Marker::Rfc2698 { pir } if pir.tokens_per_s < cir.tokens_per_s) {
            return refuse("this rate is above the rule's `pir`");
        }
        if let Some(ceil) = ceil.filter(|ceil| ceil.tokens_per_s < cir.tokens_per_s) {
            return Err(Problem::new("this rate is above its `ceil`", format!("give at most {}", print::rate(ceil))));
        }
        self.cir = cir;
        Ok(())
    }
}
