//! Lists the processes that are still in a box when its job has ended.
//!
//! It reads only `status` files, which the kernel writes without waiting for the process.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_proto::procfs::{self, ProcFile};
use bulkhead_sandbox::Enclosure;

use super::children::Children;
use super::streams::{Input, OperatorStreams};

/// This program never reads its input, so it is no helper even at the end of a pipe.
const SLEEP: &str = "sleep";

pub(super) struct ProcessScanner {
    /// A `/proc` that shows the pids that this process knows.
    proc: PathBuf,
    operator: OperatorStreams,
    /// The process name of an alias, which stands in for a command in another sandbox.
    stand_in_name: String,
}

/// Bulkhead's own processes. The scan skips them, and looks for leftovers among their descendants.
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

/// A process that is still running after the job has ended.
pub(super) struct Leftover {
    pub pid: i32,
    /// The process chooses its name, so this can be any text.
    pub name: String,
    pub is_busy: bool,
    /// It is one of Bulkhead's own processes, such as an alias, and ends when its command does.
    pub is_stand_in: bool,
    pub input: Input,
    /// Its input is still open, or that of one of its ancestors is.
    pub awaits_input: bool,
    /// It reads a pipe or socket, and the operator is not taking its output.
    pub has_full_output: bool,
}

#[derive(Default)]
pub(super) struct Scan {
    pub leftovers: Vec<Leftover>,
    /// A process ended during the scan, and a child that it had just started may be missing.
    pub is_unsettled: bool,
}

struct Status {
    name: String,
    state: char,
    parent: i32,
    threads: u32,
}

impl ProcessScanner {
    /// Returns `None` if the box has no pid namespace, or its `/proc` cannot be mounted.
    pub fn open(enclosure: &Enclosure, operator: OperatorStreams) -> Option<Self> {
        let proc = match enclosure {
            #[cfg(target_os = "linux")]
            Enclosure::Namespaces(enclosure) => {
                let proc = enclosure.runtime_dir().join("scan-proc");
                enclosure.mount_proc(&proc).ok().map(|()| proc)
            }
            Enclosure::InPlace(_) => None,
        };
        proc.map(|proc| Self { proc, operator, stand_in_name: crate::plan::ALIAS.into() })
    }

    /// Scans the host's `/proc`, for a standalone shell checkpoint.
    #[cfg(target_os = "linux")]
    pub fn of_host() -> Self {
        let own = Status::read(Path::new("/proc/self"));
        Self {
            proc: "/proc".into(),
            operator: OperatorStreams::of_this_process(),
            stand_in_name: own.map(|status| status.name).unwrap_or_default(),
        }
    }

    pub fn scan(&self, family: &impl Family) -> Scan {
        let own = family.members();
        let pids = procfs::pids(&self.proc).into_iter().flatten();
        let mut scan = Scan::default();
        let mut by_parent = HashMap::<i32, Vec<_>>::new();
        for pid in pids.filter(|pid| *pid != 1 && !own.contains(pid)) {
            match Status::read(&self.folder(pid)) {
                Some(status) => by_parent.entry(status.parent).or_default().push((pid, status)),
                None => scan.is_unsettled = true,
            }
        }
        let mut parents: Vec<_> = family.tracers().into_iter().map(|pid| (pid, false)).collect();
        while let Some((parent, parent_awaits_input)) = parents.pop() {
            for (pid, status) in by_parent.remove(&parent).unwrap_or_default() {
                if status.state == 'Z' && status.threads <= 1 {
                    scan.is_unsettled |= own.contains(&parent);
                    parents.push((pid, parent_awaits_input));
                    continue;
                }
                let leftover = self.inspect(pid, status.name, parent_awaits_input);
                parents.push((pid, leftover.awaits_input));
                scan.leftovers.push(leftover);
            }
        }
        scan
    }

    fn inspect(&self, pid: i32, name: String, parent_awaits_input: bool) -> Leftover {
        let folder = self.folder(pid);
        let is_stand_in = name == self.stand_in_name;
        let input = if is_stand_in || name == SLEEP {
            Input::Other
        } else {
            self.operator.input_of(&folder, pid)
        };
        Leftover {
            pid,
            name,
            is_busy: self.is_busy(pid),
            is_stand_in,
            input,
            awaits_input: parent_awaits_input || input == Input::Open,
            has_full_output: input != Input::Other && self.operator.is_full_for(&folder, pid),
        }
    }

    /// Whether one of its threads is running, ready to run or waiting for a disk.
    pub fn is_busy(&self, pid: i32) -> bool {
        let threads = fs::read_dir(self.folder(pid).join("task")).into_iter().flatten().flatten();
        threads
            .filter_map(|thread| Status::read(&thread.path()))
            .any(|it| matches!(it.state, 'R' | 'D'))
    }

    fn folder(&self, pid: i32) -> PathBuf {
        self.proc.join(pid.to_string())
    }
}

impl Status {
    fn read(folder: &Path) -> Option<Self> {
        let status = ProcFile::read(folder.join("status")).ok()?;
        Some(Self {
            name: status.field("Name")?.into(),
            state: status.field("State")?.chars().next()?,
            parent: status.number("PPid")?,
            threads: status.number("Threads")?,
        })
    }
}
