//! A job stands in for a process. It has an environment, a working folder, three streams and a way to be stopped.
//!
//! Each command runs as a job on a thread of its own. Its words and variables are
//! [escaped](crate::escape) text, and its streams and paths are real bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use rustix::event::PollFlags;

use crate::files::{Caller, Files, Substitutions};
use crate::poll::{POLL_INTERVAL, is_ready, is_transient, write_all};
use crate::stop::Stop;
use crate::{escape, notice};

/// The exit status of a command that the box could not run. The next three are bash's own.
pub const FAILED: i32 = 125;
pub const REFUSED: i32 = 126;
pub const NOT_FOUND: i32 = 127;
pub const BROKEN_PIPE: i32 = 141;
/// The size of a buffer for copying a stream.
pub const CHUNK: usize = 64 << 10;

/// The state that all the jobs of this process share.
pub struct Process {
    pub files: Files,
    pub shell_socket: Option<PathBuf>,
    pub embedded: EmbeddedPrograms,
    /// The start of the script that the outermost shell was given, for the log.
    pub submitted: OnceLock<String>,
}

/// The programs that are built into the interpreter. They run commands in turn, as `xargs` does, so
/// the code that runs a command is handed this table and does not import them.
pub struct EmbeddedPrograms {
    pub names: Vec<&'static str>,
    /// Runs the named program with these arguments, and returns its exit status.
    pub run: fn(&Job, &str, &[String]) -> i32,
}

impl EmbeddedPrograms {
    pub fn contains(&self, name: &str) -> bool {
        self.names.contains(&name)
    }
}

#[derive(Clone)]
pub struct Job {
    pub process: Arc<Process>,
    pub env: BTreeMap<String, String>,
    pub cwd: PathBuf,
    pub umask: u32,
    /// How many commands this one runs inside.
    pub depth: usize,
    /// Tells the files checkpoint which command makes a call, as a pid does under the native engine.
    pub command: u64,
    pub stdin: Arc<File>,
    pub stdout: Arc<File>,
    pub stderr: Arc<File>,
    pub substitutions: Substitutions,
    pub stop: Stop,
}

impl Job {
    pub fn files(&self) -> Caller<'_> {
        Caller {
            files: &self.process.files,
            command: self.command,
            stop: &self.stop,
            substitutions: &self.substitutions,
            temporary_folder: self.variable("TMPDIR"),
            umask: self.umask,
            hides_denials: false,
        }
    }

    /// Resolves an argument against the working folder. An empty argument names no file.
    pub fn path(&self, word: &str) -> PathBuf {
        match word {
            "" => PathBuf::new(),
            _ => self.cwd.join(escape::path(word)),
        }
    }

    /// Reads an environment variable. An empty one counts as unset.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn print(&self, text: &str) -> io::Result<()> {
        self.write(&escape::decode(text))
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.stop.check()?;
        write_all(&self.stdout, bytes)
    }

    pub fn print_error(&self, line: &str) {
        let _ = write_all(&self.stderr, &escape::decode(format!("{line}\n")));
    }

    /// Reports an error that ended the command `name`, and gives its status.
    pub fn failure(&self, name: &str, error: &io::Error) -> i32 {
        if let Some(signal) = self.stop.signal() {
            return 128 + signal;
        }
        match error.kind() {
            io::ErrorKind::BrokenPipe => return BROKEN_PIPE,
            io::ErrorKind::Unsupported if error.raw_os_error().is_none() => {
                notice::say(&format!("{name}: {error}"));
                return 2;
            }
            _ => self.print_error(&format!("{name}: {}", notice::reason(error))),
        }
        1
    }

    /// Reads standard input, and fails if the job is stopped while it waits.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.stop.check()?;
            if is_ready(&*self.stdin, PollFlags::IN, POLL_INTERVAL) {
                match (&*self.stdin).read(buffer) {
                    Err(error) if is_transient(&error) => {}
                    read => return read,
                }
            }
        }
    }

    pub fn input(&self) -> impl Read {
        StandardStreams(self)
    }

    pub fn output(&self) -> impl Write {
        StandardStreams(self)
    }
}

/// Adapts a job's standard input and output to `Read` and `Write`.
struct StandardStreams<'a>(&'a Job);

impl Write for StandardStreams<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for StandardStreams<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

/// Starts a thread with a large stack, since bashkit recurses as deeply as the script nests.
pub fn thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    std::thread::Builder::new().stack_size(64 << 20).spawn(work)
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
