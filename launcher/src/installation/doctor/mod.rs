//! `bulkhead doctor`: tries what a box needs, and says how to get what this host lacks.
//!
//! [`facts`] and [`trials`] look at the host. [`diagnosis`] turns what they found into checks and
//! touches nothing, so that it can be tested for hosts that are not at hand.

mod apparmor;
mod diagnosis;
mod facts;
mod fixes;
mod report;
#[cfg(test)]
mod tests;
mod trial_box;
mod trials;

use std::process::ExitCode;

use crate::Result;
use crate::style::Palette;
use facts::Facts;
use trials::Trials;

pub(super) fn run(json: bool) -> Result<ExitCode> {
    let facts = Facts::gather()?;
    let trials = Trials::run(&facts)?;
    let checks = diagnosis::diagnose(&facts, &trials);
    let can_start = trials.whole_box.is_ok();
    let text = match json {
        true => report::json(&checks, can_start),
        false => report::text(&checks, can_start, Palette::of(&std::io::stdout())),
    };
    super::print(text.as_bytes())?;
    Ok(if can_start { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
