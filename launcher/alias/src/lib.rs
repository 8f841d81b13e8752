//! The one binary that runs inside workloads, as a sandbox's init or as an alias.
//!
//! Init trusts the shell checkpoint and nothing else in its sandbox. An alias stands in for a program
//! that runs in another sandbox; it runs with the rights of its caller, and nothing trusts it.

pub mod client;
mod init;
mod limits;
mod shortage;

use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use bulkhead_sandbox::linux::sys;
use bulkhead_wire::proto::attach;
use bulkhead_wire::{Link, MAX_DESCRIPTORS, text};

use client::{ClientError, Ended, Standing};
pub use init::main as trace_jobs;
pub use shortage::{memory_kills, too_many_processes};

/// Where a workload finds this binary.
pub const ALIAS_PATH: &str = "/.bulkhead/alias";
/// Where an alias finds the shell checkpoint.
pub const SOCKET_PATH: &str = "/.bulkhead/shell.sock";
/// The exit status when the box itself fails after it has started.
pub const BOX_FAILED: u8 = 125;

/// Starts the `argv[0]` that init gives an alias.
const TICKET_PREFIX: &str = "bulkhead-alias:";

pub fn main() -> ExitCode {
    let name = text::lossy(std::env::args_os().next().unwrap_or_default());
    if name == bulkhead_wire::INIT_NAME && std::process::id() == 1 {
        return init::main();
    }
    let Some(ticket) = name.strip_prefix(TICKET_PREFIX) else {
        client::complain(match std::path::Path::new(SOCKET_PATH).exists() {
            true => "this stands in for an MCP server's program; start the server as `mcp-<name>`",
            false => "this program is started by a box; run `bulkhead --help`",
        });
        return ExitCode::from(2);
    };
    // The program's own name follows the ticket.
    let is_option =
        |word: String| word.starts_with("--") || word.starts_with('-') && !word.contains('c');
    let standing =
        Standing::Alias { bare: std::env::args_os().skip(2).map(text::lossy).all(is_option) };
    match stand_in(ticket, standing) {
        Ok(ended) => client::exit_like(ended, standing),
        Err(error) => {
            client::complain(&error.to_string());
            ExitCode::from(BOX_FAILED)
        }
    }
}

fn stand_in(ticket: &str, standing: Standing) -> Result<Ended, ClientError> {
    let inherited = sys::adopt_inherited()?;
    // Room is left for the standard three, and for those that init keeps.
    if inherited.len() > MAX_DESCRIPTORS - 6 {
        return Err(bulkhead_wire::LinkError::TooManyDescriptors.into());
    }
    let link = Link::from(UnixStream::connect(SOCKET_PATH).map_err(ClientError::Unreachable)?);
    let env = std::env::vars_os()
        .map(|(name, value)| [text::bytes(name), text::bytes(value)].join(&b'='));
    let command = attach::Command::Ticket(ticket.into());
    let extra: Vec<(RawFd, _)> =
        inherited.iter().map(|(number, fd)| (*number, fd.as_fd())).collect();
    let session = client::attach(link, standing, command, env.collect(), &extra)?;
    // The job now holds them, and its readers must see the end when it closes them.
    drop(inherited);
    session.wait()
}
