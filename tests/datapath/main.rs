//! The kernel programs on a virtual clock, through `BPF_PROG_TEST_RUN`. Every packet also goes
//! through the host build of the core, and the two must agree. Needs root.

mod acl;
mod actions;
mod aggregates;
mod classifier;
mod controls;
mod generations;
mod groups;
mod headers;
mod keys;
mod leases;
mod races;
mod rates;
mod senders;
mod shaping;
mod subscribers;
mod twin;
