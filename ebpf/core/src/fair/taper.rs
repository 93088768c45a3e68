//! Makes a TCP burst that empties its bucket end on small packets, as it would without offloads.
//!
//! A nearby BBR sender stalls as [`early_loss`](super::early_loss) describes if the last flight that
//! passes is the one that ends its application-limited state. The larger that flight, the likelier
//! this is.
//!
//! So an aggregate needs more tokens than it takes, in proportion to its size. What a large one may
//! not have stays in the bucket for smaller ones.

use crate::{
    maps::context::PacketContext,
    meter::bucket::{Cost, Supply},
    packet::protocol,
    word::Word,
};

/// 64 kB. A larger aggregate needs no more than this one.
const FULL_AGGREGATE_LOG2_BITS: u32 = 19;
/// A full aggregate needs a quarter of the burst. With half, the bucket spills during the timeout.
const PARTS_OF_BURST: u64 = 4;
/// Four full aggregates.
const MOST_NEEDED_BITS: u64 = 4 << FULL_AGGREGATE_LOG2_BITS;

/// Whether to refuse this packet even if its first frame fits.
#[inline(always)]
pub(crate) fn refuses(supply: Supply, bucket: &Word, context: &PacketContext, cost: Cost) -> bool {
    // A local socket is told of a drop at once. It tries the same packet later, and no smaller one.
    if context.size.frames <= 1 || context.packet.protocol != protocol::TCP || context.packet.is_local {
        return false;
    }
    let size_bits = (cost.charged as u64).min(1 << FULL_AGGREGATE_LOG2_BITS);
    let needed_if_full = (supply.burst() as u64 / PARTS_OF_BURST).min(MOST_NEEDED_BITS);
    supply.level(bucket) < ((size_bits * needed_if_full) >> FULL_AGGREGATE_LOG2_BITS) as i64
}
