//! The single file calls. Each resolves its paths, and then goes to the checkpoint or the kernel.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_proto::v1::file_call::{Call, Open, Pair, Purpose, SetTime, Stat, WithMode};
use bulkhead_proto::v1::file_reply::{Attributes, Reply};
use bulkhead_proto::{lock, text};
use rustix::fs::{Access, AtFlags, CWD, FileType, Timespec, Timestamps, utimensat};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::remote::{Connection, Denied, Handle, unexpected};
use super::resolve::{GovernedRoots, Walk};
use super::{Files, Opened, is_folder, kind, read_whole, substitution};
use crate::notice::{self, unsupported};
use crate::stop::Stop;

/// The attributes given to a folder above a root that the sandbox does not show.
const BARE_FOLDER: Attributes =
    Attributes { mode: 0o040_555, size: 0, modified_seconds: 0, modified_nanoseconds: 0 };

/// For each process substitution `/dev/fd/N`, the temporary file that holds its content.
pub type Substitutions = BTreeMap<i32, Arc<NamedTempFile>>;

/// Where a call's paths led.
enum Routed<const N: usize> {
    /// The paths lie in no root, so this process must still make the call itself.
    Local(Arc<Connection>, [PathBuf; N]),
    /// The checkpoint has made the call, and this is its reply.
    Answered(Arc<Connection>, [PathBuf; N], Option<Reply>),
}

/// Makes file calls on behalf of one job. Each path must be absolute.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub files: &'a Files,
    /// The job's number, which goes with each call.
    pub command: u64,
    pub stop: &'a Stop,
    pub substitutions: &'a Substitutions,
    /// The job's `TMPDIR`.
    pub temporary_folder: Option<&'a str>,
    pub umask: u32,
    pub hides_denials: bool,
}

impl Caller<'_> {
    pub fn with_umask(self, umask: u32) -> Self {
        Self { umask, ..self }
    }

    /// Hides denials. This is for a call that the script did not ask for, whose denial would only confuse.
    pub fn quietly(self) -> Self {
        Self { hides_denials: true, ..self }
    }

    /// Resolves the paths, and has the checkpoint make `call` if they are governed. `follow` says
    /// whether a link in the last component is followed.
    fn route<const N: usize>(
        self,
        paths: [&Path; N],
        follow: bool,
        call: impl Fn([Vec<u8>; N]) -> Call,
    ) -> io::Result<Routed<N>> {
        // A thread cannot be killed, but one that has been stopped can be kept from the files.
        self.stop.check()?;
        let connection = self.files.connection()?;
        let substituted = |path: &Path| {
            let copy = substitution(path).and_then(|number| self.substitutions.get(&number));
            copy.map_or(path, |copy| copy.path()).to_owned()
        };
        let routed = self.resolve_and_call(connection, paths.map(substituted), follow, call);
        routed.inspect_err(|error| self.report_denial(error))
    }

    /// The checkpoint follows no link, but reports it. So the call is repeated with the link's target
    /// until the paths are free of links, or have left the roots.
    fn resolve_and_call<const N: usize>(
        self,
        connection: Arc<Connection>,
        mut paths: [PathBuf; N],
        follow: bool,
        call: impl Fn([Vec<u8>; N]) -> Call,
    ) -> io::Result<Routed<N>> {
        let mut walk = Walk::default();
        loop {
            for path in &mut paths {
                *path = walk.normalize(&*connection, path, follow)?;
            }
            let governed = paths.iter().filter(|path| connection.governs(path)).count();
            if governed == 0 {
                return Ok(Routed::Local(connection, paths));
            } else if governed < N {
                return Err(Errno::XDEV.into());
            }
            match connection.call_for(self.command, call(paths.each_ref().map(text::bytes)))? {
                Some(Reply::Link(found)) => {
                    let link = text::path(&found.path);
                    let holders = paths.iter_mut().filter(|path| path.starts_with(link));
                    // One path may name the link itself while the other goes through it.
                    let path = holders.max_by_key(|path| *path != link).ok_or_else(unexpected)?;
                    *path = walk.follow_link(path, link, text::path(&found.target))?;
                }
                reply => return Ok(Routed::Answered(connection, paths, reply)),
            }
        }
    }

    fn report_denial(self, error: &io::Error) {
        if let Some(Denied(message)) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
            message.clone_into(&mut lock(&self.files.last_denial));
            if !self.hides_denials {
                notice::say(message);
            }
        }
    }

    /// Makes a call that returns nothing. `local` makes it if the paths are not governed.
    fn change<const N: usize>(
        self,
        paths: [&Path; N],
        follow: bool,
        call: impl Fn([Vec<u8>; N]) -> Call,
        local: impl FnOnce([PathBuf; N]) -> io::Result<()>,
    ) -> io::Result<()> {
        match self.route(paths, follow, call)? {
            Routed::Local(_, paths) => local(paths.clone())
                .inspect_err(|error| paths.iter().for_each(|it| self.hint_at_tmpdir(it, error))),
            Routed::Answered(..) => Ok(()),
        }
    }

    /// Points to `$TMPDIR` after a refusal in one of the host's temporary folders, which are visible but closed without
    /// namespaces.
    fn hint_at_tmpdir(self, path: &Path, error: &io::Error) {
        let Some(own) = self.temporary_folder else { return };
        let shared = ["/tmp", "/var/tmp", "/private/tmp", "/private/var/tmp"];
        if error.kind() == io::ErrorKind::PermissionDenied
            && !self.hides_denials
            && !path.starts_with(own)
            && let Some(folder) = shared.iter().find(|folder| path.starts_with(folder))
        {
            notice::say(&format!(
                "{folder} is closed to this box. Its temporary folder is $TMPDIR."
            ));
        }
    }

    /// Returns the path with its links resolved, and the file's attributes.
    pub fn find(self, path: &Path, follow: bool) -> io::Result<(PathBuf, Attributes)> {
        let bytes = text::bytes(path);
        let names_a_folder = bytes.ends_with(b"/") || bytes.ends_with(b"/.");
        let follow = follow || names_a_folder;
        let found = match self.route([path], follow, |[path]| Call::Stat(Stat { path, follow }))? {
            Routed::Local(governed_roots, [path]) => match path.symlink_metadata() {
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

    /// Whether the mode of a file that `find` gave allows this access. The checkpoint tells no owner,
    /// so a governed file counts as the user's.
    pub fn allows(self, path: &Path, found: &Attributes, access: Access) -> bool {
        if self.files.connection().is_ok_and(|it| !it.governs(path) && !it.is_above_a_root(path)) {
            return rustix::fs::access(path, access).is_ok();
        }
        let bit = match access {
            Access::READ_OK => 0o400,
            Access::WRITE_OK => 0o200,
            _ => 0o100,
        };
        found.mode & bit != 0
    }

    /// Opens a file. If that creates it, it gets `mode` less the umask.
    pub fn open(self, path: &Path, purpose: Purpose, mode: u32) -> io::Result<Opened> {
        let mode = mode & !self.umask;
        let call = |[path]: [_; 1]| Call::Open(Open { path, purpose: purpose.into(), mode });
        match self.route([path], true, call)? {
            Routed::Local(_, [path]) => OpenOptions::new()
                .read(purpose == Purpose::Read)
                .write(purpose == Purpose::Replace)
                .truncate(purpose == Purpose::Replace)
                .append(purpose == Purpose::Append)
                .create(purpose != Purpose::Read)
                .mode(mode)
                .open(&path)
                .inspect_err(|error| self.hint_at_tmpdir(&path, error))
                .map(Opened::Local),
            Routed::Answered(connection, _, reply) => {
                Handle::new(connection, reply).map(Opened::Governed)
            }
        }
    }

    pub fn read(self, path: &Path) -> io::Result<Vec<u8>> {
        let opened = self.open(path, Purpose::Read, 0)?;
        if let Opened::Local(file) = &opened
            && kind(&attributes(file.metadata()?)) == FileType::CharacterDevice
            && path != Path::new("/dev/null")
        {
            let error = unsupported("reading a device other than with `cat` or `head`");
            notice::say(&format!("{}: {error}", path.display()));
            return Err(error);
        }
        read_whole(opened)
    }

    /// Lists a folder, sorted by name. The way to a root is listed even if the sandbox hides it.
    pub fn list(self, path: &Path) -> io::Result<Vec<(OsString, Attributes)>> {
        let mut all = BTreeMap::new();
        match self.route([path], true, |[path]| Call::List(path))? {
            Routed::Local(governed_roots, [path]) => {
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
            Routed::Local(governed_roots, [path]) if governed_roots.is_above_a_root(&path) => {
                Err(Errno::INVAL.into())
            }
            Routed::Local(_, [path]) => path.read_link(),
            Routed::Answered(_, _, Some(Reply::Data(target))) => Ok(text::path(&target).into()),
            Routed::Answered(..) => Err(unexpected()),
        }
    }

    pub fn make_folder(self, path: &Path, mode: u32) -> io::Result<()> {
        let mode = mode & !self.umask;
        let call = |[path]: [_; 1]| Call::MakeFolder(WithMode { path, mode });
        self.change([path], false, call, |[path]| fs::DirBuilder::new().mode(mode).create(path))
    }

    pub fn remove_file(self, path: &Path) -> io::Result<()> {
        self.change([path], false, |[path]| Call::RemoveFile(path), |[path]| fs::remove_file(path))
    }

    pub fn remove_folder(self, path: &Path) -> io::Result<()> {
        self.change([path], false, |[path]| Call::RemoveFolder(path), |[path]| fs::remove_dir(path))
    }

    pub(super) fn rename_in_place(self, from: &Path, to: &Path) -> io::Result<()> {
        let call = |[from, to]: [_; 2]| Call::Rename(Pair { from, to });
        self.change([from, to], false, call, |[from, to]| fs::rename(from, to))
    }

    pub fn hard_link(self, from: &Path, to: &Path) -> io::Result<()> {
        let call = |[from, to]: [_; 2]| Call::HardLink(Pair { from, to });
        self.change([from, to], false, call, |[from, to]| fs::hard_link(from, to))
    }

    pub fn symlink(self, target: &Path, path: &Path) -> io::Result<()> {
        let call = |[to]: [_; 1]| Call::Symlink(Pair { from: text::bytes(target), to });
        self.change([path], false, call, |[path]| std::os::unix::fs::symlink(target, path))
    }

    pub fn set_mode(self, path: &Path, mode: u32) -> io::Result<()> {
        let mode = mode & 0o7777;
        let call = |[path]: [_; 1]| Call::SetMode(WithMode { path, mode });
        self.change([path], true, call, |[path]| {
            fs::set_permissions(path, Permissions::from_mode(mode))
        })
    }

    pub fn set_time(self, path: &Path, seconds: i64, nanoseconds: u32) -> io::Result<()> {
        let call = |[path]: [_; 1]| Call::SetTime(SetTime { path, seconds, nanoseconds });
        self.change([path], true, call, |[path]| {
            let time = Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
            let times = Timestamps { last_access: time, last_modification: time };
            Ok(utimensat(CWD, path, &times, AtFlags::empty())?)
        })
    }

    /// Asks whether the folder may become the working folder.
    pub fn enter(self, path: &Path) -> io::Result<()> {
        self.change([path], true, |[path]| Call::Enter(path), |_| Ok(()))
    }
}

pub fn attributes(found: fs::Metadata) -> Attributes {
    Attributes {
        mode: found.mode(),
        size: found.size(),
        modified_seconds: found.mtime(),
        modified_nanoseconds: found.mtime_nsec() as u32,
    }
}
