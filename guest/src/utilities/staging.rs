//! Gives a program of the host copies of its files in a temporary folder, and copies back what it writes. Each copy is
//! an ordinary file call, so it is decided.
//!
//! A file with a plain relative name is copied under that name, and the program runs beside it. Any other name gets a
//! prefix, which is taken out of the program's output again.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bulkhead_proto::v1::file_call::Purpose;
use rustix::fs::FileType;
use rustix::io::Errno;
use tempfile::TempDir;

use super::streams::{chunks, is_input};
use super::{file_path, host};
use crate::escape;
use crate::files::{Opened, is_folder, kind};
use crate::job::Job;
use crate::notice::{self, unsupported};
use crate::poll::write_all;
use crate::view::stream;

/// The most that is copied for one command, both ways together.
const COPIED_BYTES: u64 = 4 << 30;
/// The size of a buffer for a file, and the longest line that is searched for a prefix in one piece.
const BUFFER_BYTES: usize = 1 << 20;
/// The time given to the copy of a file that may be changed, by which a change shows.
const UNCHANGED: SystemTime = UNIX_EPOCH;
/// A prefix ends with one of these. A relative name follows the first, and an absolute one the second.
const RELATIVE_MARK: &str = "r/";
const ABSOLUTE_MARK: &str = "a";

/// Makes a temporary folder that other users cannot enter. This process has no umask to see to that.
pub fn private_folder() -> io::Result<TempDir> {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()
}

pub struct Staging<'a> {
    job: &'a Job,
    folder: TempDir,
    /// The number of prefixes given out.
    prefixes: usize,
    bytes_left: u64,
    /// Why a file could not be copied, by the number of its prefix. The program only finds it missing.
    failures: BTreeMap<usize, String>,
    /// Each folder that the program may write to, and the real one as it was typed, up to its last slash.
    outputs: Vec<(PathBuf, String)>,
}

impl<'a> Staging<'a> {
    pub fn new(job: &'a Job) -> io::Result<Self> {
        let staging = Self {
            job,
            folder: private_folder()?,
            prefixes: 0,
            bytes_left: COPIED_BYTES,
            failures: BTreeMap::new(),
            outputs: Vec::new(),
        };
        fs::create_dir(staging.cwd()).map(|()| staging)
    }

    fn cwd(&self) -> PathBuf {
        self.folder.path().join("cwd")
    }

    /// Returns an unused absolute path that ends with `word`. It lies deep enough that no `..` leads out of its folder.
    pub fn prefixed(&mut self, word: &str) -> String {
        self.prefixes += 1;
        let top = escape::word(self.folder.path());
        let depth = "_/".repeat(word.split('/').filter(|name| *name == "..").count());
        let mark = if word.starts_with('/') { ABSOLUTE_MARK } else { RELATIVE_MARK };
        format!("{top}/{}/{depth}{mark}{word}", self.prefixes)
    }

    /// Copies a file that the program will read, and returns the word that names the copy.
    pub fn input(&mut self, word: &str) -> io::Result<String> {
        if word.is_empty() || is_input(word) {
            return Ok(word.into());
        }
        let is_plain = !word.starts_with('/') && word.split('/').all(|name| name != "..");
        // The name is taken if the file is given twice, or if this volume ignores case.
        let is_free = is_plain && self.cwd().join(escape::path(word)).symlink_metadata().is_err();
        let staged = if is_free { word.into() } else { self.prefixed(word) };
        match self.copy_in(word, &self.cwd().join(escape::path(&staged)))? {
            Ok(()) => Ok(staged),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(staged),
            Err(error) => {
                let missing = self.prefixed(word);
                self.failures.insert(self.prefixes, notice::reason(&error));
                Ok(missing)
            }
        }
    }

    /// Copies a file to `place`, where a folder becomes an empty one. The inner error is that the file cannot be
    /// opened, and the outer one ends the command.
    pub fn copy_in(&mut self, word: &str, place: &Path) -> io::Result<io::Result<()>> {
        self.job.stop.check()?;
        let files = self.job.files();
        let (path, found) = match files.find(&self.job.path(word), true) {
            Ok(found) => found,
            Err(error) => return Ok(Err(error)),
        };
        if is_folder(&found) {
            return make_folders(place).map(Ok);
        }
        let source = match files.open(&path, Purpose::Read, 0) {
            Ok(source) => source,
            Err(error) => return Ok(Err(error)),
        };
        make_folders(place.parent().unwrap_or(place))?;
        // The program may open the sandbox's own files itself, and a device may have no end.
        if matches!(source, Opened::Local(_)) && kind(&found) != FileType::Fifo {
            return symlink(path, place).map(Ok);
        }
        let seconds = u64::try_from(found.modified_seconds).unwrap_or(0);
        let age = Duration::new(seconds, found.modified_nanoseconds % 1_000_000_000);
        self.write_copy(
            source,
            found.size,
            place,
            UNIX_EPOCH.checked_add(age).unwrap_or(UNIX_EPOCH),
        )
        .map(Ok)
    }

    fn write_copy(
        &mut self,
        source: Opened,
        size: u64,
        place: &Path,
        time: SystemTime,
    ) -> io::Result<()> {
        // A file may also grow while it is read, and a named pipe has no size.
        self.count(size)?;
        let mut source =
            BufReader::with_capacity(BUFFER_BYTES, source.take(size + self.bytes_left + 1));
        let mut copy = File::create_new(place)?;
        let copied = io::copy(&mut source, &mut copy)?;
        self.count(copied.saturating_sub(size))?;
        copy.set_modified(time)
    }

    fn count(&mut self, bytes: u64) -> io::Result<()> {
        let left = self.bytes_left.checked_sub(bytes);
        self.bytes_left =
            left.ok_or_else(|| unsupported("giving over 4 GiB of files to one utility"))?;
        Ok(())
    }

    /// Gives the program `content` in the place of a file, and returns the word that names it.
    pub fn substitute(&mut self, word: &str, content: &[u8]) -> io::Result<String> {
        self.count(content.len() as u64)?;
        let staged = self.prefixed(word);
        let place = escape::path(&staged);
        make_folders(place.parent().unwrap_or(&place))?;
        fs::write(place, content).map(|()| staged)
    }

    /// Returns the word for a file that the program will replace, or for the start of several files' names.
    pub fn output(&mut self, word: &str) -> io::Result<String> {
        if is_unstaged_output(word) {
            return Ok(word.into());
        }
        let staged = self.prefixed(word);
        let place = escape::path(up_to_last_slash(&staged));
        make_folders(&place)?;
        self.outputs.push((place, up_to_last_slash(word).into()));
        Ok(staged)
    }

    /// Returns the word for a file that the program will change in part, so that it must be read first.
    pub fn updated(&mut self, word: &str) -> io::Result<String> {
        if is_unstaged_output(word) {
            return Ok(word.into());
        }
        let staged = self.output(word)?;
        let opened = file_path(self.job, word).and_then(|path| {
            let size = self.job.files().stat(&path, true)?.size;
            Ok((self.job.files().open(&path, Purpose::Read, 0)?, size))
        });
        let copied = match opened {
            Ok((source, size)) => self.write_copy(source, size, &escape::path(&staged), UNCHANGED),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(io::Error::other(format!("{word}: {}", notice::reason(&error)))),
        };
        copied.map(|()| staged)
    }

    /// Runs the program, and copies back what it has written.
    pub fn run(&mut self, name: &str, args: &[String]) -> io::Result<i32> {
        let mut status = if self.prefixes == 0 {
            host::run(self.job, name, args, &self.cwd())?
        } else {
            self.run_without_prefixes(name, args)?
        };
        for (place, folder) in std::mem::take(&mut self.outputs) {
            let mut entries = place.read_dir()?.collect::<io::Result<Vec<_>>>()?;
            entries.sort_by_key(fs::DirEntry::file_name);
            for entry in entries {
                self.job.stop.check()?;
                let found = entry.metadata()?;
                if !found.is_file() || found.modified()? == UNCHANGED {
                    continue;
                }
                self.count(found.len())?;
                let word = folder.clone() + &escape::word(entry.file_name());
                if let Err(error) = copy_out(self.job, &entry.path(), &word) {
                    self.job.print_error(&format!("{name}: {word}: {}", notice::reason(&error)));
                    status = status.max(1);
                }
            }
        }
        Ok(status)
    }

    fn run_without_prefixes(&self, name: &str, args: &[String]) -> io::Result<i32> {
        std::thread::scope(|scope| {
            let relayed = |to: &'a File| {
                let (reader, writer) = io::pipe()?;
                std::thread::Builder::new().spawn_scoped(scope, move || self.relay(reader, to))?;
                io::Result::Ok(Arc::new(File::from(OwnedFd::from(writer))))
            };
            let stdout = relayed(&self.job.stdout)?;
            let is_joined = Arc::ptr_eq(&self.job.stdout, &self.job.stderr);
            let stderr = if is_joined { stdout.clone() } else { relayed(&self.job.stderr)? };
            host::run(&Job { stdout, stderr, ..self.job.clone() }, name, args, &self.cwd())
        })
    }

    /// Passes on whole lines. If that fails the pipe is closed, so the program learns of it.
    fn relay(&self, from: PipeReader, to: &File) -> io::Result<()> {
        let mut held = Vec::new();
        chunks(from, |chunk| {
            let complete = chunk.iter().rposition(|byte| matches!(byte, b'\n' | 0));
            let complete = complete.map(|at| held.len() + at + 1);
            held.extend_from_slice(chunk);
            let length = complete.unwrap_or(if held.len() > BUFFER_BYTES { held.len() } else { 0 });
            write_all(to, &self.as_typed(held.drain(..length).as_slice())).map(|()| true)
        })?;
        write_all(to, &self.as_typed(&held))
    }

    /// Takes out each prefix, and gives the true reason for a file that could not be copied.
    fn as_typed(&self, output: &[u8]) -> Vec<u8> {
        let top = escape::word(self.folder.path()) + "/";
        let text = escape::encode(output);
        let mut pieces = text.split(&top);
        let mut shown = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (number, rest) = piece.split_once('/').unwrap_or(("", piece));
            let rest = rest.trim_start_matches("_/");
            let rest = rest
                .strip_prefix(RELATIVE_MARK)
                .or(rest.strip_prefix(ABSOLUTE_MARK))
                .unwrap_or(rest);
            match number.parse().ok().and_then(|number| self.failures.get(&number)) {
                Some(reason) => {
                    shown += &rest.replacen(&notice::reason(&Errno::NOENT.into()), reason, 1)
                }
                None => shown += rest,
            }
        }
        escape::decode(shown)
    }
}

pub fn copy_out(job: &Job, place: &Path, word: &str) -> io::Result<()> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, File::open(place)?);
    io::copy(&mut source, &mut job.files().open(&job.path(word), Purpose::Replace, 0o666)?)
        .map(drop)
}

/// Like `mkdir -p`. Rust's own fails on a path that ends in `/.`.
pub fn make_folders(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.components().collect::<PathBuf>())
}

fn is_unstaged_output(word: &str) -> bool {
    matches!(word, "" | "-" | "/dev/null") || stream(word.as_ref()).is_some()
}

fn up_to_last_slash(word: &str) -> &str {
    word.trim_end_matches(|character| character != '/')
}
