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
use crate::{Result, VERSION, remark};

const RECORD: &str = "job.json";
/// Its run holds a lock on it.
const RESULTS: &str = "results.jsonl";
const FINISHED_JOBS_KEPT: usize = 20;
/// Between two lines of progress that do not go to a terminal.
const QUIET_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub id: String,
    /// Of the tasks, and of the template or the queue's name.
    pub digest: String,
    pub tasks: String,
    pub queue: Option<String>,
    pub started: String,
    pub total: usize,
    pub done: usize,
    pub errors: usize,
    pub denied: usize,
    /// Every task has been given to the queue.
    pub is_queued: bool,
}

pub struct Job {
    pub record: Record,
    /// The ids of the interrupted jobs that a fresh one replaces.
    pub abandoned: Vec<String>,
    folder: PathBuf,
    results: File,
    lines_done: BTreeSet<usize>,
    /// When this process took it up, and how many were done then.
    resumed: (Instant, usize),
    last_shown: Instant,
}

impl Job {
    /// Resumes an interrupted job with the same digest, and prints its results again, unless it is to be `fresh`.
    pub fn open(wanted: Record, fresh: bool) -> Result<Self> {
        let (root, known, mut abandoned) = (root()?, list()?, Vec::new());
        for finished in known.iter().filter(|job| job.done == job.total).skip(FINISHED_JOBS_KEPT) {
            drop(fs::remove_dir_all(root.join(&finished.id)));
        }
        for record in
            known.into_iter().filter(|job| job.digest == wanted.digest && job.done < job.total)
        {
            match Self::hold(&root, record)? {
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
        let job = Self::hold(&root, record)?.ok_or("another run has taken the job's folder")?;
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
        } else if self.last_shown.elapsed() >= QUIET_TIME {
            self.last_shown = Instant::now();
            remark(&self.progress());
        }
        self.save()
    }

    pub fn close(self) -> Result<()> {
        clear_progress()?;
        remark(&self.progress());
        if self.record.done < self.record.total {
            remark("run the same command again to resume");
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

    /// `None` if another run has it.
    fn hold(root: &Path, record: Record) -> io::Result<Option<Self>> {
        let folder = root.join(&record.id);
        let results =
            File::options().read(true).append(true).create(true).open(folder.join(RESULTS))?;
        // `fleet status` holds it for a moment.
        let is_held = results.try_lock().is_ok() || {
            std::thread::sleep(Duration::from_millis(50));
            results.try_lock().is_ok()
        };
        let (record, now) = (Record { done: 0, errors: 0, denied: 0, ..record }, Instant::now());
        Ok(is_held.then(|| Self {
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
        let (mut stored, mut line, mut length) =
            (BufReader::new(self.results.try_clone()?), Vec::new(), 0);
        // A last line without its end was being written, and its task runs again.
        while stored.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let result = String::from_utf8_lossy(line.trim_ascii_end());
            match self.count(&result) {
                Ok(true) => print(&result)?,
                Ok(false) => {}
                Err(cause) => remark(&format!(
                    "warning: {}: {cause}, so its task runs again",
                    self.folder.join(RESULTS).display()
                )),
            }
            length += line.len() as u64;
            line.clear();
        }
        self.results.set_len(length)?;
        self.resumed = (Instant::now(), self.record.done);
        remark(&format!(
            "resuming job {}, with {} of {} done; --fresh starts over",
            self.record.id, self.record.done, self.record.total
        ));
        Ok(self)
    }

    /// Whether it is the first for its task.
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
        match results.is_some_and(|results| results.try_lock_shared().is_err()) {
            _ if self.done == self.total => "finished",
            true => "running",
            false => "interrupted",
        }
    }
}

/// Newest first.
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
