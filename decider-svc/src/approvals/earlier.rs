//! What history knows that bears on a question.

use std::sync::Arc;

use bulkhead_bus::proto::questions::Earlier;
use bulkhead_policy::decision::Label;
use bulkhead_policy::event;
use bulkhead_policy::history::Transaction;
use bulkhead_policy::policy::Policy;
use bulkhead_policy::subject::clip;

const MAX_EVENTS: usize = 4;

/// The latest events that these rules look at or, if they look at none, that any rule does. Newest first.
pub fn earlier(
    policy: &Policy,
    transaction: &mut Transaction<'_>,
    rules: &[Arc<Label>],
) -> Vec<Earlier> {
    let asking = policy.rules().iter().filter(|rule| rules.contains(&rule.label));
    let mut latest = transaction.latest(asking.flat_map(|rule| rule.clauses()));
    if latest.is_empty() {
        latest = transaction.latest(0..policy.clauses().len());
    }
    latest.sort_by_key(|(age, _)| *age);
    latest.dedup_by(|(_, one), (_, other)| event::request_id(one) == event::request_id(other));
    let describe = |(age, event): (i64, _)| Earlier {
        subject: clip(event::subject(&event)),
        action: clip(event.action()),
        kind: event.kind().into(),
        seconds_ago: std::time::Duration::from_nanos(age.unsigned_abs()).as_secs(),
    };
    latest.into_iter().take(MAX_EVENTS).map(describe).collect()
}
