//! A job stands in for a process. It has an environment, a working folder, three streams and a way to be stopped.
//!
//! Each command runs as a job on a thread of its own. Its words and variables are
//! [escaped](crate::escape) text, and its streams and paths are real bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use bulkhead_proto::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use crate::files::{Caller, Files};
use crate::{escape, notice};

/// The box could not run the command.
pub const FAILED: i32 = 125;
pub const REFUSED: i32 = 126;
pub const NOT_FOUND: i32 = 127;
pub const BROKEN_PIPE: i32 = 141;
/// How often a wait looks whether its job has been stopped.
pub const TICK: Duration = Duration::from_millis(20);
pub const CHUNK: usize = 64 << 10;

pub struct Process {
    pub files: Files,
    pub shell_socket: Option<PathBuf>,
    /// The start of the script that the outermost shell was given, for the log.
    pub submitted: OnceLock<String>,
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
    /// What `/dev/fd/N` holds.
    pub substitutions: BTreeMap<i32, Arc<NamedTempFile>>,
    pub stop: Stop,
}

impl Job {
    pub fn files(&self) -> Caller<'_> {
        Caller::new(self)
    }

    pub fn path(&self, word: &str) -> PathBuf {
        match word {
            "" => PathBuf::new(),
            _ => self.cwd.join(escape::path(word)),
        }
    }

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

    pub fn complain(&self, line: &str) {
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
            _ => self.complain(&format!("{name}: {}", notice::reason(error))),
        }
        1
    }

    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.stop.check()?;
            if is_ready(&*self.stdin, PollFlags::IN, TICK) {
                match (&*self.stdin).read(buffer) {
                    Err(error) if is_transient(&error) => {}
                    read => return read,
                }
            }
        }
    }

    pub fn input(&self) -> impl Read {
        Standard(self)
    }

    pub fn output(&self) -> impl Write {
        Standard(self)
    }
}

struct Standard<'a>(&'a Job);

impl Write for Standard<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Standard<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

/// An error for a feature that the portable engine lacks. The agent is told even if the script hides its errors.
pub fn unsupported(what: &str) -> io::Error {
    let text = format!("{what} is not supported by the portable engine");
    io::Error::new(io::ErrorKind::Unsupported, text)
}

/// Like `Write::write_all`, but also waits on a non-blocking stream, which the agent's may be.
pub fn write_all(mut stream: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = bytes.get(written..).unwrap_or_default(),
            Err(error) if is_transient(&error) => _ = is_ready(stream, PollFlags::OUT, TICK),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock)
}

/// An error counts as ready: the call that follows will name it.
pub fn is_ready(stream: impl AsFd, wanted: PollFlags, wait: Duration) -> bool {
    let wait = Timespec::try_from(wait).ok();
    !matches!(poll(&mut [PollFd::new(&stream, wanted)], wait.as_ref()), Ok(0) | Err(Errno::INTR))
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

/// A signal for a job and for all that it has started.
#[derive(Clone, Default)]
pub struct Stop(Arc<Node>);

#[derive(Default)]
struct Node {
    signal: AtomicI32,
    children: Mutex<Vec<Weak<Node>>>,
    /// bashkit's cancellation token, which also ends a utility that never waits.
    token: OnceLock<Arc<AtomicBool>>,
}

impl Stop {
    pub fn child(&self) -> Self {
        let child = Self::default();
        let mut children = lock(&self.0.children);
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child.0));
        child.0.signal.store(self.0.signal.load(Ordering::SeqCst), Ordering::SeqCst);
        child
    }

    pub fn child_with(&self, token: Arc<AtomicBool>) -> Self {
        let child = self.child();
        let token = child.0.token.get_or_init(|| token);
        token.fetch_or(child.signal().is_some(), Ordering::SeqCst);
        child
    }

    pub fn send(&self, signal: i32) {
        self.0.signal.store(signal, Ordering::SeqCst);
        if let Some(token) = self.0.token.get() {
            token.store(true, Ordering::SeqCst);
        }
        for child in lock(&self.0.children).iter().filter_map(Weak::upgrade) {
            Self(child).send(signal);
        }
    }

    pub fn signal(&self) -> Option<i32> {
        Some(self.0.signal.load(Ordering::SeqCst)).filter(|signal| *signal != 0)
    }

    pub fn check(&self) -> io::Result<()> {
        self.signal().map_or(Ok(()), |_| Err(Errno::CANCELED.into()))
    }
}
