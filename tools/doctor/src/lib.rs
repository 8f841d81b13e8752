//! `bulkhead doctor`: tries what a box needs, and says how to get what this host lacks.

mod check;
#[cfg(target_os = "linux")]
mod linux;
mod report;
mod trial_box;

use std::process::ExitCode;

use bulkhead_launcher::style::Palette;
use bulkhead_launcher::{Result, output};

pub fn run(json: bool) -> Result<ExitCode> {
    let folder =
        tempfile::Builder::new().prefix("bulkhead-doctor-").tempdir().map_err(|error| {
            format!(
                "cannot make a temporary folder: {error}\n  fix: set TMPDIR to a folder of yours"
            )
        })?;
    let empty = folder.path().canonicalize()?;
    #[cfg(target_os = "linux")]
    let checks = linux::checks(&empty)?;
    // A Mac has no setting that a box depends on.
    #[cfg(not(target_os = "linux"))]
    let checks = [check::Check::of_the_box(&trial_box::run(&empty), false)];
    let can_start = checks.last().is_some_and(|last| last.status == check::Status::Ok);
    let text = if json {
        report::json(&checks, can_start)
    } else {
        report::text(&checks, can_start, Palette::of(&std::io::stdout()))
    };
    output::write_stdout(text.as_bytes())?;
    Ok(if can_start { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
