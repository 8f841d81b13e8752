//! `bulkhead ask`: puts the operator's question to a decision model.
//!
//! The launcher's code finds the model, and the score client asks it. This is a program of
//! its own so that the launcher holds no HTTP client, and the score service no launcher.

use std::process::ExitCode;

use bulkhead_cli_args::Ask;

fn main() -> ExitCode {
    let Some(options) = Ask::of_this_process() else {
        eprintln!(
            "bulkhead-ask: this program is started by `bulkhead ask`\n  fix: see `bulkhead ask --help`"
        );
        return ExitCode::from(2);
    };
    bulkhead_score_client::ask(&options, bulkhead_launcher::find_model)
}
