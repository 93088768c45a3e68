//! Rates and bursts, from the policy's text to the verdict.

use proptest::prelude::*;
use sluis::{api::counters::RuleCounters, offline::simulation::HostFrame, sys::programs::ProgramKind};
use sluis_core::{maps::counters::Tally, packet::frame::Segmentation};
use sluis_lab::frames::Ip;

use crate::twin::{MS, SECOND, Twin, seeded};

pub fn udp(frame_bytes: usize) -> Vec<u8> {
    Ip::udp("10.0.0.1", "10.0.0.2", 1000, 2000, frame_bytes).frame()
}

fn aggregate(segments: u32, segment_bytes: u32, counted: bool) -> HostFrame {
    let frame = Ip::tcp("10.0.0.1", "10.0.0.2", 1, 2, 0x10, (segments * segment_bytes) as usize).frame();
    let segmentation = Segmentation { payload_bytes: segment_bytes, segments: if counted { segments } else { 0 } };
    HostFrame { segmentation, ..Twin::frame(frame) }
}

#[test]
fn the_textbook_bucket_passes_bc_in_each_tc() {
    for mut twin in Twin::each(&[r#"cir = "8000bit"; bc = "4000bit"; refill = "interval""#]) {
        for (now_ns, passed) in [(0, 5), (499 * MS, 0), (500 * MS, 5), (999 * MS, 0), (5 * SECOND, 5)] {
            twin.now_ns = now_ns;
            assert_eq!(twin.burst(&udp(100), 8), passed, "at {now_ns} ns");
        }
        let counters = twin.counters(0);
        assert_eq!(counters.conform, Tally { packets: 15, bytes: 1500 });
        assert_eq!((counters.exceed, counters.dropped), (Tally { packets: 25, bytes: 2500 }, counters.exceed));
    }
}

#[test]
fn lost_fractions_none_at_one_kilobit() {
    let (mut twin, frame) = (Twin::tc(&[r#"cir = "1kbit""#]), udp(100));
    for millisecond in 0..=100_000 {
        twin.now_ns = millisecond * MS;
        twin.passes(&frame);
    }
    assert_eq!(twin.counters(0).conform.bytes, (2 * 1514 + 12_500) / 100 * 100);
}

#[test]
fn overflow_none_at_400_gigabit_or_after_30_idle_days() {
    for gigabits in [40, 400] {
        let (mut twin, frame) = (Twin::tc(&[format!(r#"cir = "{gigabits}gbit"; bc = "100kB""#)]), udp(1000));
        // Twice the rate: a frame of 8,000 bits in every 4,000 bit times.
        for _ in 0..2000 {
            twin.passes(&frame);
            twin.now_ns += 4000 / gigabits;
        }
        assert_eq!(twin.counters(0).conform.packets, 100 + 999);
        for idle_ns in [2 * SECOND, 30 * 86_400 * SECOND] {
            twin.now_ns += idle_ns;
            assert_eq!(twin.burst(&frame, 200), 100);
        }
    }
}

#[test]
fn aggregates_are_charged_for_the_headers_of_every_segment() {
    for counted in [true, false] {
        let mut twin = Twin::tc(&[r#"cir = "8kbit"; bc = "554B""#]);
        assert!(twin.send_frame(aggregate(6, 500, counted)).is_some(), "the first segment fits");
        assert_eq!(twin.counters(0).conform, Tally { packets: 6, bytes: 6 * 554 });
        // The debt is five segments, and the next one needs a sixth.
        twin.now_ns = 6 * 554 * MS - 1;
        assert!(twin.send_frame(aggregate(6, 500, counted)).is_none());
        twin.now_ns += 1;
        assert!(twin.send_frame(aggregate(6, 500, counted)).is_some());
    }
}

#[test]
fn aggregates_larger_than_bc_get_cir_in_the_long_run() {
    // The larger has 0 in its IP length field. Without a segment size, it is as XDP sees it.
    for (segments, segment_bytes) in [(44, 1460), (55, 1460), (44, 0)] {
        let mut twin = Twin::tc(&[r#"cir = "8mbit"; bc = "16kB""#]);
        let mut frame = aggregate(segments, 1460, false);
        frame.segmentation.payload_bytes = segment_bytes;
        for millisecond in 0..20_000 {
            twin.now_ns = millisecond * MS;
            twin.send_to_host_only(frame.clone());
        }
        let passed = twin.host.counters(0).conform;
        assert_eq!(passed.bytes, passed.packets * 1514);
        assert!((20_000_000..=20_016_000 + u64::from(segments) * 1514).contains(&passed.bytes), "{passed:?}");
    }
}

#[test]
fn packet_rates_count_segments_and_ignore_size() {
    let mut twin = Twin::tc(&[r#"cir = "0.5pps"; bc = "3pkt""#]);
    assert_eq!(twin.burst(&udp(1500), 2) + twin.burst(&udp(60), 2), 3);
    twin.now_ns = 2 * SECOND;
    assert!(twin.send_frame(aggregate(4, 100, true)).is_some());
    twin.now_ns = 10 * SECOND - 1;
    assert!(!twin.passes(&udp(60)));
    twin.now_ns += 1;
    assert!(twin.passes(&udp(60)));
}

#[test]
fn overhead_is_added_to_each_frame() {
    for (overhead, passed) in [(0, 12), (20, 10), (-40, 20)] {
        let mut twin = Twin::tc(&[format!(r#"cir = "1kbit"; bc = "1200B"; overhead = {overhead}"#)]);
        assert_eq!(twin.burst(&udp(100), 30), passed);
    }
}

#[test]
fn three_colour_meters_split_a_burst_as_their_rfc_says() {
    let meters = [
        (r#"be = "300B""#, [2, 3, 5]),
        (r#"pir = "2kbit"; be = "300B""#, [2, 1, 7]),
        (r#"eir = "2kbit"; be = "400B""#, [2, 4, 4]),
    ];
    for (keys, expected) in meters {
        for mut twin in Twin::each(&[format!(r#"cir = "1kbit"; bc = "200B"; exceed = "pass"; {keys}"#)]) {
            twin.burst(&udp(100), 10);
            let counters = twin.counters(0);
            assert_eq!(
                [counters.conform, counters.exceed, counters.violate].map(|tally| tally.packets),
                expected,
                "{keys}"
            );
            assert_eq!(counters.dropped, counters.violate);
        }
    }
}

#[test]
fn with_no_bc_every_token_goes_to_be() {
    for keys in ["", r#"refill = "interval""#, r#"per = "src""#, r#"per = "src"; total = "8kbit""#] {
        for mut twin in Twin::each(&[format!(r#"cir = "8kbit"; bc = "0B"; be = "4096B"; exceed = "pass"; {keys}"#)]) {
            for (now_ns, passed) in [(0, 4), (1024 * MS - 1, 0), (1024 * MS, 1), (60 * SECOND, 4)] {
                twin.now_ns = now_ns;
                assert_eq!(twin.burst(&udp(1024), 10), passed, "{keys} at {now_ns} ns");
            }
            let counters = twin.counters(0);
            assert_eq!([counters.conform, counters.exceed, counters.violate].map(|tally| tally.packets), [0, 9, 31]);
        }
    }
}

#[test]
fn a_colour_aware_meter_never_improves_a_colour() {
    let mut twin = Twin::tc(&[r#"cir = "1mbit"; pir = "2mbit"; exceed = "pass"; color-aware = true"#]);
    for dscp in 0..64 {
        twin.passes(&Ip::udp("::1", "::2", 1, 2, 100).with_traffic_class(dscp << 2).frame());
    }
    let counters = twin.counters(0);
    assert_eq!([counters.conform, counters.exceed, counters.violate].map(|tally| tally.packets), [56, 4, 4]);
}

#[test]
fn a_large_default_bucket_drops_one_flight_early_and_loses_no_token() {
    for (bc, is_local, expects_early_loss) in [("", false, true), ("", true, false), (r#"bc = "250ms""#, false, false)]
    {
        let mut twin = Twin::new(ProgramKind::TcEgress, &[format!(r#"cir = "100mbit"; {bc}"#)]);
        let mut first_loss_after_bytes = None;
        for step in 0..10_000 {
            twin.now_ns = SECOND + step * 2000;
            if twin.send_frame(HostFrame { is_local, ..aggregate(2, 1460, true) }).is_none() {
                first_loss_after_bytes.get_or_insert_with(|| twin.counters(0).conform.bytes);
            }
        }
        // Single frames take what the taper has kept from the aggregates.
        twin.burst(&udp(1514), 8);
        assert_eq!(first_loss_after_bytes.unwrap() < 3_125_000, expects_early_loss);
        assert!(twin.counters(0).conform.bytes.abs_diff(3_125_000 + 250_000) < 2 * 1514);
    }
}

#[test]
fn a_default_bucket_keeps_its_last_tokens_for_small_aggregates_and_loses_none() {
    for (bc, is_local, tapers) in [("", false, true), ("", true, false), (r#"bc = "250ms""#, false, false)] {
        let mut twin = Twin::new(ProgramKind::TcEgress, &[format!(r#"cir = "40mbit"; {bc}"#)]);
        let mut level_after = |segments, segment_bytes| {
            let frame = HostFrame { is_local, ..aggregate(segments, segment_bytes, true) };
            while twin.send_frame(frame.clone()).is_some() {}
            1_250_000 - twin.counters(0).conform.bytes as i64
        };
        for (segments, segment_bytes) in [(2, 1460), (2, 446)] {
            let (size, level) = (i64::from(segments * (segment_bytes + 54)), level_after(segments, segment_bytes));
            assert!(if tapers { (3 * size..4 * size).contains(&level) } else { level < size }, "{level}");
        }
        assert!(level_after(1, 46) < 100);
    }
}

#[test]
fn aggregates_of_any_size_get_cir_from_a_default_bucket() {
    for (mbit, segments) in [(1, 44), (8, 44), (8, 300), (100, 2), (100, 300)] {
        let (mut twin, frame) = (Twin::tc(&[format!(r#"cir = "{mbit}mbit""#)]), aggregate(segments, 1460, true));
        let step_ns = u64::from(segments) * 1514 * 8 * 1000 / mbit / 2;
        for step in 0..=10 * SECOND / step_ns {
            twin.now_ns = step * step_ns;
            twin.send_to_host_only(frame.clone());
        }
        let beyond_cir = twin.host.counters(0).conform.bytes as i64 - (twin.now_ns * mbit / 8000) as i64;
        assert!((0..=mbit as i64 * 31_250 + i64::from(segments) * 1514).contains(&beyond_cir), "{beyond_cir}");
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn burst_too_large_never_with_only_cir_given(
        kilobits in 1..2000u64,
        packets in prop::collection::vec((prop_oneof![4 => 0..MS, 1 => 0..400 * MS], 1..=2u32, 100..1460u32), 300),
    ) {
        let mut twin = Twin::tc(&[format!(r#"cir = "{kilobits}kbit""#)]);
        let mut passed = Vec::new();
        for (pause_ns, segments, segment_bytes) in packets {
            twin.now_ns += pause_ns;
            if twin.send_frame(aggregate(segments, segment_bytes, true)).is_some() {
                passed.push((twin.now_ns, 8 * u64::from(segments * (segment_bytes + 54))));
            }
        }
        let bc = (kilobits * 250).max(2 * 1514 * 8);
        for (first, &(start_ns, _)) in passed.iter().enumerate() {
            let mut bits_before_last = 0;
            for &(now_ns, bits) in &passed[first..] {
                prop_assert!(bits_before_last <= bc + (now_ns - start_ns) * kilobits / MS);
                bits_before_last += bits;
            }
        }
    }

    #[test]
    fn the_kernel_agrees_with_the_host_on_any_meter(
        bits_per_s in (0..40u32).prop_flat_map(|bits| 1u64 << bits..=(2u64 << bits).min(500_000_000_000).max(1 << bits)),
        meter in prop::sample::select(vec!["", "be = \"3kB\"", "pir = \"1tbit\"; be = \"3kB\"", "eir = \"1mbit\"; color-aware = true"]),
        refill in prop::sample::select(vec!["continuous", "interval"]),
        per in prop::sample::select(vec!["", "per = \"flow\"; max-flows = 4", "per = \"flow\"; total = \"2mbit\""]),
        packets in prop::collection::vec((0..8000u64, 60..1500usize, 0..8u16, any::<u8>()), 300),
    ) {
        let keys = format!(r#"cir = "{bits_per_s}bit"; bc = "2kB"; exceed = "ecn"; refill = "{refill}"; {meter}; {per}"#);
        for mut twin in Twin::each(&[keys]) {
            for &(pause_bits, frame_bytes, port, class) in &packets {
                twin.now_ns += pause_bits * SECOND / bits_per_s / 4;
                twin.passes(&Ip::udp("10.0.0.1", "10.0.0.2", port, 9, frame_bytes).with_traffic_class(class).frame());
            }
            prop_assert_eq!(RuleCounters::from(twin.counters(0)).offered().packets, 300);
        }
    }
}
