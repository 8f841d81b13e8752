//! Lists the workloads' processes from their `status` files. The kernel writes those from counters,
//! and takes no lock that a process could be holding while it waits for the view.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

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
    pub fn at_most(&self) -> u64 {
        self.own + self.shared + self.page_tables
    }

    fn read(pid: i32, folder: PathBuf) -> Option<Self> {
        let status = read_text(&folder.join("status")).ok()?;
        // Once its first thread has exited, only the others show a process's memory.
        if field(&status, "RssAnon").is_none() && field(&status, "Threads") != Some("1") {
            let threads = fs::read_dir(folder.join("task")).into_iter().flatten().flatten();
            let running = threads.filter_map(|thread| {
                Self::parse(pid, thread.path(), &read_text(&thread.path().join("status")).ok()?)
            });
            return running.take(8).max_by_key(Self::at_most);
        }
        Self::parse(pid, folder, &status)
    }

    fn parse(pid: i32, folder: PathBuf, status: &str) -> Option<Self> {
        let pending = u64::from_str_radix(field(status, "ShdPnd")?, 16).ok()?;
        Some(Self {
            pid,
            parent: field(status, "PPid")?.parse().ok()?,
            folder,
            own: size(status, "RssAnon") + size(status, "VmSwap"),
            shared: size(status, "RssShmem"),
            page_tables: size(status, "VmPTE"),
            is_killed: pending >> (libc::SIGKILL - 1) & 1 == 1,
        })
    }
}

/// The descendants of `inits`, but for those that are dying. Forgets the inits that are gone.
pub(super) fn scan(proc: &Path, inits: &mut HashSet<i32>) -> io::Result<Vec<Process>> {
    let mut children = HashMap::<i32, Vec<Process>>::new();
    for entry in fs::read_dir(proc)?.flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if let Some(process) = pid.and_then(|pid| Process::read(pid, entry.path())) {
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

/// A process chooses its own name, which need not be UTF-8.
pub(super) fn read_text(file: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(file)?).into_owned())
}

/// The bytes of a line such as `RssAnon: 12 kB`, or none without one.
pub(super) fn size(text: &str, key: &str) -> u64 {
    let kibibytes =
        field(text, key).and_then(|value| value.strip_suffix(" kB")?.parse::<u64>().ok());
    kibibytes.unwrap_or(0).saturating_mul(1024)
}

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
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
