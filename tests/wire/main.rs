//! The real daemon and real traffic, on veth pairs in network namespaces. Needs root.
//!
//! An ignored test needs a kernel feature that minimal kernels lack. `cargo xtask test --kernel`
//! runs those too.

mod frames;
mod lifecycle;
mod neighbours;
mod qdiscs;
mod shaping;
mod support;
mod tcp;
mod udp;
