//! The daemon's talks with others: the probes of its breakers, and its turns with Redis.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep_until, timeout},
};

use super::Handle;
use crate::{
    controllers::{
        Peers,
        cluster::{Exchange, protocol::Request, store::Store},
        probe::probe,
    },
    kernel::system::now_ns,
    policy::controls::{Breaker, Cluster},
    units::print::printable,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn probe_all(mut peers: watch::Receiver<Peers>, daemon: Handle) {
    loop {
        let Peers { breakers, probe_priority, .. } = peers.borrow_and_update().clone();
        let _probes: JoinSet<_> =
            breakers.into_iter().map(|breaker| keep_probing(breaker, probe_priority, daemon.clone())).collect();
        if peers.changed().await.is_err() {
            return;
        }
    }
}

async fn keep_probing(breaker: Breaker, priority: u32, daemon: Handle) {
    let mut turns = interval(breaker.interval);
    turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        turns.tick().await;
        let (outcome, breaker) = (probe(&breaker, priority).await, breaker.clone());
        // A change that fails is tried again, and logged, with the other deadlines.
        let _ = daemon
            .with(move |supervisor| {
                supervisor.controllers.note_probe(&breaker, outcome, now_ns());
                supervisor.follow_controllers()
            })
            .await;
    }
}

pub async fn keep_leases(mut peers: watch::Receiver<Peers>, node_id: String, daemon: Handle) {
    let mut store: Option<Store> = None;
    let mut last_failure = None;
    loop {
        let wanted = peers.borrow_and_update().cluster.clone();
        if let Some(old) = store.take_if(|store| Some(&store.cluster) != wanted.as_ref())
            && wanted.as_ref().is_none_or(|wanted| wanted.name != old.cluster.name)
        {
            leave(old.cluster, node_id.clone()).await;
        }
        let Some(cluster) = wanted else {
            let Ok(()) = peers.changed().await else { return };
            continue;
        };
        let start = Instant::now();
        let outcome = take_turn(store.get_or_insert_with(|| Store::new(cluster)), &daemon).await;
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(words) = failure.as_ref().filter(|_| failure != last_failure) {
            log::warn!("cluster: {}", printable(words));
        }
        last_failure = failure;
        sleep_until(start + outcome.unwrap_or(RETRY_INTERVAL)).await;
    }
}

/// Returns the time until the next.
async fn take_turn(store: &mut Store, daemon: &Handle) -> Result<Duration> {
    let (connected, cluster) = (store.connect().await, Some(store.cluster.clone()));
    let request = daemon.with(|supervisor| supervisor.controllers.request(&supervisor.engine, now_ns())).await?;
    let Some(request) = request else { return Ok(RETRY_INTERVAL) };
    let sent_ns = now_ns();
    let outcome = match connected {
        Ok(()) => store.exchange(&request).await,
        Err(error) => Err(error),
    };
    let least_wait = if outcome.is_err() { RETRY_INTERVAL } else { Duration::ZERO };
    let exchange = Exchange { sent_ns, outcome: outcome.map_err(|error| error.to_string()) };
    daemon
        .with(move |supervisor| {
            if supervisor.controllers.peers().cluster == cluster {
                supervisor.controllers.accept(exchange, &supervisor.engine, now_ns())?;
                supervisor.follow_controllers()?;
                // Only now, since what is in force may have been more than the new lease.
                supervisor.engine.extend_lease(supervisor.controllers.membership.leases.ends_ns())?;
            }
            Ok(supervisor.controllers.membership.leases.interval().max(least_wait))
        })
        .await
}

/// So that the others need keep no share for this node. Tells whether Redis has heard it.
pub async fn leave(cluster: Cluster, node_id: String) -> bool {
    let (request, mut store) = (Request { id: node_id, leaves: true, ..Request::default() }, Store::new(cluster));
    let goodbye = async {
        store.connect().await?;
        store.exchange(&request).await
    };
    let has_left = matches!(timeout(LEAVE_TIMEOUT, goodbye).await, Ok(Ok(_)));
    if !has_left {
        log::warn!(
            "cluster: cannot tell Redis that this node leaves; run `sluis forget {}` on another",
            printable(&store.cluster.node)
        );
    }
    has_left
}
