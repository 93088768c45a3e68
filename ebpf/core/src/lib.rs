//! Every decision of the sluis data path: bytes, tables and a time go in, a verdict comes out.
//!
//! The TC and XDP programs compile this crate to BPF, and the daemon and the tests run it on the
//! host. Start at [`pipeline`], which follows a packet from start to end and alone knows all the
//! other modules. Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | [`pipeline`] | The order of the stages, the actions and the counters |
//! | [`shape`] | Departure times (EDT) and queue management (AQM) |
//! | [`police`], [`hierarchy`] | A packet's colour; borrowing in groups |
//! | [`classify`], [`fair`] | The ACL, the rules and the subscribers; who may spend when tokens are short |
//! | [`maps`] | The layouts that the daemon and the programs share |
//! | [`flows`] | The slots that hold each key's state |
//! | [`packet`] | Parsing, sizing and rewriting |
//! | [`meter`] | Token clocks, buckets and the markers of RFC 2697, 2698 and 4115 |
//! | [`error`], [`hash`], [`word`], `verifier` | What all of them need |
//!
//! Code here has to pass the BPF verifier: loops are bounded, nothing can panic, and nothing is
//! wider than 64 bits. Functions are inlined by force because a BPF call cannot return a struct.

#![no_std]

pub mod classify;
pub mod error;
pub mod fair;
pub mod flows;
pub mod hash;
pub mod hierarchy;
pub mod maps;
pub mod meter;
pub mod packet;
pub mod pipeline;
pub mod police;
pub mod shape;
mod verifier;
pub mod word;
