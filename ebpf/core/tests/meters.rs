//! The meters against literal models of their RFCs, on a virtual clock, packet by packet.

use proptest::{prelude::*, test_runner::RngSeed};
use sluis_core::{
    meter::{
        Algorithm, Buckets, Color, Meter,
        bucket::{Cost, Profile},
        clock::{Clock, NS_PER_S},
    },
    word::Word,
};

#[derive(Clone, Copy, Debug)]
struct Parameters {
    algorithm: Algorithm,
    cir: u64,
    cbs: u64,
    /// PIR or EIR.
    second_rate: u64,
    /// EBS or PBS.
    second_burst: u64,
}

/// The RFCs as they are written: two counts that are topped up as tokens arrive. It shares no code
/// and no arithmetic with the product.
struct Model {
    parameters: Parameters,
    tc: u128,
    /// Te or Tp.
    second: u128,
    last_ns: u128,
}

impl Model {
    fn new(parameters: Parameters) -> Self {
        Self { parameters, tc: parameters.cbs.into(), second: parameters.second_burst.into(), last_ns: 0 }
    }

    fn color(&mut self, now_ns: u128, size: u128, arrival: Color) -> Color {
        let Parameters { algorithm, cir, cbs, second_rate, second_burst } = self.parameters;
        let arrived =
            |rate: u64| now_ns * u128::from(rate) / 1_000_000_000 - self.last_ns * u128::from(rate) / 1_000_000_000;
        let to_committed = arrived(cir).min(u128::from(cbs) - self.tc);
        // RFC 2697: "if Tc is less than CBS, Tc is incremented by one, else if Te is less than EBS, Te is".
        let to_second =
            if algorithm == Algorithm::Rfc2697 { arrived(cir) - to_committed } else { arrived(second_rate) };
        self.tc += to_committed;
        self.second = (self.second + to_second).min(second_burst.into());
        self.last_ns = now_ns;

        let fits_committed = arrival == Color::Green && self.tc >= size;
        let fits_second = arrival != Color::Red && self.second >= size;
        let (color, from_committed, from_second) = match algorithm {
            Algorithm::Rfc2698 if !fits_second => (Color::Red, 0, 0),
            Algorithm::Rfc2698 if !fits_committed => (Color::Yellow, 0, size),
            Algorithm::Rfc2698 => (Color::Green, size, size),
            _ if fits_committed => (Color::Green, size, 0),
            Algorithm::TwoColor => (Color::Yellow, 0, 0),
            _ if fits_second => (Color::Yellow, 0, size),
            _ => (Color::Red, 0, 0),
        };
        self.tc -= from_committed;
        self.second -= from_second;
        color
    }
}

fn profile(rate: u64, burst: u64) -> Profile {
    Profile::new(Clock::new(0, rate, 0), burst)
}

fn whole(tokens: u64) -> Cost {
    Cost { needed: tokens as i64, charged: tokens as i64 }
}

/// Spread evenly over the orders of magnitude.
fn up_to(max: u64) -> impl Strategy<Value = u64> {
    (0..=max.ilog2(), any::<u64>()).prop_map(move |(bits, random)| (1 << bits | random & ((1 << bits) - 1)).min(max))
}

fn parameters() -> impl Strategy<Value = Parameters> {
    let algorithms = vec![Algorithm::TwoColor, Algorithm::Rfc2697, Algorithm::Rfc2698, Algorithm::Rfc4115];
    (
        prop::sample::select(algorithms),
        up_to(1_000_000_000_000),
        up_to(1_000_000_000_000),
        prop_oneof![1 => Just(0), 7 => 512..200_000u64],
        0..200_000u64,
    )
        .prop_map(|(algorithm, cir, second_rate, cbs, second_burst)| Parameters {
            algorithm,
            cir,
            cbs,
            second_rate,
            second_burst,
        })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(2697), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_packet_gets_the_colour_that_its_rfc_gives(
        parameters in parameters(),
        is_color_aware: bool,
        // The pause before a packet is in bit times, so that buckets hover near empty at any rate.
        packets in prop::collection::vec((up_to(400_000), 1..=24_000u64, 0..8u8), 300),
    ) {
        let Parameters { algorithm, cir, cbs, second_rate, second_burst } = parameters;
        let committed = profile(cir, cbs);
        let second = if algorithm == Algorithm::Rfc2697 { profile(cir, cbs + second_burst) } else { profile(second_rate, second_burst) };
        let (mut model, buckets, mut now_ns) = (Model::new(parameters), Buckets::default(), 0);
        for (pause_bits, size, dice) in packets {
            now_ns += pause_bits * NS_PER_S / cir;
            let arrival = match dice {
                0 if is_color_aware && algorithm != Algorithm::TwoColor => Color::Red,
                1 if is_color_aware && algorithm != Algorithm::TwoColor => Color::Yellow,
                _ => Color::Green,
            };
            let meter = Meter { algorithm, committed: committed.at(now_ns), second: second.at(now_ns) };
            prop_assert_eq!(meter.color(&buckets, whole(size), arrival), model.color(now_ns.into(), size.into(), arrival));
        }
    }

    #[test]
    fn a_clock_is_exact_at_any_rate_and_age(rate in up_to(1_000_000_000_000), age_ns in up_to(u64::MAX)) {
        let clock = Clock::new(0, rate, 0);
        let exact = u128::from(age_ns) * u128::from(rate) / 1_000_000_000;
        prop_assert_eq!(clock.minted(age_ns).wrapping_sub(clock.minted(0)), exact as u64);
    }

    #[test]
    fn a_change_of_rate_keeps_the_level(old in up_to(1 << 39), new in up_to(1 << 39), at_ns in up_to(1 << 50)) {
        let (running, bucket) = (profile(old, 1 << 45), Word::default());
        running.at(at_ns).charge(&bucket, 1 << 44);
        let start_ns = at_ns + 10_000_000;
        let next = profile(new, 1 << 45).continuing(&running, start_ns);
        for now_ns in [at_ns, start_ns - 1, start_ns] {
            prop_assert_eq!(next.at(now_ns).level(&bucket), running.at(now_ns).level(&bucket));
        }
        prop_assert_eq!(next.at(start_ns + NS_PER_S).level(&bucket), next.at(start_ns).level(&bucket) + new as i64);
    }
}

#[test]
fn a_packet_fits_exactly_when_the_level_reaches_its_size() {
    let (profile, bucket) = (profile(8000, 4000), Word::default());
    assert!(!profile.at(0).take(&bucket, whole(4001)));
    assert!(profile.at(0).take(&bucket, whole(4000)));
    assert!(!profile.at(99_999_999).take(&bucket, whole(800)));
    assert!(profile.at(100_000_000).take(&bucket, whole(800)));
}

#[test]
fn interval_refill_brings_bc_whole_once_every_tc() {
    let (profile, bucket) = (Profile::new(Clock::new(0, 8000, 4000), 4000), Word::default());
    assert!(profile.at(300_000_000).take(&bucket, whole(4000)));
    assert_eq!(profile.at(499_999_999).level(&bucket), 0);
    assert_eq!(profile.at(500_000_000).level(&bucket), 4000);
    assert_eq!(profile.at(10 * NS_PER_S).level(&bucket), 4000);
}

#[test]
fn a_bucket_is_exactly_full_after_any_idle_time() {
    const DAY_NS: u64 = 86_400 * NS_PER_S;
    for rate in [1, 40_000_000_000, 400_000_000_000, 1_000_000_000_000] {
        let (profile, bucket) = (profile(rate, rate), Word::default());
        assert!(profile.at(0).take(&bucket, whole(rate)));
        // At 1 Tbit/s the count turns negative after 107 days, and wraps after 214.
        for idle_ns in [2 * NS_PER_S].into_iter().chain((1..=3650).map(|days| days * DAY_NS)) {
            assert_eq!(profile.at(idle_ns).level(&bucket), rate as i64, "{rate} bit/s, idle for {idle_ns} ns");
        }
    }
}

#[test]
fn racing_threads_take_exactly_the_burst() {
    for _ in 0..200 {
        let (supply, bucket, start) = (profile(1, 1_000_000).at(0), Word::default(), std::sync::Barrier::new(4));
        let race = || {
            start.wait();
            (0..1000).filter(|_| supply.take(&bucket, whole(1000))).count()
        };
        let taken: usize =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(race)).map(|racer| racer.join().unwrap()))
                .iter()
                .sum();
        assert_eq!(taken, 1000);
    }
}

#[test]
fn a_bucket_that_another_clock_has_charged_is_full() {
    let clock = |start_ns, random| Profile::new(Clock::new(start_ns, 100_000_000, 0).scattered(random), 1000);
    let now_ns = 30 * 86_400 * NS_PER_S;
    for (old, new) in [(0, 1), (1, 0), (2047, 0), (0, 2047)] {
        let bucket = Word::default();
        assert!(clock(0, old).at(now_ns).take(&bucket, whole(1000)));
        assert_eq!(clock(now_ns, new).at(now_ns).level(&bucket), 1000);
    }
}
