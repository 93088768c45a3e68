//! A median with its quartiles.

use std::fmt;

use serde::Serialize;
use sluis_lab::percentile;

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub lower_quartile: f64,
    pub median: f64,
    pub upper_quartile: f64,
}

impl Spread {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let samples: Vec<_> = samples.into_iter().collect();
        let [lower_quartile, median, upper_quartile] =
            [0.25, 0.5, 0.75].map(|share| percentile(samples.clone(), share));
        Self { lower_quartile, median, upper_quartile }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let digits = out.precision().unwrap_or(0);
        write!(out, "{:.digits$} ({:.digits$} to {:.digits$})", self.median, self.lower_quartile, self.upper_quartile)
    }
}
