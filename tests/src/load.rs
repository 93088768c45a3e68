//! Throughput and latency under load: bulk TCP flows, with a ping beside them.

use std::{fmt, thread, time::Duration};

use crate::{percentile, tcp::Bulk, topology::Network};

const PINGS_PER_SECOND: u32 = 50;

#[derive(Clone, Copy, Debug)]
pub struct UnderLoad {
    pub wire_bps: f64,
    /// Jain's index.
    pub fairness: f64,
    /// The 95th percentile of the ping, above the median of an idle link.
    pub ping_ms: f64,
    pub pings_lost: usize,
    /// The median round trip of the bulk flows, above that of an idle link.
    pub queue_delay_ms: f64,
}

impl UnderLoad {
    pub fn measure(network: &Network, bulk: Bulk) -> Self {
        let idle = ping_ms(network, 20);
        let (count, mut loaded) = ((bulk.seconds * PINGS_PER_SECOND * 9 / 10) as usize, Vec::new());
        let transfer = bulk.run_while(network, || {
            thread::sleep(Duration::from_secs(bulk.warm_up_seconds.into()));
            loaded = ping_ms(network, count);
        });
        let pings_lost = count - loaded.len();
        let idle_ms = percentile(idle, 0.5);
        Self {
            wire_bps: transfer.wire_bps(),
            fairness: transfer.fairness(),
            ping_ms: percentile(loaded, 0.95) - idle_ms,
            pings_lost,
            queue_delay_ms: transfer.median_rtt_ms() - idle_ms,
        }
    }
}

impl fmt::Display for UnderLoad {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { wire_bps, fairness, ping_ms, pings_lost, queue_delay_ms } = self;
        let mbit = wire_bps / 1e6;
        write!(
            out,
            "{mbit:.2} Mbit/s, Jain {fairness:.3}, ping {ping_ms:+.2} ms ({pings_lost} lost), queue {queue_delay_ms:.1} ms"
        )
    }
}

/// The round trip of each ping that was answered.
pub fn ping_ms(network: &Network, count: usize) -> Vec<f64> {
    let interval_s = 1.0 / f64::from(PINGS_PER_SECOND);
    let output = network
        .sender
        .namespace
        .try_run(&format!("ping -n -W 1 -i {interval_s} -c {count} {}", network.receiver.ipv4))
        .stdout;
    output.split(" time=").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
}
