//! The shaper's decisions on a virtual clock.

use proptest::prelude::*;
use sluis::sys::programs::ProgramKind;
use sluis_lab::frames::Ip;

use crate::twin::{MS, SECOND, Twin, seeded};

fn shaper(keys: &str) -> Twin {
    let mut twin = Twin::new(ProgramKind::TcEgress, &[format!(r#"exceed = "shape"; {keys}"#)]);
    twin.now_ns = SECOND;
    twin
}

fn flow(port: u16, frame_bytes: usize) -> Vec<u8> {
    Ip::udp("10.0.0.1", "10.0.0.2", port, 9, frame_bytes).frame()
}

#[test]
fn a_leaky_bucket_spaces_packets_evenly_up_to_max_delay_and_charges_no_drop() {
    let mut twin = shaper(r#"cir = "1mbit"; bc = "0bit"; max-delay = "30ms""#);
    let delays = [(); 6].map(|()| twin.delay_ns(&flow(1, 1250)));
    assert_eq!(delays, [Some(0), Some(10 * MS), Some(20 * MS), Some(30 * MS), None, None]);
    twin.now_ns += 10 * MS;
    assert_eq!(twin.delay_ns(&flow(1, 1250)), Some(30 * MS));
    let counters = twin.counters(0);
    assert_eq!((counters.delayed.packets, counters.delay_ns, counters.dropped.packets), (4, 90 * MS, 2));
}

#[test]
fn a_sparse_flow_passes_a_full_queue_and_is_charged() {
    let mut twin = shaper(r#"cir = "10mbit"; bc = "0bit"; max-delay = "1s""#);
    let last_ns = (0..200).filter_map(|_| twin.delay_ns(&flow(1, 1250))).last().unwrap();
    assert_eq!([(); 2].map(|()| twin.delay_ns(&flow(2, 125))), [Some(0); 2]);
    assert_eq!(twin.delay_ns(&flow(1, 1250)), Some(last_ns + MS + 2 * MS / 10));
}

#[test]
fn a_standing_queue_is_signalled_after_an_interval_by_mark_or_by_drop() {
    for ecn in [0, 2] {
        let mut twin = shaper(r#"cir = "10mbit""#);
        let frame = Ip::udp("10.0.0.1", "10.0.0.2", 1, 9, 1250).with_traffic_class(ecn).frame();
        twin.burst(&frame, 50);
        for step in 1..=1000 {
            twin.now_ns += MS;
            twin.passes(&frame);
            let counters = twin.host.counters(0);
            assert!(step > 90 || counters.dropped.packets + counters.ecn_marked.packets == 0);
        }
        let counters = twin.counters(0);
        assert_eq!((counters.dropped.packets > 0, counters.ecn_marked.packets > 0), (ecn == 0, ecn != 0));
        assert!(
            ecn != 0 || twin.delay_ns(&frame).is_some_and(|delay_ns| delay_ns <= 6 * MS),
            "the drops have shortened the queue"
        );
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn no_flow_is_reordered_no_packet_waits_past_max_delay_and_the_rate_holds(
        mbit in 1..200u64,
        per in prop::sample::select(vec!["", "per = \"flow\"; total = \"RATE\""]),
        packets in prop::collection::vec((0..8000u64, prop_oneof![0..3u16, 0..200u16], 60..1514usize), 1500),
    ) {
        let mut twin = shaper(&format!(r#"cir = "RATE"; max-delay = "20ms"; {per}"#).replace("RATE", &format!("{mbit}mbit")));
        let (mut last_departures, mut passed_bits) = ([0; 200], 0);
        for (pause_bits, port, frame_bytes) in packets {
            twin.now_ns += pause_bits * 1000 / mbit;
            let Some(delay_ns) = twin.delay_ns(&flow(port, frame_bytes)) else { continue };
            prop_assert!(delay_ns <= 20 * MS && twin.now_ns + delay_ns >= last_departures[usize::from(port)]);
            last_departures[usize::from(port)] = twin.now_ns + delay_ns;
            // Bc, and the debt that sparse packets may run up.
            prop_assert!(passed_bits <= (twin.now_ns - SECOND + 41 * MS) * mbit / 1000 + 8 * 72_000);
            passed_bits += 8 * frame_bytes as u64;
        }
    }
}
