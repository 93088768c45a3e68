//! The real daemon and real traffic, on veth pairs in network namespaces. Needs root.
//!
//! An ignored test needs a kernel feature that minimal kernels lack. `cargo xtask test --kernel`
//! runs those too.

mod changes;
mod cluster;
mod displaced;
mod firewall;
mod following;
mod fq;
mod frames;
mod groups;
mod guards;
mod insight;
mod lifecycle;
mod neighbours;
mod overrides;
mod qdiscs;
mod reacting;
mod reload;
mod restart;
mod secondary;
mod shaping;
mod stacked;
mod storage;
mod stores;
mod subscribers;
mod support;
mod tcp;
mod udp;
