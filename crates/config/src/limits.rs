//! `[limits]`: what the whole box may use.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::document::{Entry, Table};
use crate::error::Diagnostic;

/// The minimums are what a shell command needs. A lower value probably lacks its unit.
const MEMORY: RangeInclusive<Bytes> = Bytes(16 << 20)..=Bytes(1 << 50);
const PROCESSES: RangeInclusive<u32> = 8..=4_000_000;
/// The kernel's shortest quota is a hundredth of its usual period.
const CPUS: RangeInclusive<Cpus> = Cpus(10)..=Cpus(1_024_000);
const WALL_TIME: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(366 * 24 * 60 * 60);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    pub memory: Option<Bytes>,
    /// Threads count too.
    pub processes: Option<u32>,
    pub cpus: Option<Cpus>,
    pub wall_time: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

/// A share of processor time, in thousandths of a CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpus(pub u64);

pub(crate) fn read(table: &Table<'_>) -> Result<Limits, Diagnostic> {
    table.allow_only(&["memory", "processes", "cpus", "wall_time"])?;
    let count = |text: &str| text.parse().ok();
    let cpus = |text: &str| scaled(text, 1000).map(Cpus);
    Ok(Limits {
        memory: value(table, "memory", size, MEMORY, "a size from 16 MiB to 1 PiB", "\"512MiB\"")?,
        processes: value(table, "processes", count, PROCESSES, "a count from 8 to 4000000", "256")?,
        cpus: value(table, "cpus", cpus, CPUS, "a number from 0.01 to 1024", "2")?,
        wall_time: value(table, "wall_time", time, WALL_TIME, "a time up to a year", "\"30m\"")?,
    })
}

fn value<T: PartialOrd>(
    table: &Table<'_>,
    key: &str,
    parse: impl Fn(&str) -> Option<T>,
    range: RangeInclusive<T>,
    wanted: &str,
    example: &str,
) -> Result<Option<T>, Diagnostic> {
    let read = |entry: &Entry<'_>| {
        let parsed = entry.literal().and_then(|text| parse(text.trim()));
        parsed.filter(|value| range.contains(value)).ok_or_else(|| {
            let fix = format!("write it like `{key} = {example}`, or remove it for no limit");
            Diagnostic::new(format!("`{}` is not {wanted}", entry.full_key), fix).at(&entry.span())
        })
    };
    table.get(key).map(read).transpose()
}

/// A bare `G` is 1024³, as it is for systemd and Docker. `GB` is 1000³.
pub(crate) fn size(text: &str) -> Option<Bytes> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text.strip_prefix(number)?.to_ascii_lowercase();
    let factor = match unit.as_bytes() {
        [] | b"b" => 1,
        [prefix, rest @ ..] => {
            let (power, _) = (1..).zip(b"kmgtp").find(|(_, known)| *known == prefix)?;
            match rest {
                [] | b"i" | b"ib" => 1024_u64.pow(power),
                b"b" => 1000_u64.pow(power),
                _ => return None,
            }
        }
    };
    scaled(number.trim_end(), factor).map(Bytes)
}

fn time(text: &str) -> Option<Duration> {
    // The text is lowercased because `humantime` reads `5M` as five months, which nobody means.
    let spelled = || humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    scaled(text, 1000).map(Duration::from_millis).or_else(spelled)
}

/// A decimal number times `factor`, rounded down.
fn scaled(number: &str, factor: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat();
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.parse::<u128>().ok()?.checked_mul(factor.into())? / divisor).try_into().ok()
}

impl Cpus {
    pub fn whole(self) -> Option<usize> {
        if !self.0.is_multiple_of(1000) {
            return None;
        }
        usize::try_from(self.0 / 1000).ok()
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.0 as f64 / 1000.0)
    }
}

impl fmt::Display for Bytes {
    /// Uses the largest unit that gives the size exactly with at most two decimals.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[rustfmt::skip]
        const UNITS: [(u128, &str); 6] = [
            (1 << 40, "TiB"), (1_000_000_000_000, "TB"), (1 << 30, "GiB"), (1_000_000_000, "GB"),
            (1 << 20, "MiB"), (1_000_000, "MB"),
        ];
        let bytes = u128::from(self.0);
        match UNITS.iter().find(|(unit, _)| bytes >= *unit && (bytes * 100).is_multiple_of(*unit)) {
            Some((unit, name)) => {
                write!(formatter, "{} {name}", (bytes * 100 / unit) as f64 / 100.0)
            }
            None => write!(formatter, "{bytes} B"),
        }
    }
}
