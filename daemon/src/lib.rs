//! The `sluis` daemon and its commands.
//!
//! Data flows one way: text becomes a validated [`policy`], which [`compile`] turns into tables,
//! which the [`engine`] puts into the [`kernel`]. Only the last step changes anything.

pub mod cli;
pub mod compile;
mod control;
mod daemon;
mod engine;
pub mod interface;
pub mod kernel;
pub mod policy;
pub mod problem;
pub mod report;
pub mod simulation;
mod state_dir;
pub mod units;
