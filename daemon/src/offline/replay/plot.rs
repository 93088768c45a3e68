//! Offered and passed rate over time, as SVG.

use std::{cmp::Reverse, path::Path};

use anyhow::{Context, Result};
use plotters::prelude::*;

use crate::{store::user_files, units::print};

const MAX_BINS: u64 = 400;
const MAX_RULES_DRAWN: usize = 5;
const PANEL_PIXELS: (u32, u32) = (900, 240);

/// Bytes in equal spans of time. The spans double as the capture goes on, so the memory does not grow.
#[derive(Clone, Default)]
pub struct Timeline {
    /// Each span is a millisecond times two to this power.
    doublings: u32,
    /// Offered, and passed.
    bins: Vec<[u64; 2]>,
}

impl Timeline {
    /// A shaped packet passes later than it was offered, and a dropped one never.
    pub fn add(&mut self, offered_ns: u64, passed_ns: Option<u64>, bytes: u64) {
        for (series, time_ns) in [Some(offered_ns), passed_ns].into_iter().enumerate() {
            let Some(time_ns) = time_ns else { continue };
            self.reach(time_ns);
            let bin = (time_ns / self.bin_ns()) as usize;
            self.bins[bin][series] += bytes;
        }
    }

    fn bin_ns(&self) -> u64 {
        1_000_000 << self.doublings
    }

    fn reach(&mut self, time_ns: u64) {
        while time_ns / self.bin_ns() >= MAX_BINS {
            self.double();
        }
        self.bins.resize(self.bins.len().max(1 + (time_ns / self.bin_ns()) as usize), [0; 2]);
    }

    fn double(&mut self) {
        let merged = |pair: &[[u64; 2]]| [0, 1].map(|series| pair.iter().map(|bin| bin[series]).sum());
        (self.bins, self.doublings) = (self.bins.chunks(2).map(merged).collect(), self.doublings + 1);
    }

    fn offered_bytes(&self) -> u64 {
        self.bins.iter().map(|bin| bin[0]).sum()
    }

    /// Seconds and bit/s, as steps.
    fn steps(&self, series: usize) -> impl Iterator<Item = (f64, f64)> {
        let bin_s = self.bin_ns() as f64 / 1e9;
        let step = move |(bin, bytes): (u32, &[u64; 2])| {
            [bin, bin + 1].map(|edge| (f64::from(edge) * bin_s, 8.0 * bytes[series] as f64 / bin_s))
        };
        (0..).zip(&self.bins).flat_map(step)
    }
}

/// One panel for all the traffic, and one for each of the busiest rules.
pub fn draw(path: &Path, mut all: Timeline, packets: u64, mut rules: Vec<(String, Timeline)>) -> Result<()> {
    // With few packets in a span, the plot would show the packets and not their rate.
    while all.bins.len() as u64 > (packets / 20).max(20) {
        all.double();
    }
    rules.retain(|(_, timeline)| !timeline.bins.is_empty());
    rules.sort_by_key(|(_, timeline)| Reverse(timeline.offered_bytes()));
    rules.truncate(MAX_RULES_DRAWN);
    for (_, timeline) in &mut rules {
        (timeline.doublings..all.doublings).for_each(|_| timeline.double());
        timeline.bins.resize(all.bins.len(), [0; 2]);
    }
    let panels = rules.iter().map(|(name, timeline)| (name.clone(), timeline));
    let panels: Vec<_> = [("all traffic".to_owned(), &all)].into_iter().chain(panels).collect();

    let mut svg = String::new();
    {
        let size = (PANEL_PIXELS.0, PANEL_PIXELS.1 * panels.len() as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        for (area, (title, timeline)) in page.split_evenly((panels.len(), 1)).iter().zip(&panels) {
            draw_panel(area, title, timeline)?;
        }
        page.present()?;
    }
    user_files::write(path, &svg).with_context(|| format!("cannot write {}", path.display()))
}

fn draw_panel(area: &DrawingArea<SVGBackend, plotters::coord::Shift>, title: &str, timeline: &Timeline) -> Result<()> {
    let points = || timeline.steps(0).chain(timeline.steps(1));
    let (end_s, top_bps) = points().fold((1e-3f64, 1f64), |(end, top), (time, rate)| (end.max(time), top.max(rate)));
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 18))
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(80)
        .build_cartesian_2d(0.0..end_s, 0.0..1.3 * top_bps)?;
    let (time, rate) = (|s: &f64| print::time((s * 1e9).round() as u64), |bps: &f64| print::rounded(*bps, "bit/s"));
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0)
        .y_labels(6)
        .label_style(("sans-serif", 14))
        .x_label_formatter(&time)
        .y_label_formatter(&rate)
        .draw()?;
    for (series, label, color, width) in
        [(0, "offered", RGBColor(230, 159, 0), 3), (1, "passed", RGBColor(0, 114, 178), 1)]
    {
        let style = color.stroke_width(width);
        let line = chart.draw_series(LineSeries::new(timeline.steps(series), style))?;
        line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 14))
        .background_style(WHITE)
        .draw()?)
}
