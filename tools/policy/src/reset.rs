//! `bulkhead policy reset`, for a box that is not running. A running box's decider does it itself.

use std::time::Duration;

use bulkhead_audit_log::names::RULE_RESET;
use bulkhead_cli_args::{Describe, Reset};
use bulkhead_policy::history::{Change, State, Store, SystemClock, WriteError};
use bulkhead_policy::record::{self, Record};
use bulkhead_proto::text::{printable, random_hex};

use super::{Draft, Outcome, remark};

pub fn run(options: &Reset, describe: Describe) -> Outcome {
    let draft = Draft::of(describe(options.config.as_deref(), false)?, None)?;
    let policy = draft.load(&draft.added, &draft.vocabulary()?)?;
    policy.check_sticky(&options.rule)?;
    let described = &draft.described;
    let lock =
        described.lock.as_ref().ok_or("this box has not run, so there is nothing to reset")?;
    let (_lock, box_id) = lock()?;
    let store = Store::open(&described.history_folder, true)?;
    let run_id = random_hex::<16>()?;
    // The record comes first, so that no reset goes unlogged.
    let reset = Record::control(RULE_RESET, &options.rule, None);
    record::append(&described.log_folder, &box_id, &run_id, reset)
        .map_err(|error| record::cannot_write(&described.log_folder, &error))?;
    let clock = SystemClock::new(Duration::ZERO, &described.boot_id);
    let mut batch = State::new(store.saved()?, Box::new(clock)).take_batch();
    // No policy is in force, so the commit must prune nothing.
    batch.windows = None;
    batch.changes.push(Change::reset(&policy, &options.rule, batch.clock.time));
    store.commit(&batch).map_err(|error| WriteError::Commit(error.into()))?;
    remark(&format!("bulkhead: rule {} was reset", printable(&options.rule)));
    Ok(true)
}
