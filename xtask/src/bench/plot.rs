//! The costs as bars.

use std::path::Path;

use anyhow::Result;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::cost::Outcome;

const WIDTH: i32 = 820;
const BARS_START: i32 = 360;
const ROW_HEIGHT: i32 = 20;

/// The cases in which sluis has a peer.
pub fn costs(path: &Path, outcomes: &[Outcome]) -> Result<()> {
    let has_peer = |outcome: &&Outcome| outcome.added_ns.iter().any(|(name, _)| !name.starts_with("sluis"));
    let cases: Vec<_> = outcomes.iter().filter(has_peer).collect();
    let costs = || cases.iter().flat_map(|case| &case.added_ns);
    let pixels_per_ns = f64::from(WIDTH - BARS_START - 70) / costs().map(|(_, cost)| cost.median).fold(1.0, f64::max);

    let page = SVGBackend::new(path, (WIDTH as u32, (2 + costs().count() + cases.len()) as u32 * ROW_HEIGHT as u32))
        .into_drawing_area();
    page.fill(&WHITE)?;
    let font = |side| TextStyle::from(("sans-serif", 17)).pos(Pos::new(side, VPos::Center));
    page.draw_text("Time added to each 64-byte packet; shorter is better", &font(HPos::Left), (10, ROW_HEIGHT))?;
    let mut middle = 5 * ROW_HEIGHT / 2;
    for case in cases {
        page.draw_text(case.title, &font(HPos::Left), (10, middle))?;
        for (name, cost) in &case.added_ns {
            let end = BARS_START + (cost.median * pixels_per_ns) as i32;
            let color = if *name == "sluis" { RGBColor(0, 114, 178) } else { RGBColor(170, 170, 170) };
            page.draw_text(name, &font(HPos::Right), (BARS_START - 8, middle))?;
            page.draw(&Rectangle::new([(BARS_START, middle - 8), (end, middle + 8)], color.filled()))?;
            page.draw_text(&format!("{:.0} ns", cost.median), &font(HPos::Left), (end + 6, middle))?;
            middle += ROW_HEIGHT;
        }
        middle += ROW_HEIGHT;
    }
    Ok(page.present()?)
}
