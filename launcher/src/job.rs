//! Has a shell checkpoint run one job, and stands in for that job on the operator's terminal.

use std::ffi::OsStr;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use bulkhead_alias::BOX_FAILED;
use bulkhead_alias::client::{self, ClientError, ClientKind, Ended};
use bulkhead_proto::v1::attach::{Command, Words};
use bulkhead_proto::{Channel, text};

use crate::output;
use crate::prompt::Prompt;

/// Runs bash through a shell checkpoint, and then `afterwards`. It ends as bash did, unless that returns a failure.
pub(crate) fn run_shell(
    checkpoint: Channel,
    command: Option<&OsStr>,
    prompt: Option<Prompt>,
    afterwards: impl FnOnce() -> Option<String>,
) -> ExitCode {
    let ended = run_job(checkpoint, bash(command), prompt);
    if let Some(failure) = afterwards() {
        return exit_code(Err(failure));
    }
    exit_code(ended.map_err(|error| error.to_string()))
}

pub(crate) fn bash(command: Option<&OsStr>) -> Command {
    let words = command.into_iter().flat_map(|command| [b"-c".to_vec(), text::bytes(command)]);
    Command::Shell(Words { words: words.collect() })
}

pub(crate) fn run_job(
    checkpoint: Channel,
    command: Command,
    prompt: Option<Prompt>,
) -> std::result::Result<Ended, ClientError> {
    let on_a_terminal = io::stdin().is_terminal() || io::stdout().is_terminal();
    let names: &[&str] = if on_a_terminal { &["TERM", "COLORTERM"] } else { &[] };
    let defaults = names.iter().filter_map(|name| {
        Some([name.as_bytes(), b"=", &text::bytes(std::env::var_os(name)?)].concat())
    });
    let session =
        client::attach(checkpoint, ClientKind::Operator, command, defaults.collect(), &[])?;
    session.with_overlay(prompt.map(|prompt| Box::new(prompt) as _)).wait()
}

pub(crate) fn exit_code(ended: std::result::Result<Ended, String>) -> ExitCode {
    let ended = ended.unwrap_or_else(|failure| {
        output::print_error(&failure);
        Ended::Exited(BOX_FAILED)
    });
    client::exit_like(ended, ClientKind::Operator)
}
