//! A node's leases, and what it may send when they have run out. It only ever compares its own
//! clock with itself.
//!
//! A node that loses Redis cannot tell whether the others have too. So it first gives up what it
//! holds beyond its fallback, and takes the rest of the fallback only when the others must have made
//! room: either Redis has told them that it is silent, or their own leases have ended.

use std::{collections::BTreeMap, time::Duration};

use super::protocol::{Claim, Grant, Member, Reply, Request, Roster};
use crate::{
    policy::throttle::{Parts, WHOLE},
    store::formats::{SavedGrant, SavedLeases, SavedMember},
};

/// From the sending of the request. `exchange.lua` has this and the next.
const LEASE_NS: u64 = 3_000_000_000;
/// The 2.5 s until Redis finds a node silent, and a turn of the others.
const RISE_AFTER_LAPSE_NS: u64 = 3_500_000_000;
const POOL: Parts = WHOLE / 100 * 96;
/// For a node that the others may not know of.
const NEWCOMER_SHARE: Parts = WHOLE / 50;
/// A smaller raise is not worth a change of policy.
const LEAST_RAISE_DIVISOR: Parts = 200;
/// Keeps Redis's load about the same for any size of cluster.
const INTERVAL_PER_CLAIM: Duration = Duration::from_micros(20);
const INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The nodes split the rate.
    Overall,
    /// Each node has the whole rate for each key, and is charged what the key passes on the others.
    EachKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub share: Parts,
    pub fallback: Parts,
    pub is_valid: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leases {
    pub id: String,
    epoch: u64,
    pub roster: Roster,
    pub grants: BTreeMap<String, Grant>,
    roster_version: u64,
    ends_ns: u64,
    /// When the last request that was answered left.
    pub renewed_ns: Option<u64>,
    is_cut_off: bool,
    sends_roster: bool,
}

impl Leases {
    pub fn new(id: String, now_ns: u64) -> Self {
        Self { id, ends_ns: now_ns, ..Self::default() }
    }

    /// Those that a daemon before this one has saved. They have just ended.
    pub fn resumed(saved: SavedLeases, now_ns: u64) -> Self {
        let member = |(id, SavedMember { name, is_silent })| (id, Member { name, is_silent });
        let grant = |(name, SavedGrant { share, fallback, members, is_disputed })| {
            (name, Grant { share, fallback, members, is_disputed })
        };
        Self {
            epoch: saved.epoch,
            roster: saved.roster.into_iter().map(member).collect(),
            grants: saved.grants.into_iter().map(grant).collect(),
            ..Self::new(saved.id, now_ns)
        }
    }

    pub fn saved(&self) -> SavedLeases {
        let member = |(id, Member { name, is_silent })| (id, SavedMember { name, is_silent });
        let grant = |(name, Grant { share, fallback, members, is_disputed })| {
            (name, SavedGrant { share, fallback, members, is_disputed })
        };
        SavedLeases {
            id: self.id.clone(),
            epoch: self.epoch,
            roster: self.roster.clone().into_iter().map(member).collect(),
            grants: self.grants.clone().into_iter().map(grant).collect(),
        }
    }

    pub fn ends_ns(&self) -> u64 {
        self.ends_ns
    }

    /// Between two requests.
    pub fn interval(&self) -> Duration {
        (INTERVAL_PER_CLAIM * (self.roster.len() * self.grants.len()) as u32).clamp(INTERVALS[0], INTERVALS[1])
    }

    pub fn lease(&self, name: &str, scope: Scope, expected_nodes: u32, now_ns: u64) -> Lease {
        let little = NEWCOMER_SHARE.min(POOL / self.roster.len().max(1) as u64);
        let newcomer = (little, POOL.checked_div(expected_nodes.into()).unwrap_or(little));
        let (share, fallback) = self.grants.get(name).map_or(newcomer, |grant| (grant.share, grant.fallback));
        // Once no debits come, every node would give a key the whole rate.
        let is_valid =
            now_ns < self.ends_ns && self.grants.contains_key(name) && !(scope == Scope::EachKey && self.is_cut_off);
        let share = match is_valid {
            true => share,
            false if now_ns < self.ends_ns + RISE_AFTER_LAPSE_NS => share.min(fallback),
            false => fallback,
        };
        Lease { share, fallback, is_valid }
    }

    /// `held` is the share in force, and `demand` is `None` for [`Scope::EachKey`].
    pub fn claim(&self, lease: Lease, terms: u32, demand: Option<Parts>, held: Parts) -> Claim {
        // Requests may be arriving while the replies are lost, and the node is about to take its fallback.
        let least = if self.is_cut_off { lease.fallback } else { 0 };
        (terms, demand.map_or(-1, |demand| demand.max(least) as i64), held, lease.fallback)
    }

    /// With no claims yet.
    pub fn request(&self) -> Request {
        let roster = self.sends_roster.then(|| self.roster.clone());
        Request {
            id: self.id.clone(),
            epoch: self.epoch,
            roster_version: self.roster_version,
            roster,
            ..Request::default()
        }
    }

    pub fn note_failure(&mut self) {
        self.is_cut_off = true;
    }

    pub fn accept(&mut self, reply: &Reply, sent_ns: u64) {
        self.sends_roster = reply.wants_roster;
        if reply.wants_roster {
            return;
        }
        let steadied = |(name, grant): (&String, &Grant)| {
            let old = self.grants.get(name).map_or(0, |old| old.share);
            let is_slight_raise = (old..old + old / LEAST_RAISE_DIVISOR).contains(&grant.share) && grant.share < WHOLE;
            (name.clone(), Grant { share: if is_slight_raise { old } else { grant.share }, ..*grant })
        };
        self.grants = reply.grants.iter().map(steadied).collect();
        (self.epoch, self.roster_version) = (reply.epoch, reply.roster_version);
        (self.renewed_ns, self.ends_ns, self.is_cut_off) = (Some(sent_ns), sent_ns + LEASE_NS, false);
        if let Some(roster) = &reply.roster {
            self.roster = roster.clone();
        }
    }
}
