//! `sluis run`: enforces a policy and serves the control socket until it is told to stop.

pub mod overrides;
mod status;
mod supervisor;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use rustix::{fs::Mode, process::umask};
pub use supervisor::Supervisor;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    time::{MissedTickBehavior, interval},
};

use crate::{
    control::server,
    engine::Engine,
    kernel::system::require_privilege,
    policy::Policy,
    state_dir::{StateDir, remove_if_present},
};

/// How the tasks of the daemon reach its state.
#[derive(Clone)]
pub struct Handle {
    /// `None` once the daemon is stopping, so that a late request cannot attach anything again.
    supervisor: Arc<Mutex<Option<Supervisor>>>,
    pub stop: Arc<Notify>,
}

impl Handle {
    /// Runs `work` off the event loop, since it waits for the kernel.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Supervisor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let supervisor = self.supervisor.clone();
        let locked_work = move || {
            let mut supervisor = supervisor.lock().map_err(|_| anyhow!("the daemon has failed; restart it"))?;
            work(supervisor.as_mut().context("the daemon is stopping")?)
        };
        tokio::task::spawn_blocking(locked_work).await?
    }
}

pub async fn run(state_dir: &StateDir, policy: Policy) -> Result<()> {
    require_privilege()?;
    umask(Mode::RWXG | Mode::RWXO);
    let lock = state_dir.try_lock()?.with_context(|| {
        format!(
            "a daemon already runs on {}; stop it with `sluis off`, or give another --state-dir",
            state_dir.path().display()
        )
    })?;
    // From here on a signal waits for the loop below, and cannot cut the start short.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;

    // Clients that connect early wait until the policy is in force.
    let listener = server::bind(state_dir)?;
    let rule_count = policy.rules.len();
    let supervisor =
        Supervisor::start(state_dir, &lock, policy).inspect_err(|_| drop(remove_if_present(&state_dir.socket())))?;
    log::info!("{rule_count} rules in force");
    let handle = Handle { supervisor: Arc::new(Mutex::new(Some(supervisor))), stop: Arc::default() };
    tokio::spawn(server::serve(listener, handle.clone()));

    let mut ticks = interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => if let Err(error) = handle.with(Supervisor::tick).await {
                log::warn!("{error:#}");
            },
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            _ = hangup.recv() => break,
            () = handle.stop.notified() => break,
        }
    }
    drop(handle.supervisor.lock().map(|mut supervisor| supervisor.take()));
    Engine::remove_all(state_dir, &lock)?;
    log::info!("all limits removed");
    remove_if_present(&state_dir.socket())
}
