//! One run of a file of tasks: its results so far, kept so that it can be resumed and watched.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_config::HostEnv;
use bulkhead_proto::text::random_hex;
use serde::{Deserialize, Serialize};

use crate::outcome::Summary;
use crate::{Result, VERSION, print_notice};

const RECORD: &str = "job.json";
/// The job's results, one on each line. The process that runs the job holds a lock on this
/// file.
const RESULTS: &str = "results.jsonl";
const FINISHED_JOBS_KEPT: usize = 20;
/// The time between two lines of progress, when they do not go to a terminal.
const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub id: String,
    /// A digest of the tasks, and of the template or the queue's name. It identifies a job to
    /// resume.
    pub digest: String,
    pub tasks: String,
    pub queue: Option<String>,
    pub started: String,
    pub total: usize,
    pub done: usize,
    pub errors: usize,
    pub denied: usize,
    /// Whether every task has been given to the queue.
    pub is_queued: bool,
}

pub struct Job {
    pub record: Record,
    /// The ids of the interrupted jobs that a fresh one replaces.
    pub abandoned: Vec<String>,
    folder: PathBuf,
    results: File,
    lines_done: BTreeSet<usize>,
    /// When this process started or resumed the job, and how many tasks were done by then.
    resumed: (Instant, usize),
    last_shown: Instant,
}

impl Job {
    /// Resumes an interrupted job with the same digest, and prints its results again, unless it is to be `fresh`.
    pub fn open(wanted: Record, fresh: bool) -> Result<Self> {
        let root = root()?;
        let known = list()?;
        let mut abandoned = Vec::new();
        for finished in known.iter().filter(|job| job.done == job.total).skip(FINISHED_JOBS_KEPT) {
            drop(fs::remove_dir_all(root.join(&finished.id)));
        }
        for record in
            known.into_iter().filter(|job| job.digest == wanted.digest && job.done < job.total)
        {
            match Self::try_lock_job(&root, record)? {
                Some(old) if fresh => {
                    fs::remove_dir_all(&old.folder)?;
                    abandoned.push(old.record.id);
                }
                Some(old) => return old.resume(),
                None => {}
            }
        }
        let started = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let record = Record { version: VERSION, id: random_hex::<6>()?, started, ..wanted };
        let made = DirBuilder::new().recursive(true).mode(0o700).create(root.join(&record.id));
        made.map_err(|error| {
            format!("cannot keep results in {}: {error}\n  fix: set XDG_STATE_HOME", root.display())
        })?;
        let job =
            Self::try_lock_job(&root, record)?.ok_or("another run has taken the job's folder")?;
        job.save()?;
        Ok(Self { abandoned, ..job })
    }

    pub fn has(&self, line: usize) -> bool {
        self.lines_done.contains(&line)
    }

    /// Stores and prints the first result for each task.
    pub fn add(&mut self, result: &str) -> Result<()> {
        if self.count(result)? {
            let stored = self.results.write_all(format!("{result}\n").as_bytes());
            stored
                .map_err(|error| format!("cannot write to {}: {error}", self.folder.display()))?;
            print(result)?;
        }
        Ok(())
    }

    pub fn show_progress(&mut self) -> Result<()> {
        if io::stderr().is_terminal() {
            write!(io::stderr(), "\r\x1b[Kbulkhead: {}\r", self.progress())?;
        } else if self.last_shown.elapsed() >= PROGRESS_LINE_INTERVAL {
            self.last_shown = Instant::now();
            print_notice(&self.progress());
        }
        self.save()
    }

    pub fn close(self) -> Result<()> {
        clear_progress()?;
        print_notice(&self.progress());
        if self.record.done < self.record.total {
            print_notice("run the same command again to resume");
        }
        self.results.sync_data()?;
        self.save()
    }

    fn progress(&self) -> String {
        let Record { id, total, done, errors, denied, .. } = &self.record;
        let rate = (done - self.resumed.1) as f64 / self.resumed.0.elapsed().as_secs_f64();
        format!(
            "job {id}: {done} of {total} done, {rate:.1} a second; errors: {errors}; denials: {denied}"
        )
    }

    /// Opens and locks the job's results. Returns `None` if another run holds the lock.
    fn try_lock_job(root: &Path, record: Record) -> io::Result<Option<Self>> {
        let folder = root.join(&record.id);
        let results =
            File::options().read(true).append(true).create(true).open(folder.join(RESULTS))?;
        // `fleet status` takes the lock for a moment, so a failure is tried once more.
        let is_locked = results.try_lock().is_ok() || {
            std::thread::sleep(Duration::from_millis(50));
            results.try_lock().is_ok()
        };
        let record = Record { done: 0, errors: 0, denied: 0, ..record };
        let now = Instant::now();
        Ok(is_locked.then(|| Self {
            record,
            abandoned: Vec::new(),
            folder,
            results,
            lines_done: BTreeSet::new(),
            resumed: (now, 0),
            last_shown: now,
        }))
    }

    fn resume(mut self) -> Result<Self> {
        let mut stored = BufReader::new(self.results.try_clone()?);
        let mut line = Vec::new();
        let mut length = 0;
        // A last line with no newline was cut off while it was written, so its task runs again.
        while stored.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let result = String::from_utf8_lossy(line.trim_ascii_end());
            match self.count(&result) {
                Ok(true) => print(&result)?,
                Ok(false) => {}
                Err(cause) => print_notice(&format!(
                    "warning: {}: {cause}, so its task runs again",
                    self.folder.join(RESULTS).display()
                )),
            }
            length += line.len() as u64;
            line.clear();
        }
        self.results.set_len(length)?;
        self.resumed = (Instant::now(), self.record.done);
        print_notice(&format!(
            "resuming job {}, with {} of {} done; --fresh starts over",
            self.record.id, self.record.done, self.record.total
        ));
        Ok(self)
    }

    /// Adds a result to the totals if it is the first for its task, and returns whether it is.
    fn count(&mut self, result: &str) -> Result<bool> {
        let summary: Summary = serde_json::from_str(result).map_err(|_| "a result is damaged")?;
        let is_new = self.lines_done.insert(summary.line);
        if is_new {
            self.record.done += 1;
            self.record.errors += usize::from(summary.error.is_some());
            self.record.denied = self.record.denied.saturating_add(summary.denied);
        }
        Ok(is_new)
    }

    fn save(&self) -> Result<()> {
        let next = self.folder.join("job.next");
        fs::write(&next, serde_json::to_vec(&self.record)?)?;
        Ok(fs::rename(next, self.folder.join(RECORD))?)
    }
}

impl Record {
    pub fn state(&self) -> &'static str {
        let results =
            root().ok().and_then(|root| File::open(root.join(&self.id).join(RESULTS)).ok());
        let is_locked = results.is_some_and(|results| results.try_lock_shared().is_err());
        if self.done == self.total {
            "finished"
        } else if is_locked {
            "running"
        } else {
            "interrupted"
        }
    }
}

/// Returns the stored jobs, newest first.
pub fn list() -> Result<Vec<Record>> {
    let read = |entry: fs::DirEntry| {
        let record: Record =
            serde_json::from_slice(&fs::read(entry.path().join(RECORD)).ok()?).ok()?;
        (record.version == VERSION && entry.file_name() == *record.id).then_some(record)
    };
    let mut records: Vec<_> =
        root()?.read_dir().into_iter().flatten().flatten().filter_map(read).collect();
    records.sort_by(|one, other| other.started.cmp(&one.started));
    Ok(records)
}

fn root() -> Result<PathBuf> {
    Ok(HostEnv::from_environment().map_err(|error| error.to_string())?.state_home.join("fleet"))
}

fn print(result: &str) -> Result<()> {
    if io::stdout().is_terminal() {
        clear_progress()?;
    }
    Ok(writeln!(io::stdout(), "{result}")
        .map_err(|error| format!("cannot print a result: {error}"))?)
}

fn clear_progress() -> io::Result<()> {
    if io::stderr().is_terminal() { write!(io::stderr(), "\r\x1b[K") } else { Ok(()) }
}
