//! Counts each role's protocol violations, and picks the few that are logged.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bulkhead_bus::proto::Role;
use bulkhead_policy::record::Record;
use bulkhead_policy::subject::clip;

use crate::roles;

/// The first violations of a kind are all logged. After this many, one is logged when the count has
/// doubled, or after [`INTERVAL`].
const ALWAYS_LOGGED: u64 = 16;
const INTERVAL: Duration = Duration::from_secs(60);

/// Each kind is counted apart, so that a flood of one hides no other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ViolationKind {
    Flood,
    Malformed,
    Outcome,
    Role,
    Version,
}

#[derive(Default)]
pub struct Violations(BTreeMap<(Role, ViolationKind), Tally>);

struct Tally {
    count: u64,
    logged_at: Instant,
    /// The reason for the latest violation, unless that one was logged.
    unlogged: Option<String>,
}

impl Violations {
    /// Counts a violation, and returns its record if it is to be logged.
    pub fn add(
        &mut self,
        role: Role,
        kind: ViolationKind,
        reason: &str,
        now: Instant,
    ) -> Option<Record> {
        let empty = Tally { count: 0, logged_at: now, unlogged: None };
        let tally = self.0.entry((role, kind)).or_insert(empty);
        tally.count += 1;
        let is_due = tally.count <= ALWAYS_LOGGED
            || tally.count.is_power_of_two()
            || now.duration_since(tally.logged_at) >= INTERVAL;
        if !is_due {
            tally.unlogged = Some(clip(reason));
            return None;
        }
        tally.logged_at = now;
        tally.unlogged = None;
        Some(record(role, kind, clip(reason), tally.count))
    }

    pub fn count(&self, role: Role) -> u64 {
        self.0.iter().filter(|((own, _), _)| *own == role).map(|(_, tally)| tally.count).sum()
    }

    /// The records that bring the log's counts up to date.
    pub fn final_records(&mut self) -> Vec<Record> {
        let last = |(&(role, kind), tally): (&(Role, ViolationKind), &mut Tally)| {
            Some(record(role, kind, tally.unlogged.take()?, tally.count))
        };
        self.0.iter_mut().filter_map(last).collect()
    }
}

fn record(role: Role, kind: ViolationKind, reason: String, count: u64) -> Record {
    let kind = match kind {
        ViolationKind::Flood => "flood",
        ViolationKind::Malformed => "malformed",
        ViolationKind::Outcome => "outcome",
        ViolationKind::Role => "role",
        ViolationKind::Version => "version",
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
        let mut violations = Violations::default();
        let now = Instant::now();
        let mut logs = |role, kind, now| violations.add(role, kind, "why", now).is_some();
        assert_eq!((0..100_000).filter(|_| logs(Role::Mcp, ViolationKind::Flood, now)).count(), 28);
        assert!(
            logs(Role::Mcp, ViolationKind::Role, now)
                && logs(Role::Files, ViolationKind::Flood, now)
        );
        assert!(logs(Role::Mcp, ViolationKind::Flood, now + INTERVAL));
        assert!(!logs(Role::Mcp, ViolationKind::Flood, now + INTERVAL));
        assert_eq!(violations.count(Role::Mcp), 100_003);
        assert!(matches!(
            violations.final_records().as_slice(),
            [Record::Control { detail: Some(detail), .. }] if detail == "flood 100002"
        ));
        assert!(violations.final_records().is_empty());
    }
}
