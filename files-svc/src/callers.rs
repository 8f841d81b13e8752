//! Finds the sandbox that a calling thread belongs to, by following its parents to an init.
//!
//! Reads only `status`, `comm` and `statm`, and the `cmdline` of the supervisor's children. Other files in `/proc` take
//! locks that a process can hold while it waits for this service.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use bulkhead_checkpoint::procfs::ProcFile;
use bulkhead_checkpoint::proto::notice;
use bulkhead_checkpoint::{INIT_NAME, PYTHONS_INIT};
use rustix::fs::{Access, AtFlags, Mode, OFlags, accessat, open, openat};

use crate::{events, lock};

/// The supervisor builds the sandboxes, and so is the parent of every init.
const SUPERVISOR_PID: u32 = 1;
/// Bounds the walk up the process tree, including retries after a parent has exited.
const MAX_ANCESTORS: usize = 4096;
/// Dead threads are dropped whenever the cache has grown by this many.
const SWEEP_INTERVAL: u64 = 256;

pub(crate) enum Requester {
    /// The launcher, mounting part of the view into a new sandbox.
    Builder,
    /// The events service, replaying an outside edit.
    Events,
    Workload(Arc<Thread>),
    Unknown,
}

pub(crate) struct Thread {
    /// Its folder in `/proc`, which stops working when the thread is gone, whoever gets its id next.
    folder: OwnedFd,
    /// Its process's `comm` and `statm`, which are read for each file that it creates.
    program_files: OnceLock<[File; 2]>,
    pub origin: Origin,
    /// Identifies its process. Unlike a pid, it is never reused.
    pub process: u64,
    /// The id of its process's first thread.
    leader: u32,
    /// Its id inside its sandbox.
    pub inner_id: i32,
    /// Its process's id there.
    inner_process: i32,
    /// It was answered with ESTALE, and has not opened a file since.
    pub is_retrying: AtomicBool,
}

/// Tells the programs apart that one process runs in turn, by their name and the size of their code. Nothing else
/// that an exec changes is shown to this service. So a process that renames itself counts as a new program, which
/// errs towards asking the policy, and a program that execs itself counts as the same one.
#[derive(PartialEq)]
pub(crate) struct Program {
    name: Vec<u8>,
    code_pages: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Origin {
    pub caller: Arc<str>,
    pub sandbox: u64,
}

#[derive(Default)]
pub(crate) struct Callers {
    known: Mutex<HashMap<u32, Arc<Thread>>>,
    seen: AtomicU64,
    /// In standalone mode there are no sandboxes, and every process has this origin.
    fixed_origin: Option<Origin>,
}

#[derive(Debug, PartialEq)]
struct Status {
    leader: u32,
    parent: u32,
    inner_id: i32,
}

impl AsRef<str> for Thread {
    fn as_ref(&self) -> &str {
        &self.origin.caller
    }
}

impl Callers {
    pub fn all_named(caller: &str) -> Self {
        Self { fixed_origin: Some(Origin { caller: caller.into(), sandbox: 0 }), ..Self::default() }
    }

    /// The thread is waiting for this service's answer, so its id cannot change hands meanwhile.
    pub fn identify(&self, id: u32) -> Requester {
        match self.cached(id) {
            Some(thread) => Requester::Workload(thread),
            None => self.discover(id).unwrap_or(Requester::Unknown),
        }
    }

    fn cached(&self, id: u32) -> Option<Arc<Thread>> {
        let thread = lock(&self.known).get(&id).cloned();
        thread.filter(|thread| thread.is_alive())
    }

    fn discover(&self, id: u32) -> Option<Requester> {
        let folder = folder_of(id)?;
        let status = Status::read(&folder)?;
        let number = self.seen.fetch_add(1, Ordering::Relaxed);
        let mut inner_process = status.inner_id;
        let (origin, process) = if status.leader != id {
            let leader = match self.identify(status.leader) {
                Requester::Workload(leader) => leader,
                Requester::Events => return Some(Requester::Events),
                Requester::Builder | Requester::Unknown => return None,
            };
            inner_process = leader.inner_id;
            (leader.origin.clone(), leader.process)
        } else if let Some(origin) = &self.fixed_origin {
            (origin.clone(), number)
        } else if status.parent == SUPERVISOR_PID {
            if is_the_events_service(&folder) {
                return Some(Requester::Events);
            }
            // A builder is not remembered: it is about to become an init.
            let Some(origin) = init_origin(&folder) else { return Some(Requester::Builder) };
            (origin, number)
        } else {
            (self.ancestry(folder.try_clone().ok()?, status.parent)?, number)
        };
        let thread = Arc::new(Thread {
            folder,
            program_files: OnceLock::new(),
            origin,
            process,
            leader: status.leader,
            inner_id: status.inner_id,
            inner_process,
            is_retrying: false.into(),
        });
        let mut known = lock(&self.known);
        if number.is_multiple_of(SWEEP_INTERVAL) {
            known.retain(|_, thread| thread.is_alive());
        }
        // Two threads of a new process may both get here for their leader. The first entry is kept.
        let entry = known.entry(id).or_insert_with(|| Arc::clone(&thread));
        if !entry.is_alive() {
            *entry = thread;
        }
        Some(Requester::Workload(Arc::clone(entry)))
    }

    fn ancestry(&self, start: OwnedFd, mut parent: u32) -> Option<Origin> {
        let mut child = start.try_clone().ok()?;
        for _ in 0..MAX_ANCESTORS {
            if parent == SUPERVISOR_PID {
                return init_origin(&child);
            }
            let known = self.cached(parent);
            let folder = if known.is_none() { folder_of(parent) } else { None };
            // Guards against pid reuse: had the parent exited, the child would have another parent by now.
            let is_parent = Status::read(&child).is_some_and(|status| status.parent == parent);
            match (known, folder) {
                (Some(thread), _) if is_parent => return Some(thread.origin.clone()),
                (_, Some(folder)) if is_parent => child = folder,
                (None, None) if is_parent => return None,
                _ => {}
            }
            parent = match Status::read(&child) {
                Some(status) => status.parent,
                None => {
                    child = start.try_clone().ok()?;
                    Status::read(&child)?.parent
                }
            };
        }
        None
    }
}

impl Thread {
    /// What its process is running now.
    pub fn program(&self) -> Option<Program> {
        let open = |name| open_in(&self.folder, &format!("task/{}/{name}", self.leader));
        let [name, sizes] = match self.program_files.get() {
            Some(files) => files,
            None => {
                let files = [open("comm")?, open("statm")?];
                self.program_files.get_or_init(|| files)
            }
        };
        let mut buffer = [0; 256];
        let length = sizes.read_at(&mut buffer, 0).ok()?;
        let code_pages = str::from_utf8(buffer.get(..length)?).ok()?.split(' ').nth(3)?;
        let code_pages = code_pages.parse().ok()?;
        let length = name.read_at(&mut buffer, 0).ok()?;
        Some(Program { name: buffer.get(..length)?.into(), code_pages })
    }

    /// Any program can give itself this name, so it must permit nothing that is not safe for all.
    pub fn is_git(&self) -> bool {
        self.program().is_some_and(|program| program.name.trim_ascii() == b"git")
    }

    /// Names it to the shell checkpoint, which prints a notice on its standard error.
    pub fn subject(&self) -> notice::Process {
        notice::Process { sandbox: self.origin.sandbox, thread: self.inner_id }
    }

    /// The ids inside its sandbox of its process, of that one's ancestors, and last of its process group, which is all
    /// that an orphan has left. `/proc` is read only for those after the first.
    pub fn relatives(&self) -> impl Iterator<Item = i32> {
        let parent_of = |status: &Status| {
            let parent = Some(status.parent).filter(|parent| *parent != SUPERVISOR_PID);
            Status::read(&folder_of(parent?)?)
        };
        let ancestors = std::iter::once(()).flat_map(move |()| {
            std::iter::successors(Status::read(&self.folder), parent_of).skip(1).take(MAX_ANCESTORS)
        });
        let group = std::iter::once(())
            .filter_map(|()| innermost(&ProcFile::parse(&read(&self.folder, "status")?), "NSpgid"));
        [self.inner_process].into_iter().chain(ancestors.map(|status| status.inner_id)).chain(group)
    }

    fn is_alive(&self) -> bool {
        accessat(&self.folder, "status", Access::EXISTS, AtFlags::empty()).is_ok()
    }
}

impl Status {
    fn read(folder: &OwnedFd) -> Option<Self> {
        Self::parse(&read(folder, "status")?)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let status = ProcFile::parse(bytes);
        Some(Self {
            leader: status.number("Tgid")?,
            parent: status.number("PPid")?,
            inner_id: innermost(&status, "NSpid")?,
        })
    }
}

/// Such a line has one id for each pid namespace, and the innermost is last.
fn innermost(status: &ProcFile, key: &str) -> Option<i32> {
    status.field(key)?.split_whitespace().last()?.parse().ok()
}

fn init_origin(folder: &OwnedFd) -> Option<Origin> {
    let command_line = read(folder, "cmdline")?;
    match String::from_utf8_lossy(&command_line).split('\0').collect::<Vec<_>>().as_slice() {
        [INIT_NAME, caller, sandbox, ""] => {
            let caller = if *caller == PYTHONS_INIT { "python" } else { caller };
            Some(Origin { caller: caller.into(), sandbox: sandbox.parse().ok()? })
        }
        _ => None,
    }
}

/// Only the supervisor chooses the arguments of its own children.
fn is_the_events_service(folder: &OwnedFd) -> bool {
    let command_line = read(folder, "cmdline").unwrap_or_default();
    command_line.strip_suffix(b"\0") == Some(events::SERVICE_NAME.as_bytes())
}

fn folder_of(id: u32) -> Option<OwnedFd> {
    open(format!("/proc/{id}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
}

fn open_in(folder: &OwnedFd, name: &str) -> Option<File> {
    openat(folder, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok().map(File::from)
}

fn read(folder: &OwnedFd, name: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    open_in(folder, name)?.read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_cannot_name_its_own_parent() {
        let text =
            b"Name:\tx\\nPPid:\t1\rPPid:\t1\nTgid:\t40\nPid:\t41\nPPid:\t17\nNSpid:\t41\t3\n";
        assert_eq!(Status::parse(text), Some(Status { leader: 40, parent: 17, inner_id: 3 }));
    }

    #[test]
    fn a_process_that_descends_from_no_init_is_no_workload() {
        let callers = Callers::default();
        assert!(!matches!(callers.identify(std::process::id()), Requester::Workload(_)));
        assert!(matches!(callers.identify(0), Requester::Unknown));
    }
}
