//! Has the kernel count the workloads' threads without a cgroup, by putting all their sandboxes in
//! one more namespace. No service is in it, so none is counted and none is refused a thread.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getegid, geteuid, getrlimit, kill_process,
    setrlimit, waitpid,
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::sys;

/// Once a namespace has given out this pid, it never again gives out a lower one.
const RESERVED_PIDS: u32 = 300;

#[derive(Debug)]
pub enum PidLimit {
    /// `RLIMIT_NPROC` counts in each user namespace apart. It does not bind the host's root.
    Rlimit { users: File, most: u32 },
    /// A pid namespace with only so many pids. Each has its own `pid_max` since Linux 6.14.
    Pids { theirs: File, ours: File, proc: PathBuf },
}

impl PidLimit {
    /// `proc` is a `/proc` of this process's own pid namespace. Returns `None` if the kernel offers no mechanism.
    pub fn new(most: u32, proc: &Path) -> io::Result<Option<Self>> {
        match Self::by_rlimit(most, proc)? {
            None => Self::by_pids(most, proc),
            found => Ok(found),
        }
    }

    fn by_rlimit(most: u32, proc: &Path) -> io::Result<Option<Self>> {
        let uid = geteuid().as_raw();
        let gid = getegid().as_raw();
        let is_bound = || {
            fs::write(proc.join("self/uid_map"), format!("{uid} {uid} 1"))?;
            fs::write(proc.join("self/gid_map"), format!("{gid} {gid} 1"))?;
            // A fork is tried, because the uid does not say whether the limit binds: uid 0 in a container may be any
            // user of the host, and any uid may be the host's root.
            lower_rlimit(1)?;
            match sys::fork_into(0) {
                Ok(None) => sys::exit_now(0),
                Ok(Some(child)) => reap(child).map(|()| false),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
                Err(error) => Err(error),
            }
        };
        let Some(founder) = start_founder(libc::CLONE_NEWUSER, is_bound)? else { return Ok(None) };
        let users = File::open(proc.join(format!("{founder}/ns/user")));
        kill_and_reap(founder)?;
        Ok(Some(Self::Rlimit { users: users?, most }))
    }

    fn by_pids(most: u32, proc: &Path) -> io::Result<Option<Self>> {
        let highest = proc.join("sys/kernel/pid_max");
        let last = proc.join("sys/kernel/ns_last_pid");
        // Held open, so that it keeps its inode number.
        let outer = File::open(&highest)?;
        let narrow = || {
            // INVARIANT: an older kernel shows every namespace the one file, and root would set the
            // whole host's limit through it.
            if fs::metadata(&highest)?.ino() == outer.metadata()?.ino() || !last.exists() {
                return Ok(false);
            }
            fs::write(&last, RESERVED_PIDS.to_string())?;
            fs::write(&highest, RESERVED_PIDS.saturating_add(most).to_string())?;
            Ok(true)
        };
        // The founder keeps running, because a pid namespace ends with its first process.
        let Some(founder) = start_founder(libc::CLONE_NEWPID, narrow)? else { return Ok(None) };
        Ok(Some(Self::Pids {
            theirs: File::open(proc.join(format!("{founder}/ns/pid")))?,
            ours: File::open(proc.join("self/ns/pid"))?,
            proc: proc.into(),
        }))
    }

    pub(super) fn fork_into(&self, namespaces: libc::c_int) -> io::Result<Option<Pid>> {
        let Self::Pids { theirs, ours, proc } = self else { return sys::fork_into(namespaces) };
        let bear_children_in = |namespace: &File| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::ProcessID))
        };
        let (answers, answer) = io::pipe()?;
        bear_children_in(theirs)?;
        // Only a member of a pid namespace can make one below it.
        let member = match sys::fork_into(0).transpose() {
            Some(member) => member,
            None => {
                become_sibling(namespaces, proc, &answer);
                return Ok(None);
            }
        };
        bear_children_in(ours)?;
        drop(answer);
        reap(member?)?;
        Ok(Some(Pid::from_raw(receive_result(answers)?).ok_or(Errno::SRCH)?))
    }

    /// Joins the user namespace. That grants every capability in it, so privileges must be dropped afterwards.
    pub(super) fn join(&self) -> io::Result<()> {
        let Self::Rlimit { users, most } = self else { return Ok(()) };
        move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
        lower_rlimit(*most)
    }
}

/// Returns only in a new child of this process's parent, which has told that parent its pid.
fn become_sibling(namespaces: libc::c_int, proc: &Path, answer: &PipeWriter) {
    let own_pid = || {
        let name = proc.join("self").read_link()?;
        name.to_string_lossy().parse().map_err(io::Error::other)
    };
    let pid = match sys::fork_into(namespaces | libc::CLONE_PARENT) {
        Ok(Some(_)) => sys::exit_now(0),
        Ok(None) => own_pid(),
        Err(error) => Err(error),
    };
    let failed = pid.is_err();
    if send_result(answer, pid).is_err() || failed {
        sys::exit_now(1);
    }
}

/// Starts an idle process in a new namespace, unless `prepare`, which runs there, finds it useless.
fn start_founder(
    namespace: libc::c_int,
    prepare: impl FnOnce() -> io::Result<bool>,
) -> io::Result<Option<Pid>> {
    let (answers, answer) = io::pipe()?;
    let Some(founder) = sys::fork_into(namespace)? else {
        let prepared = prepare().map(i32::from);
        sys::finish_with_only(&[answer.as_fd()], || {
            if send_result(&answer, prepared).is_ok() {
                loop {
                    nix::unistd::pause();
                }
            }
        })
    };
    drop(answer);
    match receive_result(answers) {
        Ok(1) => Ok(Some(founder)),
        other => kill_and_reap(founder).and(other).map(|_| None),
    }
}

/// Sends a number, or an error as its negated errno.
fn send_result(mut pipe: &PipeWriter, outcome: io::Result<i32>) -> io::Result<()> {
    let number = outcome.unwrap_or_else(|error| -error.raw_os_error().unwrap_or(libc::EIO));
    pipe.write_all(&number.to_ne_bytes())
}

fn receive_result(mut pipe: PipeReader) -> io::Result<i32> {
    let mut bytes = [0; 4];
    pipe.read_exact(&mut bytes)?;
    match i32::from_ne_bytes(bytes) {
        error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
        number => Ok(number),
    }
}

/// Lowers the hard limit too, so that neither a program nor the limits that a job inherits can raise it.
fn lower_rlimit(most: u32) -> io::Result<()> {
    let most = Some(getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(most.into()));
    Ok(setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })?)
}

fn kill_and_reap(child: Pid) -> io::Result<()> {
    kill_process(child, Signal::KILL)?;
    reap(child)
}

fn reap(child: Pid) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty())).map(drop)?)
}
