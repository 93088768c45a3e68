//! The daemon's state: the policy of the files, the overrides on top of it, and the data plane below.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::watch;

use super::{
    awaited::Awaited,
    bans,
    dialer::Dialer,
    files::Files,
    handle::Publish,
    metrics::Endpoint,
    peers::ClusterSession,
    redis,
    reload::{Rollback, note_refusal},
    sampler::{self, Sampler},
    startup::{self, Choice, Start},
    status::Rates,
    view::{Publisher, SharedControllers, View},
};
use crate::{
    api::{overrides::Override, status::FaultKind},
    control::{Controllers, Peers, cluster::Membership},
    dataplane::{DataPlane, Snapshot, Strictness},
    policy::{
        Policy,
        overrides::{Overridden, Overrides},
    },
    store::{
        Store,
        formats::{SavedControllers, SavedMembership, SavedOverrides},
        state_dir::Lock,
    },
    sys::{
        process::release_free_memory,
        system::{now_ns, random_number},
    },
    units::print::printable,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Supervisor {
    pub store: Store,
    pub dataplane: DataPlane,
    pub controllers: SharedControllers,
    pub sampler: Sampler,
    /// What the store has of the controllers.
    saved_controls: Option<(SavedControllers, Option<SavedMembership>)>,
    pub peers: watch::Sender<Peers>,
    pub cluster_session: ClusterSession,
    pub files: Files,
    pub overrides: Arc<Overrides>,
    /// The two together.
    overridden: Arc<Overridden>,
    pub rollback: Option<Rollback>,
    metrics: Endpoint,
    publisher: Publisher,
    rates: Rates,
    awaited: Awaited,
    /// Of the last attempt to enforce, if it failed or left an interface at fault.
    unfinished_at: Option<Instant>,
    /// Since the last tick.
    has_changed: bool,
}

impl Publish for Supervisor {
    fn publish(&self) {
        if let Ok(view) = self.view() {
            self.publisher.send_replace(Some(Arc::new(view)));
        }
    }
}

impl Supervisor {
    /// A start that fails leaves the kernel as it found it.
    pub fn start(store: Store, lock: &Lock, start: Start, metrics: Endpoint, publisher: Publisher) -> Result<Self> {
        let is_unattended = start.is_unattended;
        let choice = startup::choose(&store, start)?;
        let had_limits = store.state_dir.holds_limits();
        let dataplane = DataPlane::open(&store, lock)?;
        Self::start_on(dataplane, store.clone(), choice, is_unattended, metrics, publisher).inspect_err(|_| {
            if !had_limits && let Err(error) = DataPlane::remove_all(&store, lock, None) {
                log::warn!("{error:#}");
            }
        })
    }

    fn start_on(
        dataplane: DataPlane,
        store: Store,
        choice: Choice,
        is_unattended: bool,
        metrics: Endpoint,
        publisher: Publisher,
    ) -> Result<Self> {
        let Choice { files, copy, rollback, refusal } = choice;
        store.migrate_to_data_dir::<SavedOverrides>();
        let saved = Overrides { overrides: store.load::<SavedOverrides>().unwrap_or_default().overrides };
        let mut overrides = saved.clone();
        overrides.remove(Override::has_ended);
        let overridden = overrides.apply_to(&files.policy, now_ns());
        // An error serves best where someone reads it, and where it keeps no other interface from its limits.
        let has_one_interface = matches!(overridden.policy.interface_patterns()[..], [only] if !only.is_glob());
        let strictness = if has_one_interface && !is_unattended { Strictness::Strict } else { Strictness::Lenient };

        let membership = Membership::new(store.load(), format!("{:016x}", random_number()?), now_ns());
        let node_id = membership.leases.id.clone();
        let controllers = Controllers::new(store.load().unwrap_or_default(), membership, now_ns());
        let mut supervisor = Self {
            store,
            dataplane,
            controllers: SharedControllers::new(controllers),
            sampler: Sampler::default(),
            saved_controls: None,
            peers: watch::Sender::default(),
            cluster_session: ClusterSession::new(Dialer::default(), node_id),
            files: Files::default(),
            overrides: Arc::new(saved),
            overridden: Arc::default(),
            rollback,
            metrics,
            publisher,
            rates: Rates::default(),
            awaited: Awaited::default(),
            unfinished_at: None,
            has_changed: false,
        };
        supervisor.enforce_overrides(files, Arc::new(overrides), overridden, strictness)?;
        let running = supervisor.snapshot()?;
        supervisor.cluster_session.dialer = Dialer::new(running.maps.own_flows()?, running.seeds);
        copy.iter().for_each(|copy| supervisor.keep_as_good(copy));
        note_refusal(&supervisor.store.faults, refusal);
        supervisor.retry_saving()?;
        supervisor.rates.sample(&running)?;
        Ok(supervisor)
    }

    pub fn snapshot(&self) -> Result<Arc<Snapshot>> {
        self.dataplane.snapshot().cloned()
    }

    pub fn view(&self) -> Result<View> {
        Ok(View {
            running: self.snapshot()?,
            origin: self.files.origin.clone(),
            overrides: self.overrides.clone(),
            overridden: self.overridden.clone(),
            awaited: self.awaited.clone(),
            rollback_deadline: self.rollback.as_ref().map(|rollback| rollback.deadline),
            rates: self.rates.clone(),
            controllers: self.controllers.clone(),
            cluster_session: self.cluster_session.clone(),
            faults: self.store.faults.clone(),
        })
    }

    /// What `apply` refuses, since someone is there to mend it. At a start it is only a fault.
    pub fn check_environment(&self, policy: &Policy) -> Result<()> {
        let running = &self.overridden.policy;
        for &signal in policy.signals().difference(&running.signals()) {
            sampler::host_sample(signal, now_ns())?;
        }
        if let Some(cluster) = policy.cluster.as_ref().filter(|_| policy.cluster != running.cluster) {
            redis::check_files(cluster)?;
        }
        let new_address = policy.metrics.filter(|_| policy.metrics != running.metrics);
        new_address.map_or(Ok(()), |address| self.metrics.check(address))
    }

    /// With the overrides that there are.
    pub fn enforce_files(&mut self, files: Files, strictness: Strictness) -> Result<()> {
        let overridden = self.overrides.apply_to(&files.policy, now_ns());
        self.dataplane.refresh_interfaces()?;
        self.enforce_overrides(files, self.overrides.clone(), overridden, strictness)
    }

    /// `overridden` is what `overrides` make of `files`. On failure nothing has changed.
    pub fn enforce_overrides(
        &mut self,
        files: Files,
        overrides: Arc<Overrides>,
        overridden: Overridden,
        strictness: Strictness,
    ) -> Result<()> {
        self.enforce(&overridden.policy, strictness)?;
        if files.origin != self.files.origin {
            self.store.save(&files.origin);
        }
        if overrides != self.overrides {
            self.store.save(&SavedOverrides { overrides: overrides.overrides.clone() });
        }
        self.files = files;
        self.overrides = overrides;
        self.overridden = Arc::new(overridden);
        self.has_changed = true;
        self.serve_metrics();
        Ok(())
    }

    /// The one way into the kernel: `wanted`, lowered to what the controllers allow.
    fn enforce(&mut self, wanted: &Policy, strictness: Strictness) -> Result<()> {
        let mut policy = wanted.clone();
        let config = self.controllers.lock().prepare(&mut policy, self.dataplane.interfaces(), now_ns());
        self.dataplane.enforce(Arc::new(policy), strictness)?;
        self.peers.send_if_modified(|peers| std::mem::replace(peers, config.peers.clone()) != config.peers);
        self.controllers.lock().commit(config, now_ns());
        self.follow_lease()?;
        self.save_controls();

        let running = self.snapshot()?;
        self.awaited.update(&running);
        self.unfinished_at = running.is_unfinished.then(Instant::now);
        Ok(())
    }

    /// Only once the rates are in force, since those before may have been more than the new lease.
    pub fn follow_lease(&mut self) -> Result<()> {
        let ends_ns = self.controllers.lock().membership.leases.ends_ns();
        self.dataplane.set_lease_end(ends_ns)
    }

    /// Unless the store has them as they are.
    pub fn save_controls(&mut self) {
        let controllers = self.controllers.lock();
        let (saved, membership) = (controllers.saved(), controllers.membership.saved());
        drop(controllers);
        let earlier = self.saved_controls.as_ref();
        if earlier.is_none_or(|(earlier, _)| *earlier != saved) {
            self.store.save_or_remove(Some(&saved).filter(|saved| **saved != SavedControllers::default()));
        }
        if earlier.is_none_or(|(_, earlier)| *earlier != membership) {
            self.store.save_or_remove(membership.as_ref());
        }
        self.saved_controls = Some((saved, membership));
    }

    fn serve_metrics(&self) {
        self.store.faults.note(FaultKind::Metrics, "listen", &self.metrics.listen_on(self.files.policy.metrics));
    }

    /// Mends whatever has changed in the kernel behind our back.
    pub fn reconcile(&mut self) -> Result<()> {
        let findings = self.dataplane.survey()?;
        findings.iter().for_each(|finding| log::warn!("{}", printable(finding)));
        if findings.is_empty() { Ok(()) } else { self.resync() }
    }

    fn resync(&mut self) -> Result<()> {
        self.dataplane.refresh_interfaces()?;
        self.enforce_again()
    }

    fn enforce_again(&mut self) -> Result<()> {
        self.unfinished_at = Some(Instant::now());
        self.enforce(&self.overridden.clone().policy, Strictness::Lenient)
    }

    /// Puts into force what the controllers allow now.
    pub fn follow_controllers(&mut self) -> Result<()> {
        let start = Instant::now();
        if !self.controllers.lock().have_moved(now_ns()) {
            return Ok(());
        }
        self.enforce_again()?;
        log::debug!("the controllers' rates are in force after {:.1} ms", start.elapsed().as_secs_f64() * 1e3);
        Ok(())
    }

    /// Several times a second. A step that fails does not hold up the next.
    pub fn meet_deadlines(&mut self) -> Result<()> {
        let is_overdue = self.rollback.as_ref().is_some_and(|rollback| rollback.deadline <= Instant::now());
        let outcomes = [
            if is_overdue { self.roll_back() } else { Ok(()) },
            self.remove_overrides(Override::has_ended, Strictness::Lenient).map(drop),
            self.follow_controllers(),
            self.dataplane.finish_slowdown(),
        ];
        outcomes.into_iter().collect()
    }

    /// Once a second, and likewise.
    pub fn tick(&mut self) -> Result<()> {
        self.serve_metrics();
        if std::mem::take(&mut self.has_changed) {
            release_free_memory();
        }
        let outcomes = [
            self.rates.sample(self.dataplane.snapshot()?),
            self.mend_hooks(),
            self.dataplane.follow_htb(|entry| self.rates.per_second(entry, |counters| counters.delayed.packets) > 0),
            self.dataplane.watch_lookups(),
        ];
        outcomes.into_iter().collect()
    }

    fn mend_hooks(&mut self) -> Result<()> {
        if self.unfinished_at.is_some_and(|attempt| attempt.elapsed() >= RETRY_INTERVAL) {
            self.resync()?;
        }
        let has_lost_a_hook = self.dataplane.stay_in_front()?;
        if self.dataplane.has_bridge_netfilter_switched() || has_lost_a_hook || self.dataplane.has_new_transmit_queues()
        {
            self.reconcile()?;
        }
        Ok(())
    }

    /// Once a second.
    pub fn sample_controllers(&mut self) -> Result<()> {
        let outcomes = [self.review_bans(), self.adapt()];
        self.save_controls();
        outcomes.into_iter().collect()
    }

    fn review_bans(&mut self) -> Result<()> {
        let running = self.snapshot()?;
        let entries = self.controllers.lock().entries();
        let samples = self.sampler.of_bans(&running, &entries, now_ns())?;
        let actions = self.controllers.lock().review_bans(samples, &running.policy.acl, now_ns());
        bans::carry_out(&running, &actions)
    }

    fn adapt(&mut self) -> Result<()> {
        let signals = self.controllers.lock().wanted_signals(now_ns());
        let samples = signals.into_iter().map(|signal| Ok((signal, sampler::host_sample(signal, now_ns())?)));
        let samples = samples.collect::<Result<_>>()?;
        self.controllers.lock().adapt(samples);
        Ok(())
    }

    pub fn retry_saving(&mut self) -> Result<()> {
        // Each file that still cannot be written is a fault of its own.
        let _ = self.store.flush();
        Ok(())
    }
}
