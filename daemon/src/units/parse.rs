//! Reads rates, bursts and times. The usual crates ignore case, and so cannot tell `Mb` from `MB`.

use std::time::Duration;

use sluis_core::meter::{TOKENS_PER_PACKET, Unit, clock::NS_PER_S};

use super::{Burst, Rate};
use crate::problem::Problem;

/// 1 Tbit/s, or a thousand million packets a second.
pub const MAX_TOKENS_PER_S: u64 = 1_000_000_000_000;

pub fn rate(text: &str) -> Result<Rate, Problem> {
    let quantity = Quantity::split(text, r#"write a rate such as "10mbit", "1.5 Gbit/s" or "200pps""#)?;
    let (prefix, multiplier, noun) = split_prefix(&quantity.unit);
    let lowercase = noun.to_lowercase();
    let counted = ["/second", "/sec", "/s", "ps"].iter().find_map(|per_second| lowercase.strip_suffix(per_second));
    let (unit, tokens) = match (counted, counted.unwrap_or(&lowercase)) {
        (_, "bit" | "bits") => (Unit::Bits, 1),
        (Some(_), "byte" | "bytes") if is_decimal(prefix) => return Err(quantity.decimal_or_binary(prefix, "/s")),
        (Some(_), "byte" | "bytes") => (Unit::Bits, 8),
        (Some(_), "p" | "pkt" | "pkts" | "packet" | "packets") => (Unit::Packets, TOKENS_PER_PACKET),
        // Case tells bits from bytes only where the writer was seen to use it.
        (Some(_), "b") if noun.starts_with('b') && prefix.starts_with(char::is_uppercase) => (Unit::Bits, 1),
        (Some(_), "b") if noun.starts_with('B') && noun != "BPS" => (Unit::Bits, 8),
        (_, "b" | "" | "byte" | "bytes") => return Err(quantity.ambiguous(prefix, "/s")),
        _ => return Err(quantity.unknown_unit()),
    };
    let tokens_per_s = quantity.times(multiplier * tokens);
    let (lowest, highest) = if unit == Unit::Bits { ("1bit", "1tbit") } else { ("0.001pps", "1Gpps") };
    match tokens_per_s {
        0 => Err(Problem::new(
            format!("the rate {text:?} lets nothing through"),
            format!(r#"the lowest rate is "{lowest}"; to drop everything, write action = "drop""#),
        )),
        1..=MAX_TOKENS_PER_S => Ok(Rate { unit, tokens_per_s }),
        _ => Err(Problem::new(format!("the rate {text:?} is too high"), format!(r#"the highest is "{highest}""#))),
    }
}

pub fn burst(text: &str) -> Result<Burst, Problem> {
    let quantity = Quantity::split(text, r#"write a burst such as "64kB", "4000bit", "400pkt" or "20ms""#)?;
    if let Some(ns) = nanoseconds(&quantity.unit) {
        return Ok(Burst::Time { ns: quantity.times(ns) });
    }
    let (prefix, multiplier, noun) = split_prefix(&quantity.unit);
    let (unit, tokens) = match noun.to_lowercase().as_str() {
        "bit" | "bits" => (Unit::Bits, 1),
        "byte" | "bytes" if is_decimal(prefix) => return Err(quantity.decimal_or_binary(prefix, "")),
        "byte" | "bytes" => (Unit::Bits, 8),
        "b" if noun == "B" => (Unit::Bits, 8),
        "pkt" | "pkts" | "packet" | "packets" => (Unit::Packets, TOKENS_PER_PACKET),
        "b" | "" => return Err(quantity.ambiguous(prefix, "")),
        _ => return Err(quantity.unknown_unit()),
    };
    Ok(Burst::Tokens(unit, quantity.times(multiplier * tokens)))
}

pub fn time_ns(text: &str) -> Result<u64, Problem> {
    let quantity = Quantity::split(text, r#"write a time such as "20ms" or "1.5s""#)?;
    nanoseconds(&quantity.unit).map(|ns| quantity.times(ns)).ok_or_else(|| quantity.unknown_unit())
}

/// Above 0, up to 100.
pub fn percent(text: &str) -> Result<f64, Problem> {
    const EXAMPLE: &str = r#"write a share above 0 and up to 100%, such as "80%""#;
    let quantity = Quantity::split(text, EXAMPLE)?;
    let millionths =
        Some(quantity.times(1_000_000)).filter(|share| quantity.unit == "%" && (1..=100_000_000).contains(share));
    millionths
        .map(|share| share as f64 / 1e6)
        .ok_or_else(|| Problem::new(format!("{text:?} is not a percentage"), EXAMPLE))
}

/// For the longer times, such as `--for`.
pub fn duration(text: &str) -> Result<Duration, Problem> {
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
    let duration = humantime::parse_duration(text.trim()).ok().filter(|time| !time.is_zero() && *time <= LONGEST);
    duration.ok_or_else(|| {
        Problem::new(format!("{text:?} is not a time up to ten years"), "write one such as 90s, 15m, 2h or 7d")
    })
}

fn nanoseconds(unit: &str) -> Option<u64> {
    Some(match unit.to_lowercase().as_str() {
        "ns" => 1,
        "us" | "usec" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" | "msec" => 1_000_000,
        "s" | "sec" | "second" | "seconds" => NS_PER_S,
        "min" => 60 * NS_PER_S,
        "h" => 3600 * NS_PER_S,
        _ => return None,
    })
}

/// Splits `Mibit` into `Mi`, 2^20 and `bit`.
fn split_prefix(unit: &str) -> (&str, u64, &str) {
    let mut letters = unit.bytes().map(|letter| letter.to_ascii_lowercase());
    let Some(power) = letters.next().and_then(|first| b"kmgt".iter().position(|&prefix| prefix == first)) else {
        return ("", 1, unit);
    };
    let (length, base) = if letters.next() == Some(b'i') { (2, 1024u64) } else { (1, 1000) };
    (&unit[..length], base.pow(power as u32 + 1), &unit[length..])
}

/// Of a prefix that [`split_prefix`] found.
fn is_decimal(prefix: &str) -> bool {
    prefix.len() == 1
}

/// With the case that the standards give it: `k`, `M`, `Ki`, `Mi`.
fn standard_prefix(prefix: &str) -> String {
    match prefix.to_lowercase().as_str() {
        "k" => "k".to_owned(),
        other => other.to_uppercase().replace('I', "i"),
    }
}

/// A decimal number, kept exact, and its unit.
struct Quantity<'a> {
    text: &'a str,
    number: &'a str,
    digits: u128,
    decimals: u32,
    unit: String,
    example: &'static str,
}

impl<'a> Quantity<'a> {
    fn split(text: &'a str, example: &'static str) -> Result<Self, Problem> {
        let trimmed = text.trim();
        let number_length = trimmed.find(|c: char| !c.is_ascii_digit() && !"._,".contains(c)).unwrap_or(trimmed.len());
        let (number, unit) = trimmed.split_at(number_length);
        if number.contains(',') {
            let (fraction, thousands) = (number.replace(',', "."), number.replace(',', ""));
            return Err(Problem::new(
                format!("the comma in {text:?} could mark a fraction or thousands"),
                format!(r#"write "{fraction}{unit}" or "{thousands}{unit}""#),
            ));
        }
        let plain = number.replace('_', "");
        let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
        match format!("{whole}{fraction}").parse() {
            Ok(digits) if fraction.len() <= 18 => {
                let unit = unit.split_whitespace().collect();
                Ok(Self { text, number, digits, decimals: fraction.len() as u32, unit, example })
            }
            _ => Err(Problem::new(format!("{text:?} does not start with a number"), example)),
        }
    }

    /// Rounded to the nearest, and saturating: callers refuse what is too large.
    fn times(&self, factor: u64) -> u64 {
        let divisor = 10u128.pow(self.decimals);
        let product = self.digits.saturating_mul(factor.into()).saturating_add(divisor / 2);
        u64::try_from(product / divisor).unwrap_or(u64::MAX)
    }

    fn ambiguous(&self, prefix: &str, per_time: &str) -> Problem {
        let prefix = standard_prefix(prefix);
        let number = self.number;
        Problem::new(
            format!("{:?} does not say whether it counts bits{per_time} or bytes{per_time}", self.text),
            format!(r#"write "{number}{prefix}bit{per_time}" for bits, or "{number}{prefix}B{per_time}" for bytes"#),
        )
    }

    /// To nftables and iperf, `kbytes` and `mbytes` are powers of 1024.
    fn decimal_or_binary(&self, prefix: &str, per_time: &str) -> Problem {
        let number = self.number;
        let [decimal, binary] = [prefix, &format!("{prefix}i")].map(standard_prefix);
        let [decimal_bytes, binary_bytes] = [&decimal, &binary].map(|prefix| self.times(split_prefix(prefix).1));
        Problem::new(
            format!("{:?} could be {binary_bytes} bytes{per_time}, as in nftables, or {decimal_bytes}", self.text),
            format!(
                r#"write "{number}{binary}B{per_time}" for the first, or "{number}{decimal}B{per_time}" for the second"#
            ),
        )
    }

    fn unknown_unit(&self) -> Problem {
        Problem::new(format!("the unit of {:?} is not one that fits here", self.text), self.example)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_read_as_written() {
        for text in ["10mbit", "10Mbit", "10 Mbit/s", "10Mbps", "10Mb/s", " 10\u{a0}MBIT ", "10_000kbit", "1.25MB/s"] {
            assert_eq!(rate(text), Ok(Rate { unit: Unit::Bits, tokens_per_s: 10_000_000 }), "{text}");
        }
        for (text, unit, tokens_per_s) in [
            ("10MBps", Unit::Bits, 80_000_000),
            ("8000bit", Unit::Bits, 8000),
            ("1.5gbit", Unit::Bits, 1_500_000_000),
            ("1Mibit", Unit::Bits, 1 << 20),
            ("1tbit", Unit::Bits, MAX_TOKENS_PER_S),
            ("200pps", Unit::Packets, 200_000),
            ("1.2Mpps", Unit::Packets, 1_200_000_000),
            (".5 pkt/s", Unit::Packets, 500),
        ] {
            assert_eq!(rate(text), Ok(Rate { unit, tokens_per_s }), "{text}");
        }
    }

    #[test]
    fn bursts_are_sizes_packets_or_times() {
        for (text, expected) in [
            ("4000bit", Burst::Tokens(Unit::Bits, 4000)),
            ("1500B", Burst::Tokens(Unit::Bits, 12_000)),
            ("64kB", Burst::Tokens(Unit::Bits, 512_000)),
            ("64KiB", Burst::Tokens(Unit::Bits, 524_288)),
            ("400pkt", Burst::Tokens(Unit::Packets, 400_000)),
            ("20ms", Burst::Time { ns: 20_000_000 }),
            ("1.5 s", Burst::Time { ns: 1_500_000_000 }),
        ] {
            assert_eq!(burst(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn ambiguous_units_are_refused_with_both_readings() {
        for text in ["10mbps", "10M", "10MBPS", "10mb/s", "10MB"] {
            assert_eq!(rate(text).unwrap_err().fix, r#"write "10Mbit/s" for bits, or "10MB/s" for bytes"#, "{text}");
        }
        assert_eq!(rate("8000").unwrap_err().fix, r#"write "8000bit/s" for bits, or "8000B/s" for bytes"#);
        assert_eq!(burst("64kb").unwrap_err().fix, r#"write "64kbit" for bits, or "64kB" for bytes"#);
        assert_eq!(rate("1,5mbit").unwrap_err().fix, r#"write "1.5mbit" or "15mbit""#);
    }

    #[test]
    fn spelled_out_bytes_with_a_decimal_prefix_are_refused_with_both_readings() {
        for text in ["1 mbytes/second", "1MByte/s", "1 MBytes/sec", "1mbyteps"] {
            let problem = rate(text).unwrap_err();
            assert!(problem.cause.ends_with("could be 1048576 bytes/s, as in nftables, or 1000000"), "{text}");
            assert_eq!(problem.fix, r#"write "1MiB/s" for the first, or "1MB/s" for the second"#, "{text}");
        }
        assert_eq!(
            rate("2 gbytes/second").unwrap_err().fix,
            r#"write "2GiB/s" for the first, or "2GB/s" for the second"#
        );
        assert_eq!(burst("64 kbytes").unwrap_err().fix, r#"write "64KiB" for the first, or "64kB" for the second"#);

        assert_eq!(rate("1000 bytes/second"), Ok(Rate::bits(8000)));
        assert_eq!(rate("1 Mibyte/s"), Ok(Rate::bits(8 << 20)));
        assert_eq!(burst("1500 bytes"), Ok(Burst::Tokens(Unit::Bits, 12_000)));
    }

    #[test]
    fn nonsense_and_extremes_are_refused() {
        let huge = format!("{}tbit", "9".repeat(38));
        for text in ["", "mbit", "-1mbit", "1.2.3mbit", "0bit", "1.1tbit", "20ms", "10 furlongs", "1e6bit", "5é", &huge]
        {
            assert!(rate(text).is_err(), "{text}");
        }
    }
}
