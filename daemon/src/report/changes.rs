//! What `apply` and the overrides have changed, or why they were refused, for people.

use std::fmt;

use serde::Serialize;

use crate::{
    api::{
        BadInput,
        apply::{Applied, Change},
        overrides::{InterfaceLimit, Override, OverridesChanged, Setting},
    },
    policy::{diagnostics::Diagnostics, names},
    problem::Problem,
    units::print::{self, printable},
};

/// More blocks and allows than this are told as a count.
const MAX_LISTED_ADDRESSES: usize = 20;

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.kind.serialize(&mut *out)?;
        writeln!(out, " {}", printable(&self.subject))?;
        let lines = self.before.iter().map(|line| ('-', line)).chain(self.after.iter().map(|line| ('+', line)));
        lines.into_iter().try_for_each(|(sign, line)| writeln!(out, "  {sign} {}", printable(line)))
    }
}

impl fmt::Display for Applied {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.changes.iter().try_for_each(|change| write!(out, "{change}"))?;
        match (self.changes.len(), self.applied) {
            (0, _) => writeln!(out, "the policy is unchanged")?,
            (count, true) => writeln!(out, "{} applied", print::counted(count, "change"))?,
            (count, false) => writeln!(out, "{}; dry run, so nothing was applied", print::counted(count, "change"))?,
        }
        self.rollback_in_ms.map_or(Ok(()), |ms| {
            write!(out, "rolling back in {} unless `sluis confirm` follows", print::span(ms.div_ceil(1000)))
        })
    }
}

/// As the command that makes it.
impl fmt::Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let words = match self {
            Self::Limit(InterfaceLimit { interface, direction, cir, shape }) => {
                let (direction, shape) =
                    (names::of(names::DIRECTIONS, (*direction).into()), if *shape { " --shape" } else { "" });
                format!("limit {interface} --{direction} {cir}{shape}")
            }
            Self::Set { rule, cir, direction: None } => format!("set {rule} --cir {cir}"),
            Self::Set { rule, cir, direction: Some(way) } => format!("set {rule} --cir {cir} --direction {way}"),
            Self::Enable { rule } => format!("enable {rule}"),
            Self::Disable { rule } => format!("disable {rule}"),
            Self::Block { address } => format!("block {address}"),
            Self::Allow { address } => format!("allow {address}"),
        };
        out.write_str(&print::printable(&words))
    }
}

impl fmt::Display for Override {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.setting)?;
        self.time_left()
            .map_or(Ok(()), |left| write!(out, ", ends in {}", print::span(left.as_secs_f64().round() as u64)))
    }
}

/// Splits the overrides that get a line each from a summary of the others, if there are any.
pub fn summarised<T>(all: &[T], setting: impl Fn(&T) -> &Setting) -> (Vec<&T>, Option<String>) {
    let blocks = all.iter().filter(|one| matches!(setting(one), Setting::Block { .. })).count();
    let allows = all.iter().filter(|one| matches!(setting(one), Setting::Allow { .. })).count();
    if blocks + allows <= MAX_LISTED_ADDRESSES {
        return (all.iter().collect(), None);
    }
    let listed = all.iter().filter(|one| !matches!(setting(one), Setting::Block { .. } | Setting::Allow { .. }));
    let counts = [(blocks, "block"), (allows, "allow")].into_iter().filter(|(count, _)| *count > 0);
    let summary: Vec<_> = counts.map(|(count, noun)| print::counted(count, noun)).collect();
    (listed.collect(), Some(summary.join(" and ")))
}

impl fmt::Display for OverridesChanged {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.rules.iter().try_for_each(|rule| writeln!(out, "{rule}"))?;
        let (added, more_added) = summarised(&self.added, |entry| &entry.setting);
        for entry in added {
            let waits = matches!(&entry.setting, Setting::Limit(limit) if self.awaited.contains(&limit.interface));
            writeln!(out, "{}: {entry}", if waits { "waiting for the interface" } else { "in force" })?;
        }
        more_added.iter().try_for_each(|summary| writeln!(out, "in force: {summary}"))?;
        let (removed, more_removed) = summarised(&self.removed, |entry| &entry.setting);
        removed.iter().try_for_each(|entry| writeln!(out, "removed: {}", entry.setting))?;
        more_removed.iter().try_for_each(|summary| writeln!(out, "removed: {summary}"))?;
        if self.added.is_empty() && self.removed.is_empty() { out.write_str("there were no overrides") } else { Ok(()) }
    }
}

impl BadInput {
    /// `None` for a failure at run time.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        let rendered = match (error.downcast_ref::<Diagnostics>(), error.downcast_ref::<Self>()) {
            (Some(errors), _) => Some(errors.render()),
            (_, Some(refusal)) => refusal.rendered.clone(),
            _ if error.is::<Problem>() => None,
            _ => return None,
        };
        Some(Self { error: format!("{error:#}"), rendered })
    }
}
