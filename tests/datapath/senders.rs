//! Senders that behave like TCP, through shapers on a virtual clock.

use std::{cmp::Reverse, collections::BinaryHeap};

use sluis::{
    interface::Interface,
    offline::simulation::{HostFrame, Simulation},
    sys::programs::ProgramKind,
};
use sluis_core::{
    hash::mix,
    packet::{Direction, frame::Segmentation},
    pipeline::Verdict,
};
use sluis_lab::{assert_within, frames::Ip};

use crate::twin::{MS, SECOND, Twin};

const PAYLOAD_BYTES: u32 = 1460;
const FRAME_BITS: f64 = 8.0 * 1514.0;
const WARM_UP_NS: u64 = 3 * SECOND;
const MEASURED_NS: u64 = 6 * SECOND;

/// Its window grows by a frame in each round trip, and falls as CUBIC's does.
struct Sender {
    port: u16,
    /// The most frames that it puts in one aggregate.
    segments: u32,
    window: f64,
    in_flight: u32,
    /// When all that it has sent will have left.
    tail_ns: u64,
    recovers_at_ns: u64,
    measured_bits: f64,
}

impl Sender {
    fn new(port: u16, segments: u32) -> Self {
        Self { port, segments, window: 10.0, in_flight: 0, tail_ns: 0, recovers_at_ns: 0, measured_bits: 0.0 }
    }

    fn aggregate(&self, segments: u32) -> HostFrame {
        let bytes = Ip::tcp("10.0.0.1", "10.0.0.2", 9, self.port, 0x10, (segments * PAYLOAD_BYTES) as usize).frame();
        HostFrame { segmentation: Segmentation { payload_bytes: PAYLOAD_BYTES, segments }, ..Twin::frame(bytes) }
    }

    /// Returns when each aggregate is acknowledged or found lost, with its frames.
    fn fill_window(&mut self, simulation: &Simulation, now_ns: u64) -> Vec<(u64, u32)> {
        let (mut answers, segments) = (Vec::new(), self.segments.min(self.window as u32 / 2));
        while self.in_flight + segments <= self.window as u32 {
            match simulation.decide(&mut self.aggregate(segments), Direction::Egress, now_ns) {
                Verdict::Enqueue { departure_ns, .. } => {
                    self.tail_ns = self.tail_ns.max(departure_ns);
                    self.window += f64::from(segments) / self.window;
                    self.measured_bits += if now_ns > WARM_UP_NS { f64::from(segments) * FRAME_BITS } else { 0.0 };
                }
                _ if now_ns < self.recovers_at_ns => {}
                _ => (self.window, self.recovers_at_ns) = ((0.7 * self.window).max(2.0), self.tail_ns + MS),
            }
            self.in_flight += segments;
            answers.push((self.tail_ns.max(now_ns) + MS / 10 + mix(now_ns) % (MS / 10), segments));
        }
        answers
    }
}

/// The rate of each, in Mbit/s.
fn shares(simulation: &Simulation, segments: [u32; 3]) -> [f64; 3] {
    let mut senders = [0, 1, 2].map(|port| Sender::new(port, segments[usize::from(port)]));
    let mut answers: BinaryHeap<_> = (0..senders.len()).map(|number| Reverse((0, number, 0))).collect();
    while let Some(Reverse((now_ns, number, frames))) = answers.pop().filter(|next| next.0.0 < WARM_UP_NS + MEASURED_NS)
    {
        senders[number].in_flight -= frames;
        let sent = senders[number].fill_window(simulation, now_ns);
        answers.extend(sent.into_iter().map(|(time_ns, frames)| Reverse((time_ns, number, frames))));
    }
    senders.map(|sender| sender.measured_bits * 1e3 / MEASURED_NS as f64)
}

#[test]
fn a_share_does_not_depend_on_the_size_of_the_aggregates() {
    let groups = "[[group]]\nname = 'top'\ncir = '20mbit'\n[[group]]\nname = 'inner'\ncir = '10mbit'\nparent = 'top'\n";
    let cases = [
        ([(10, "top"), (2, "inner"), (3, "inner")], [10.0, 4.0, 6.0]),
        ([(2, "top"), (5, "top"), (1, "top")], [5.0, 12.5, 2.5]),
    ];
    for (children, expected) in cases {
        let rule = |(port, (mbit, parent))| {
            format!("match = {{ dst-port = {port} }}; cir = '{mbit}mbit'; parent = '{parent}'; exceed = 'shape'")
        };
        let policy = Twin::policy(ProgramKind::TcEgress, groups, &(0..).zip(children).map(rule).collect::<Vec<_>>());
        for segments in [[1, 1, 1], [2, 2, 2], [2, 1, 2], [2, 1, 4], [2, 4, 1], [4, 1, 4], [8, 2, 8], [1, 8, 2]] {
            let rates = shares(&Simulation::new(&policy, &[Interface::ethernet(1, "lo")]), segments);
            for (mbit, expected) in rates.into_iter().zip(expected) {
                assert_within(&format!("{children:?} in aggregates of {segments:?}"), mbit, expected, 0.03);
            }
        }
    }
}

#[test]
fn a_sender_that_ignores_loss_loses_too_little_to_take_the_shaper_for_a_policer() {
    let policy = Twin::policy(ProgramKind::TcEgress, "", &["cir = '10mbit'; exceed = 'shape'"]);
    for segments in [9, 13, 26, 44] {
        let simulation = Simulation::new(&policy, &[Interface::ethernet(1, "lo")]);
        let (mut sender, mut answers) = (Sender::new(1, segments), BinaryHeap::from([Reverse((0, 0))]));
        while let Some(Reverse((now_ns, frames))) = answers.pop().filter(|next| next.0.0 < 20 * SECOND) {
            (sender.in_flight, sender.window) = (sender.in_flight - frames, f64::from(2 * segments));
            answers.extend(sender.fill_window(&simulation, now_ns).into_iter().map(Reverse));
        }
        let counters = simulation.counters(0);
        let (lost, sent) = (counters.dropped.packets, counters.conform.packets + counters.exceed.packets);
        assert!((1..=sent / 8).contains(&lost), "in aggregates of {segments}, it lost {lost} of {sent} frames");
    }
}
