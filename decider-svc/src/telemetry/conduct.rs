//! Counts each role's breaches of the contract, and picks the few that the log gets.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::Role;

use super::record::{Record, clip};
use crate::roles;

/// This many of a kind are all logged. Then one is when the count has doubled, or after [`INTERVAL`].
const ALWAYS_LOGGED: u64 = 16;
const INTERVAL: Duration = Duration::from_secs(60);

/// Each kind is counted apart, so that a flood of one hides no other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offence {
    Flood,
    Malformed,
    Outcome,
    Role,
    Version,
}

#[derive(Default)]
pub struct Conduct(BTreeMap<(Role, Offence), Tally>);

struct Tally {
    count: u64,
    logged_at: Instant,
    /// The reason for the latest, unless that was logged.
    unlogged: Option<String>,
}

impl Conduct {
    pub fn note(
        &mut self,
        role: Role,
        offence: Offence,
        reason: &str,
        now: Instant,
    ) -> Option<Record> {
        let fresh = Tally { count: 0, logged_at: now, unlogged: None };
        let tally = self.0.entry((role, offence)).or_insert(fresh);
        tally.count += 1;
        let is_due = tally.count <= ALWAYS_LOGGED
            || tally.count.is_power_of_two()
            || now.duration_since(tally.logged_at) >= INTERVAL;
        if !is_due {
            tally.unlogged = Some(clip(reason));
            return None;
        }
        (tally.logged_at, tally.unlogged) = (now, None);
        Some(record(role, offence, clip(reason), tally.count))
    }

    pub fn count(&self, role: Role) -> u64 {
        self.0.iter().filter(|((own, _), _)| *own == role).map(|(_, tally)| tally.count).sum()
    }

    /// The records that bring the log's counts up to date.
    pub fn settle(&mut self) -> Vec<Record> {
        let last = |(&(role, offence), tally): (&(Role, Offence), &mut Tally)| {
            Some(record(role, offence, tally.unlogged.take()?, tally.count))
        };
        self.0.iter_mut().filter_map(last).collect()
    }
}

fn record(role: Role, offence: Offence, reason: String, count: u64) -> Record {
    let kind = match offence {
        Offence::Flood => "flood",
        Offence::Malformed => "malformed",
        Offence::Outcome => "outcome",
        Offence::Role => "role",
        Offence::Version => "version",
    };
    Record::Control {
        operation: "checkpoint_refused",
        subject: roles::name(role).into(),
        refusal: Some(reason),
        detail: Some(format!("{kind} {count}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_few_records_and_hides_no_other_kind_or_role() {
        let (mut conduct, now) = (Conduct::default(), Instant::now());
        let mut logs = |role, offence, now| conduct.note(role, offence, "why", now).is_some();
        assert_eq!((0..100_000).filter(|_| logs(Role::Mcp, Offence::Flood, now)).count(), 28);
        assert!(logs(Role::Mcp, Offence::Role, now) && logs(Role::Files, Offence::Flood, now));
        assert!(logs(Role::Mcp, Offence::Flood, now + INTERVAL));
        assert!(!logs(Role::Mcp, Offence::Flood, now + INTERVAL));
        assert_eq!(conduct.count(Role::Mcp), 100_003);
        assert!(matches!(
            conduct.settle().as_slice(),
            [Record::Control { detail: Some(detail), .. }] if detail == "flood 100002"
        ));
        assert!(conduct.settle().is_empty());
    }
}
