//! Prints denials on a job's standard error, where the agent reads them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use bulkhead_wire::text;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getpgid, pidfd_getfd, pidfd_open};
use rustix::termios::{LocalModes, tcgetattr};

/// Denials are one burst until this much time passes without any. A burst prints each once.
const QUIET: Duration = Duration::from_secs(10);
const LINES_PER_BURST: usize = 50;
/// A full pipe holds init up for this long at most.
const WRITE_PATIENCE: Duration = Duration::from_millis(100);
const MAX_BLOCKED_WRITES: usize = 16;

static BLOCKED_WRITES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Denials {
    stderr: Option<OwnedFd>,
    /// By process group, as each line typed into an interactive shell gets its own.
    printed: HashSet<(Option<Pid>, String)>,
    last: Instant,
}

impl Denials {
    pub fn new(stderr: Option<OwnedFd>) -> Self {
        Self { stderr, printed: HashSet::new(), last: Instant::now() }
    }

    /// The caller may be waiting for this pipe to close. A background process that is refused
    /// later is told on its own standard error.
    pub fn release_stderr(&mut self) {
        self.stderr = None;
    }

    pub fn print(&mut self, thread: i32, denial: &str) {
        if std::mem::replace(&mut self.last, Instant::now()).elapsed() > QUIET {
            self.printed.clear();
        }
        let Some(thread) = Pid::from_raw(thread.max(0)) else { return };
        if self.printed.len() > LINES_PER_BURST
            || !self.printed.insert((getpgid(Some(thread)).ok(), denial.into()))
        {
            return;
        }
        let line = match self.printed.len() {
            ..=LINES_PER_BURST => format!("bulkhead: {}\n", text::printable(denial)),
            _ => "bulkhead: further denials are only in the decision log\n".into(),
        };
        let stderr = match &self.stderr {
            Some(stderr) => stderr.try_clone().ok(),
            None => stderr_of(thread),
        };
        if let Some(stderr) = stderr.filter(|stderr| !is_drawn_on(stderr)) {
            write_briefly(stderr.into(), line);
        }
    }
}

/// Denials that a thread can read back. Each is the target of a link, which appears whole or not at all.
#[derive(Default)]
pub(super) struct LeftDenials(HashSet<i32>);

impl LeftDenials {
    /// It is a courtesy: the call is refused whether or not this works.
    pub fn leave(&mut self, thread: i32, denial: &str) {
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

/// A line would land in the middle of a full-screen program's picture.
fn is_drawn_on(stderr: &OwnedFd) -> bool {
    tcgetattr(stderr).is_ok_and(|settings| !settings.local_modes.contains(LocalModes::ICANON))
}

fn stderr_of(thread: Pid) -> Option<OwnedFd> {
    let status = fs::read_to_string(format!("/proc/{}/status", thread.as_raw_nonzero())).ok()?;
    let process: i32 =
        status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()?;
    let process = pidfd_open(Pid::from_raw(process)?, PidfdFlags::empty()).ok()?;
    pidfd_getfd(process, 2, PidfdGetfdFlags::empty()).ok()
}

/// Writes from a thread: the reader of a full pipe may itself be waiting for init.
fn write_briefly(mut stderr: File, line: String) {
    if BLOCKED_WRITES.load(Ordering::Relaxed) >= MAX_BLOCKED_WRITES {
        return;
    }
    let (done, written) = mpsc::channel::<()>();
    let writer = std::thread::Builder::new().spawn(move || {
        BLOCKED_WRITES.fetch_add(1, Ordering::Relaxed);
        let _ = stderr.write_all(line.as_bytes());
        BLOCKED_WRITES.fetch_sub(1, Ordering::Relaxed);
        drop((stderr, done));
    });
    if writer.is_ok() {
        let _ = written.recv_timeout(WRITE_PATIENCE);
    }
}

/// Which of these threads holds the TCP connection with this local port.
pub(super) fn owner_of_port(port: u32, mut threads: impl Iterator<Item = i32>) -> Option<i32> {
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
        let (local, inode) = (columns.nth(1)?, columns.nth(7)?);
        // A closed connection that lingers has no inode.
        (local.ends_with(&suffix) && inode != "0").then_some(inode)
    })
}
