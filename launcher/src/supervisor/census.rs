//! Looks at the processes that are still in a box when its job has ended.
//!
//! Reads `status` files, which the kernel writes without waiting for the process, and looks at each one's standard input.

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use bulkhead_sandbox::Enclosure;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::children::Children;

pub(super) struct Census {
    /// The box's own, with the pids that the keeper knows.
    proc: PathBuf,
    /// The inode of the operator's standard input, which a daemon may simply have inherited.
    operators_input: Option<u64>,
}

/// The processes of Bulkhead's own, among and below which the leftovers are looked for.
pub(super) trait Family {
    fn members(&self) -> Vec<i32>;
    /// The members whose descendants are waited for.
    fn tracers(&self) -> Vec<i32>;
}

impl Family for Children<'_> {
    fn members(&self) -> Vec<i32> {
        self.pids().collect()
    }

    /// MCP servers are left out. They work only for a client, which has gone.
    fn tracers(&self) -> Vec<i32> {
        let inits = self.inits.iter().filter(|(_, init)| !init.holds_a_server());
        inits.map(|(pid, _)| pid.as_raw_nonzero().get()).collect()
    }
}

/// The children of a shell checkpoint that was started by hand.
impl Family for Vec<i32> {
    fn members(&self) -> Vec<i32> {
        self.clone()
    }

    fn tracers(&self) -> Vec<i32> {
        self.clone()
    }
}

pub(super) struct Leftover {
    pub pid: i32,
    /// Its own choice, so any text.
    pub name: String,
    pub is_busy: bool,
    /// Its input is a pipe that all writers have closed, as for `gzip` after `tee >(gzip)`.
    pub is_helper: bool,
}

#[derive(Default)]
pub(super) struct Count {
    pub leftovers: Vec<Leftover>,
    /// A process ended during the count, and a child that it had just started may be missing.
    pub is_unsettled: bool,
}

struct Status {
    name: String,
    state: char,
    parent: i32,
    threads: u32,
}

impl Census {
    /// `None` where the box has no processes of its own to list.
    pub fn open(enclosure: &Enclosure, operators_input: Option<u64>) -> Option<Self> {
        let proc = match enclosure {
            #[cfg(target_os = "linux")]
            Enclosure::Namespaces(enclosure) => {
                let proc = enclosure.stage().join("census");
                enclosure.mount_proc(&proc).ok().map(|()| proc)
            }
            Enclosure::InPlace(_) => None,
        };
        proc.map(|proc| Self { proc, operators_input })
    }

    /// For processes that are in no box.
    pub fn of_host() -> Self {
        let operators_input = rustix::fs::fstat(rustix::stdio::stdin()).ok().map(|it| it.st_ino);
        Self { proc: "/proc".into(), operators_input }
    }

    pub fn count(&self, family: &impl Family) -> Count {
        let own = family.members();
        let entries = fs::read_dir(&self.proc).into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
        let mut count = Count::default();
        let mut by_parent = HashMap::<i32, Vec<_>>::new();
        for pid in pids.filter(|pid| *pid != 1 && !own.contains(pid)) {
            match Status::read(&self.folder(pid)) {
                Some(status) => by_parent.entry(status.parent).or_default().push((pid, status)),
                None => count.is_unsettled = true,
            }
        }
        let mut parents = family.tracers();
        while let Some(parent) = parents.pop() {
            for (pid, status) in by_parent.remove(&parent).unwrap_or_default() {
                parents.push(pid);
                if status.state == 'Z' && status.threads <= 1 {
                    count.is_unsettled |= own.contains(&parent);
                    continue;
                }
                count.leftovers.push(Leftover {
                    pid,
                    is_busy: self.is_busy(pid),
                    is_helper: self.reads_a_closed_pipe(pid).unwrap_or(false),
                    name: status.name,
                });
            }
        }
        count
    }

    /// Whether one of its threads is running, ready to run or waiting for a disk.
    pub fn is_busy(&self, pid: i32) -> bool {
        let threads = fs::read_dir(self.folder(pid).join("task")).into_iter().flatten().flatten();
        threads
            .filter_map(|thread| Status::read(&thread.path()))
            .any(|it| matches!(it.state, 'R' | 'D'))
    }

    fn reads_a_closed_pipe(&self, pid: i32) -> Option<bool> {
        // The process can swap its input at any moment. So that is held first, and opened only if it is a plain pipe.
        #[cfg(target_os = "linux")]
        const HOLD: OFlags = OFlags::PATH;
        #[cfg(not(target_os = "linux"))]
        const HOLD: OFlags = OFlags::NONBLOCK;
        let open = |path: &Path, flags| {
            rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).ok()
        };
        let held = open(&self.folder(pid).join("fd/0"), HOLD)?;
        let link = self.proc.join(format!("self/fd/{}", held.as_raw_fd()));
        let target = link.read_link().ok()?;
        let inode = target.to_str()?.strip_prefix("pipe:[")?.strip_suffix(']')?.parse().ok()?;
        if Some(inode) == self.operators_input {
            return Some(false);
        }
        let pipe = open(&link, OFlags::RDONLY | OFlags::NONBLOCK)?;
        let mut source = [PollFd::from_borrowed_fd(pipe.as_fd(), PollFlags::empty())];
        Some(poll(&mut source, Some(&Timespec::default())) == Ok(1))
    }

    fn folder(&self, pid: i32) -> PathBuf {
        self.proc.join(pid.to_string())
    }
}

impl Status {
    /// The kernel escapes a line break in a name, so each line is the kernel's own.
    fn read(folder: &Path) -> Option<Self> {
        let bytes = fs::read(folder.join("status")).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let field =
            |key: &str| text.split('\n').find_map(|line| line.strip_prefix(key)).map(str::trim);
        Some(Self {
            name: field("Name:")?.into(),
            state: field("State:")?.chars().next()?,
            parent: field("PPid:")?.parse().ok()?,
            threads: field("Threads:")?.parse().ok()?,
        })
    }
}
