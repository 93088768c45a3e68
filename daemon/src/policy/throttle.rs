//! Lowers a policy's rates to what the controllers allow.

use std::collections::BTreeMap;

use sluis_core::size::Unit;

use super::{
    Policy, Role, Rule, Treatment,
    hierarchy::{Hierarchy, Node},
    limit::{Limit, Marker},
};
use crate::{
    interface::{Interface, full_frame_bytes},
    units::{Burst, Rate, scale},
};

/// A share of a rate, out of [`WHOLE`].
pub type Parts = u64;
pub const WHOLE: Parts = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Throttle {
    /// Of the most that the entry sends in all.
    pub all: Parts,
    /// With `per`: of the rate of each key.
    pub each_key: Parts,
    pub rejects: bool,
    /// See [`Seat::lapse_surcharge`](sluis_core::share::Seat::lapse_surcharge).
    pub lapse_surcharge: u32,
}

/// By [`Rule::key`].
pub type Throttles = BTreeMap<String, Throttle>;

impl Default for Throttle {
    fn default() -> Self {
        Self { all: WHOLE, each_key: WHOLE, rejects: false, lapse_surcharge: 0 }
    }
}

impl Rate {
    /// Never nothing.
    pub fn share(self, share: Parts) -> Self {
        Self { tokens_per_s: scale(self.tokens_per_s, share, WHOLE).max(1), ..self }
    }
}

impl Rule {
    /// The most that it sends in all; `None` if only its keys have a rate.
    pub fn overall_rate(&self, node: &Node) -> Option<Rate> {
        let limit = self.limit()?;
        match limit.per {
            _ if node.parent.is_some() => Some(Rate { unit: Unit::Bits, tokens_per_s: node.ceil_bps }),
            Some(_) => limit.total(),
            None => Some(limit.cir),
        }
    }
}

impl Policy {
    /// Where a group's own rate falls, the guarantees under it fall with it, so that they still fit.
    pub fn throttle(&mut self, throttles: &Throttles, interfaces: &[Interface]) {
        if throttles.is_empty() {
            return;
        }
        let hierarchy = Hierarchy::new(self);
        let throttles: Vec<_> =
            self.entries().map(|entry| throttles.get(&entry.key()).copied().unwrap_or_default()).collect();
        let kept_guarantee = |index: usize| {
            let Node { ceil_bps, guarantee_bps, .. } = hierarchy.nodes[index];
            scale(ceil_bps, throttles[index].all, guarantee_bps.max(1)).min(WHOLE)
        };
        let entries = self.rules.iter_mut().chain(&mut self.plans).chain(&mut self.groups);
        for (index, entry) in entries.enumerate().filter(|(_, entry)| entry.role != Role::Plan) {
            let (node, throttle) = (&hierarchy.nodes[index], throttles[index]);
            let guarantee = hierarchy
                .ancestors(index)
                .fold(kept_guarantee(index), |share, group| scale(share, kept_guarantee(group), WHOLE));
            entry.throttle = throttle;
            if (guarantee, throttle.all, throttle.each_key) == (WHOLE, WHOLE, WHOLE) {
                continue;
            }
            if node.parent.is_some() && throttle.all < WHOLE {
                entry.share.ceil = Some(Rate::bits(node.ceil_bps).share(throttle.all));
            }
            let frame_bytes = full_frame_bytes(entry, interfaces);
            let Treatment::Limit(limit) = &mut entry.treatment else { continue };
            limit.scale(if limit.per.is_some() { throttle.each_key } else { guarantee }, frame_bytes);
            if let Some(per) = &mut limit.per {
                per.total = per.total.map(|total| total.share(guarantee));
            }
        }
    }
}

impl Limit {
    /// A burst that was given keeps room for two frames, if it had that.
    pub(super) fn scale(&mut self, share: Parts, full_frame_bytes: u32) {
        let (bursts, least_tokens, unit) =
            (self.bursts(full_frame_bytes), 2 * self.frame_tokens(full_frame_bytes), self.cir.unit);
        let scaled = |tokens: u64| Burst::Tokens(unit, scale(tokens, share, WHOLE).max(least_tokens.min(tokens)));
        (self.bc, self.be) = (self.bc.map(|_| scaled(bursts.bc)), self.be.map(|_| scaled(bursts.be)));
        self.cir = self.cir.share(share);
        if let Marker::Rfc2698 { pir: rate } | Marker::Rfc4115 { eir: rate } = &mut self.marker {
            *rate = rate.share(share);
        }
    }
}
