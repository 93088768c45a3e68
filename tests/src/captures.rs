//! Writes pcap and pcapng.

pub const ETHERNET: u32 = 1;
const START_US: u64 = 1_700_000_000_500_000;

/// The time in microseconds since the start, and the whole packet.
pub type Packets = Vec<(u64, Vec<u8>)>;

fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn pcap(link_type: u32, snap_bytes: usize, packets: &Packets) -> Vec<u8> {
    let mut file = words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, snap_bytes as u32, link_type]);
    for (time_us, packet) in packets {
        let (time_us, kept) = (START_US + time_us, &packet[..packet.len().min(snap_bytes)]);
        file.extend(words(&[
            (time_us / 1_000_000) as u32,
            (time_us % 1_000_000) as u32,
            kept.len() as u32,
            packet.len() as u32,
        ]));
        file.extend(kept);
    }
    file
}

/// With timestamps in nanoseconds.
pub fn pcapng(packets: &Packets) -> Vec<u8> {
    let block = |kind: u32, mut body: Vec<u8>| {
        body.resize(body.len().next_multiple_of(4), 0);
        let length = 12 + body.len() as u32;
        [words(&[kind, length]), body, words(&[length])].concat()
    };
    let packet = |(time_us, packet): &(u64, Vec<u8>)| {
        let (time_ns, length) = ((START_US + time_us) * 1000, packet.len() as u32);
        block(6, [words(&[0, (time_ns >> 32) as u32, time_ns as u32, length, length]), packet.clone()].concat())
    };
    let headers = [
        block(0x0a0d_0d0a, words(&[0x1a2b_3c4d, 1, u32::MAX, u32::MAX])),
        block(1, words(&[ETHERNET, 0, 0x0001_0009, 9, 0])),
    ];
    headers.into_iter().chain(packets.iter().map(packet)).flatten().collect()
}
