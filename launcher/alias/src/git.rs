//! What git in the box runs in place of ssh, a credential helper and a signing program. Each asks the git checkpoint.
//! For a remote or a key that is not the user's, the real program runs, with only what the box has.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::git_call::{Call, Ssh};
use bulkhead_proto::v1::{GitCall, GitReply, GitSign};
use bulkhead_proto::{Channel, ChannelError};

use crate::{BOX_FAILED, client};

#[derive(Debug, thiserror::Error)]
enum GitError {
    #[error("the git checkpoint did not answer: {0}")]
    Checkpoint(#[from] ChannelError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot run {0}: {1}")]
    NotRun(&'static str, io::Error),
}

pub fn main(socket: &Path) -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    run(socket, &args).unwrap_or_else(|error| {
        client::complain(&error.to_string());
        ExitCode::from(BOX_FAILED)
    })
}

/// Git takes no arguments with a signing program, so that is known by the ones that git gives it.
fn run(socket: &Path, args: &[OsString]) -> Result<ExitCode, GitError> {
    let words: Vec<_> = args.iter().map(as_text).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let ask = |call| call_checkpoint(socket, call);
    match words[..] {
        ["ssh", ref words @ ..] => {
            let reply = ssh_call(words).map(|call| ask(Call::Ssh(call))).transpose()?.flatten();
            reply.map_or_else(|| exec("ssh", args.get(1..).unwrap_or_default()), finish)
        }
        ["credential", "get"] => {
            let question = io::read_to_string(io::stdin())?;
            let field = |name: &str| {
                question.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default()
            };
            let url = format!("{}://{}/{}", field("protocol="), field("host="), field("path="));
            ask(Call::Login(url))?.map_or(Ok(ExitCode::SUCCESS), finish)
        }
        ["credential", ..] => Ok(ExitCode::SUCCESS),
        ["-Y", "sign", "-n", "git", "-f", key, .., object] if !is_a_private_key(key) => {
            let payload = std::fs::read(object)?;
            let Some(mut reply) = ask(Call::Sign(GitSign { payload, key: None }))? else {
                return exec("ssh-keygen", args);
            };
            if reply.status == Some(0) {
                std::fs::write(format!("{object}.sig"), std::mem::take(&mut reply.output))?;
            }
            finish(reply)
        }
        ["-Y", ..] => exec("ssh-keygen", args),
        ["--status-fd=2", "-bsau", key] => {
            let mut payload = Vec::new();
            io::stdin().read_to_end(&mut payload)?;
            match ask(Call::Sign(GitSign { payload: payload.clone(), key: Some(key.into()) }))? {
                Some(reply) => finish(reply),
                None => sign_with_own_gpg(args, &payload),
            }
        }
        _ => exec("gpg", args),
    }
}

/// Reads the options that git and Git LFS give. With any other, the real ssh is meant.
fn ssh_call(mut words: &[&str]) -> Option<Ssh> {
    let mut port = None;
    loop {
        words = match *words {
            ["-p", number, ref rest @ ..] => {
                port = Some(number.parse().ok()?);
                rest
            }
            ["-o", _, ref rest @ ..] | ["-4" | "-6" | "--", ref rest @ ..] => rest,
            [option, ref rest @ ..] if option.starts_with("-o") => rest,
            [destination, ref command @ ..] if !destination.starts_with('-') => {
                let protocol = std::env::var("GIT_PROTOCOL").unwrap_or_default();
                return Some(Ssh {
                    destination: destination.into(),
                    port,
                    command: command.join(" "),
                    protocol,
                });
            }
            _ => return None,
        };
    }
}

/// Such a key is the box's own.
fn is_a_private_key(path: &str) -> bool {
    std::fs::read(path).is_ok_and(|key| key.starts_with(b"-----BEGIN"))
}

/// Returns the last reply, or `None` if the call was declined.
fn call_checkpoint(socket: &Path, call: Call) -> Result<Option<GitReply>, ChannelError> {
    let checkpoint = Channel::from(UnixStream::connect(socket)?);
    let traceparent = std::env::var("TRACEPARENT").unwrap_or_default();
    checkpoint.send(&GitCall { call: Some(call), traceparent })?;
    let mut output = None;
    loop {
        let (reply, descriptors) = checkpoint.receive_with::<GitReply>()?;
        if let Some(stream) = descriptors.into_iter().next() {
            output = Some(relay(stream.into())?);
        }
        // A standard error that is closed must not stop git.
        drop(io::stderr().write_all(reply.message.as_bytes()));
        if reply.is_declined {
            return Ok(None);
        }
        if reply.status.is_some() {
            drop(output.map(std::thread::JoinHandle::join));
            return Ok(Some(reply));
        }
    }
}

/// Returns the thread that copies to standard output. The other may wait for input for ever.
fn relay(stream: UnixStream) -> io::Result<std::thread::JoinHandle<()>> {
    use std::os::fd::AsFd;
    let mut from_git = stream.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        drop(copy(io::stdin().lock(), &mut from_git));
        drop(from_git.shutdown(Shutdown::Write));
        // If the checkpoint has stopped reading, git must still get to its reply.
        drop(copy(io::stdin().lock(), io::sink()));
    })?;
    // Git's packets are no lines, so they bypass the buffer of standard output.
    let to_git = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    std::thread::Builder::new().spawn(move || {
        drop(copy(&stream, to_git));
        drop(stream.shutdown(Shutdown::Both));
    })
}

/// `io::copy` would splice, which holds a pipe's lock while it waits for the socket. The indirection prevents that.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    io::copy(&mut from as &mut dyn Read, &mut to).map(drop)
}

fn finish(reply: GitReply) -> Result<ExitCode, GitError> {
    io::stdout().write_all(&reply.output)?;
    Ok(exit_code(reply.status))
}

fn sign_with_own_gpg(args: &[OsString], payload: &[u8]) -> Result<ExitCode, GitError> {
    let gpg = Command::new("gpg").args(args).stdin(std::process::Stdio::piped()).spawn();
    let mut gpg = gpg.map_err(|error| GitError::NotRun("gpg", error))?;
    // A gpg that does not read it says why.
    drop(gpg.stdin.take().map(|mut input| input.write_all(payload)));
    Ok(exit_code(gpg.wait()?.code()))
}

fn exit_code(status: Option<i32>) -> ExitCode {
    status.and_then(|status| u8::try_from(status).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

fn exec(program: &'static str, args: &[OsString]) -> Result<ExitCode, GitError> {
    Err(GitError::NotRun(program, Command::new(program).args(args).exec()))
}
