//! An [`Explanation`] for people.

use std::fmt;

use crate::{
    api::explain::{Explanation, Outcome, Skipped},
    units::print::printable,
};

impl fmt::Display for Explanation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "packet {}\n", printable(&self.packet))?;
        for Skipped { rule, reason } in &self.skipped {
            writeln!(out, "{}", printable(&format!("not rule {rule}: {reason}")))?;
        }
        if !self.skipped.is_empty() {
            writeln!(out)?;
        }
        self.subscriber.iter().try_for_each(|subscriber| writeln!(out, "of {subscriber}"))?;
        match (&self.rule, self.outcome) {
            (Some(rule), Outcome::Banned) => write!(out, "dropped, since its key is banned by {rule}"),
            (Some(rule), Outcome::Rejected) => write!(out, "reset, since the breaker is open in {rule}"),
            (Some(rule), _) => write!(out, "taken by {rule}"),
            (None, Outcome::Blocked) => out.write_str("dropped ahead of every rule, by `sluis block`"),
            (None, Outcome::Allowed) => out.write_str("passed ahead of every rule, by `sluis allow`"),
            (None, _) => out.write_str("no rule takes it, so it passes"),
        }
    }
}
