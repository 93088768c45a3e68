//! `sluis apply`, `sluis confirm` and SIGHUP.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{files::Files, supervisor::Supervisor};
use crate::{
    api::{
        apply::{Applied, ApplyRequest},
        overrides::Setting,
        status::FaultKind,
    },
    dataplane::Strictness,
    faults::Faults,
    policy::{difference, overrides::unix_ms},
    problem::Problem,
    store::{
        Store,
        formats::{Origin, PolicyCopy, Unconfirmed},
        user_files::{is_special, load_policy},
    },
    units::{parse, print},
};

/// The last policy that needs no confirmation, and when it comes back.
pub struct Rollback {
    files: Files,
    pub deadline: Instant,
    /// Of the policy that waits for confirmation.
    unconfirmed: PolicyCopy,
}

impl Rollback {
    /// It is saved, for a daemon that takes over meanwhile.
    pub fn new(store: &Store, files: Files, deadline: Instant, unconfirmed: PolicyCopy) -> Self {
        let rollback = Self { files, deadline, unconfirmed };
        store.save(&Unconfirmed {
            rollback_unix_ms: unix_ms() + time_left_ms(deadline),
            copy: rollback.unconfirmed.clone(),
        });
        rollback
    }
}

pub fn time_left_ms(deadline: Instant) -> u64 {
    deadline.saturating_duration_since(Instant::now()).as_millis() as u64
}

impl Supervisor {
    pub fn apply(&mut self, request: ApplyRequest) -> Result<Applied> {
        let confirm_within = request.confirm.as_deref().map(parse::duration).transpose()?;
        let path = request.path.or(self.files.origin.path.clone());
        let path = path.context("this daemon has no policy file yet; give it one with `sluis apply POLICY`")?;
        // Reading a pipe would wait for ever.
        if !path.is_absolute() || is_special(&path) {
            let cause = format!("the daemon cannot read {}", path.display());
            return Err(Problem::new(cause, "give the whole path of a file or a folder").into());
        }
        let mut loaded = load_policy(&path)?;
        // Their tree and their accounts then stay as they are.
        if loaded.policy.subscribers == self.files.policy.subscribers {
            loaded.policy.subscribers = self.files.policy.subscribers.clone();
        }
        let mut warnings = loaded.warnings.lines();
        let (files, copy) = Files::new(Origin { path: Some(path) }, loaded);
        let changes = difference::between(&self.files.policy, &files.policy);
        if let Some(problem) = self.files.signs_of_truncation(&files, &changes).filter(|_| !request.force) {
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
            let earlier = self.files.clone();
            if applied || files.origin != earlier.origin {
                self.check_environment(&files.policy)?;
                self.enforce_files(files, Strictness::Strict)?;
            } else {
                self.files = files.with_policy_of(&earlier);
            }
            note_refusal(&self.store.faults, None);
            // A change without `confirm` confirms those before it.
            let target = self.rollback.take().map(|rollback| rollback.files).or(applied.then_some(earlier));
            match target.zip(confirm_within) {
                Some((files, time)) => {
                    if files.origin.path.is_none() {
                        self.store.save(&PolicyCopy::default());
                    }
                    self.rollback = Some(Rollback::new(&self.store, files, Instant::now() + time, copy));
                }
                None => self.keep_as_good(&copy),
            }
            match changes.len() {
                0 => log::info!("the policy is unchanged"),
                count => log::info!("a new policy is in force, with {}", print::counted(count, "change")),
            }
            warnings.extend(self.view()?.notices());
        }
        Ok(Applied {
            applied,
            changes,
            warnings,
            rollback_in_ms: self.rollback.as_ref().map(|rollback| time_left_ms(rollback.deadline)),
        })
    }

    pub fn confirm(&mut self) -> Result<()> {
        let rollback =
            self.rollback.take().context("no change waits for confirmation; if one did, it has been rolled back")?;
        self.keep_as_good(&rollback.unconfirmed);
        log::info!("the policy is confirmed");
        Ok(())
    }

    pub fn keep_as_good(&self, copy: &PolicyCopy) {
        self.store.save(copy);
        self.store.remove::<Unconfirmed>();
    }

    /// Does nothing unless a change waits for confirmation.
    pub fn roll_back(&mut self) -> Result<()> {
        let Some(rollback) = &mut self.rollback else { return Ok(()) };
        // For the next attempt, if this one fails.
        rollback.deadline = Instant::now() + Duration::from_secs(1);
        let files = rollback.files.clone();
        self.enforce_files(files, Strictness::Lenient).context("cannot roll the policy back")?;
        self.rollback = None;
        log::warn!("the new policy was not confirmed, and has been rolled back");
        Ok(())
    }
}

/// For files that were refused with nobody there to see it. `None` once files are accepted.
pub fn note_refusal(faults: &Faults, cause: Option<String>) {
    let words = cause.map(|cause| format!("the files are refused, so the last good policy stays in force: {cause}"));
    faults.set(FaultKind::Policy, "files", words);
}
