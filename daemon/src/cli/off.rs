//! `sluis off`: removes everything of an instance, with or without a daemon.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde::{Serialize, de::IgnoredAny};

use crate::{
    control::client,
    controllers::cluster::Standing,
    daemon::{Origin, overrides::Overrides},
    engine::{
        Engine,
        ledger::{Balances, Ledger},
    },
    kernel::{datapath::DataPath, system::require_privilege},
    state_dir::{Lock, Saved, StateDir, remove_if_present},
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
    if !state_dir.path().exists() {
        return Ok(Outcome { removed: false, counters: None });
    }
    require_privilege()?;
    let had_daemon = client::is_listening(state_dir).await;
    let lock = stop_daemon(state_dir).await?;
    // Pins that cannot be read must go all the same.
    let ledger = Ledger::new(DataPath::pinned_account_pages(&state_dir.pins()).unwrap_or_default());
    let had_leftovers = Engine::remove_all(state_dir, &lock)?;
    ledger.save(state_dir)?;
    state_dir.remove::<Overrides>()?;
    state_dir.remove::<Origin>()?;
    let has_counters =
        state_dir.load::<Balances>().is_ok_and(|saved| saved.is_some_and(|saved| !saved.subscribers.is_empty()));
    if !has_counters {
        state_dir.remove::<Balances>()?;
    }
    state_dir.remove::<Standing>()?;
    remove_if_present(&state_dir.socket())?;
    remove_if_present(&state_dir.log())?;
    let counters = has_counters.then(|| state_dir.path().join(Balances::FILE_NAME).display().to_string());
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
        let _ = client::post::<IgnoredAny>(state_dir, "/v1/stop", &()).await;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
