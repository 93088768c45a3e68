//! `sluis replay`: a capture through the host build of the data path, on the capture's own clock.

mod capture;
mod plot;
mod victims;

use std::{fmt, io, path::Path};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use sluis_core::{
    packet::{Direction, frame::Segmentation},
    pipeline::Verdict,
};

use self::{
    capture::{Ending, Record},
    plot::Timeline,
    victims::{Victim, Victims},
};
use super::simulation::{HostFrame, Simulation};
use crate::{
    api::{
        counters::{Balance, RuleCounters, Tally},
        explain::HookChoice,
        status::Report,
        subscribers::StatementRow,
    },
    interface::{Framing, Interface},
    policy::{Policy, names, subscribers::Subscriber},
    problem::Problem,
    store::user_files,
    units::print::{self, printable},
};

/// No frame on a wire is longer, so a longer record must be an aggregate.
const LARGEST_JUMBO_BYTES: u32 = 9300;

#[derive(Serialize)]
pub struct Replay {
    #[serde(flatten)]
    pub report: Report,
    capture: Summary,
    victims: Vec<Victim>,
    /// Those that had traffic.
    subscribers: Vec<StatementRow>,
}

#[derive(Default, Serialize)]
struct Summary {
    packets: u64,
    bytes: u64,
    duration_ns: u64,
}

struct Player {
    simulation: Simulation,
    direction: Direction,
    splits_aggregates: bool,
    start_ns: Option<u64>,
    summary: Summary,
    largest_bytes: u32,
    victims: Victims,
    all_traffic: Timeline,
    /// For each rule: its timeline, and its counters before the packet at hand.
    rules: Vec<(Timeline, RuleCounters)>,
}

pub fn run(
    policy: &Policy,
    capture: &Path,
    hook: &HookChoice,
    mtu_bytes: Option<u32>,
    plot: Option<&Path>,
) -> Result<Replay> {
    let (name, direction) = hook.resolve(policy)?;
    // One capture can hold both framings.
    let interfaces = [Framing::Ethernet, Framing::RawIp].map(|framing| {
        let standard = Interface::ethernet(ifindex(framing), &name);
        Interface { framing, mtu_bytes: mtu_bytes.unwrap_or(standard.mtu_bytes), ..standard }
    });
    let mut player = Player {
        simulation: Simulation::new(policy, &interfaces),
        direction,
        splits_aggregates: mtu_bytes.is_some(),
        start_ns: None,
        summary: Summary::default(),
        largest_bytes: 0,
        victims: Victims::default(),
        all_traffic: Timeline::default(),
        rules: vec![Default::default(); policy.traffic_entries().count()],
    };
    let ending = read_with_progress(capture, |record| player.play(record))
        .with_context(|| format!("cannot replay {}", capture.display()))?;

    let mut report =
        Report { totals: Some(player.simulation.totals().into()), ..Report::of_policy(policy, &interfaces) };
    for (position, rule) in report.traffic_entries_mut().enumerate() {
        rule.counters = Some(player.simulation.counters(position).into());
    }
    let warnings = [
        (!policy.traffic_entries().any(|rule| rule.runs_on((&interfaces[0], direction))))
            .then(|| format!("the policy has no rule for {name} {}", names::of(names::DIRECTIONS, direction))),
        (ending == Ending::Cut).then(|| "the capture ends in the middle of a packet; that one is left out".to_owned()),
        (mtu_bytes.is_none() && player.largest_bytes > LARGEST_JUMBO_BYTES).then(|| {
            format!("a record of {} bytes counts as one frame; give --mtu to count its segments", player.largest_bytes)
        }),
    ];
    report.warnings = warnings.into_iter().flatten().collect();
    if let Some(path) = plot {
        let rules = report.traffic_entries().zip(player.rules).map(|(rule, (timeline, _))| (rule.title(), timeline));
        plot::draw(path, player.all_traffic, player.summary.packets, rules.collect())?;
    }
    let used = policy
        .subscribers
        .list
        .iter()
        .zip(&player.simulation.accounts)
        .map(|(one, account)| (one, Balance::from(account)));
    let row = |(one, balance): (&Subscriber, _)| StatementRow {
        since: None,
        id: one.id.to_string(),
        plan: Some(policy.plan_name(one).to_owned()),
        balance,
    };
    let subscribers = used.filter(|(_, balance)| *balance != Balance::default()).map(row).collect();
    Ok(Replay { report, capture: player.summary, victims: player.victims.worst(policy), subscribers })
}

fn ifindex(framing: Framing) -> u32 {
    1 + framing as u32
}

fn read_with_progress(path: &Path, visit: impl FnMut(Record)) -> Result<Ending> {
    let unreadable = |error: io::Error| Problem::new(error.to_string(), "check the path and its permissions");
    let (file, length_bytes) = user_files::open(path).map_err(unreadable)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    let progress = ProgressBar::new(length_bytes).with_style(style).with_finish(ProgressFinish::AndClear);
    Ok(capture::read(progress.wrap_read(file), visit)?)
}

impl Player {
    fn play(&mut self, Record { time_ns, framing, bytes, length_bytes }: Record) {
        // Captures from several queues are a little out of order, but a clock never steps back.
        let since_start_ns = time_ns.map_or(0, |time_ns| time_ns.saturating_sub(*self.start_ns.get_or_insert(time_ns)));
        let now_ns = self.summary.duration_ns.max(since_start_ns.min(i64::MAX as u64));
        let Summary { packets, bytes: bytes_so_far, .. } = self.summary;
        self.summary =
            Summary { packets: packets + 1, bytes: bytes_so_far + u64::from(length_bytes), duration_ns: now_ns };
        self.largest_bytes = self.largest_bytes.max(length_bytes);

        let one_frame = Segmentation { payload_bytes: length_bytes, segments: 1 };
        let segmentation = if self.splits_aggregates { Segmentation::default() } else { one_frame };
        let mut frame = HostFrame { length_bytes, segmentation, ..HostFrame::new(bytes, ifindex(framing)) };
        let passed_ns = match self.simulation.decide(&mut frame, self.direction, now_ns) {
            Verdict::Drop => None,
            Verdict::Pass => Some(now_ns),
            Verdict::Enqueue { departure_ns, .. } => Some(departure_ns),
        };
        self.all_traffic.add(now_ns, passed_ns, length_bytes.into());

        let Some(context) = self.simulation.last_match() else { return };
        let position = context.rule_index as usize;
        let (timeline, last_seen) = &mut self.rules[position];
        let counters = RuleCounters::from(self.simulation.counters(position));
        let before = std::mem::replace(last_seen, counters);
        let (now, earlier) = (counters.offered(), before.offered());
        let size = Tally { packets: now.packets - earlier.packets, bytes: now.bytes - earlier.bytes };
        timeline.add(now_ns, passed_ns, size.bytes);
        if (counters.dropped, counters.spared) != (before.dropped, before.spared) {
            self.victims.add(&self.simulation, &context, size);
        }
    }
}

impl fmt::Display for Replay {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Summary { packets, bytes, duration_ns } = self.capture;
        writeln!(out, "{packets} packets and {bytes} bytes in {}\n\n{}", print::time(duration_ns), self.report)?;
        let width = self.victims.iter().map(|victim| victim.key.len()).max().unwrap_or(0);
        for of_rule in self.victims.chunk_by(|one, other| one.rule == other.rule) {
            writeln!(out, "{} drops most of", printable(&of_rule[0].rule))?;
            for Victim { key, dropped, .. } in of_rule {
                writeln!(out, "  {key:<width$} {:>10} packets {:>14} bytes", dropped.packets, dropped.bytes)?;
            }
        }
        Ok(())
    }
}
