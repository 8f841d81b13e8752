//! The one binary that runs inside workloads: as a sandbox's init, as an alias, or for git.
//!
//! Init trusts the shell checkpoint and nothing else in its sandbox. An alias stands in for a program
//! that runs in another sandbox; it runs with the rights of its caller, and nothing trusts it.

pub mod client;
mod git;
mod init;
mod limit_notices;
mod limits;
#[cfg(target_os = "linux")]
mod out_of_reach;
#[cfg(target_os = "linux")]
mod stderr;
mod working_folder;

use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_proto::v1::{Call, attach};
use bulkhead_proto::{Channel, MAX_DESCRIPTORS, text};
use bulkhead_sandbox::sys;
use bulkhead_service_spec::shell::ALIAS_SOCKET;

use client::{ClientError, ClientKind, Ended};
pub use init::main as trace_jobs;
pub use limit_notices::{memory_kills, too_many_processes};

/// Where a workload finds this binary.
pub const ALIAS_PATH: &str = "/.bulkhead/alias";
/// Where an alias finds the shell checkpoint.
pub const SOCKET_PATH: &str = "/.bulkhead/shell.sock";
/// The exit status when the box itself fails after it has started.
pub const BOX_FAILED: u8 = 125;

/// The prefix of the `argv[0]` that init gives an alias. A ticket follows it.
const TICKET_PREFIX: &str = "bulkhead-alias:";
/// Follows the ticket of an alias whose arguments init has dropped, if they had an operand.
const HAD_AN_OPERAND: &str = "+";

pub fn main() -> ExitCode {
    let name = text::as_text(std::env::args_os().next().unwrap_or_default());
    if name == bulkhead_proto::INIT_NAME {
        return init::main();
    }
    if Path::new(&name).file_name() == Path::new(ALIAS_PATH).file_name() && name.starts_with('/') {
        return git::main(&Path::new(&name).with_file_name(bulkhead_service_spec::git::SOCKET));
    }
    // Where the box has no root of its own, this program lies beside the socket.
    let beside =
        || Some(std::env::current_exe().ok()?.canonicalize().ok()?.with_file_name(ALIAS_SOCKET));
    let mut sockets =
        [PathBuf::from(SOCKET_PATH)].into_iter().chain(std::iter::once_with(beside).flatten());
    let Some(socket) = sockets.find(|socket| socket.exists()) else {
        client::complain("this program is started by a box; run `bulkhead --help`");
        return ExitCode::from(2);
    };
    let args: Vec<_> = std::env::args_os().skip(1).map(text::bytes).collect();
    let ticket = name.strip_prefix(TICKET_PREFIX);
    // The program's own name follows a ticket.
    let bare =
        !name.ends_with(HAD_AN_OPERAND) && !has_an_operand(args.iter().skip(ticket.iter().count()));
    let kind = ClientKind::Alias { bare };
    let command = match ticket {
        Some(ticket) => attach::Command::Ticket(ticket.trim_end_matches(HAD_AN_OPERAND).into()),
        None => attach::Command::Call(Call {
            // A login shell's name starts with a dash.
            typed: name.trim_start_matches('-').into(),
            args,
            cwd: working_folder::find().map_or_else(|| b"/ (deleted)".into(), text::bytes),
            ..Call::default()
        }),
    };
    match stand_in(&socket, command, kind) {
        Ok(ended) => client::exit_like(ended, kind),
        Err(error) => {
            client::complain(&error.to_string());
            ExitCode::from(BOX_FAILED)
        }
    }
}

fn has_an_operand(mut args: impl Iterator<Item = impl AsRef<[u8]>>) -> bool {
    let is_option =
        |word: &[u8]| word.starts_with(b"--") || word.starts_with(b"-") && !word.contains(&b'c');
    args.any(|word| !is_option(word.as_ref()))
}

fn stand_in(
    socket: &Path,
    command: attach::Command,
    kind: ClientKind,
) -> Result<Ended, ClientError> {
    let inherited = sys::adopt_inherited()?;
    // Room is left for the standard three, and for those that init keeps.
    if inherited.len() > MAX_DESCRIPTORS - 6 {
        return Err(bulkhead_proto::ChannelError::TooManyDescriptors.into());
    }
    let channel = Channel::from(UnixStream::connect(socket).map_err(ClientError::Unreachable)?);
    let env = std::env::vars_os()
        .map(|(name, value)| [text::bytes(name), text::bytes(value)].join(&b'='));
    let extra: Vec<(RawFd, _)> =
        inherited.iter().map(|(number, fd)| (*number, fd.as_fd())).collect();
    let session = client::attach(channel, kind, command, env.collect(), &extra)?;
    // The job now holds them, and its readers must see the end when it closes them.
    drop(inherited);
    session.wait()
}
