//! Builds the tables of [`sluis_core::classify::subscribers`].

use std::sync::Arc;

use sluis_core::maps::{
    class::ClassParams,
    roots::{AddressRoots, Branch},
    subscriber::{SubscriberClass, leaf},
};

use super::tree;
use crate::policy::{Policy, hierarchy::Hierarchy, subscribers::Subscribers};

/// The leaf 0 stands for nobody, so no subscriber has the first pair of classes.
pub const BLANK_CLASSES: usize = 2;

/// The part of a compiled policy that depends only on the subscribers' file.
#[derive(Clone)]
pub struct SubscriberIndex {
    pub words: Arc<[u64]>,
    pub roots: AddressRoots,
    pub height: u32,
}

/// `account_indexes` has one for each subscriber.
pub fn index(subscribers: &Subscribers, account_indexes: &[u32]) -> SubscriberIndex {
    let keys: Vec<_> = subscribers.census.keys().copied().collect();
    let leaves = subscribers.prefixes.iter().map(|&(prefix, number)| {
        let key = subscribers.list[number as usize].class_key();
        let pair = BLANK_CLASSES / 2 + keys.partition_point(|other| *other < key);
        (prefix, leaf(account_indexes[number as usize], pair as u32))
    });
    let mut words = Vec::new();
    let (roots, height) = tree::of_prefixes(&mut words, leaves);
    SubscriberIndex { words: words.into(), roots, height }
}

/// Two blank ones, and then one for each class of `hierarchy`. `params` has one for each of its nodes.
pub fn classes(hierarchy: &Hierarchy, params: &[ClassParams]) -> Vec<SubscriberClass> {
    let classes = hierarchy.class_nodes().map(|(index, node)| SubscriberClass {
        params: params[index],
        rule_index: node.entry as u32,
        ..SubscriberClass::default()
    });
    [SubscriberClass::default(); BLANK_CLASSES].into_iter().chain(classes).collect()
}

/// The subscribers that `sluis set` has given a class of their own stand apart, so that the large tree can stay.
pub fn own_classes(words: &mut Vec<u64>, policy: &Policy, hierarchy: &Hierarchy, account_indexes: &[u32]) -> Branch {
    let point = |&number: &u32| {
        let key = policy.class_key_of(number);
        let class = BLANK_CLASSES + hierarchy.classes.partition_point(|(other, _)| *other < key);
        (account_indexes[number as usize], class as u64 / 2)
    };
    let mut points: Vec<_> = policy.own_plans.keys().map(point).collect();
    points.sort_unstable();
    tree::of_points(words, points, 0).root
}
