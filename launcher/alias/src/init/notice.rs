//! Prints denials on a job's standard error, where the agent reads them.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use bulkhead_proto::text;
use rustix::process::{Pid, getpgid};
use rustix::termios::{LocalModes, tcgetattr};

/// Denials are one burst until this much time passes without any. A burst prints each once.
const QUIET: Duration = Duration::from_secs(10);
const LINES_PER_BURST: usize = 50;
/// A full pipe holds init up for this long at most.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_BLOCKED_WRITES: usize = 16;

static BLOCKED_WRITES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Denials {
    stderr: Option<OwnedFd>,
    /// The denials of this burst, by process group, since each line typed into an interactive shell gets a group of its
    /// own.
    printed: HashSet<(Option<Pid>, String)>,
    last: Instant,
}

impl Denials {
    pub fn new(stderr: Option<OwnedFd>) -> Self {
        Self { stderr, printed: HashSet::new(), last: Instant::now() }
    }

    /// Closes init's copy of standard error, since the caller may be waiting for that pipe to close. A background
    /// process that is refused later is told on its own standard error.
    #[cfg(target_os = "linux")]
    pub fn release_stderr(&mut self) {
        self.stderr = None;
    }

    pub fn print(&mut self, thread: i32, denial: &str, stderr_of: fn(Pid) -> Option<OwnedFd>) {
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
        if let Some(stderr) = stderr.filter(|stderr| !is_full_screen(stderr)) {
            write_briefly(stderr.into(), line);
        }
    }
}

/// Whether a full-screen program is using the terminal. A line would land in the middle of its picture.
fn is_full_screen(stderr: &OwnedFd) -> bool {
    tcgetattr(stderr).is_ok_and(|settings| !settings.local_modes.contains(LocalModes::ICANON))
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
        let _ = written.recv_timeout(WRITE_TIMEOUT);
    }
}
