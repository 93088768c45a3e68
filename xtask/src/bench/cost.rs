//! What each packet costs, beside the peers.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use serde::Serialize;
use sluis_lab::blast::Sources;

use super::{
    contender::{Contender, PER_SOURCE},
    cpus::pin_to,
    plot,
    spread::Spread,
    table::Table,
    test_run,
};

const ROUNDS: usize = 1001;
const PACKETS_PER_ROUND: usize = 1024;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Target {
    /// Of the cost of the second contender.
    Ratio(f64),
    /// In a test run.
    OverEmptyProgramNs(f64),
}

struct Case {
    title: &'static str,
    sources: Sources,
    target: Target,
    /// The first is sluis.
    contenders: fn(Sources) -> Vec<Contender>,
}

#[derive(Serialize)]
pub struct Outcome {
    pub title: &'static str,
    target: Target,
    is_met: bool,
    bare_path_ns: Spread,
    /// Over the bare path.
    pub added_ns: Vec<(&'static str, Spread)>,
    test_run_ns: Spread,
}

const fn ipv4(count: u32) -> Sources {
    Sources { first: 0, count, ipv6: false }
}

/// With twice as many slots as sources, as the manual advises.
fn per_source(name: &'static str, sources: Sources) -> Contender {
    Contender::sluis_rule(name, sources, &format!("{PER_SOURCE}; max-flows = {}", (2 * sources.count).max(65_536)))
}

const CASES: [Case; 8] = [
    Case {
        title: "One bucket",
        sources: ipv4(1000),
        target: Target::Ratio(0.5),
        contenders: |sources| {
            vec![
                Contender::sluis_rule("sluis", sources, r#"cir = "10gbit""#),
                Contender::nftables_limit(sources),
                Contender::tbf(sources),
                Contender::empty_program(sources),
            ]
        },
    },
    Case {
        title: "10,000 sources, IPv4",
        sources: ipv4(10_000),
        target: Target::Ratio(0.4),
        contenders: |sources| {
            vec![
                per_source("sluis", sources),
                Contender::nftables_meter(sources),
                Contender::hashlimit(sources),
                Contender::htb(sources),
            ]
        },
    },
    Case {
        title: "10,000 sources, IPv6",
        sources: Sources { ipv6: true, ..ipv4(10_000) },
        target: Target::Ratio(0.4),
        contenders: |sources| vec![per_source("sluis", sources), Contender::nftables_meter(sources)],
    },
    Case {
        title: "1,000,000 sources",
        sources: ipv4(1_000_000),
        target: Target::Ratio(0.33),
        contenders: |sources| {
            vec![per_source("sluis", sources), Contender::nftables_meter(sources), Contender::hashlimit(sources)]
        },
    },
    Case {
        title: "New sources, table full",
        sources: ipv4(1 << 24),
        target: Target::Ratio(2.0),
        contenders: |sources| {
            vec![
                Contender::sluis_rule("sluis", sources, PER_SOURCE),
                per_source("sluis, table half full", ipv4(32_768)),
            ]
        },
    },
    Case {
        title: "Unmatched traffic",
        sources: ipv4(1000),
        target: Target::OverEmptyProgramNs(25.0),
        contenders: |sources| vec![Contender::sluis_unmatched(sources)],
    },
    Case {
        title: "The last of 4,096 rules",
        sources: ipv4(1000),
        target: Target::Ratio(1.5),
        contenders: |sources| {
            vec![Contender::sluis_rules("sluis", sources, 4096), Contender::sluis_rules("sluis, one rule", sources, 1)]
        },
    },
    Case {
        title: "100,000 subscribers",
        sources: ipv4(100_000),
        target: Target::Ratio(0.5),
        contenders: |sources| vec![Contender::sluis_subscribers(sources), Contender::nftables_named_limits(sources)],
    },
];

pub fn run(results: &Path, only: &str) -> Result<()> {
    let headings = [
        "",
        "         sluis, ns",
        "                Against",
        "   Its cost, ns      ",
        "Ratio",
        "Target",
        "Test run, ns",
        "      ",
    ];
    let table = Table::start("Cost added to a veth path, 64-byte packets: median (quartiles)", 24, headings);
    let mut outcomes = Vec::new();
    for case in CASES.iter().filter(|case| case.title.contains(only)) {
        let outcome = measure(case);
        let (ours, peers) = (outcome.added_ns[0].1, &outcome.added_ns[1..]);
        let against = |peer: Option<&(&str, Spread)>| {
            peer.map_or_else(Default::default, |(name, cost)| {
                [name.to_string(), cost.to_string(), format!("{:.2}", ours.median / cost.median)]
            })
        };
        let ([name, cost, ratio], verdict) = (against(peers.first()), if outcome.is_met { "met" } else { "MISSED" });
        let target = match case.target {
            Target::Ratio(ratio) => ratio.to_string(),
            Target::OverEmptyProgramNs(ns) => format!("{ns} ns"),
        };
        table.row([
            case.title,
            &ours.to_string(),
            &name,
            &cost,
            &ratio,
            &target,
            &format!("{:.0}", outcome.test_run_ns.median),
            verdict,
        ]);
        for [name, cost, ratio] in peers.iter().skip(1).map(|peer| against(Some(peer))) {
            table.row(["", "", &name, &cost, &ratio, "", "", ""]);
        }
        outcomes.push(outcome);
    }
    ensure!(!outcomes.is_empty(), "no case has {only:?} in its title");
    fs::write(results.join("cost.json"), serde_json::to_string_pretty(&outcomes)?)?;
    plot::costs(&results.join("cost.svg"), &outcomes)?;
    println!(
        "\nThe bare path takes {} ns. Wrote cost.json and cost.svg to {}.",
        outcomes[0].bare_path_ns,
        results.display()
    );
    Ok(())
}

/// Short rounds in turn, so that whatever disturbs the machine disturbs all alike.
fn measure(case: &Case) -> Outcome {
    let progress = ProgressBar::new(ROUNDS as u64);
    let mut all = (case.contenders)(case.sources);
    all.push(Contender::bare(case.sources));
    let samples = pin_to(0, || {
        for contender in &mut all {
            // Every source once, or enough to fill a table.
            contender.blaster.send_ns(if case.sources.count > 1_000_000 {
                200_000
            } else {
                case.sources.count as usize
            });
        }
        let mut samples = vec![Vec::new(); all.len()];
        for round in progress.wrap_iter(0..ROUNDS) {
            for turn in (0..all.len()).map(|turn| (turn + round) % samples.len()).collect::<Vec<_>>() {
                samples[turn].push(all[turn].blaster.send_ns(PACKETS_PER_ROUND));
            }
        }
        samples
    });
    progress.finish_and_clear();
    for contender in &all {
        // A new interface also announces its multicast groups.
        let (sent, metered) = (contender.blaster.frames.made, contender.metered_packets());
        assert!(
            (sent..sent + 10).contains(&metered),
            "{}: {} metered {metered} of {sent} packets",
            case.title,
            contender.name
        );
    }
    let (bare, contended) = samples.split_last().expect("the bare path is always there");
    let added = |(contender, times): (&Contender, &Vec<f64>)| {
        (contender.name, Spread::of(times.iter().zip(bare).map(|(time, bare)| time - bare)))
    };
    let added_ns: Vec<_> = all.iter().zip(contended).map(added).collect();
    let test_run_ns = pin_to(0, || test_run::added_ns(&mut all[0]));
    let is_met = match case.target {
        Target::Ratio(ratio) => added_ns[0].1.median <= ratio * added_ns[1].1.median,
        Target::OverEmptyProgramNs(ns) => test_run_ns.median <= ns,
    };
    Outcome {
        title: case.title,
        target: case.target,
        is_met,
        bare_path_ns: Spread::of(bare.clone()),
        added_ns,
        test_run_ns,
    }
}
