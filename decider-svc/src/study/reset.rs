//! `bulkhead policy reset`, for a box that is not running. A running box's decider does it itself.

use std::time::Duration;

use bulkhead_checkpoint::proto::DeciderSetup;
use bulkhead_checkpoint::text::{as_text, printable, random_hex};
use bulkhead_cli_args::{Describe, Reset};

use super::{Draft, Outcome, remark};
use crate::history::{History, Store, SystemClock};
use crate::telemetry::{Log, Record};

pub fn run(options: &Reset, describe: Describe) -> Outcome {
    let draft = Draft::of(describe(options.config.as_deref(), false)?, None)?;
    let policy = draft.load(&draft.added, &draft.vocabulary()?)?;
    policy.check_sticky(&options.rule)?;
    let described = &draft.described;
    let lock =
        described.lock.as_ref().ok_or("this box has not run, so there is nothing to reset")?;
    let (_lock, box_id) = lock()?;
    let store = Store::open(&described.history_folder, true).map_err(|error| error.to_string())?;
    let setup = DeciderSetup {
        box_id,
        run_id: random_hex::<16>().map_err(|error| error.to_string())?,
        log_folder: as_text(&described.log_folder),
        history_folder: as_text(&described.history_folder),
        ..DeciderSetup::default()
    };
    // The record comes first, so that no reset goes unlogged.
    Log::open(&setup, Record::control("rule_reset", &options.rule, None), None)?.close()?;
    let clock = SystemClock::new(Duration::ZERO, &described.boot_id);
    History::reset_stopped(&store, &policy, &options.rule, Box::new(clock))?;
    remark(&format!("bulkhead: rule {} was reset", printable(&options.rule)));
    Ok(true)
}
