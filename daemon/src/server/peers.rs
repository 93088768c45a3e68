//! The daemon's talks with others: the probes of its breakers, and its turns with Redis.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    sync::{Mutex, watch},
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep_until, timeout},
};

use super::{bans, dialer::Dialer, handle::Handle, probe::probe, redis::RedisClient, supervisor::Supervisor};
use crate::{
    control::{
        Peers,
        cluster::{Exchange, protocol::Request},
    },
    policy::controls::{Breaker, Cluster},
    store::{Store, formats::SavedMembership},
    sys::system::now_ns,
    units::print::printable,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);
/// Long enough for a shutdown. A node that still runs after it joins again.
const ABSENCE: Duration = Duration::from_secs(120);

/// This node's way to Redis.
#[derive(Clone)]
pub struct ClusterSession {
    pub dialer: Dialer,
    node_id: String,
    /// When it left, if it has. It is locked for each turn, so that none can undo a leaving.
    left_at: Arc<Mutex<Option<Instant>>>,
}

pub async fn probe_all(mut peers: watch::Receiver<Peers>, dialer: Dialer, daemon: Handle) {
    loop {
        let breakers = peers.borrow_and_update().breakers.clone();
        let _probes: JoinSet<_> =
            breakers.into_iter().map(|breaker| keep_probing(breaker, dialer.clone(), daemon.clone())).collect();
        if peers.changed().await.is_err() {
            return;
        }
    }
}

async fn keep_probing(breaker: Breaker, dialer: Dialer, daemon: Handle) {
    let mut turns = interval(breaker.interval);
    turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        turns.tick().await;
        let (outcome, breaker) = (probe(&breaker, &dialer).await, breaker.clone());
        // A change that fails is tried again, and logged, with the other deadlines.
        let _ = daemon
            .with(move |supervisor| {
                supervisor.controllers.lock().note_probe(&breaker, outcome, now_ns());
                supervisor.save_controls();
                supervisor.follow_controllers()
            })
            .await;
    }
}

pub async fn keep_leases(mut peers: watch::Receiver<Peers>, session: ClusterSession, daemon: Handle) {
    let mut client: Option<RedisClient> = None;
    let mut last_failure = None;
    loop {
        let wanted = peers.borrow_and_update().cluster.clone();
        if let Some(old) = client.take_if(|client| Some(&client.cluster) != wanted.as_ref())
            && wanted.as_ref().is_none_or(|wanted| wanted.name != old.cluster.name)
        {
            let _ = session.say_goodbye(old.cluster).await;
        }
        let Some(cluster) = wanted else {
            let Ok(()) = peers.changed().await else { return };
            continue;
        };
        let start = Instant::now();
        let mut left_at = session.left_at.lock().await;
        left_at.take_if(|left_at| left_at.elapsed() > ABSENCE);
        let outcome = match *left_at {
            Some(_) => Ok(RETRY_INTERVAL),
            None => {
                take_turn(
                    client.get_or_insert_with(|| RedisClient::with_dialer(cluster, session.dialer.clone())),
                    &daemon,
                )
                .await
            }
        };
        drop(left_at);
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(words) = failure.as_ref().filter(|_| failure != last_failure) {
            log::warn!("cluster: {}", printable(words));
        }
        last_failure = failure;
        sleep_until(start + outcome.unwrap_or(RETRY_INTERVAL)).await;
    }
}

/// Returns the time until the next.
async fn take_turn(client: &mut RedisClient, daemon: &Handle) -> Result<Duration> {
    let (connected, cluster) = (client.connect().await, Some(client.cluster.clone()));
    let request = daemon.with(Supervisor::cluster_request).await?;
    let Some(request) = request else { return Ok(RETRY_INTERVAL) };
    let sent_ns = now_ns();
    let outcome = match connected {
        Ok(()) => client.exchange(&request).await,
        Err(error) => Err(error),
    };
    let least_wait = if outcome.is_err() { RETRY_INTERVAL } else { Duration::ZERO };
    let exchange = Exchange { sent_ns, outcome: outcome.map_err(|error| error.to_string()) };
    daemon
        .with(move |supervisor| {
            if supervisor.peers.borrow().cluster == cluster {
                supervisor.accept(exchange)?;
            }
            Ok(supervisor.controllers.lock().membership.leases.interval().max(least_wait))
        })
        .await
}

impl Supervisor {
    fn cluster_request(&mut self) -> Result<Option<Request>> {
        let entries = self.controllers.lock().entries();
        let samples = self.sampler.of_cluster(self.dataplane.snapshot()?, &entries, now_ns())?;
        Ok(self.controllers.lock().request(samples, now_ns()))
    }

    fn accept(&mut self, exchange: Exchange) -> Result<()> {
        let debits = self.controllers.lock().accept(exchange, now_ns());
        bans::carry_out(self.dataplane.snapshot()?, &debits)?;
        self.follow_controllers()?;
        self.follow_lease()
    }
}

/// `sluis leave`: for a shutdown, in which the network stops before the daemon does. Tells whether there was a cluster.
pub async fn leave(daemon: &Handle) -> Result<bool> {
    let (session, cluster) = daemon
        .with(|supervisor| Ok((supervisor.cluster_session.clone(), supervisor.peers.borrow().cluster.clone())))
        .await?;
    let Some(cluster) = cluster else { return Ok(false) };
    let mut left_at = session.left_at.lock().await;
    // The rates fall first, since the others take the share at once.
    daemon
        .with(|supervisor| {
            supervisor.controllers.lock().membership.give_up_leases(now_ns());
            supervisor.follow_controllers()
        })
        .await?;
    session.say_goodbye(cluster).await?;
    *left_at = Some(Instant::now());
    Ok(true)
}

impl ClusterSession {
    pub fn new(dialer: Dialer, node_id: String) -> Self {
        Self { dialer, node_id, left_at: Arc::default() }
    }

    pub fn has_left(&self) -> bool {
        self.left_at.try_lock().is_ok_and(|left_at| left_at.is_some())
    }

    /// If Redis does not hear it, the others still keep this node's share, and the next daemon can take that.
    pub async fn leave_for_good(&self, cluster: Cluster, store: &Store) {
        if self.has_left() || self.say_goodbye(cluster).await.is_ok() {
            store.remove::<SavedMembership>();
        }
    }

    /// So that the others need keep no share for this node.
    async fn say_goodbye(&self, cluster: Cluster) -> Result<()> {
        let request = Request { id: self.node_id.clone(), leaves: true, ..Request::default() };
        let mut client = RedisClient::with_dialer(cluster, self.dialer.clone());
        let goodbye = async {
            client.connect().await?;
            client.exchange(&request).await
        };
        if let Ok(Ok(_)) = timeout(LEAVE_TIMEOUT, goodbye).await {
            log::info!("cluster: this node has left");
            return Ok(());
        }
        let node = printable(&client.cluster.node);
        let error = anyhow!("cannot tell Redis that this node leaves; run `sluis forget {node}` on another");
        log::warn!("cluster: {error}");
        Err(error)
    }
}
