//! Tries each thing that a box asks of the kernel, apart from the others and with the box's own code.
//!
//! Every trial is a child process, so the caller is left as it was. The caller must have one thread.

use std::io::{self, PipeReader, Read, Write};
use std::path::Path;

use landlock::BitFlags;
use nix::sys::ptrace;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getegid, geteuid, kill_process, waitpid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::enclosure::keep_identity;
use super::landlock::{Layer, READ};
use super::{Enclosure, LandlockAbi, Listeners, Ports, Side, seccomp, sys};
use crate::SandboxError;

/// A trial takes milliseconds. This only turns a hang into an answer.
const TRIAL_TIMEOUT: Timespec = Timespec { tv_sec: 20, tv_nsec: 0 };
/// A write of at most this much reaches a pipe in one piece.
const MAX_ANSWER_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Namespace {
    User,
    Mount,
    Pid,
    Ipc,
    Network,
}

/// Holds the kernel's error number, where there is one.
pub type Outcome = io::Result<()>;

/// Makes the namespace and uses it, since AppArmor lets one be made and refuses what follows.
/// `runtime_dir` is an empty folder, which stays empty.
pub fn namespace(kind: Namespace, runtime_dir: &Path) -> Outcome {
    let uid = geteuid().as_raw();
    let gid = getegid().as_raw();
    let enter = |flag| in_child(libc::CLONE_NEWUSER | flag, || keep_identity(uid, gid));
    match kind {
        Namespace::User => enter(0),
        Namespace::Pid => enter(libc::CLONE_NEWPID),
        Namespace::Ipc => enter(libc::CLONE_NEWIPC),
        Namespace::Mount => enclosed(runtime_dir, |_| Ok(())),
        Namespace::Network => {
            enclosed(runtime_dir, |enclosure| network(enclosure, false).map(drop))
        }
    }
}

pub fn proc(runtime_dir: &Path) -> Outcome {
    enclosed(runtime_dir, |enclosure| enclosure.mount_proc(Path::new("proc")).map_err(cause))
}

pub fn fuse(runtime_dir: &Path) -> Outcome {
    enclosed(runtime_dir, |enclosure| {
        enclosure.mount_view().and_then(|view| view.serving_copy()).map(drop).map_err(cause)
    })
}

pub fn nftables(runtime_dir: &Path) -> Outcome {
    enclosed(runtime_dir, |enclosure| {
        network(enclosure, true)?.shortfall.map_or(Ok(()), |why| Err(io::Error::other(why)))
    })
}

/// Applies a Landlock ruleset, and checks that it has an effect.
pub fn landlock(landlock: LandlockAbi) -> Outcome {
    in_child(0, || {
        let layer = Layer::new(landlock.abi(), READ, BitFlags::empty());
        layer.and_then(Layer::apply).map_err(cause)?;
        match std::fs::read_dir("/") {
            Ok(_) => Err(io::Error::other("its rules have no effect")),
            Err(_) => Ok(()),
        }
    })
}

pub fn seccomp() -> Outcome {
    in_child(0, || seccomp::keep_children_traced().map_err(io::Error::other))
}

/// As a sandbox's init traces a job: with no capability, which is what Yama's mode 2 refuses.
pub fn ptrace() -> Outcome {
    in_child(0, || {
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        thread::set_capabilities(None, sets)?;
        let (mut gate, held) = io::pipe()?;
        let Some(job) = sys::fork_into(0)? else {
            drop(held);
            let _ = gate.read(&mut [0]);
            sys::exit_now(0)
        };
        let pid = nix::unistd::Pid::from_raw(job.as_raw_nonzero().get());
        let seized = ptrace::seize(pid, ptrace::Options::PTRACE_O_EXITKILL);
        drop(held);
        reap(job);
        Ok(seized?)
    })
}

fn network(enclosure: &mut Enclosure, use_nftables: bool) -> io::Result<Listeners> {
    let ports = Ports { proxy: 0, receiver: 0, use_nftables, usual: &[] };
    enclosure.open_network(&ports).map_err(cause)
}

fn enclosed(runtime_dir: &Path, work: impl FnOnce(&mut Enclosure) -> Outcome) -> Outcome {
    let (reader, writer) = io::pipe()?;
    // No sandbox is built in it, so the ABI is never used.
    match Enclosure::fork(runtime_dir, LandlockAbi::OLDEST).map_err(cause)? {
        Side::Inside(enclosure) => {
            send_answer(writer, enclosure.map_err(cause).and_then(|mut inside| work(&mut inside)))
        }
        Side::Outside(child) => {
            drop(writer);
            receive_answer(child, reader)
        }
    }
}

fn in_child(namespaces: libc::c_int, work: impl FnOnce() -> Outcome) -> Outcome {
    let (reader, writer) = io::pipe()?;
    let Some(child) = sys::fork_into(namespaces)? else { send_answer(writer, work()) };
    drop(writer);
    receive_answer(child, reader)
}

/// Sends the outcome and exits. The answer is 0 for success, an error number, or an error's text.
fn send_answer(mut parent: impl Write, outcome: Outcome) -> ! {
    let text = match outcome {
        Ok(()) => "0".into(),
        Err(error) => error.raw_os_error().map_or(error.to_string(), |number| number.to_string()),
    };
    let _ = parent.write_all(text.as_bytes());
    sys::exit_now(0)
}

fn receive_answer(child: Pid, mut reader: PipeReader) -> Outcome {
    let mut bytes = vec![0; MAX_ANSWER_BYTES];
    let length = match poll(&mut [PollFd::new(&reader, PollFlags::IN)], Some(&TRIAL_TIMEOUT)) {
        Ok(0) => {
            let _ = kill_process(child, Signal::KILL);
            Err(Errno::TIMEDOUT.into())
        }
        _ => reader.read(&mut bytes),
    };
    reap(child);
    bytes.truncate(length?);
    let text = String::from_utf8_lossy(&bytes);
    match text.parse() {
        Ok(0) => Ok(()),
        Ok(number) => Err(io::Error::from_raw_os_error(number)),
        Err(_) if text.is_empty() => Err(io::Error::other("the process that tried it was killed")),
        Err(_) => Err(io::Error::other(text)),
    }
}

fn reap(child: Pid) {
    // With SIGCHLD ignored this still waits for the exit, and then fails.
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
}

/// The kernel's own answer, without the advice to run these trials.
fn cause(error: SandboxError) -> io::Error {
    match error {
        SandboxError::Fuse(source)
        | SandboxError::Mount { source, .. }
        | SandboxError::Network(source)
        | SandboxError::Proc(source)
        | SandboxError::UserNamespace(source) => source,
        other => io::Error::other(other),
    }
}
