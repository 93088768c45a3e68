//! Finds out whose a packet is: the daemon's own, the ACL's, a rule's or a subscriber's, in that order.

pub mod acl;
pub mod fragments;
pub mod own_flows;
pub mod rules;
pub mod subscribers;
pub mod tree;
