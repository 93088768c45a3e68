//! `sluis off`: removes everything of an instance, with or without a daemon.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde::{Serialize, de::IgnoredAny};

use super::client::{self, Silence};
use crate::{
    dataplane::DataPlane,
    store::{
        Store,
        formats::{Origin, PolicyCopy, SavedControllers, SavedMembership, SavedOverrides, Unconfirmed},
        state_dir::{Lock, StateDir, remove_if_present},
    },
    sys::process::require_privilege,
    units::print::printable,
};

const STOP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize)]
pub struct Outcome {
    removed: bool,
    /// The file in which the subscribers' counters stay.
    #[serde(skip_serializing_if = "Option::is_none")]
    counters: Option<String>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if self.removed { "all limits removed" } else { "nothing to remove" })?;
        self.counters.iter().try_for_each(|path| write!(out, "\nthe subscribers' counters stay in {}", printable(path)))
    }
}

pub async fn off(state_dir: &StateDir) -> Result<Outcome> {
    if !state_dir.is_present() {
        return Ok(Outcome { removed: false, counters: None });
    }
    require_privilege()?;
    let had_daemon = client::is_listening(state_dir).await;
    let lock = stop_daemon(state_dir).await?;
    let (store, had_leftovers) = (Store::new(state_dir), state_dir.holds_limits());
    store.remove::<SavedOverrides>();
    store.remove::<Origin>();
    store.remove::<PolicyCopy>();
    store.remove::<Unconfirmed>();
    store.remove::<SavedControllers>();
    store.remove::<SavedMembership>();
    DataPlane::remove_all(&store, &lock, None)?;
    remove_if_present(&state_dir.socket())?;
    remove_if_present(&state_dir.log())?;
    let counters = store.remove_unused_accounts()?.then(|| store.database().display().to_string());
    Ok(Outcome { removed: had_daemon || had_leftovers, counters })
}

/// Returns once no daemon holds the state folder.
pub async fn stop_daemon(state_dir: &StateDir) -> Result<Lock> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    loop {
        if let Some(lock) = state_dir.try_lock()? {
            return Ok(lock);
        }
        ensure!(Instant::now() < deadline, "the daemon on {} does not stop", state_dir.path().display());
        // It may be starting still, or may be gone before it answers.
        if let Err(error) = client::post::<IgnoredAny>(state_dir, "/v1/stop", &()).await
            && error.is::<Silence>()
        {
            return Err(error);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
