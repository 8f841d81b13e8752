//! Routes file calls: to the files checkpoint for a path in one of its roots, and to the kernel for any other.

mod caller;
mod remote;
mod resolve;
mod trees;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bulkhead_proto::v1::file_call::{Call, Purpose, Stat};
use bulkhead_proto::v1::file_reply::{Attributes, Reply};
use bulkhead_proto::{lock, text};
use rustix::fs::{FileType, FlockOperation, fcntl_lock};

pub use self::caller::{Caller, Substitutions, attributes};
use self::remote::{Connection, Handle};
use self::resolve::GovernedRoots;
use crate::notice::unsupported;

/// The most that is held in memory for a utility that takes its input whole.
pub const WHOLE_BYTES: u64 = 1 << 30;
/// The checkpoint lets a connection hold 64 files. Redirections leave the rest to the utilities.
const REDIRECTED_FILES: usize = 40;

/// The process's one connection to the files checkpoint. It is opened at the first call, and again
/// after the checkpoint restarts.
pub struct Files {
    socket: Option<PathBuf>,
    connection: Mutex<Option<Arc<Connection>>>,
    last_denial: Mutex<String>,
}

impl Files {
    pub fn new(socket: Option<PathBuf>) -> Self {
        Self { socket, connection: Mutex::default(), last_denial: Mutex::default() }
    }

    /// Returns the text of the latest denial, which Python puts in its `PermissionError`.
    pub fn take_denial(&self) -> String {
        std::mem::take(&mut lock(&self.last_denial))
    }

    /// Leaves a connection that holds many files to those, so that the next call opens another.
    pub fn make_room(&self) {
        lock(&self.connection).take_if(|it| Arc::strong_count(it) > REDIRECTED_FILES);
    }

    fn connection(&self) -> io::Result<Arc<Connection>> {
        let mut slot = lock(&self.connection);
        match slot.as_ref().filter(|connection| !connection.is_broken()) {
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot.insert(Arc::new(Connection::open(self.socket.as_deref())?)).clone()),
        }
    }
}

impl GovernedRoots for Connection {
    fn roots(&self) -> &[PathBuf] {
        &self.roots
    }

    fn governed_link(&self, path: &Path) -> io::Result<Option<(PathBuf, PathBuf)>> {
        Ok(match self.call(Call::Stat(Stat { path: text::bytes(path), follow: true }))? {
            Some(Reply::Link(link)) => {
                Some((text::path(&link.path).into(), text::path(&link.target).into()))
            }
            Some(Reply::Attributes(found)) if !is_folder(&found) => {
                return Err(rustix::io::Errno::NOTDIR.into());
            }
            _ => None,
        })
    }
}

pub fn kind(attributes: &Attributes) -> FileType {
    FileType::from_raw_mode(attributes.mode as _)
}

pub fn is_folder(attributes: &Attributes) -> bool {
    kind(attributes) == FileType::Directory
}

/// Returns the number in the path of a process substitution, such as `/dev/fd/63`.
pub fn substitution(path: &Path) -> Option<i32> {
    path.to_str()?.strip_prefix("/dev/fd/")?.parse().ok().filter(|number| *number > 2)
}

pub fn read_whole(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(WHOLE_BYTES + 1).read_to_end(&mut bytes)? as u64 > WHOLE_BYTES {
        return Err(unsupported("reading over 1 GiB at once"));
    }
    Ok(bytes)
}

/// An open file: one of the sandbox's own, or one that the checkpoint holds.
pub enum Opened {
    Local(File),
    Governed(Handle),
}

impl Opened {
    /// Takes an `fcntl` lock on the whole file until it is closed: a shared one for reading, and
    /// otherwise an exclusive one. It does not wait.
    pub fn lock(&self, purpose: Purpose) -> io::Result<()> {
        let operation = match purpose {
            Purpose::Read => FlockOperation::NonBlockingLockShared,
            _ => FlockOperation::NonBlockingLockExclusive,
        };
        match self {
            Self::Local(file) => Ok(fcntl_lock(file, operation)?),
            Self::Governed(handle) => handle.lock(),
        }
    }

    /// Whether the checkpoint that opened it has gone.
    pub fn is_stale(&self) -> bool {
        matches!(self, Self::Governed(handle) if handle.connection.is_broken())
    }
}

impl Read for Opened {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Local(file) => file.read(buffer),
            Self::Governed(handle) => handle.read(buffer),
        }
    }
}

impl Write for Opened {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Local(file) => file.write(bytes),
            Self::Governed(handle) => handle.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
