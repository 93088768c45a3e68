//! `sluis run`: the event loop, the control API and the metrics. It feeds the controllers, and carries out
//! their actions.

mod awaited;
mod bans;
mod connections;
mod dialer;
mod files;
mod flows;
mod handle;
mod metrics;
mod overrides;
mod peers;
mod probe;
pub mod redis;
mod reload;
mod routes;
mod sampler;
mod startup;
mod status;
mod subscribers;
mod supervisor;
mod view;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::spawn_blocking,
    time::sleep,
};

use self::{
    handle::{Handle, Publish},
    supervisor::Supervisor,
};
pub use self::{startup::Start, subscribers::saved_statement};
use crate::{
    api::{apply::ApplyRequest, status::FaultKind},
    dataplane::{DataPlane, accounts::Accounts},
    policy::Policy,
    store::{
        Store,
        formats::{Origin, PolicyCopy, Unconfirmed},
        state_dir::{Lock, StateDir, remove_if_present},
    },
    sys::{
        events::Events,
        process::{keep_files_private, require_privilege, use_one_heap},
    },
    units::print::{self, printable},
};

const DEADLINE_INTERVAL: Duration = Duration::from_millis(200);
/// A power cut may cost 30 s of counting, and a save of a million subscribers takes some of that.
const SAVE_INTERVAL: Duration = Duration::from_secs(15);
const SAVE_RETRY_INTERVAL: Duration = Duration::from_secs(5);

enum Ending {
    Stop,
    /// By `sluis off`.
    Off,
    HandOver,
    Panic,
}

pub async fn run(state_dir: &StateDir, start: Start) -> Result<()> {
    require_privilege()?;
    use_one_heap();
    keep_files_private();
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
    let (store, is_unattended) = (Store::new(state_dir), start.is_unattended);

    // Clients that connect early wait until the policy is in force.
    let (handle, mut vacancy) = Handle::starting().await;
    let (publisher, viewer) = view::channel();
    let server = tokio::spawn(routes::serve(routes::bind(state_dir)?, handle.clone(), viewer.clone()));
    let (endpoint, metrics_listeners) = metrics::Endpoint::new();
    let own_store = store.clone();
    let (started, lock) =
        spawn_blocking(move || (Supervisor::start(own_store, &lock, start, endpoint, publisher), lock)).await?;
    let supervisor = started.inspect_err(|_| drop(remove_if_present(&state_dir.socket())))?;
    log_start(&supervisor.snapshot()?.policy, &store);
    tell_systemd(NotifyState::Ready);
    let (accounts, peers) = (supervisor.dataplane.accounts.clone(), supervisor.peers.subscribe());
    let cluster_session = supervisor.cluster_session.clone();
    supervisor.publish();
    *vacancy = Some(supervisor);
    drop(vacancy);

    let each_second = async || sleep(Duration::from_secs(1)).await;
    let repeat = |what, chore| Chore { handle: &handle, store: &store, what, chore };
    let work = async {
        tokio::join!(
            metrics::serve(metrics_listeners, viewer),
            keep_saving(&accounts),
            repeat("watch over the limits", tick).after(each_second),
            repeat("follow the controllers", Supervisor::sample_controllers).after(each_second),
            repeat("meet a deadline", Supervisor::meet_deadlines).after(async || sleep(DEADLINE_INTERVAL).await),
            repeat("follow the interfaces", Supervisor::reconcile).after(async || wait_for_event(&events).await),
            repeat("save", Supervisor::retry_saving).after(async || sleep(SAVE_RETRY_INTERVAL).await),
            reload_on(hangup, &handle, &store),
            peers::probe_all(peers.clone(), cluster_session.dialer.clone(), handle.clone()),
            peers::keep_leases(peers.clone(), cluster_session.clone(), handle.clone()),
        )
    };
    let ending = tokio::select! {
        _ = work => Ending::Stop,
        _ = interrupt.recv() => Ending::Stop,
        _ = terminate.recv() => Ending::Stop,
        () = handle.stop.notified() => Ending::Off,
        _ = hand_over.recv() => Ending::HandOver,
        () = handle.panicked.notified() => Ending::Panic,
    };
    tell_systemd(NotifyState::Stopping);
    let supervisor = handle.take().await;
    server.abort();
    // It stays on a read-only disk, and must not keep the limits there too.
    let _ = remove_if_present(&state_dir.socket());
    if let Ending::Stop | Ending::Off = ending {
        let is_confirmed = supervisor.as_ref().is_some_and(|supervisor| supervisor.rollback.is_none());
        let cluster = peers.borrow().cluster.clone();
        let removed = remove_limits(&store, &lock, accounts, is_confirmed && !is_unattended);
        if let Some(cluster) = cluster {
            cluster_session.leave_for_good(cluster, &store).await;
        }
        // That command tries again and tells of a failure itself. systemd would answer one with a new start.
        if let (Ending::Off, Err(error)) = (ending, &removed) {
            log::error!("{error:#}");
            return Ok(());
        }
        return removed;
    }
    // Nobody may be left to roll an unconfirmed policy back.
    let rolled_back = supervisor.map_or(Ok(()), |mut supervisor| supervisor.roll_back());
    log::info!("leaving the limits in force for the next daemon");
    // What is unsaved stays pinned, and the fault has been logged. A restart must go ahead.
    let _ = (accounts.save(), store.flush());
    if let Ending::Panic = ending {
        bail!("the daemon has met a bug, and must be started again");
    }
    rolled_back
}

fn log_start(policy: &Policy, store: &Store) {
    let (rules, subscribers) =
        (print::counted(policy.rules.len(), "rule"), print::counted(policy.subscribers.list.len(), "subscriber"));
    match store.faults.list().len() {
        0 => log::info!("the policy is in force, with {rules} and {subscribers}"),
        count => {
            log::warn!("the policy is in force, with {rules}, {subscribers} and {}", print::counted(count, "fault"))
        }
    }
}

/// After a stop by hand, the next start is as good as a first one.
fn remove_limits(store: &Store, lock: &Lock, accounts: Accounts, forgets_policy: bool) -> Result<()> {
    store.remove::<Origin>();
    if forgets_policy {
        store.remove::<PolicyCopy>();
        store.remove::<Unconfirmed>();
    }
    DataPlane::remove_all(store, lock, Some(accounts))?;
    log::info!("all limits removed");
    Ok(())
}

/// It needs nothing of the daemon's state, so neither waits for the other.
async fn keep_saving(accounts: &Accounts) {
    loop {
        let accounts = accounts.clone();
        let is_saved = matches!(spawn_blocking(move || accounts.save()).await, Ok(Ok(())));
        sleep(if is_saved { SAVE_INTERVAL } else { SAVE_RETRY_INTERVAL }).await;
    }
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

/// One that fails is a fault until it next succeeds.
struct Chore<'a> {
    handle: &'a Handle,
    store: &'a Store,
    what: &'static str,
    chore: fn(&mut Supervisor) -> Result<()>,
}

impl Chore<'_> {
    /// Does it each time that `wait` returns.
    async fn after(self, wait: impl AsyncFn()) {
        loop {
            wait().await;
            let outcome = self.handle.with(self.chore).await.with_context(|| format!("cannot {}", self.what));
            self.store.faults.note(FaultKind::Daemon, self.what, &outcome);
        }
    }
}

async fn wait_for_event(events: &Events) {
    if let Err(error) = events.wait().await {
        log::warn!("cannot read the changes of the interfaces: {error}");
        sleep(Duration::from_secs(1)).await;
    }
}

async fn reload_on(mut hangup: Signal, handle: &Handle, store: &Store) {
    while hangup.recv().await.is_some() {
        match handle.with(|supervisor| supervisor.apply(ApplyRequest::default())).await {
            Ok(applied) => applied.warnings.iter().for_each(|warning| log::warn!("{}", printable(warning))),
            Err(error) => reload::note_refusal(&store.faults, Some(format!("{error:#}").replace('\n', "; "))),
        }
    }
}
