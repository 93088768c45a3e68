//! One policy in the kernel and on the host at once.

use aya::programs::{Program, TestRun, TestRunOptions};
use proptest::test_runner::{Config, RngSeed};
use sluis::{
    interface::Interface,
    offline::simulation::{HostFrame, Simulation},
    policy::Policy,
    sys::programs::{ProgramKind, Programs},
};
use sluis_core::{error::Error, maps::counters::RuleCounters, packet::Direction, pipeline::Verdict};
use sluis_lab::daemon::rule;

pub const MS: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MS;
/// A test run pretends to happen on the loopback interface, without touching it.
const LOOPBACK: u32 = 1;

/// The offsets of `mark`, `ingress_ifindex`, `tstamp`, `gso_segs` and `gso_size` in `struct __sk_buff`, in 32-bit words.
const MARK: usize = 2;
const INGRESS_IFINDEX: usize = 9;
const TIMESTAMP: usize = 38;
const GSO_SEGMENTS: usize = 41;
const GSO_SIZE: usize = 44;
type Context = [u32; 48];
/// Every packet comes with a wall-clock time on it, as a forwarded one can.
const FOREIGN_TIMESTAMP_NS: u64 = 1_800_000_000 * SECOND;

pub fn seeded(cases: u32) -> Config {
    let cases = if sluis_lab::is_emulated() { cases.div_ceil(8) } else { cases };
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 50, ..Config::default() }
}

pub struct Twin {
    pub host: Simulation,
    pub kernel: Programs,
    program: ProgramKind,
    pub now_ns: u64,
}

impl Twin {
    /// Each of `rules` is the keys of one rule, as [`rule`] takes them.
    pub fn new(program: ProgramKind, rules: &[impl AsRef<str>]) -> Self {
        Self::with_tables(program, "", rules)
    }

    pub fn tc(rules: &[impl AsRef<str>]) -> Self {
        Self::new(ProgramKind::TcIngress, rules)
    }

    /// On each hook in turn.
    pub fn each(rules: &[impl AsRef<str>]) -> impl Iterator<Item = Self> {
        [ProgramKind::TcIngress, ProgramKind::TcEgress, ProgramKind::Xdp]
            .into_iter()
            .map(|program| Self::new(program, rules))
    }

    pub fn with_tables(program: ProgramKind, tables: &str, rules: &[impl AsRef<str>]) -> Self {
        Self::of_policy(program, &Self::policy(program, tables, rules))
    }

    pub fn policy(program: ProgramKind, tables: &str, rules: &[impl AsRef<str>]) -> Policy {
        let direction = if program == ProgramKind::TcEgress { "egress" } else { "ingress" };
        let rules = rules
            .iter()
            .enumerate()
            .map(|(position, keys)| rule(&position.to_string(), "lo", direction, keys.as_ref()));
        sluis::store::user_files::parse_policy(&(rules.collect::<String>() + tables))
            .unwrap_or_else(|errors| panic!("{errors}"))
            .policy
    }

    pub fn of_policy(program: ProgramKind, policy: &Policy) -> Self {
        let mut host = Simulation::new(policy, &[Interface::ethernet(LOOPBACK, "lo")]);
        host.compiled.features.has_virtual_clock = true;

        let mut kernel =
            Programs::new(&host.compiled.tables(), None).expect("this needs root: run it with `cargo xtask test`");
        let keyed = host.compiled.rules.iter().filter(|rule| rule.keying.slots > 0);
        kernel
            .maps
            .create_flow_tables(&keyed.map(|rule| (rule.buckets_id, rule.keying.blocks())).collect::<Vec<_>>())
            .unwrap();
        if !host.accounts.is_empty() {
            kernel.maps.add_account_pages(0..1).unwrap();
        }
        kernel.load(program).unwrap();
        kernel.install(program).unwrap();
        Self { host, kernel, program, now_ns: 0 }
    }

    pub fn frame(bytes: Vec<u8>) -> HostFrame {
        HostFrame::new(bytes, LOOPBACK)
    }

    /// Returns the frame as it goes on, or `None` if it is dropped.
    #[track_caller]
    pub fn send_frame(&mut self, frame: HostFrame) -> Option<HostFrame> {
        self.send_to_both(frame).map(|(frame, _)| frame)
    }

    /// How long a shaper holds the frame; `None` if it is dropped.
    #[track_caller]
    pub fn delay_ns(&mut self, bytes: &[u8]) -> Option<u64> {
        self.send_to_both(Self::frame(bytes.to_vec())).map(|(_, departure_ns)| departure_ns - self.now_ns)
    }

    #[track_caller]
    fn send_to_both(&mut self, frame: HostFrame) -> Option<(HostFrame, u64)> {
        self.kernel.set_virtual_time(self.now_ns);
        let in_kernel = run_in_kernel(self.kernel.program(self.program).unwrap(), frame.clone(), 1);
        let on_host = self.send_to_host_only(frame);
        assert_eq!(in_kernel, on_host, "the kernel and the host disagree");
        on_host
    }

    /// For what a test run cannot express: frames over a page long, and tags beside the bytes.
    /// Returns the frame with its timestamp.
    pub fn send_to_host_only(&self, mut frame: HostFrame) -> Option<(HostFrame, u64)> {
        let direction = if self.program == ProgramKind::TcEgress { Direction::Egress } else { Direction::Ingress };
        match self.host.decide(&mut frame, direction, self.now_ns) {
            Verdict::Drop => None,
            Verdict::Pass => Some((frame, FOREIGN_TIMESTAMP_NS)),
            Verdict::Enqueue { departure_ns, .. } => Some((frame, departure_ns)),
        }
    }

    #[track_caller]
    pub fn passes(&mut self, bytes: &[u8]) -> bool {
        self.send_frame(Self::frame(bytes.to_vec())).is_some()
    }

    /// How many of `count` copies, sent at one instant, pass.
    #[track_caller]
    pub fn burst(&mut self, bytes: &[u8], count: usize) -> usize {
        (0..count).filter(|_| self.passes(bytes)).count()
    }

    /// The position of the rule that takes the frame.
    #[track_caller]
    pub fn matched_rule(&mut self, frame: HostFrame) -> Option<usize> {
        let before: Vec<_> = (0..self.host.compiled.rules.len()).map(|position| self.host.counters(position)).collect();
        self.send_frame(frame);
        let matched_rule = (0..before.len()).find(|&position| self.host.counters(position) != before[position]);
        matched_rule.inspect(|&position| _ = self.counters(position))
    }

    #[track_caller]
    pub fn rule_for(&mut self, bytes: &[u8]) -> Option<usize> {
        self.matched_rule(Self::frame(bytes.to_vec()))
    }

    #[track_caller]
    pub fn counters(&self, position: usize) -> RuleCounters {
        assert!(Error::all().all(|error| self.kernel.maps.errors(error).unwrap() == self.host.errors(error)));
        assert_eq!(self.kernel.maps.totals().unwrap(), self.host.totals());
        assert_eq!(self.kernel.maps.counters(position as u32).unwrap(), self.host.counters(position));
        self.host.counters(position)
    }
}

/// The result is that of the last of `repeat` runs.
#[track_caller]
pub fn run_in_kernel(program: &Program, mut frame: HostFrame, repeat: u32) -> Option<(HostFrame, u64)> {
    let mut context: Context = [0; _];
    (context[MARK], context[GSO_SEGMENTS], context[GSO_SIZE]) =
        (frame.mark, frame.segmentation.segments, frame.segmentation.payload_bytes);
    context[INGRESS_IFINDEX] = if frame.is_local { 0 } else { LOOPBACK };
    context[TIMESTAMP..][..2].copy_from_slice(bytemuck::cast_slice(&[FOREIGN_TIMESTAMP_NS]));
    let (bytes_in, context_in) = (frame.bytes.clone(), context);
    let mut options = TestRunOptions::new();
    (options.data_in, options.data_out, options.repeat) = (Some(&bytes_in[..]), Some(&mut frame.bytes[..]), repeat);
    let (result, pass, drop) = match program {
        Program::Xdp(program) => (program.test_run(options), 2, 1),
        Program::SchedClassifier(program) => {
            options.ctx_in = Some(bytemuck::bytes_of(&context_in));
            options.ctx_out = Some(bytemuck::bytes_of_mut(&mut context));
            (program.test_run(options), u32::MAX, 2)
        }
        _ => unreachable!(),
    };
    let verdict = result.unwrap().return_value;
    assert!(verdict == pass || verdict == drop, "the program returned {verdict}");
    let timestamp_ns = bytemuck::cast([context[TIMESTAMP], context[TIMESTAMP + 1]]);
    (verdict == pass).then_some((HostFrame { mark: context[MARK], ..frame }, timestamp_ns))
}
