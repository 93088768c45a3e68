//! The subscribers of a policy, each with its plan, its group and its addresses.

use std::collections::BTreeMap;

use compact_str::CompactString;
use ipnet::IpNet;
use smallvec::SmallVec;

use super::{GroupId, PlanId, Policy, parse_prefix};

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
    /// How many each class has, before any override.
    pub census: BTreeMap<ClassKey, u32>,
}

/// A usual one holds no pointer, which in a list of a million would lead to a cache miss at every step.
#[derive(Debug, PartialEq)]
pub struct Subscriber {
    pub id: CompactString,
    pub plan: PlanId,
    pub group: Option<GroupId>,
    /// Sorted.
    pub addresses: SmallVec<[IpNet; 2]>,
}

/// What the subscribers of a [`SubscriberClass`](sluis_core::maps::subscriber::SubscriberClass) have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassKey {
    pub plan: PlanId,
    pub group: Option<GroupId>,
}

impl Subscriber {
    /// That of the file, whatever an override has made of it.
    pub fn class_key(&self) -> ClassKey {
        ClassKey { plan: self.plan, group: self.group }
    }
}

impl Subscribers {
    pub fn new(list: Vec<Subscriber>, prefixes: Vec<(IpNet, u32)>) -> Self {
        let mut census = BTreeMap::new();
        for subscriber in &list {
            *census.entry(subscriber.class_key()).or_default() += 1;
        }
        Self { list, prefixes, census }
    }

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
        &self.plan(subscriber.plan).name
    }

    pub fn class_key_of(&self, subscriber: u32) -> ClassKey {
        ClassKey { plan: self.plan_of(subscriber), group: self.subscribers.list[subscriber as usize].group }
    }

    /// How many subscribers each class has. The file's classes come first, and stay when overrides empty them.
    pub fn census(&self) -> BTreeMap<ClassKey, u32> {
        let mut census = self.subscribers.census.clone();
        for &number in self.own_plans.keys() {
            census
                .entry(self.subscribers.list[number as usize].class_key())
                .and_modify(|subscriber_count| *subscriber_count -= 1);
            census.insert(self.class_key_of(number), 1);
        }
        census
    }
}
