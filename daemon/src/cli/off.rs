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
    engine::{Engine, ledger::Balances},
    kernel::system::require_privilege,
    state_dir::{Lock, StateDir, remove_if_present},
};

const STOP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize)]
pub struct Outcome {
    removed: bool,
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if self.removed { "all limits removed" } else { "nothing to remove" })
    }
}

pub async fn off(state_dir: &StateDir) -> Result<Outcome> {
    if !state_dir.path().exists() {
        return Ok(Outcome { removed: false });
    }
    require_privilege()?;
    let had_daemon = client::is_listening(state_dir).await;
    let lock = stop_daemon(state_dir).await?;
    let had_leftovers = Engine::remove_all(state_dir, &lock)?;
    state_dir.remove::<Overrides>()?;
    state_dir.remove::<Origin>()?;
    state_dir.remove::<Balances>()?;
    state_dir.remove::<Standing>()?;
    remove_if_present(&state_dir.socket())?;
    remove_if_present(&state_dir.log())?;
    Ok(Outcome { removed: had_daemon || had_leftovers })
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
