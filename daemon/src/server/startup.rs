//! Which policy a start enforces: that of the files, or the copy of the last good one.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{files::Files, reload::Rollback};
use crate::{
    policy::{Loaded, diagnostics::Diagnostics, difference, overrides::unix_ms},
    problem::Problem,
    store::{
        Store,
        formats::{Origin, PolicyCopy, Unconfirmed},
    },
};

pub struct Start {
    pub origin: Origin,
    /// `None` for a daemon with no policy file.
    pub loaded: Option<Result<Loaded, Diagnostics>>,
    pub force: bool,
    /// Nobody would read an error, so it enforces what it can. Its stop may be that of a reboot.
    pub is_unattended: bool,
}

#[derive(Default)]
pub struct Choice {
    pub files: Files,
    /// To be saved once `files` are in force.
    pub copy: Option<PolicyCopy>,
    pub rollback: Option<Rollback>,
    /// Why `files` are those of the copy.
    pub refusal: Option<String>,
}

pub fn choose(store: &Store, Start { origin, loaded, force, is_unattended }: Start) -> Result<Choice> {
    let Some(loaded) = loaded else { return Ok(Choice::default()) };
    let holds_limits = store.state_dir.holds_limits();
    let last_good = store.load::<PolicyCopy>().filter(|copy| holds_limits || copy.origin == origin);
    // Under the path that was asked for, so that `sluis apply` reads the mended files.
    let fall_back = |mut old: Files, cause: String| {
        old.origin = origin.clone();
        Choice { files: old, refusal: Some(cause), ..Choice::default() }
    };

    let (new, copy) = match loaded {
        Ok(loaded) => Files::new(origin.clone(), loaded),
        Err(errors) => {
            let old = last_good.filter(|_| is_unattended).and_then(Files::of_copy);
            return old.map(|old| fall_back(old, errors.lines().join("; "))).ok_or(errors.into());
        }
    };
    let is_same = last_good.as_ref().is_some_and(|last_good| last_good.sources == copy.sources);
    let has_same_toml = last_good.as_ref().is_some_and(|last_good| last_good.sources.toml == copy.sources.toml);
    let Some(old) = last_good.filter(|_| !is_same && !force).and_then(Files::of_copy) else {
        // The daemon before may have been one that kept no copy.
        if let Some(path) = new.blank_file().filter(|_| holds_limits && !is_same && !force)
            && new.policy.entries().next().is_none()
        {
            let cause = format!("{path} is empty, and this would remove limits");
            return Err(Problem::new(cause, "if that is meant, use `sluis run --force`").into());
        }
        return Ok(Choice { files: new, copy: Some(copy), ..Choice::default() });
    };

    let unconfirmed = store.load::<Unconfirmed>();
    let was_applied = unconfirmed.as_ref().is_some_and(|unconfirmed| unconfirmed.copy.sources == copy.sources);
    let has_its_toml =
        unconfirmed.as_ref().is_some_and(|unconfirmed| unconfirmed.copy.sources.toml == copy.sources.toml);
    let time_left_ms = unconfirmed.map_or(0, |unconfirmed| unconfirmed.rollback_unix_ms.saturating_sub(unix_ms()));
    // Its lists and subscribers may well have been updated since.
    let is_rejected = was_applied || (!has_same_toml && has_its_toml);
    if is_rejected && time_left_ms == 0 {
        return Ok(fall_back(old, "they hold a policy that was never confirmed".to_owned()));
    }
    match old.signs_of_truncation(&new, &difference::between(&old.policy, &new.policy)).filter(|_| !was_applied) {
        Some(problem) if is_unattended => Ok(fall_back(old, problem.to_string())),
        Some(problem) => Err(problem.into()),
        None if time_left_ms > 0 => {
            let deadline = Instant::now() + Duration::from_millis(time_left_ms);
            Ok(Choice { files: new, rollback: Some(Rollback::new(store, old, deadline, copy)), ..Choice::default() })
        }
        None => Ok(Choice { files: new, copy: Some(copy), ..Choice::default() }),
    }
}
