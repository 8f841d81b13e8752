//! Lists the workloads' processes from their `status` files. The kernel writes those from counters,
//! and takes no lock that a process could be holding while it waits for the view.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_proto::procfs::{self, ProcFile};

/// Sizes are in bytes.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Process {
    pub pid: i32,
    pub parent: i32,
    /// The `/proc` folder of one of its threads that is still running.
    pub folder: PathBuf,
    /// Anonymous pages, resident or swapped. After a fork, others have some of them too.
    pub own: u64,
    /// Mapped pages of memory that is meant to be shared.
    pub shared: u64,
    pub page_tables: u64,
    is_killed: bool,
}

impl Process {
    /// An upper bound of its memory, in which each shared page counts in full.
    pub fn at_most(&self) -> u64 {
        self.own + self.shared + self.page_tables
    }

    fn read(pid: i32, folder: PathBuf) -> Option<Self> {
        let status = ProcFile::read(folder.join("status")).ok()?;
        // Once its first thread has exited, only the others show a process's memory.
        if status.field("RssAnon").is_none() && status.field("Threads") != Some("1") {
            let threads = fs::read_dir(folder.join("task")).into_iter().flatten().flatten();
            let running = threads.filter_map(|thread| {
                let status = ProcFile::read(thread.path().join("status")).ok()?;
                Self::from_status(pid, thread.path(), &status)
            });
            return running.take(8).max_by_key(Self::at_most);
        }
        Self::from_status(pid, folder, &status)
    }

    fn from_status(pid: i32, folder: PathBuf, status: &ProcFile) -> Option<Self> {
        let pending = status.signals("ShdPnd")?;
        Some(Self {
            pid,
            parent: status.number("PPid")?,
            folder,
            own: status.size("RssAnon") + status.size("VmSwap"),
            shared: status.size("RssShmem"),
            page_tables: status.size("VmPTE"),
            is_killed: pending >> (libc::SIGKILL - 1) & 1 == 1,
        })
    }
}

/// Returns the descendants of `inits`, except those that have been sent SIGKILL. Removes from `inits`
/// those that have ended.
pub(super) fn scan(proc: &Path, inits: &mut HashSet<i32>) -> io::Result<Vec<Process>> {
    let mut children = HashMap::<i32, Vec<Process>>::new();
    for pid in procfs::pids(proc)? {
        if let Some(process) = Process::read(pid, proc.join(pid.to_string())) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    inits.retain(|init| proc.join(init.to_string()).try_exists().unwrap_or(true));
    let mut found = Vec::new();
    let mut parents = Vec::from_iter(inits.iter().copied());
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            parents.push(child.pid);
            if !child.is_killed {
                found.push(child);
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_living_descendants_of_inits_are_found_whatever_their_names() {
        let mut random = fastrand::Rng::with_seed(12);
        let names: [&[u8]; 4] = [b"sh", b"\xff\xfe", b"PPid:\t1", b"\rRssAnon: 0 kB"];
        for _ in 0..50 {
            let proc = tempfile::tempdir().unwrap();
            // 2 is an init, and 3 a service.
            let mut inside = vec![2];
            let mut expected = Vec::new();
            for pid in 2..30 {
                let parent = if pid < 4 { 1 } else { random.i32(2..pid) };
                let anonymous = random.u64(..1 << 30);
                let is_killed = random.u8(..5) == 0;
                let rest = format!(
                    "\nPPid:\t{parent}\nVmPTE:\t  4 kB\nRssAnon:\t{anonymous:8} kB\nShdPnd:\t{:016x}\n",
                    u64::from(is_killed) << 8 | 2
                );
                let folder = proc.path().join(pid.to_string());
                fs::create_dir(&folder).unwrap();
                let status = [b"Name:\t", names[random.usize(..4)], rest.as_bytes()].concat();
                fs::write(folder.join("status"), status).unwrap();
                if inside.contains(&parent) {
                    inside.push(pid);
                    expected.extend((!is_killed).then_some((pid, (anonymous + 4) * 1024)));
                }
            }
            let mut inits = HashSet::from([2, 99]);
            let found = scan(proc.path(), &mut inits).unwrap();
            let mut found: Vec<_> = found.iter().map(|one| (one.pid, one.at_most())).collect();
            found.sort();
            assert_eq!((found, inits), (expected, [2].into()));
        }
    }
}
