//! `bulkhead policy reset`, for a box that is not running. A running box's decider does it itself.

use std::time::Duration;

use bulkhead_cli_args::{Describe, Reset};
use bulkhead_policy::history::{History, Store, SystemClock};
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
    let store = Store::open(&described.history_folder, true).map_err(|error| error.to_string())?;
    let run_id = random_hex::<16>().map_err(|error| error.to_string())?;
    // The record comes first, so that no reset goes unlogged.
    let reset = Record::control("rule_reset", &options.rule, None);
    record::append(&described.log_folder, &box_id, &run_id, reset)
        .map_err(|error| record::cannot_write(&described.log_folder, &error))?;
    let clock = SystemClock::new(Duration::ZERO, &described.boot_id);
    History::reset_stopped(&store, &policy, &options.rule, Box::new(clock))?;
    remark(&format!("bulkhead: rule {} was reset", printable(&options.rule)));
    Ok(true)
}
