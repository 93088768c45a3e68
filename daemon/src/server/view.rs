//! What the daemon's readers see. They take no part in its lock, so `status` never waits for a change.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use anyhow::{Context, Result};
use tokio::{sync::watch, task::spawn_blocking};

use super::{awaited::Awaited, peers::ClusterSession, status::Rates};
use crate::{
    api::{overrides::Override, status::FaultKind},
    control::Controllers,
    dataplane::Snapshot,
    faults::Faults,
    policy::overrides::{Overridden, Overrides},
    store::formats::Origin,
};

/// The daemon's state as of its last piece of work.
pub struct View {
    pub running: Arc<Snapshot>,
    pub origin: Origin,
    pub overrides: Arc<Overrides>,
    pub overridden: Arc<Overridden>,
    pub awaited: Awaited,
    pub rollback_deadline: Option<Instant>,
    pub rates: Rates,
    pub controllers: SharedControllers,
    pub cluster_session: ClusterSession,
    pub faults: Faults,
}

/// The controllers do no I/O, so nobody holds this lock for long.
#[derive(Clone)]
pub struct SharedControllers(Arc<Mutex<Controllers>>);

impl SharedControllers {
    pub fn new(controllers: Controllers) -> Self {
        Self(Arc::new(Mutex::new(controllers)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Controllers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub type Publisher = watch::Sender<Option<Arc<View>>>;

#[derive(Clone)]
pub struct Viewer(watch::Receiver<Option<Arc<View>>>);

pub fn channel() -> (Publisher, Viewer) {
    let (publisher, receiver) = watch::channel(None);
    (publisher, Viewer(receiver))
}

impl Viewer {
    /// Runs `read` off the event loop. It waits only for the first policy to be in force.
    pub async fn read<T: Send + 'static>(&self, read: impl FnOnce(&View) -> Result<T> + Send + 'static) -> Result<T> {
        let mut receiver = self.0.clone();
        let view = receiver.wait_for(Option::is_some).await.ok().and_then(|view| view.clone());
        let view = view.context("the daemon is stopping")?;
        spawn_blocking(move || read(&view)).await?
    }
}

impl View {
    pub fn faults(&self) -> Vec<(FaultKind, String)> {
        let controllers = self.controllers.lock();
        let of_cluster = match &controllers.peers().cluster {
            None => None,
            Some(_) if self.cluster_session.has_left() => {
                Some("this node has left the cluster, and keeps to the share of a new one".to_owned())
            }
            Some(_) => controllers.membership.failure().map(|cause| format!("cannot reach Redis: {cause}")),
        };
        self.faults.list().into_iter().chain(of_cluster.map(|words| (FaultKind::Cluster, words))).collect()
    }

    /// Each override, with why it has no effect if it has none.
    pub fn overrides(&self) -> impl Iterator<Item = (&Override, Option<&str>)> {
        let reasons = self.overridden.idle_reasons.iter().map(|reason| reason.as_ref().map(|problem| &*problem.cause));
        self.overrides.overrides.iter().zip(reasons)
    }

    /// What a user who has just changed something should know.
    pub fn notices(&self) -> Vec<String> {
        let idle = self
            .overrides()
            .filter_map(|(entry, reason)| Some(format!("`{}` has no effect: {}", entry.setting, reason?)));
        let faults = self.faults().into_iter().map(|(_, words)| words);
        faults.chain(self.awaited.report().iter().map(ToString::to_string)).chain(idle).collect()
    }
}
