//! The input of the `packets` target: several packets, each with what a hook knows beside its bytes.
//!
//! A packet is four bytes of circumstances and then its own bytes. A separator stands between two
//! packets instead of a length, so that the fuzzer can insert a header with one mutation.

pub const SEPARATOR: &[u8] = b"NEXT";

/// In the second byte.
pub const EGRESS: u8 = 1;
pub const RAW_IP: u8 = 2;
pub const OFFLOADED_TAG: u8 = 4;

pub struct Arrival<'a> {
    /// Since the packet before.
    pub gap_ns: u64,
    pub is_egress: bool,
    pub is_raw_ip: bool,
    pub offloaded_tag: Option<u16>,
    /// The GSO size, or 0.
    pub segment_bytes: u32,
    /// How much longer the packet is than `bytes`.
    pub missing_bytes: u32,
    pub bytes: &'a [u8],
}

pub fn decode(mut input: &[u8]) -> Vec<Arrival<'_>> {
    let mut arrivals = Vec::new();
    while let Some((&[gap_log2, flags, segment, missing], rest)) = input.split_first_chunk() {
        let end = rest.windows(SEPARATOR.len()).position(|window| window == SEPARATOR).unwrap_or(rest.len());
        arrivals.push(Arrival {
            gap_ns: 1 << (gap_log2 % 48),
            is_egress: flags & EGRESS != 0,
            is_raw_ip: flags & RAW_IP != 0,
            offloaded_tag: if flags & OFFLOADED_TAG != 0 { Some(u16::from(flags >> 3)) } else { None },
            segment_bytes: 8 * u32::from(segment),
            missing_bytes: u32::from(missing).pow(2),
            bytes: &rest[..end],
        });
        input = rest.get(end + SEPARATOR.len()..).unwrap_or_default();
    }
    arrivals
}
