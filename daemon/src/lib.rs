//! The `sluis` daemon and its commands.
//!
//! Data flows one way: text becomes a validated [`policy`], which [`compile`] turns into tables, which the
//! `dataplane` puts into the kernel. Each module is a layer. `docs/architecture.md` says what each may use, and
//! `tests/cli/layers.rs` holds them to that.

pub mod api;
pub mod cli;
pub mod compile;
pub mod control;
mod convert;
mod dataplane;
mod faults;
pub mod interface;
pub mod offline;
pub mod policy;
pub mod problem;
pub mod report;
pub mod server;
pub mod store;
pub mod sys;
pub mod units;
