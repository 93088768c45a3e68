//! One subscriber's status, and the counters of all of them.

use std::fmt::{self, Display, Formatter};

use super::text::{counted, line};
use crate::{
    api::{
        counters::Balance,
        subscribers::{Identity, Statement, StatementRow, SubscriberReport},
    },
    policy::{Policy, subscribers::Subscriber},
    units::print::{self, printable},
};

impl Identity {
    pub fn of(policy: &Policy, subscriber: &Subscriber) -> Self {
        Self {
            id: subscriber.id.to_string(),
            plan: Some(policy.plan_name(subscriber).to_owned()),
            group: subscriber.group.map(|group| policy.group(group).name.clone()),
            addresses: subscriber.addresses.to_vec(),
        }
    }

    /// As lines, without its id.
    fn description(&self) -> Vec<String> {
        let addresses: Vec<_> = self.addresses.iter().map(ToString::to_string).collect();
        let lines = [
            ("plan", Some(self.plan.clone().unwrap_or("none: no longer in the policy".to_owned()))),
            ("group", self.group.clone()),
            ("has", (!addresses.is_empty()).then(|| addresses.join(", "))),
        ];
        lines.into_iter().filter_map(|(label, text)| Some(format!("{label:<9}{}", text?))).collect()
    }
}

impl Display for Identity {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "subscriber {}", printable(&self.id))?;
        self.description().iter().try_for_each(|text| writeln!(out, "  {}", printable(text)))
    }
}

impl Display for SubscriberReport {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{}", self.identity)?;
        if self.is_overridden {
            line(out, "override", format!("`sluis set` decides its rate, until `sluis unset {}`", self.identity.id))?;
        }
        for (way, of_direction) in [("down", &self.down), ("up", &self.up)] {
            writeln!(out, "{way}")?;
            of_direction.limit.iter().try_for_each(|limit| line(out, limit.verb(), limit.parameters()))?;
            let [offered, passed] =
                [of_direction.offered_bps, of_direction.passed_bps].map(|bps| print::rounded(bps as f64, "bit/s"));
            line(out, "rate", format!("offered {offered}, passed {passed}"))?;
            of_direction.level.iter().try_for_each(|level| line(out, "bucket", level.to_string()))?;
            line(out, "passed", counted(of_direction.usage.passed))?;
            line(out, "dropped", counted(of_direction.usage.dropped))?;
        }
        Ok(())
    }
}

/// As CSV.
impl Display for Statement {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let mut csv = csv::Writer::from_writer(Vec::new());
        let tallies = ["down", "down_dropped", "up", "up_dropped"];
        let headings = tallies.into_iter().flat_map(|tally| ["packets", "bytes"].map(|unit| format!("{tally}_{unit}")));
        csv.write_record(["id", "plan"].map(str::to_owned).into_iter().chain(headings).chain(["since".to_owned()]))
            .map_err(|_| fmt::Error)?;
        for StatementRow { id, plan, balance: Balance { down, up }, since } in &self.subscribers {
            let counts = [down.passed, down.dropped, up.passed, up.dropped].map(|tally| [tally.packets, tally.bytes]);
            csv.serialize((id, plan, counts, since)).map_err(|_| fmt::Error)?;
        }
        out.write_str(&String::from_utf8_lossy(&csv.into_inner().map_err(|_| fmt::Error)?))
    }
}
