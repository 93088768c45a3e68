//! Prints quantities and outside text for people.

use sluis_core::meter::{TOKENS_PER_PACKET, Unit};

use super::Rate;

/// A setting, with every digit: `1.544 Mbit/s`.
pub fn rate(rate: Rate) -> String {
    match rate.unit {
        Unit::Bits => exact(rate.tokens_per_s, "bit/s"),
        Unit::Packets => format!("{} pps", packets(rate.tokens_per_s)),
    }
}

pub fn burst(unit: Unit, tokens: u64) -> String {
    match unit {
        Unit::Bits => exact(tokens, "bit"),
        Unit::Packets => format!("{} pkt", packets(tokens)),
    }
}

pub fn packets(tokens: u64) -> f64 {
    tokens as f64 / TOKENS_PER_PACKET as f64
}

fn exact(value: u64, unit: &str) -> String {
    let (scaled, prefix) = with_prefix(value as f64);
    format!("{scaled} {prefix}{unit}")
}

/// A measurement, to three digits: `9.98 Mbit/s`.
pub fn rounded(value: f64, unit: &str) -> String {
    let (scaled, prefix) = with_prefix(value);
    format!("{} {prefix}{unit}", three_digits(scaled))
}

pub fn percent(share: f64) -> String {
    format!("{}%", three_digits(100.0 * share))
}

pub fn time(ns: u64) -> String {
    let (divisor, unit) = match ns {
        0..1_000 => (1.0, "ns"),
        1_000..1_000_000 => (1e3, "us"),
        1_000_000..1_000_000_000 => (1e6, "ms"),
        1_000_000_000..1_000_000_000_000 => (1e9, "s"),
        _ => return span(ns / 1_000_000_000),
    };
    format!("{} {unit}", three_digits(ns as f64 / divisor))
}

/// In its two largest units, from seconds up: `1h 59m`.
pub fn span(seconds: u64) -> String {
    let units = [(seconds / 86_400, "d"), (seconds / 3600 % 24, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")];
    let largest = units.iter().position(|(count, _)| *count > 0).unwrap_or(3);
    units[largest..].iter().take(2).map(|(count, unit)| format!("{count}{unit}")).collect::<Vec<_>>().join(" ")
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn with_prefix(value: f64) -> (f64, &'static str) {
    // Up to four digits read better plain: 8000 bit/s, not 8 kbit/s.
    [(1e12, 1e12, "T"), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")]
        .into_iter()
        .find(|(from, ..)| value >= *from)
        .map_or((value, ""), |(_, divisor, prefix)| (value / divisor, prefix))
}

fn three_digits(value: f64) -> f64 {
    let step = match value {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    (value * step).round() / step
}

/// Text from a file or the kernel, made harmless to a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() }).collect()
}
