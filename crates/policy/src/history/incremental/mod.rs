//! Running totals for the common shapes of clause, so that a verdict does not cost more as the
//! window fills. Every verdict must equal that of Dogwood's engine.
//!
//! Each look into the past becomes a pattern, which one event matches or not by itself, and a series
//! of the matches in the window. What a pattern takes from the request being decided, as in
//! `input.path: context.input.path`, is the key under which a match is filed and later looked up.

mod compile;
pub mod formula;
mod key;
mod series;

use dogwood_language::Event;

use crate::policy::Clause;
use formula::{Formula, Pattern};
use series::Series;

pub struct Incremental {
    pub formula: Formula,
    pub patterns: Vec<Pattern>,
    /// In the order of `patterns`.
    pub series: Vec<Series>,
    /// How many events have been recorded. It orders those that have one time.
    events: u64,
}

impl Incremental {
    /// `None` if the clause has another shape.
    pub fn new(clause: &Clause) -> Option<Self> {
        // For any other clause, a request that is not recorded matches no pattern, so a verdict on
        // it needs no probe.
        if clause.needs_every_event() {
            return None;
        }
        let (formula, tracked) = compile::clause(clause.formula())?;
        let (patterns, series) = tracked.into_iter().unzip();
        Some(Self { formula, patterns, series, events: 0 })
    }

    pub fn record(&mut self, event: &Event, is_provisional: bool) {
        self.events += 1;
        for (pattern, series) in self.patterns.iter().zip(&mut self.series) {
            series.expire(event.timestamp());
            if let Some(mark) = pattern.mark(event) {
                series.record(mark, self.events, is_provisional);
            }
        }
    }

    pub fn confirm(&mut self) {
        self.series.iter_mut().for_each(Series::confirm);
    }

    pub fn withdraw(&mut self) {
        self.series.iter_mut().for_each(Series::withdraw);
    }

    pub fn verdict(&mut self, request: &Event) -> bool {
        self.series.iter_mut().for_each(|series| series.expire(request.timestamp()));
        self.formula.holds_at(request, &self.series)
    }

    #[cfg(feature = "test-support")]
    pub fn state_bytes(&self) -> usize {
        self.series.iter().map(Series::state_bytes).sum()
    }
}
