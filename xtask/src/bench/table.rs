//! Results as a Markdown table, each row printed as soon as it is known.

use std::fmt::Display;

pub struct Table<const N: usize> {
    widths: [usize; N],
}

impl<const N: usize> Table<N> {
    /// The first column is `label_width` wide, the others as wide as their headings.
    pub fn start(title: &str, label_width: usize, headings: [&str; N]) -> Self {
        let mut widths = headings.map(|heading| heading.chars().count());
        widths[0] = label_width;
        println!("\n{title}\n");
        let table = Self { widths };
        table.row(headings);
        table.row(widths.map(|width| "-".repeat(width)));
        table
    }

    pub fn row(&self, cells: [impl Display; N]) {
        let padded = cells.iter().zip(self.widths).enumerate().map(|(column, (cell, width))| match column {
            0 => format!("{cell:<width$}"),
            _ => format!("{cell:>width$}"),
        });
        println!("| {} |", padded.collect::<Vec<_>>().join(" | "));
    }
}
