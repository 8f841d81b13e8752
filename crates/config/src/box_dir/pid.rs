//! How another process learns that a box is running.
//!
//! Testing a lock takes it for a moment, so a test of the box directory's lock could make a
//! starting run fail. Instead each run creates a pid file and locks it before renaming it into
//! place, and other processes test that lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{PRIVATE, if_present};

pub(super) const NAME: &str = "pid";
pub(super) const STAGED: &str = "pid.new";

/// The number of digits in the largest pid. Every pid is padded to this width, so a new one
/// overwrites the whole of the old.
const DIGITS: usize = 10;
const START_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The pid file. It is locked while the box runs, and empty until the box has started.
#[derive(Debug)]
pub(super) struct PidFile(File);

impl PidFile {
    /// The caller holds the box's lock.
    pub fn create(private: &Path) -> io::Result<Self> {
        let staged = private.join(STAGED);
        let file = File::create(&staged)?;
        file.try_lock()?;
        // A rename over an existing name makes some filesystems flush, which a start cannot afford.
        if_present(fs::remove_file(private.join(NAME)))?;
        fs::rename(staged, private.join(NAME))?;
        Ok(Self(file))
    }

    pub fn publish(&self, pid: u32) -> io::Result<()> {
        self.0.write_all_at(format!("{pid:>DIGITS$}\n").as_bytes(), 0)
    }
}

/// The pid that the box in this folder published, or `None` if no box runs there. Waits up to five
/// seconds for one that is still starting, then fails with `TimedOut`.
pub fn running_pid(box_dir: &Path) -> io::Result<Option<u32>> {
    let path = box_dir.join(PRIVATE).join(NAME);
    let deadline = Instant::now() + START_TIMEOUT;
    loop {
        let Some(file) = if_present(File::open(&path))? else { return Ok(None) };
        match file.try_lock_shared() {
            Ok(()) => return Ok(None),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let mut line = String::new();
        file.take(DIGITS as u64 + 1).read_to_string(&mut line)?;
        if let Some(pid) = line.strip_suffix('\n').and_then(|pid| pid.trim().parse().ok()) {
            return Ok(Some(pid));
        }
        if Instant::now() > deadline {
            let cause = format!("the box in {} is still starting; try again", box_dir.display());
            return Err(io::Error::new(ErrorKind::TimedOut, cause));
        }
        sleep(POLL_INTERVAL);
    }
}
