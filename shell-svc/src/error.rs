//! Why a command does not run. The agent reads the text of each of these errors.

use std::io;

use bulkhead_checkpoint::ChannelError;

/// An exec may not run. Its process exits with 126.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The denial's text, from the decider or from the Python checkpoint.
    #[error("{0}")]
    Denied(String),
    #[error("the command has no sandbox to run in")]
    NoSandbox,
    #[error("the Python checkpoint gave no ruling")]
    NoPythonRuling,
    #[error("the Python checkpoint did not answer: {0}")]
    PythonUnreachable(ChannelError),
    /// No random bytes could be had for a ticket.
    #[error(transparent)]
    Ticket(io::Error),
}

/// An alias has no command to start. It exits with 125.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HandOverError {
    #[error("the command's ticket is unknown or has expired")]
    UnknownTicket,
    #[error("several MCP servers have this command; run {}", aliases.join(" or "))]
    AmbiguousServer { aliases: Vec<String> },
    #[error("MCP server \"{server}\" may not start: {refusal}")]
    ServerRefused { server: String, refusal: Refusal },
}

/// A sandbox cannot be had, or cannot be given a job.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SandboxError {
    #[error("the launcher did not answer: {0}")]
    LauncherUnreachable(ChannelError),
    /// The launcher's reason for not building the sandbox.
    #[error("{0}")]
    NotBuilt(String),
    #[error("a sandbox has an unknown caller")]
    UnknownCaller,
    #[error(transparent)]
    Ended(#[from] SandboxEnded),
    #[error("cannot start the command: {0}")]
    SendJob(ChannelError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A sandbox has ended. The text is its init's reason, if that gave one.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub(crate) struct SandboxEnded(pub String);
