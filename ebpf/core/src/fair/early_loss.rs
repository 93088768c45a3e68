//! Keeps a nearby BBR sender from stalling for a second when its bucket runs dry.
//!
//! Such a sender empties a large bucket faster than its application writes, so BBR discards all its
//! bandwidth samples as application-limited. The bucket runs dry, the sender times out, and the
//! first sample after that, one packet in 200 ms, is the only one it has: it paces its next four
//! packets at 55 kbit/s, while the bucket overflows.
//!
//! So one flight is dropped a little early, while tokens remain to repair the loss. The sender's
//! tail loss probe does that within milliseconds. Meanwhile its application has filled the socket,
//! and the samples count again. No token is lost, and nothing more than the bucket allows passes.

use crate::{
    flows::PolicerState,
    maps::context::PacketContext,
    meter::bucket::{Cost, Supply},
    packet::protocol,
};

/// Enough for several flights, and less than a socket's send buffer holds.
const RESERVE_BITS: i64 = 8_000_000;
/// With a smaller burst, what waits in the socket after a timeout lasts until the next one.
pub const MIN_BURST_BITS: u64 = 3 * RESERVE_BITS as u64;
/// Longer than a flight takes to arrive, shorter than the timer of the tail loss probe.
const LOSS_NS: u64 = 1_000_000;
/// Once between two timeouts.
const REST_NS: u64 = 100_000_000;

/// Whether to refuse this packet although it fits.
#[inline(always)]
pub(crate) fn strikes(supply: Supply, state: &PolicerState, context: &PacketContext, cost: Cost) -> bool {
    let PacketContext { ref packet, size, now_ns, .. } = *context;
    // A local socket that is told of a drop waits 200 ms, and the reserve would spill meanwhile.
    if packet.protocol != protocol::TCP || size.bytes <= packet.header_bytes || packet.is_local {
        return false;
    }
    let since_last_ns = now_ns.wrapping_sub(state.last_loss_ns.get());
    let level = supply.level(&state.bucket);
    let reaches_reserve = size.frames > 1 && (RESERVE_BITS..RESERVE_BITS + cost.charged).contains(&level);
    if reaches_reserve && since_last_ns > REST_NS {
        state.last_loss_ns.set(now_ns);
        return true;
    }
    since_last_ns < LOSS_NS && level < supply.burst()
}
