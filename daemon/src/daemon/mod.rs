//! `sluis run`: enforces a policy and serves the control socket until it is told to stop.

mod awaited;
pub mod flows;
mod metrics;
pub mod overrides;
mod peers;
pub mod reload;
mod status;
pub mod subscribers;
mod supervisor;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use rustix::{fs::Mode, process::umask};
use sd_notify::NotifyState;
pub use supervisor::{Files, Origin, Supervisor};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::Notify,
    time::sleep,
};

use self::reload::ApplyRequest;
use crate::{
    control::server,
    controllers::cluster::Standing,
    engine::Engine,
    kernel::{
        events::Events,
        system::{require_privilege, use_one_heap},
    },
    state_dir::{StateDir, remove_if_present},
    units::print::{self, printable},
};

const DEADLINE_INTERVAL: Duration = Duration::from_millis(200);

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

pub async fn run(state_dir: &StateDir, files: Files) -> Result<()> {
    require_privilege()?;
    use_one_heap();
    umask(Mode::RWXG | Mode::RWXO);
    let lock = state_dir.try_lock()?.with_context(|| {
        format!(
            "a daemon already runs on {}; give it the policy with `sluis apply`, or give another --state-dir",
            state_dir.path().display()
        )
    })?;
    // From here on a signal waits for the loop below, and cannot cut the start short.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (hangup, mut hand_over) = (signal(SignalKind::hangup())?, signal(SignalKind::user_defined2())?);
    let events = Events::subscribe().context("cannot listen for changes of the interfaces")?;

    // Clients that connect early wait until the policy is in force.
    let listener = server::bind(state_dir)?;
    let (endpoint, metrics_listeners) = metrics::Endpoint::new();
    let supervisor = Supervisor::start(state_dir, &lock, files, endpoint)
        .inspect_err(|_| drop(remove_if_present(&state_dir.socket())))?;
    let policy = &supervisor.running()?.policy;
    let (rules, subscribers) =
        (print::counted(policy.rules.len(), "rule"), print::counted(policy.subscribers.list.len(), "subscriber"));
    log::info!("the policy is in force, with {rules} and {subscribers}");
    tell_systemd(NotifyState::Ready);
    let (peers, node_id) = (supervisor.peers.subscribe(), supervisor.controllers.membership.leases.id.clone());
    let handle = Handle { supervisor: Arc::new(Mutex::new(Some(supervisor))), stop: Arc::default() };

    let work = async {
        tokio::join!(
            server::serve(listener, handle.clone()),
            metrics::serve(metrics_listeners, handle.clone()),
            repeat(&handle, async || sleep(Duration::from_secs(1)).await, tick),
            repeat(&handle, async || sleep(DEADLINE_INTERVAL).await, Supervisor::meet_deadlines),
            repeat(&handle, async || wait_for_event(&events).await, Supervisor::reconcile),
            reload_on(hangup, &handle),
            peers::probe_all(peers.clone(), handle.clone()),
            peers::keep_leases(peers.clone(), node_id.clone(), handle.clone()),
        )
    };
    let leaves_limits = tokio::select! {
        _ = work => false,
        _ = interrupt.recv() => false,
        _ = terminate.recv() => false,
        () = handle.stop.notified() => false,
        _ = hand_over.recv() => true,
    };
    tell_systemd(NotifyState::Stopping);
    let supervisor = handle.supervisor.lock().ok().and_then(|mut supervisor| supervisor.take());
    remove_if_present(&state_dir.socket())?;
    if leaves_limits {
        // Nobody would be left to roll an unconfirmed policy back.
        supervisor.map_or(Ok(()), |mut supervisor| supervisor.roll_back())?;
        log::info!("leaving the limits in force for the next daemon");
    } else {
        let ledger = supervisor.map(|supervisor| supervisor.engine.ledger).unwrap_or_default();
        // Before, in case we die halfway; and after, when nothing counts any more.
        let saved_before = ledger.save(state_dir);
        Engine::remove_all(state_dir, &lock)?;
        ledger.save(state_dir).or(saved_before).context("the subscribers' counters are lost")?;
        state_dir.remove::<Origin>()?;
        let cluster = peers.borrow().cluster.clone();
        // Else the others still keep its share, and the next daemon can take it.
        if let Some(cluster) = cluster
            && peers::leave(cluster, node_id).await
        {
            state_dir.remove::<Standing>()?;
        }
        log::info!("all limits removed");
    }
    Ok(())
}

/// It has waited for the daemon's state, so nothing is stuck holding that.
fn tick(supervisor: &mut Supervisor) -> Result<()> {
    tell_systemd(NotifyState::Watchdog);
    supervisor.tick()
}

/// Does nothing unless systemd listens.
fn tell_systemd(state: NotifyState) {
    sd_notify::notify(false, &[state]).unwrap_or_else(|error| log::debug!("cannot notify systemd: {error}"));
}

/// Does `chore` each time that `wait` returns. A failure that repeats is logged once.
async fn repeat(handle: &Handle, wait: impl AsyncFn(), chore: fn(&mut Supervisor) -> Result<()>) {
    let mut last_failure = None;
    loop {
        wait().await;
        let failure = handle.with(chore).await.err().map(|error| format!("{error:#}"));
        if let Some(words) = failure.as_ref().filter(|_| failure != last_failure) {
            log::warn!("{}", printable(words));
        }
        last_failure = failure;
    }
}

async fn wait_for_event(events: &Events) {
    if let Err(error) = events.wait().await {
        log::warn!("cannot read the changes of the interfaces: {error}");
        sleep(Duration::from_secs(1)).await;
    }
}

async fn reload_on(mut hangup: Signal, handle: &Handle) {
    while hangup.recv().await.is_some() {
        match handle.with(|supervisor| supervisor.apply(ApplyRequest::default())).await {
            Ok(applied) => applied.warnings.iter().for_each(|warning| log::warn!("{}", printable(warning))),
            Err(error) => {
                format!("{error:#}").lines().for_each(|line| log::error!("{}", printable(line)));
                log::error!("the reload failed, so the running policy stays in force");
            }
        }
    }
}
