//! Routes file calls: to the files checkpoint for a path in one of its roots, and to the kernel for any other.

mod remote;
mod resolve;
mod trees;

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bulkhead_proto::lock;
use bulkhead_proto::text;
use bulkhead_proto::v1::file_call::{Call, Open, Pair, Purpose, SetTime, Stat, WithMode};
use bulkhead_proto::v1::file_reply::{Attributes, Reply};
use rustix::fs::{
    AtFlags, CWD, FileType, FlockOperation, Timespec, Timestamps, fcntl_lock, utimensat,
};
use rustix::io::Errno;

use self::remote::{Connection, Denied, Handle, unexpected};
use self::resolve::{GovernedRoots, Walk};
use crate::job::{Job, unsupported};
use crate::notice;

/// The most that is held in memory for a utility that takes its input whole.
const WHOLE_BYTES: u64 = 1 << 30;
const BARE_FOLDER: Attributes =
    Attributes { mode: 0o040_555, size: 0, modified_seconds: 0, modified_nanoseconds: 0 };

/// One connection serves the process. Each call names its command.
pub struct Files {
    socket: Option<PathBuf>,
    connection: Mutex<Option<Arc<Connection>>>,
    last_denial: Mutex<String>,
}

impl Files {
    pub fn new(socket: Option<PathBuf>) -> Self {
        Self { socket, connection: Mutex::default(), last_denial: Mutex::default() }
    }

    pub fn take_denial(&self) -> String {
        std::mem::take(&mut lock(&self.last_denial))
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

/// The number in a path such as `/dev/fd/63`.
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

fn attributes(found: fs::Metadata) -> Attributes {
    Attributes {
        mode: found.mode(),
        size: found.size(),
        modified_seconds: found.mtime(),
        modified_nanoseconds: found.mtime_nsec() as u32,
    }
}

pub enum Opened {
    Own(File),
    Governed(Handle),
}

impl Opened {
    /// Locks the whole file until it is closed, as `fcntl` does and for what it was opened for. Does not wait.
    pub fn lock(&self, purpose: Purpose) -> io::Result<()> {
        let operation = match purpose {
            Purpose::Read => FlockOperation::NonBlockingLockShared,
            _ => FlockOperation::NonBlockingLockExclusive,
        };
        match self {
            Self::Own(file) => Ok(fcntl_lock(file, operation)?),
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
            Self::Own(file) => file.read(buffer),
            Self::Governed(handle) => handle.read(buffer),
        }
    }
}

impl Write for Opened {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Own(file) => file.write(bytes),
            Self::Governed(handle) => handle.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where a call's paths led.
enum Routed<const N: usize> {
    /// The paths lie in no root, so this process must still make the call itself.
    Own(Arc<Connection>, [PathBuf; N]),
    Answered(Arc<Connection>, [PathBuf; N], Option<Reply>),
}

/// Makes file calls on behalf of one job. Each path must be absolute.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    job: &'a Job,
    umask: u32,
    is_probe: bool,
}

impl<'a> Caller<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self { job, umask: job.umask, is_probe: false }
    }

    pub fn with_umask(self, umask: u32) -> Self {
        Self { umask, ..self }
    }

    /// Hides denials. This is for a call that the script did not ask for, whose denial would only confuse.
    pub fn quietly(self) -> Self {
        Self { is_probe: true, ..self }
    }

    fn route<const N: usize>(
        self,
        paths: [&Path; N],
        follow: bool,
        call: impl Fn([Vec<u8>; N]) -> Call,
    ) -> io::Result<Routed<N>> {
        // A thread cannot be killed, but one that has been stopped can be kept from the files.
        self.job.stop.check()?;
        let connection = self.job.process.files.connection()?;
        let substituted = |path: &Path| {
            let copy = substitution(path).and_then(|number| self.job.substitutions.get(&number));
            copy.map_or(path, |copy| copy.path()).to_owned()
        };
        let mut paths = paths.map(substituted);
        let mut walk = Walk::default();
        let routed = (|| loop {
            for path in &mut paths {
                *path = walk.plain(&*connection, path, follow)?;
            }
            let governed = paths.iter().filter(|path| connection.governs(path)).count();
            if governed == 0 {
                return Ok(Routed::Own(connection, paths));
            } else if governed < N {
                return Err(io::Error::from(Errno::XDEV));
            }
            match connection.call_for(self.job.command, call(paths.each_ref().map(text::bytes)))? {
                Some(Reply::Link(found)) => {
                    let link = text::path(&found.path);
                    let holders = paths.iter_mut().filter(|path| path.starts_with(link));
                    // One path may name the link itself while the other goes through it.
                    let path = holders.max_by_key(|path| *path != link).ok_or_else(unexpected)?;
                    *path = walk.through(path, link, text::path(&found.target))?;
                }
                reply => return Ok(Routed::Answered(connection, paths, reply)),
            }
        })();
        let inner = routed.as_ref().err().and_then(io::Error::get_ref);
        if let Some(Denied(sentence)) = inner.and_then(|inner| inner.downcast_ref()) {
            sentence.clone_into(&mut lock(&self.job.process.files.last_denial));
            if !self.is_probe {
                notice::say(sentence);
            }
        }
        routed
    }

    fn effect<const N: usize>(
        self,
        paths: [&Path; N],
        follow: bool,
        call: impl Fn([Vec<u8>; N]) -> Call,
        own: impl FnOnce([PathBuf; N]) -> io::Result<()>,
    ) -> io::Result<()> {
        match self.route(paths, follow, call)? {
            Routed::Own(_, paths) => own(paths.clone())
                .inspect_err(|error| paths.iter().for_each(|it| self.advise(it, error))),
            Routed::Answered(..) => Ok(()),
        }
    }

    /// Points to `$TMPDIR` after a refusal in one of the host's temporary folders, which are visible but closed without
    /// namespaces.
    fn advise(self, path: &Path, error: &io::Error) {
        let Some(own) = self.job.variable("TMPDIR") else { return };
        let shared = ["/tmp", "/var/tmp", "/private/tmp", "/private/var/tmp"];
        if error.kind() == io::ErrorKind::PermissionDenied
            && !self.is_probe
            && !path.starts_with(own)
            && let Some(folder) = shared.iter().find(|folder| path.starts_with(folder))
        {
            notice::say(&format!(
                "{folder} is closed to this box. Its temporary folder is $TMPDIR."
            ));
        }
    }

    /// The path without links, and what is there.
    pub fn find(self, path: &Path, follow: bool) -> io::Result<(PathBuf, Attributes)> {
        let bytes = text::bytes(path);
        let names_a_folder = bytes.ends_with(b"/") || bytes.ends_with(b"/.");
        let follow = follow || names_a_folder;
        let found = match self.route([path], follow, |[path]| Call::Stat(Stat { path, follow }))? {
            Routed::Own(governed_roots, [path]) => match path.symlink_metadata() {
                Err(_) if governed_roots.is_above_a_root(&path) => (path, BARE_FOLDER),
                found => (path, attributes(found?)),
            },
            Routed::Answered(_, [path], Some(Reply::Attributes(found))) => (path, found),
            Routed::Answered(..) => return Err(unexpected()),
        };
        if names_a_folder && !is_folder(&found.1) {
            return Err(Errno::NOTDIR.into());
        }
        Ok(found)
    }

    pub fn stat(self, path: &Path, follow: bool) -> io::Result<Attributes> {
        Ok(self.find(path, follow)?.1)
    }

    /// `mode` is for a new file, before the umask.
    pub fn open(self, path: &Path, purpose: Purpose, mode: u32) -> io::Result<Opened> {
        let mode = mode & !self.umask;
        let call = |[path]: [_; 1]| Call::Open(Open { path, purpose: purpose.into(), mode });
        match self.route([path], true, call)? {
            Routed::Own(_, [path]) => OpenOptions::new()
                .read(purpose == Purpose::Read)
                .write(purpose == Purpose::Replace)
                .truncate(purpose == Purpose::Replace)
                .append(purpose == Purpose::Append)
                .create(purpose != Purpose::Read)
                .mode(mode)
                .open(&path)
                .inspect_err(|error| self.advise(&path, error))
                .map(Opened::Own),
            Routed::Answered(connection, _, reply) => {
                Handle::new(connection, reply).map(Opened::Governed)
            }
        }
    }

    pub fn read(self, path: &Path) -> io::Result<Vec<u8>> {
        let opened = self.open(path, Purpose::Read, 0)?;
        if let Opened::Own(file) = &opened
            && kind(&attributes(file.metadata()?)) == FileType::CharacterDevice
            && path != Path::new("/dev/null")
        {
            let error = unsupported("reading a device other than with `cat` or `head`");
            notice::say(&format!("{}: {error}", path.display()));
            return Err(error);
        }
        read_whole(opened)
    }

    /// Sorted by name.
    pub fn list(self, path: &Path) -> io::Result<Vec<(OsString, Attributes)>> {
        let mut all = std::collections::BTreeMap::new();
        match self.route([path], true, |[path]| Call::List(path))? {
            Routed::Own(governed_roots, [path]) => {
                match path.read_dir() {
                    Ok(entries) => {
                        for entry in entries {
                            let entry = entry?;
                            let found = entry.metadata().map(attributes).unwrap_or_default();
                            all.insert(entry.file_name(), found);
                        }
                    }
                    Err(_) if governed_roots.is_above_a_root(&path) => {}
                    Err(error) => return Err(error),
                }
                let below =
                    governed_roots.roots.iter().filter_map(|root| root.strip_prefix(&path).ok());
                for name in below.filter_map(|rest| rest.iter().next()) {
                    let found = self.quietly().stat(&path.join(name), false);
                    all.insert(name.to_owned(), found.unwrap_or(BARE_FOLDER));
                }
            }
            Routed::Answered(connection, _, reply) => {
                for entry in Handle::new(connection, reply)?.entries()? {
                    let name = text::path(&entry.name).as_os_str().to_owned();
                    all.insert(name, entry.attributes.unwrap_or_default());
                }
            }
        }
        Ok(all.into_iter().collect())
    }

    pub fn read_link(self, path: &Path) -> io::Result<PathBuf> {
        match self.route([path], false, |[path]| Call::ReadLink(path))? {
            Routed::Own(governed_roots, [path]) if governed_roots.is_above_a_root(&path) => {
                Err(Errno::INVAL.into())
            }
            Routed::Own(_, [path]) => path.read_link(),
            Routed::Answered(_, _, Some(Reply::Data(target))) => Ok(text::path(&target).into()),
            Routed::Answered(..) => Err(unexpected()),
        }
    }

    pub fn make_folder(self, path: &Path, mode: u32) -> io::Result<()> {
        let mode = mode & !self.umask;
        let call = |[path]: [_; 1]| Call::MakeFolder(WithMode { path, mode });
        self.effect([path], false, call, |[path]| fs::DirBuilder::new().mode(mode).create(path))
    }

    pub fn remove_file(self, path: &Path) -> io::Result<()> {
        self.effect([path], false, |[path]| Call::RemoveFile(path), |[path]| fs::remove_file(path))
    }

    pub fn remove_folder(self, path: &Path) -> io::Result<()> {
        self.effect([path], false, |[path]| Call::RemoveFolder(path), |[path]| fs::remove_dir(path))
    }

    fn rename_in_place(self, from: &Path, to: &Path) -> io::Result<()> {
        let call = |[from, to]: [_; 2]| Call::Rename(Pair { from, to });
        self.effect([from, to], false, call, |[from, to]| fs::rename(from, to))
    }

    pub fn hard_link(self, from: &Path, to: &Path) -> io::Result<()> {
        let call = |[from, to]: [_; 2]| Call::HardLink(Pair { from, to });
        self.effect([from, to], false, call, |[from, to]| fs::hard_link(from, to))
    }

    pub fn symlink(self, target: &Path, path: &Path) -> io::Result<()> {
        let call = |[to]: [_; 1]| Call::Symlink(Pair { from: text::bytes(target), to });
        self.effect([path], false, call, |[path]| std::os::unix::fs::symlink(target, path))
    }

    pub fn set_mode(self, path: &Path, mode: u32) -> io::Result<()> {
        let mode = mode & 0o7777;
        let call = |[path]: [_; 1]| Call::SetMode(WithMode { path, mode });
        self.effect([path], true, call, |[path]| {
            fs::set_permissions(path, Permissions::from_mode(mode))
        })
    }

    pub fn set_time(self, path: &Path, seconds: i64, nanoseconds: u32) -> io::Result<()> {
        let call = |[path]: [_; 1]| Call::SetTime(SetTime { path, seconds, nanoseconds });
        self.effect([path], true, call, |[path]| {
            let time = Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
            let times = Timestamps { last_access: time, last_modification: time };
            Ok(utimensat(CWD, path, &times, AtFlags::empty())?)
        })
    }

    pub fn enter(self, path: &Path) -> io::Result<()> {
        self.effect([path], true, |[path]| Call::Enter(path), |_| Ok(()))
    }
}
