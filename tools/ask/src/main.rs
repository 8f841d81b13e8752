//! `bulkhead ask`: puts the operator's question to a decision model.
//!
//! The launcher's code finds the model, and the score service's client asks it. This is a program of
//! its own so that neither of those binaries has to hold the other's code.

use std::process::ExitCode;

use bulkhead_cli_args::Ask;

fn main() -> ExitCode {
    let Some(options) = Ask::of_this_process() else {
        eprintln!(
            "bulkhead-ask: this program is started by `bulkhead ask`\n  fix: see `bulkhead ask --help`"
        );
        return ExitCode::from(2);
    };
    bulkhead_score::ask(&options, bulkhead_launcher::find_model)
}
