//! What `status` shows of the controllers.

use sluis_core::meter::Unit;

use super::{Controlled, Controllers, adaptive::Governor, breaker::Circuit, cluster::lease::Scope};
use crate::{
    api::controls::{BreakerReport, ControlsReport, ThrottleReport},
    policy::{
        names,
        throttle::{Parts, WHOLE},
    },
    units::{Rate, print},
};

impl Controllers {
    pub fn report(&self, now_ns: u64) -> ControlsReport {
        let (untried, peers) = (Circuit::default(), &self.config.peers);
        let breakers = peers.breakers.iter().map(|breaker| {
            let circuit = self.circuits.get(&breaker.name).unwrap_or(&untried);
            BreakerReport {
                name: breaker.name.clone(),
                probe: breaker.probe.to_string(),
                state: circuit.state().to_owned(),
                reason: circuit.reason.clone(),
            }
        });
        ControlsReport {
            throttles: self.config.entries.iter().flat_map(|entry| self.throttle_reports(entry, now_ns)).collect(),
            breakers: breakers.collect(),
            cluster: peers.cluster.as_ref().map(|cluster| self.membership.report(cluster, &self.config, now_ns)),
            bans: self.bans.counts.clone(),
        }
    }

    fn throttle_reports(&self, entry: &Controlled, now_ns: u64) -> Vec<ThrottleReport> {
        let report = |controller: &str, state: &str, share: Parts, full: Rate, reason: String| {
            ThrottleReport::new(&entry.title, controller, state, (share, full), reason)
        };
        let (controls, peers, mut reports) = (&entry.controls, &self.config.peers, Vec::new());
        for (scope, rate) in entry.scopes() {
            let (controller, lease) = (
                if scope == Scope::Overall { "cluster" } else { "cluster-keys" },
                self.membership.lease(&self.config, entry, scope, now_ns),
            );
            reports.push(report(
                controller,
                if lease.is_valid { "leased" } else { "fallback" },
                lease.share,
                rate,
                self.membership.describe_shares(entry, scope),
            ));
        }
        if let Some(adaptive) = controls.adaptive {
            let untried = Governor::default();
            let governor = self.governors.get(&entry.id).unwrap_or(&untried);
            let level = governor.level.map(|level| {
                format!("{} is {}", names::of(names::SIGNALS, adaptive.signal), adaptive.signal.describe(level))
            });
            reports.push(report(
                "adaptive",
                governor.state(),
                self.adaptive_share(entry),
                entry.full_rate(),
                level.unwrap_or_default(),
            ));
        }
        if let Some((name, _)) = &controls.breaker {
            let circuit = self.circuits.get(name);
            let is_rejecting = controls.can_reject() && circuit.is_some_and(Circuit::is_open);
            let reason = format!("breaker {name}{}", if is_rejecting { " resets new connections" } else { "" });
            reports.push(report(
                "breaker",
                circuit.map_or("closed", Circuit::state),
                self.breaker_share(entry, peers, now_ns),
                entry.full_rate(),
                reason,
            ));
        }
        reports
    }
}

impl ThrottleReport {
    fn new(subject: &str, controller: &str, state: &str, (share, full): (Parts, Rate), reason: String) -> Self {
        Self {
            subject: subject.to_owned(),
            controller: controller.to_owned(),
            state: state.to_owned(),
            share: share as f64 / WHOLE as f64,
            full_bps: (full.unit == Unit::Bits).then_some(full.tokens_per_s),
            full_pps: (full.unit == Unit::Packets).then(|| print::packets(full.tokens_per_s)),
            reason,
        }
    }
}
