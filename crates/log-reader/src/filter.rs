//! Chooses decisions by their verdict, action, run and time.

use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_audit_log::{Decision, Verdict};

use crate::lines::Keywords;

const CHANGES: [&str; 3] = ["fs:write", "fs:move", "fs:delete"];

/// A decision must meet every condition that is set.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub denied: bool,
    /// Writes, moves and deletions, whatever their verdict.
    pub changes: bool,
    /// The whole id.
    pub run_id: Option<String>,
    pub since: Option<SystemTime>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a time\n  fix: write an age such as 15m or 2h, a date such as 2026-01-31, or a \
     time in UTC such as 2026-01-31T09:30:00Z"
)]
pub struct NotATime(String);

impl Filter {
    pub(crate) fn accepts(&self, decision: &Decision) -> bool {
        // An MCP tool may have the name of a file action, but has no operation.
        let is_change = decision.operation.is_some() && CHANGES.contains(&&*decision.action);
        (!self.denied || decision.verdict == Verdict::Deny)
            && (!self.changes || is_change)
            && self.run_id.as_ref().is_none_or(|run_id| *run_id == decision.run_id)
            && self.since.is_none_or(|since| since <= decision.time)
    }

    /// If it accepts no permitted read: the words of which a line that it accepts has one.
    pub(crate) fn keywords(&self) -> Option<Keywords> {
        if self.denied {
            Some(Keywords::new(&[Verdict::Deny.as_str()]))
        } else {
            self.changes.then(|| Keywords::new(&CHANGES))
        }
    }
}

/// Reads an age, a date or a time. A date stands for its start in UTC.
pub fn parse_time(text: &str, now: SystemTime) -> Result<SystemTime, NotATime> {
    let text = text.trim();
    if let Ok(age) = humantime::parse_duration(text) {
        return Ok(now.checked_sub(age).unwrap_or(UNIX_EPOCH));
    }
    humantime::parse_rfc3339_weak(text)
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{text}T00:00:00")))
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{text}:00")))
        .map_err(|_| NotATime(text.into()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn seconds(text: &str) -> Option<u64> {
        let time = parse_time(text, UNIX_EPOCH + Duration::from_secs(100_000)).ok()?;
        Some(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
    }

    #[test]
    fn a_time_is_an_age_a_date_or_as_the_log_prints_it() {
        for (text, expected) in [
            ("15m", 99_100),
            (" 2h ", 92_800),
            ("1h 30m", 94_600),
            ("500years", 0),
            ("1970-01-02", 86_400),
            ("1970-01-02 00:01", 86_460),
            ("1970-01-02T00:00:07Z", 86_407),
            ("1970-01-02T00:00:07.250Z", 86_407),
        ] {
            assert_eq!(seconds(text), Some(expected), "{text}");
        }
        for text in ["", "15", "-2h", "yesterday", "1970-02-30", "1970-01-02T00:00:07+02:00"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }

    #[test]
    fn any_text_is_a_time_or_an_error_that_gives_the_fix() {
        let pieces =
            ["1970-01-02", "T", "00:00", ":07", "Z", ".", "+", "é", "m", " ", "9999999999", "ns"];
        let mut random = fastrand::Rng::with_seed(18);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..7)).flat_map(|_| random.choice(pieces)).collect();
            if let Err(error) = parse_time(&text, UNIX_EPOCH) {
                assert!(error.to_string().contains("\n  fix: "), "{text}");
            }
        }
    }
}
