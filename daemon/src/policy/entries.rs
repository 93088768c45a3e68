//! The three things in a policy that have a rate, buckets and counters: rules, plans and groups.

use sluis_core::packet::Direction;

use super::{
    NamePattern, controls::Controls, limit::Limit, matching::Match, names, subscribers::OWN_PLAN_PREFIX,
    throttle::Throttle,
};
use crate::{
    interface::{Framing, Interface, STANDARD_FRAME_BYTES},
    units::Rate,
};

/// Takes the packets that it matches.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub interfaces: Vec<NamePattern>,
    pub direction: Direction,
    pub matcher: Match,
    pub treatment: Treatment,
    pub observe: bool,
    pub enabled: bool,
    pub share: Share,
    pub controls: Controls,
    /// What the controllers have made of it.
    pub throttle: Throttle,
    /// The rule of whose `keys` it is one.
    pub key_of: Option<String>,
}

/// The rates of each subscriber that has it. A direction with no limit passes freely.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub name: String,
    /// Those that face the subscribers.
    pub interfaces: Vec<NamePattern>,
    pub up: Option<Limit>,
    pub down: Option<Limit>,
    pub priority: u8,
}

/// A rate that its children share.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    /// Egress, but for the second budget of a group that has one for each direction.
    pub direction: Direction,
    pub limit: Limit,
    pub share: Share,
    pub controls: Controls,
    /// What the controllers have made of it.
    pub throttle: Throttle,
}

/// A child's place in its group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub parent: Option<String>,
    pub ceil: Option<Rate>,
    pub priority: u8,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Treatment {
    Allow,
    Deny,
    Limit(Limit),
}

/// What has one set of counters in the data path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry<'p> {
    Rule(&'p Rule),
    Plan(&'p Plan, Direction),
    Group(&'p Group),
}

/// Tells an entry from all others, also across policies. Its buckets and counters follow this.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EntryId {
    Rule(String),
    Plan(String, Direction),
    Group(String, Direction),
}

impl Rule {
    /// It takes every packet, and is in no group.
    pub fn new(name: String, direction: Direction, treatment: Treatment) -> Self {
        Self {
            name,
            interfaces: Vec::new(),
            direction,
            matcher: Match::default(),
            treatment,
            observe: false,
            enabled: true,
            share: Share::default(),
            controls: Controls::default(),
            throttle: Throttle::default(),
            key_of: None,
        }
    }

    pub fn entry(&self) -> Entry<'_> {
        Entry::Rule(self)
    }

    pub fn limit(&self) -> Option<&Limit> {
        match &self.treatment {
            Treatment::Limit(limit) => Some(limit),
            Treatment::Allow | Treatment::Deny => None,
        }
    }

    /// Whether it takes every packet that `later` would.
    pub fn hides(&self, later: &Self) -> bool {
        self.enabled
            && self.direction == later.direction
            && self.matcher.covers(&later.matcher)
            && later.interfaces.iter().all(|theirs| self.interfaces.iter().any(|ours| ours.covers(theirs)))
    }
}

impl Plan {
    /// Whether an override has made it for one subscriber.
    pub fn is_own(&self) -> bool {
        self.name.starts_with(OWN_PLAN_PREFIX)
    }

    pub fn limit(&self, direction: Direction) -> Option<&Limit> {
        if direction == Direction::Ingress { self.up.as_ref() } else { self.down.as_ref() }
    }

    /// Ingress and then egress, as the data path holds them.
    pub fn entries(&self) -> [Entry<'_>; 2] {
        [Entry::Plan(self, Direction::Ingress), Entry::Plan(self, Direction::Egress)]
    }
}

impl<'p> Entry<'p> {
    pub fn id(self) -> EntryId {
        match self {
            Self::Rule(rule) => EntryId::Rule(rule.name.clone()),
            Self::Plan(plan, direction) => EntryId::Plan(plan.name.clone(), direction),
            Self::Group(group) => EntryId::Group(group.name.clone(), group.direction),
        }
    }

    pub fn name(self) -> &'p str {
        match self {
            Self::Rule(Rule { name, .. }) | Self::Plan(Plan { name, .. }, _) | Self::Group(Group { name, .. }) => name,
        }
    }

    pub fn direction(self) -> Direction {
        match self {
            Self::Rule(&Rule { direction, .. }) | Self::Plan(_, direction) | Self::Group(&Group { direction, .. }) => {
                direction
            }
        }
    }

    pub fn as_rule(self) -> Option<&'p Rule> {
        if let Self::Rule(rule) = self { Some(rule) } else { None }
    }

    pub fn limit(self) -> Option<&'p Limit> {
        match self {
            Self::Rule(rule) => rule.limit(),
            Self::Plan(plan, direction) => plan.limit(direction),
            Self::Group(group) => Some(&group.limit),
        }
    }

    /// A plan has none: each of its subscribers names its own group.
    pub fn share(self) -> Option<&'p Share> {
        match self {
            Self::Rule(Rule { share, .. }) | Self::Group(Group { share, .. }) => Some(share),
            Self::Plan(..) => None,
        }
    }

    pub fn parent(self) -> Option<&'p str> {
        self.share()?.parent.as_deref()
    }

    pub fn priority(self) -> u8 {
        match self {
            Self::Rule(Rule { share, .. }) | Self::Group(Group { share, .. }) => share.priority,
            Self::Plan(plan, _) => plan.priority,
        }
    }

    /// No controller moves a plan.
    pub fn controls(self) -> Option<&'p Controls> {
        match self {
            Self::Rule(Rule { controls, .. }) | Self::Group(Group { controls, .. }) => Some(controls),
            Self::Plan(..) => None,
        }
    }

    pub fn throttle(self) -> Throttle {
        match self {
            Self::Rule(&Rule { throttle, .. }) | Self::Group(&Group { throttle, .. }) => throttle,
            Self::Plan(..) => Throttle::default(),
        }
    }

    /// A group has none: its children take the packets.
    pub fn interfaces(self) -> &'p [NamePattern] {
        match self {
            Self::Rule(Rule { interfaces, .. }) | Self::Plan(Plan { interfaces, .. }, _) => interfaces,
            Self::Group(_) => &[],
        }
    }

    pub fn is_enabled(self) -> bool {
        self.as_rule().is_none_or(|rule| rule.enabled)
    }

    pub fn observes(self) -> bool {
        self.as_rule().is_some_and(|rule| rule.observe)
    }

    /// Whether it drops every packet.
    pub fn denies(self) -> bool {
        self.as_rule().is_some_and(|rule| rule.treatment == Treatment::Deny)
    }

    /// Whether it can ever drop, delay or change a packet.
    pub fn restricts(self) -> bool {
        !self.observes() && (self.limit().is_some() || self.denies())
    }

    /// Whether it needs a qdisc.
    pub fn holds_packets(self) -> bool {
        !self.observes() && self.limit().is_some_and(Limit::shapes)
    }

    /// Whether the daemon follows the usage of each key.
    pub fn watches_keys(self) -> bool {
        self.limit().is_some_and(|limit| limit.per.is_some())
            && self.controls().is_some_and(|controls| controls.is_cluster_wide || controls.ban.is_some())
    }

    pub fn covers_name(self, interface: &str) -> bool {
        self.interfaces().iter().any(|pattern| pattern.matches(interface))
    }

    pub fn covers(self, interface: &Interface) -> bool {
        interface.framing != Framing::Unsupported && self.interfaces().iter().any(|pattern| pattern.names(interface))
    }

    pub fn runs_on(self, (interface, direction): (&Interface, Direction)) -> bool {
        self.is_enabled() && self.direction() == direction && self.covers(interface)
    }

    /// The largest frame on any of its interfaces; a standard one if it has none among these.
    pub fn full_frame_bytes(self, interfaces: &[Interface]) -> u32 {
        let covered = interfaces.iter().filter(|interface| self.covers(interface));
        covered.map(Interface::full_frame_bytes).max().unwrap_or(STANDARD_FRAME_BYTES)
    }

    /// Why it cannot run at XDP, if it cannot.
    pub fn obstacle_at_xdp(self) -> Option<&'static str> {
        let matches_mark = self.as_rule().is_some_and(|rule| rule.matcher.mark.is_some());
        if self.direction() == Direction::Egress {
            None
        } else if matches_mark || self.limit().is_some_and(Limit::uses_mark) {
            Some("packets have no mark yet at XDP")
        } else if self.holds_packets() {
            Some("XDP runs before any queue, so it cannot shape")
        } else if self.controls().is_some_and(Controls::can_reject) {
            Some("sluis sends no resets from XDP")
        } else {
            None
        }
    }
}

impl EntryId {
    /// As Redis and the saved files spell it. No name holds a tab.
    pub fn encode(&self) -> String {
        let join = |kind, name, direction| format!("{kind}\t{name}\t{}", names::of(names::DIRECTIONS, direction));
        match self {
            Self::Rule(name) => name.clone(),
            Self::Plan(name, direction) => join("plan", name, *direction),
            Self::Group(name, direction) => join("group", name, *direction),
        }
    }

    pub fn decode(text: &str) -> Option<Self> {
        match text.split('\t').collect::<Vec<_>>()[..] {
            [name] => Some(Self::Rule(name.to_owned())),
            ["plan", name, direction] => Some(Self::Plan(name.to_owned(), names::find(names::DIRECTIONS, direction)?)),
            ["group", name, direction] => {
                Some(Self::Group(name.to_owned(), names::find(names::DIRECTIONS, direction)?))
            }
            _ => None,
        }
    }
}
