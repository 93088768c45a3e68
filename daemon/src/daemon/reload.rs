//! `sluis apply`, `sluis confirm` and SIGHUP.

use std::{
    fmt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{
    overrides::Setting,
    supervisor::{Files, Origin, Supervisor},
};
use crate::{
    engine::Strictness,
    policy::{self, Loaded, Policy, difference},
    problem::Problem,
    units::{parse, print},
};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApplyRequest {
    /// Without it, the files that were read last.
    pub path: Option<PathBuf>,
    pub dry_run: bool,
    /// Go ahead even if most subscribers would be dropped, or a file is empty.
    pub force: bool,
    /// How long it may stay unconfirmed, such as `60s`.
    pub confirm: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Applied {
    /// False for a dry run, and if nothing differs.
    pub applied: bool,
    pub changes: Vec<difference::Change>,
    pub warnings: Vec<String>,
    pub rollback_in_ms: Option<u64>,
}

/// The last policy that needs no confirmation, and when it comes back.
pub struct Rollback {
    files: Files,
    pub deadline: Instant,
}

impl Rollback {
    pub fn time_left_ms(&self) -> u64 {
        self.deadline.saturating_duration_since(Instant::now()).as_millis() as u64
    }
}

impl Supervisor {
    pub fn apply(&mut self, request: ApplyRequest) -> Result<Applied> {
        let confirm_within = request.confirm.as_deref().map(parse::duration).transpose()?;
        let path = request.path.or(self.files.origin.path.clone());
        let path = path.context("this daemon has no policy file yet; give it one with `sluis apply POLICY`")?;
        // Reading a pipe would wait for ever.
        if !path.is_absolute() || path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            let cause = format!("the daemon cannot read {}", path.display());
            return Err(Problem::new(cause, "give the whole path of a file or a folder").into());
        }
        let Loaded { policy, warnings, blank_file } = policy::load(&path)?;
        let changes = difference::between(&self.files.policy, &policy, &self.running()?.interfaces);
        let mut warnings = warnings.lines();
        let removes = changes.iter().any(|change| change.kind == difference::ChangeKind::Removed);
        let emptied = blank_file.filter(|_| removes).map(|path| {
            Problem::new(
                format!("{path} is empty, and this would remove limits"),
                "check that it is whole; if it is, use `sluis apply --force`",
            )
        });
        if let Some(problem) = emptied.or(mass_removal(&self.files.policy, &policy)).filter(|_| !request.force) {
            if !request.dry_run {
                return Err(problem.into());
            }
            warnings.push(problem.to_string());
        }
        let is_changed = |name: &str| {
            changes.iter().any(|change| change.subject.split_once(' ').is_some_and(|(_, subject)| subject == name))
        };
        warnings.extend(self.overrides.overrides.iter().filter_map(|entry| match &entry.setting {
            Setting::Set { rule, .. } if is_changed(rule) => {
                Some(format!("`{}` still decides the rate, until `sluis unset {rule}`", entry.setting))
            }
            _ => None,
        }));
        let applied = !request.dry_run && !changes.is_empty();
        if !request.dry_run {
            let (earlier, origin) = (self.files.clone(), Origin { path: Some(path) });
            if applied || origin != earlier.origin {
                self.enforce(Files { origin, policy: Arc::new(policy) }, self.overrides.clone(), Strictness::Strict)?;
            }
            // A change without `confirm` confirms those before it.
            let target = self.rollback.take().map(|rollback| rollback.files).or(applied.then_some(earlier));
            self.rollback =
                target.zip(confirm_within).map(|(files, time)| Rollback { files, deadline: Instant::now() + time });
            match changes.len() {
                0 => log::info!("the policy is unchanged"),
                count => log::info!("a new policy is in force, with {}", print::counted(count, "change")),
            }
            warnings.extend(self.notices());
        }
        Ok(Applied { applied, changes, warnings, rollback_in_ms: self.rollback.as_ref().map(Rollback::time_left_ms) })
    }

    pub fn confirm(&mut self) -> Result<()> {
        self.rollback.take().context("no change waits for confirmation; if one did, it has been rolled back")?;
        log::info!("the policy is confirmed");
        Ok(())
    }

    /// Does nothing unless a change waits for confirmation.
    pub fn roll_back(&mut self) -> Result<()> {
        let Some(rollback) = &mut self.rollback else { return Ok(()) };
        // For the next attempt, if this one fails.
        rollback.deadline = Instant::now() + Duration::from_secs(1);
        let files = rollback.files.clone();
        self.enforce(files, self.overrides.clone(), Strictness::Lenient).context("cannot roll the policy back")?;
        self.rollback = None;
        log::warn!("the new policy was not confirmed, and has been rolled back");
        Ok(())
    }
}

/// A truncated export looks like a valid file.
fn mass_removal(old: &Policy, new: &Policy) -> Option<Problem> {
    let (missing, all) = (old.subscribers.missing_from(&new.subscribers), old.subscribers.list.len());
    (2 * missing > all).then(|| {
        Problem::new(
            format!("this would drop {missing} of the {all} subscribers"),
            "check that their file is whole; if it is, use `sluis apply --force`",
        )
    })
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
