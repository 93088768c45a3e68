//! What `sluis flows` tells.

use std::fmt::{self, Display, Formatter};

use sluis_core::meter::{TOKENS_PER_PACKET, Unit};

use crate::{
    api::flows::{FlowReport, FlowsReport, Level},
    units::print::{self, printable},
};

impl FlowReport {
    /// Both amounts are bytes, or else packets.
    pub fn new(key: String, unit: Unit, (per_second, in_all): (u64, u64), level: Level) -> Self {
        let only = |wanted, amount| (unit == wanted).then_some(amount);
        let (offered_bps, bytes) = (only(Unit::Bits, 8 * per_second), only(Unit::Bits, in_all));
        let (offered_pps, packets) = (only(Unit::Packets, per_second), only(Unit::Packets, in_all));
        Self { key, offered_bps, offered_pps, bytes, packets, banned_for_ms: None, level }
    }

    /// What it offers, what it has offered, and the state of its bucket.
    pub fn cells(&self) -> [String; 3] {
        let either = |[(first, unit), (second, other_unit)]: [(Option<u64>, &str); 2]| {
            print::rounded(first.or(second).unwrap_or(0) as f64, if first.is_some() { unit } else { other_unit })
        };
        let ban = self.banned_for_ms.map(|ms| format!("banned {}", print::span(ms.div_ceil(1000))));
        [
            either([(self.offered_bps, "bit/s"), (self.offered_pps, "pps")]),
            either([(self.bytes, "B"), (self.packets, "pkt")]),
            ban.unwrap_or(self.level.to_string()),
        ]
    }
}

impl Level {
    pub fn new(unit: Unit, tokens: i64, burst_tokens: i64) -> Self {
        Self {
            level_bits: (unit == Unit::Bits).then_some(tokens),
            level_packets: (unit == Unit::Packets).then_some(tokens as f64 / TOKENS_PER_PACKET as f64),
            fullness: if tokens >= burst_tokens { 1.0 } else { (tokens as f64 / burst_tokens as f64).max(0.0) },
        }
    }
}

impl Display for Level {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (amount, unit) =
            self.level_bits.map_or((self.level_packets.unwrap_or(0.0), "pkt"), |bits| (bits as f64, "bit"));
        let text = print::rounded(amount.abs(), unit);
        out.pad(&if amount < 0.0 { format!("owes {text}") } else { format!("{text} ({:.0}%)", 100.0 * self.fullness) })
    }
}

impl Display for FlowsReport {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let name = printable(&self.rule);
        let Some(keys) = self.keys else {
            return self.shared.iter().try_for_each(|level| write!(out, "{name} has one bucket: {level}"));
        };
        writeln!(out, "{name}: the heaviest {} of {}", self.flows.len(), print::counted(keys as usize, "key"))?;
        let width = self.flows.iter().map(|flow| flow.key.len()).max().unwrap_or(0).max(10);
        writeln!(out, "{:<width$}  {:>12}  {:>9}  {:>17}", "key", "offered", "in all", "bucket")?;
        for flow in &self.flows {
            let [offered, in_all, bucket] = flow.cells();
            writeln!(out, "{:<width$}  {offered:>12}  {in_all:>9}  {bucket:>17}", flow.key)?;
        }
        if let Some(shared) = self.shared.filter(|shared| shared.fullness < 1.0) {
            writeln!(out, "{:<width$}  {:>42}", "(overflow)", shared)?;
        }
        Ok(())
    }
}
