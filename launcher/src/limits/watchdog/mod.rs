//! Limits the workloads' memory where no cgroup does. It repeatedly adds up what they use, and kills the largest
//! process while the sum is too high.
//!
//! It is a process of its own, so that nothing the supervisor waits for can delay it. If it ends, the box stops.

mod probe;
mod prober;
mod process_scan;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_sandbox::linux::sys;
use rustix::process::Pid;

use probe::{FileId, Memfds};
use prober::Prober;
use process_scan::Process;

/// The assumed fastest growth, in bytes a millisecond. The next check comes before workloads this fast could reach the
/// limit.
const FASTEST_GROWTH: u64 = 8 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The shortest pause between searches of every process's descriptors.
const SHORTEST_SEARCH_PAUSE: Duration = Duration::from_millis(50);

/// The supervisor's end of the socket to the watchdog. It becomes readable only when the watchdog has ended.
pub(super) struct Watchdog(UnixStream);

/// The state of the watchdog's process.
struct Watch<'a> {
    limit: u64,
    proc: &'a Path,
    /// Counts the kills, in the form of a cgroup's `memory.events`.
    events: File,
    kills: u64,
    inits: HashSet<i32>,
    /// A path to each `/tmp`, by device number.
    temporary: HashMap<u64, PathBuf>,
    prober: Prober,
    /// The memfds that each process holds, by pid.
    memfds: HashMap<i32, Memfds>,
    next_search: Instant,
}

impl Watchdog {
    /// `tmps` are the folders that workloads see as `/tmp`.
    pub fn start(limit: u64, proc: &Path, tmps: Vec<PathBuf>, events: &Path) -> io::Result<Self> {
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        if sys::fork()?.is_none() {
            sys::finish_with_only(&[far.as_fd()], || {
                drop(Watch::new(limit, proc, tmps, events).and_then(|watch| watch.run(&far)));
            });
        }
        Ok(Self(near))
    }

    pub fn watch(&self, init: Pid) -> io::Result<()> {
        (&self.0).write_all(&init.as_raw_nonzero().get().to_ne_bytes())
    }
}

impl AsFd for Watchdog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<'a> Watch<'a> {
    fn new(limit: u64, proc: &'a Path, tmps: Vec<PathBuf>, events: &Path) -> io::Result<Self> {
        rustix::thread::set_name(c"watchdog")?;
        let by_device = |tmp: PathBuf| Ok((tmp.metadata()?.dev(), tmp));
        Ok(Self {
            limit,
            proc,
            events: File::options().write(true).open(events)?,
            kills: 0,
            inits: HashSet::new(),
            temporary: tmps.into_iter().map(by_device).collect::<io::Result<_>>()?,
            prober: Prober::default(),
            memfds: HashMap::new(),
            next_search: Instant::now(),
        })
    }

    fn run(mut self, mut supervisor: &UnixStream) -> io::Result<()> {
        loop {
            let began = Instant::now();
            let room = self.limit.saturating_sub(self.check()?);
            let pause = Duration::from_millis(room / FASTEST_GROWTH).max(began.elapsed());
            supervisor.set_read_timeout(Some(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)))?;
            let mut init = [0; 4];
            match supervisor.read_exact(&mut init) {
                Ok(()) => drop(self.inits.insert(i32::from_ne_bytes(init))),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Measures once, and kills if the limit is passed. Returns an upper bound of the memory in use.
    fn check(&mut self) -> io::Result<u64> {
        let processes = process_scan::scan(self.proc, &mut self.inits)?;
        self.search_descriptors(&processes);
        let (stored, devices) = self.in_files();
        let at_most = stored + processes.iter().map(Process::at_most).sum::<u64>();
        if at_most <= self.limit {
            return Ok(at_most);
        }
        // The usual case, of one process that has run away, needs no slow measuring.
        let largest = processes.iter().max_by_key(|process| process.own);
        if let Some(largest) = largest.filter(|process| process.own > self.limit) {
            return self.kill(largest).map(|()| at_most);
        }
        // Shares shift while they are read, as processes fork and exit. So one excess is not enough.
        let mut shares = Vec::new();
        for _ in 0..2 {
            shares = self.shares(&processes, &devices);
            let used = stored + shares.iter().map(|(share, _)| share).sum::<u64>();
            if used <= self.limit {
                return Ok(used);
            }
        }
        self.kill_largest(stored, shares).map(|()| at_most)
    }

    /// Updates `memfds`. The search of all processes is slow, so it gets at most a tenth of the time.
    fn search_descriptors(&mut self, processes: &[Process]) {
        let mut former = std::mem::take(&mut self.memfds);
        let began = Instant::now();
        let is_due = began >= self.next_search;
        for process in processes {
            let folder = process.folder.clone();
            let known = former.remove(&process.pid);
            // A memfd that was closed must not be held against anybody, so its holders are measured every time.
            let found = (is_due || known.is_some())
                .then(|| self.prober.measure(process, move || probe::memfds(&folder)));
            if let Some(held) = found.flatten().or(known).filter(|held| !held.is_empty()) {
                self.memfds.insert(process.pid, held);
            }
        }
        if is_due {
            self.next_search = Instant::now() + SHORTEST_SEARCH_PAUSE.max(began.elapsed() * 9);
        }
    }

    /// The bytes in temporary folders and memfds, and the devices of those folders.
    fn in_files(&self) -> (u64, Vec<u64>) {
        let device = |path: &Path| Some(fs::metadata(path).ok()?.dev());
        let shared_memory = self.inits.iter().filter_map(|init| {
            let root = self.proc.join(format!("{init}/root"));
            // Until its sandbox is built, an init has the host's.
            let folder = (device(&root)? != device("/".as_ref())?).then(|| root.join("dev/shm"))?;
            Some((device(&folder)?, folder))
        });
        let folders: HashMap<_, _> =
            self.temporary.clone().into_iter().chain(shared_memory).collect();
        let sizes = folders.values().filter_map(|folder| rustix::fs::statvfs(folder).ok());
        let in_folders =
            sizes.map(|size| size.f_blocks.saturating_sub(size.f_bfree) * size.f_frsize);
        let memfds: HashMap<&FileId, &u64> = self.memfds.values().flatten().collect();
        (in_folders.chain(memfds.into_values().copied()).sum(), folders.into_keys().collect())
    }

    /// Each process's memory, with a page that several have divided among them.
    fn shares<'p>(&mut self, processes: &'p [Process], devices: &[u64]) -> Vec<(u64, &'p Process)> {
        let memfds: HashSet<FileId> = self.memfds.values().flatten().map(|(id, _)| *id).collect();
        let counted = std::sync::Arc::new((devices.to_vec(), memfds));
        let share = |process: &'p Process| {
            let subject = process.clone();
            let counted = counted.clone();
            let measure = move || {
                let (devices, memfds) = &*counted;
                probe::share(&subject, |file| {
                    devices.contains(&file.device) || memfds.contains(file)
                })
            };
            (self.prober.measure(process, measure).flatten().unwrap_or(process.at_most()), process)
        };
        processes.iter().map(share).collect()
    }

    fn kill_largest(&mut self, stored: u64, shares: Vec<(u64, &Process)>) -> io::Result<()> {
        let used = stored + shares.iter().map(|(share, _)| share).sum::<u64>();
        let held = |pid| self.memfds.get(&pid).map_or(0, |memfds| memfds.values().sum());
        let mut sizes: Vec<_> = shares
            .into_iter()
            .map(|(share, process)| (share + held(process.pid), process))
            .collect();
        sizes.sort_by_key(|(size, _)| *size);
        let mut excess = used.saturating_sub(self.limit);
        while excess > 0
            && let Some((size, process)) = sizes.pop()
        {
            self.kill(process)?;
            excess = excess.saturating_sub(size);
        }
        Ok(())
    }

    fn kill(&mut self, process: &Process) -> io::Result<()> {
        // The kill is counted first, since the process's init reads the count when it sees the death.
        self.kills += 1;
        self.events.write_all_at(format!("oom_kill {}\n", self.kills).as_bytes(), 0)?;
        // It may have ended by itself.
        let _ = sys::kill(process.pid, libc::SIGKILL);
        Ok(())
    }
}
