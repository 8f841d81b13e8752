//! Which events history has been keeping, and since when.
//!
//! An event is stored only if some clause needs it. A clause that is added or edited later may need others, and the
//! operator must then be told that it sees only a part of the past.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::policy::{Clause, Gap, Selector};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// The keys of the clauses in force.
    pub clauses: BTreeSet<String>,
    /// What those clauses need, each with the time since which all such events have been stored.
    selectors: BTreeMap<String, Vec<(Selector, i64)>>,
}

impl Coverage {
    pub fn of_clauses(clauses: BTreeSet<String>) -> Self {
        Self { clauses, selectors: BTreeMap::new() }
    }

    /// The coverage of a box that has done nothing yet, and so misses nothing.
    pub fn complete(clauses: &[Clause]) -> Self {
        Self::build(clauses, |_, _| i64::MIN)
    }

    pub fn has(&self, clause: &Clause) -> bool {
        self.clauses.contains(&**clause.key())
    }

    /// The coverage once these clauses are in force. `pruned_until` gives the time of a stream's last deleted event.
    pub fn followed_by(
        &self,
        clauses: &[Clause],
        now: i64,
        pruned_until: impl Fn(&str) -> i64,
    ) -> (Self, Vec<Gap>) {
        let kept_since = |clause: &Clause, needed: &Selector| {
            let kept = self.selectors.get(&needed.stream).into_iter().flatten();
            let since = kept.filter(|(kept, _)| kept.covers(needed)).map(|(_, since)| *since).min();
            // A clause that was in force has had its own window kept, whether or not that is on record.
            since.unwrap_or(if self.has(clause) { now.saturating_sub(clause.reach()) } else { now })
        };
        let gap = |(index, clause): (usize, &Clause)| {
            let since =
                |needed: &Selector| kept_since(clause, needed).max(pruned_until(&needed.stream));
            let age = now.saturating_sub(clause.selectors().iter().map(since).max()?);
            (!self.has(clause) && age < clause.reach()).then_some(Gap { clause: index, age })
        };
        (Self::build(clauses, kept_since), clauses.iter().enumerate().filter_map(gap).collect())
    }

    fn build(clauses: &[Clause], since: impl Fn(&Clause, &Selector) -> i64) -> Self {
        let mut coverage = Self::default();
        for clause in clauses {
            coverage.clauses.insert(clause.key().to_string());
            for selector in clause.selectors() {
                let entry = (selector.clone(), since(clause, selector));
                let stream = coverage.selectors.entry(selector.stream.clone()).or_default();
                if !stream.contains(&entry) {
                    stream.push(entry);
                }
            }
        }
        coverage
    }
}
