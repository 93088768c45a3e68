//! Lowers a policy's rates to what the controllers allow.

use std::collections::BTreeMap;

use sluis_core::meter::Unit;

use super::{
    GroupId, Policy, Treatment,
    entries::{Entry, EntryId, Share},
    hierarchy::{Hierarchy, Node},
    limit::{Limit, Marker},
};
use crate::{
    interface::Interface,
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
    /// See [`ClassParams::lapse_surcharge`](sluis_core::maps::class::ClassParams::lapse_surcharge).
    pub lapse_surcharge: u32,
}

pub type Throttles = BTreeMap<EntryId, Throttle>;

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

impl Entry<'_> {
    /// The most that it sends in all; `None` if only its keys have a rate.
    pub fn overall_rate(self, node: &Node) -> Option<Rate> {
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
            self.entries().map(|entry| throttles.get(&entry.id()).copied().unwrap_or_default()).collect();
        let kept_guarantee = |index: usize| {
            let Node { ceil_bps, guarantee_bps, .. } = hierarchy.nodes[index];
            scale(ceil_bps, throttles[index].all, guarantee_bps.max(1)).min(WHOLE)
        };
        let frame_bytes: Vec<_> = self.entries().map(|entry| entry.full_frame_bytes(interfaces)).collect();
        let lower = |index: usize, limit: &mut Limit, share: &mut Share| {
            let (node, throttle) = (&hierarchy.nodes[index], throttles[index]);
            let guarantee = hierarchy
                .ancestors(index)
                .fold(kept_guarantee(index), |share, group| scale(share, kept_guarantee(group), WHOLE));
            if (guarantee, throttle.all, throttle.each_key) == (WHOLE, WHOLE, WHOLE) {
                return;
            }
            if node.parent.is_some() && throttle.all < WHOLE {
                share.ceil = Some(Rate::bits(node.ceil_bps).share(throttle.all));
            }
            limit.scale(if limit.per.is_some() { throttle.each_key } else { guarantee }, frame_bytes[index]);
            if let Some(per) = &mut limit.per {
                per.total = per.total.map(|total| total.share(guarantee));
            }
        };
        for (index, rule) in self.rules.iter_mut().enumerate() {
            rule.throttle = throttles[index];
            if let Treatment::Limit(limit) = &mut rule.treatment {
                lower(index, limit, &mut rule.share);
            }
        }
        for (index, group) in (self.index_of_group(GroupId(0))..).zip(&mut self.groups) {
            group.throttle = throttles[index];
            lower(index, &mut group.limit, &mut group.share);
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
