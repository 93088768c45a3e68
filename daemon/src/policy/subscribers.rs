//! The subscribers of a policy, each with its plan, its group and its addresses.

use std::collections::BTreeMap;

use compact_str::CompactString;
use ipnet::IpNet;
use sluis_core::tables::Direction;
use smallvec::SmallVec;

use super::{Policy, parse_prefix};

pub const MAX_SUBSCRIBERS: usize = 1 << 20;
pub const MAX_PREFIXES: usize = 4 << 20;
/// In front of a subscriber's id, it names the plan that an override has made for it alone.
pub const OWN_PLAN_PREFIX: &str = "@";

#[derive(Debug, Default, PartialEq)]
pub struct Subscribers {
    /// Sorted by id. A subscriber's number is its place here.
    pub list: Vec<Subscriber>,
    /// Sorted, each with the number of its subscriber.
    pub prefixes: Vec<(IpNet, u32)>,
}

/// A usual one holds no pointer, which in a list of a million would lead to a cache miss at every step.
#[derive(Debug, PartialEq)]
pub struct Subscriber {
    pub id: CompactString,
    pub plan: u32,
    /// Its place among the policy's groups.
    pub group: Option<u32>,
    /// Sorted.
    pub addresses: SmallVec<[IpNet; 2]>,
}

/// What the subscribers of a [`Cohort`](sluis_core::subscriber::Cohort) have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terms {
    pub plan: u32,
    pub group: Option<u32>,
}

/// The place of one direction of a plan among the policy's `plans`.
pub fn plan_entry(plan: u32, direction: Direction) -> usize {
    2 * plan as usize + direction as usize
}

impl Subscribers {
    /// By id, or else by an address or a prefix of theirs.
    pub fn find(&self, who: &str) -> Option<u32> {
        self.by_id(who).or_else(|| self.holder_of(parse_prefix(who).ok()?))
    }

    pub fn by_id(&self, id: &str) -> Option<u32> {
        self.list.binary_search_by(|subscriber| (*subscriber.id).cmp(id)).ok().map(|number| number as u32)
    }

    fn holder_of(&self, prefix: IpNet) -> Option<u32> {
        let mut ever_wider = std::iter::successors(Some(prefix), IpNet::supernet);
        let position = ever_wider.find_map(|wider| self.prefixes.binary_search_by_key(&wider, |entry| entry.0).ok())?;
        Some(self.prefixes[position].1)
    }

    /// How many of them `next` no longer has.
    pub fn missing_from(&self, next: &Self) -> usize {
        let mut ids = next.list.iter().map(|subscriber| &subscriber.id).peekable();
        let is_missing = |subscriber: &&Subscriber| {
            while ids.next_if(|id| **id < subscriber.id).is_some() {}
            ids.peek() != Some(&&subscriber.id)
        };
        self.list.iter().filter(is_missing).count()
    }
}

impl Policy {
    /// That of the file, whatever an override has made of it.
    pub fn plan_name(&self, subscriber: &Subscriber) -> &str {
        &self.plans[plan_entry(subscriber.plan, Direction::Ingress)].name
    }

    pub fn terms_of(&self, subscriber: u32) -> Terms {
        Terms { plan: self.plan_of(subscriber), group: self.subscribers.list[subscriber as usize].group }
    }

    /// How many subscribers there are on each terms.
    pub fn census(&self) -> BTreeMap<Terms, u32> {
        let mut census = BTreeMap::new();
        (0..self.subscribers.list.len() as u32)
            .for_each(|number| *census.entry(self.terms_of(number)).or_default() += 1);
        census
    }
}
