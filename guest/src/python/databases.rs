//! Keeps the embedded SQLite from undoing anyone else's commit.
//!
//! A connection reads its database whole when it opens it, and writes it back whole at each commit. Its only lock is a
//! folder, `NAME.lock`, which no other SQLite heeds. So here each of those reads and writes takes the real lock, and a
//! write is refused unless the file is still the one that the connection has read.
//!
//! Its journal never reaches the disk. Another SQLite would take that for the remains of a crash, and roll it back.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_proto::text;
use bulkhead_proto::v1::file_call::Purpose;

use crate::files::{Caller, Opened, read_whole};
use crate::notice;
use crate::poll::POLL_INTERVAL;

const MAGIC: &[u8] = b"SQLite format 3\0";
/// The offset of the count of commits in a database's header.
const VERSION_AT: usize = 24;
/// This is as long as Python's `sqlite3` waits for a lock by default.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK: &str = ".lock";
const JOURNAL: &str = "-journal";
const CRASHED: &str = "has the journal of a crashed program, which the embedded SQLite cannot roll back. \
    Open it once with the host's SQLite.";

/// Each file that was a database, or empty, when it was opened.
#[derive(Default)]
pub struct Databases(HashMap<PathBuf, Database>);

#[derive(Default)]
struct Database {
    /// The count of commits when this process last read or wrote the file. An empty file has none.
    version: Option<u32>,
    /// How many times the file has been read. Nothing says which of those copies a write comes
    /// from.
    copies: usize,
    has_crashed: bool,
    is_locked: bool,
    /// The connection that holds the lock has written, so it is known to have the newest copy.
    has_written: bool,
}

impl Databases {
    /// Takes a file that has just been read. If it is a database, reads it again under the lock, so
    /// that no commit is under way.
    pub fn load(
        &mut self,
        files: Caller<'_>,
        path: &Path,
        mut content: Vec<u8>,
    ) -> io::Result<Vec<u8>> {
        let mut has_crashed = false;
        if content.starts_with(MAGIC) {
            let mut file = open_locked(files, path, Purpose::Read)?;
            content = read_whole(&mut file)?;
            has_crashed = has_live_journal(files, path);
        } else if !content.is_empty() {
            return Ok(content);
        }
        let database = self.0.entry(path.into()).or_default();
        database.version = version(&content);
        database.copies += 1;
        database.has_crashed = has_crashed;
        Ok(content)
    }

    /// Handles a write to a database or its journal. Returns `None` for any other file.
    pub fn write(
        &mut self,
        files: Caller<'_>,
        path: &Path,
        content: &[u8],
    ) -> Option<io::Result<()>> {
        if self.is_journal(path) {
            return Some(Ok(()));
        }
        if content.is_empty() {
            self.0.insert(path.into(), Database { copies: 1, ..Database::default() });
        }
        if !content.starts_with(MAGIC) {
            return None;
        }
        let database = self.0.get_mut(path)?;
        Some(database.commit(files, path, content))
    }

    /// Whether it is the journal of a transaction that is under way here.
    pub fn is_journal(&self, path: &Path) -> bool {
        let database = without_suffix(path, JOURNAL).and_then(|path| self.0.get(path));
        database.is_some_and(|database| database.is_locked)
    }

    /// Notes the start of a transaction, if the folder about to be made is `NAME.lock`.
    pub fn begin(&mut self, folder: &Path) -> io::Result<()> {
        let Some(path) = without_suffix(folder, LOCK) else { return Ok(()) };
        let Some(database) = self.0.get_mut(path) else { return Ok(()) };
        if database.has_crashed {
            return Err(refuse(path, CRASHED));
        }
        database.is_locked = true;
        Ok(())
    }

    /// Notes the end of a transaction, if the folder that was removed is `NAME.lock`.
    pub fn end(&mut self, folder: &Path) {
        if let Some(database) = without_suffix(folder, LOCK).and_then(|path| self.0.get_mut(path)) {
            database.is_locked = false;
            database.has_written = false;
        }
    }
}

impl Database {
    fn commit(&mut self, files: Caller<'_>, path: &Path, content: &[u8]) -> io::Result<()> {
        // Closing any descriptor of the file may end the lock, so all three stay open until the write is over.
        let _lock = open_locked(files, path, Purpose::Append)?;
        let mut current = files.open(path, Purpose::Read, 0)?.take(VERSION_AT as u64 + 4);
        let stored = version(&read_whole(&mut current)?);
        // A copy that has missed a commit writes a commit count that the file has already reached.
        let is_newest_copy = self.copies == 1 || self.has_written || version(content) > stored;
        if stored != self.version || !is_newest_copy {
            let reason = "was changed after this connection had opened it, so this commit was not made. \
                The embedded SQLite sees other connections' commits only when it connects again.";
            return Err(refuse(path, reason));
        }
        if has_live_journal(files, path) {
            return Err(refuse(path, CRASHED));
        }
        let mut file = files.open(path, Purpose::Replace, 0o666)?;
        file.write_all(content)?;
        self.version = version(content);
        self.has_written = self.is_locked;
        Ok(())
    }
}

fn open_locked(files: Caller<'_>, path: &Path, purpose: Purpose) -> io::Result<Opened> {
    let file = files.open(path, purpose, 0o666)?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match file.lock(purpose) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            locked => return locked.map(|()| file),
        }
        if Instant::now() >= deadline {
            return Err(refuse(path, "is locked by another program."));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Under the lock nobody is writing, so a journal whose header has not been wiped was left by a crash.
fn has_live_journal(files: Caller<'_>, path: &Path) -> bool {
    let journal = [&text::bytes(path), JOURNAL.as_bytes()].concat();
    let mut first = [0];
    let opened = files.quietly().open(text::path(&journal), Purpose::Read, 0);
    opened.and_then(|mut file| file.read_exact(&mut first)).is_ok() && first != [0]
}

fn version(content: &[u8]) -> Option<u32> {
    content.get(VERSION_AT..)?.first_chunk().map(|count| u32::from_be_bytes(*count))
}

fn without_suffix<'a>(path: &'a Path, suffix: &str) -> Option<&'a Path> {
    path.as_os_str().as_encoded_bytes().strip_suffix(suffix.as_bytes()).map(text::path)
}

/// SQLite turns every error into one of its own, so the reason is printed separately.
fn refuse(path: &Path, reason: &str) -> io::Error {
    notice::say(&format!("the database {} {reason}", text::printable(&text::as_text(path))));
    rustix::io::Errno::IO.into()
}
