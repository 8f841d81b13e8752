//! Finds the traced thread that a denial is for, and prints the denial for that thread's job.

use std::collections::HashSet;
use std::fs;
use std::os::fd::OwnedFd;

use bulkhead_proto::procfs::{self, ProcFile};
use bulkhead_proto::v1::Notice;
use bulkhead_proto::v1::notice::Subject;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::Init;
use super::obstacles::parent_of;

const MAX_ANCESTORS: usize = 64;

impl Init {
    pub(super) fn deliver_to_thread(&mut self, notice: &Notice) {
        let thread = match &notice.subject {
            Some(Subject::Process(process)) => Some(process.thread),
            Some(Subject::ClientPort(port)) => {
                let all = self.obstacles.has_released.then(|| procfs::pids("/proc".as_ref()));
                owner_of_port(
                    *port,
                    self.tracer.threads().chain(all.into_iter().flatten().flatten()),
                )
            }
            None => None,
        };
        if self.setup.leaves_denials
            && let Some(Subject::Process(process)) = notice.subject
        {
            self.tracer.denial_links.write(process.thread, &notice.text);
        }
        if let Some(thread) = thread {
            self.tell(thread, &notice.text);
        }
    }

    /// Prints a denial for the job that a thread belongs to.
    pub(super) fn tell(&mut self, thread: i32, text: &str) {
        // An untraced tool's children are unknown, but its sandbox has only the one job.
        let only_job =
            if self.setup.trace_descendants { None } else { self.jobs.keys().next().copied() };
        // Nor are a debugger's, which are found by their ancestors.
        let by_ancestor = || {
            let ancestors = std::iter::successors(parent_of(thread), |thread| parent_of(*thread));
            ancestors.take(MAX_ANCESTORS).find_map(|thread| self.tracer.job_of(thread))
        };
        let job = self.tracer.job_of(thread).or_else(by_ancestor);
        if let Some(job) = job.or(only_job).and_then(|id| self.jobs.get_mut(&id)) {
            job.denials.print(thread, text, stderr_of);
        }
    }
}

/// Stores each thread's latest denial where the thread can read it, so that Python can put it in an exception.
/// The text is the target of a symbolic link, which is created atomically.
#[derive(Default)]
pub(super) struct DenialLinks(HashSet<i32>);

impl DenialLinks {
    /// This is best effort: the call is refused whether or not it works.
    pub fn write(&mut self, thread: i32, denial: &str) {
        const LONGEST_TARGET: usize = 4095;
        self.clear(thread);
        self.0.insert(thread);
        let target = denial.get(..denial.floor_char_boundary(LONGEST_TARGET)).unwrap_or_default();
        let _ = std::os::unix::fs::symlink(target, Self::path(thread));
    }

    pub fn clear(&mut self, thread: i32) {
        if self.0.remove(&thread) {
            let _ = fs::remove_file(Self::path(thread));
        }
    }

    /// Python's prelude looks here.
    fn path(thread: i32) -> String {
        format!("/dev/shm/.bulkhead-denial-{thread}")
    }
}

fn stderr_of(thread: Pid) -> Option<OwnedFd> {
    let status = ProcFile::read(format!("/proc/{}/status", thread.as_raw_nonzero())).ok()?;
    let process = pidfd_open(Pid::from_raw(status.number("Tgid")?)?, PidfdFlags::empty()).ok()?;
    pidfd_getfd(process, 2, PidfdGetfdFlags::empty()).ok()
}

/// Which of these threads holds the TCP connection with this local port.
fn owner_of_port(port: u32, mut threads: impl Iterator<Item = i32>) -> Option<i32> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|table| fs::read_to_string(table).unwrap_or_default());
    let inode = tables.iter().find_map(|table| socket_inode(table, port))?;
    let socket = format!("socket:[{inode}]");
    threads.find(|thread| {
        let descriptors =
            fs::read_dir(format!("/proc/{thread}/fd")).into_iter().flatten().flatten();
        descriptors
            .filter_map(|entry| entry.path().read_link().ok())
            .any(|target| target.as_os_str() == &*socket)
    })
}

fn socket_inode(table: &str, port: u32) -> Option<&str> {
    let suffix = format!(":{port:04X}");
    table.lines().find_map(|line| {
        let mut columns = line.split_whitespace();
        let local = columns.nth(1)?;
        let inode = columns.nth(7)?;
        // A closed connection that lingers has no inode.
        (local.ends_with(&suffix) && inode != "0").then_some(inode)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_whose_name_is_not_utf8_can_be_told_of_a_denial() {
        // The kernel cuts a name at 15 bytes, which may be in the middle of a character.
        let renamed = std::thread::spawn(|| {
            rustix::thread::set_name(c"r\xc3").unwrap();
            stderr_of(rustix::thread::gettid())
        });
        assert!(renamed.join().unwrap().is_some());
    }
}
