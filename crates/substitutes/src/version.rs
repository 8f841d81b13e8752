//! The whole of a file in memory, and how it is put at a path in one step.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bulkhead_change_store::disk::{self, Found};
use bulkhead_change_store::record::State;
use bulkhead_change_store::{Actor, Recorder, Rename, SaveError, hash_of};
use bulkhead_proto::text;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

/// No larger file can have a substitute with its content.
pub const MAX_BYTES: u64 = 256 << 20;
/// A setuid program would lend the operator's rights to content that is an agent's.
const MODE_BITS: u32 = 0o1777;

#[derive(Debug, Clone, PartialEq)]
pub enum Version {
    Absent,
    File { mode: u32, bytes: Vec<u8> },
    Link(PathBuf),
    Folder,
}

/// Where a change of the host's files is saved for undo, if anywhere.
#[derive(Clone, Copy)]
pub struct Saving<'a>(pub Option<(&'a Recorder, &'a Actor)>);

impl Version {
    /// Reads what is at the path. Also returns its state, with the hash of a file's content.
    pub fn read(path: &Path) -> io::Result<(Self, State)> {
        let state = Found::at(path)?.state;
        let version = match &state {
            State::Absent => Self::Absent,
            State::Folder { .. } | State::LeftOut => Self::Folder,
            State::Link { target } => Self::Link(target.0.clone()),
            State::Special { .. } => return Err(Errno::OPNOTSUPP.into()),
            State::File { stamp, .. } if stamp.size > MAX_BYTES => return Err(Errno::FBIG.into()),
            State::File { mode, stamp, .. } => {
                let mut bytes = Vec::new();
                disk::open_file(path, stamp.inode)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
                Self::File { mode: *mode, bytes }
            }
        };
        let state = state.with_content(Some(hash_of(version.bytes())));
        Ok((version, state))
    }

    /// Empty unless it is a regular file.
    pub fn bytes(&self) -> &[u8] {
        if let Self::File { bytes, .. } = self { bytes } else { &[] }
    }

    /// Puts it in place of whatever is at the path. A folder there must be empty.
    pub fn write(&self, path: &Path, saving: Saving<'_>) -> io::Result<()> {
        let found = Found::at(path)?;
        let is_there = found.state != State::Absent;
        match self {
            Self::Absent if is_there => return saving.remove(path, found.is_folder()),
            Self::Absent | Self::Folder => return Ok(()),
            Self::File { .. } | Self::Link(_) => {}
        }
        make_folders(path.parent().unwrap_or(path), saving)?;
        let staged = path.with_file_name(format!(".bulkhead-{}", text::random_hex::<8>()?));
        let place = || {
            saving.create(&staged, false, |folder, name| self.make(folder, name))?;
            if found.is_folder() {
                saving.remove(path, true)?;
            }
            saving.rename(&staged, path, is_there && !found.is_folder())
        };
        place().inspect_err(|_| drop(saving.remove(&staged, false)))
    }

    fn make(&self, folder: OwnedFd, name: &OsStr) -> io::Result<()> {
        match self {
            Self::File { mode, bytes } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(rustix::fs::openat(folder, name, flags, Mode::RUSR)?);
                file.write_all(bytes)?;
                file.set_permissions(Permissions::from_mode(mode & MODE_BITS))
            }
            Self::Link(target) => Ok(rustix::fs::symlinkat(target, folder, name)?),
            Self::Absent | Self::Folder => Ok(()),
        }
    }
}

/// The host may have removed a held file's folder. A link in a folder's place makes this fail.
fn make_folders(path: &Path, saving: Saving<'_>) -> io::Result<()> {
    let mut missing = Vec::new();
    for folder in path.ancestors() {
        if folder.parent().is_none() || Found::at(folder)?.is_folder() {
            break;
        }
        missing.push(folder);
    }
    let mode = Mode::from_raw_mode(0o755);
    missing.iter().rev().try_for_each(|folder| {
        saving.create(folder, true, |parent, name| Ok(rustix::fs::mkdirat(parent, name, mode)?))
    })
}

impl Saving<'_> {
    pub const OFF: Self = Self(None);

    fn create(
        self,
        path: &Path,
        is_folder: bool,
        make: impl FnOnce(OwnedFd, &OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        let (folder, name) = disk::parent(path)?;
        match self.0 {
            Some((recorder, actor)) => {
                saved(recorder.create(actor, path, is_folder, || make(folder, name)))
            }
            None => make(folder, name),
        }
    }

    fn remove(self, path: &Path, is_folder: bool) -> io::Result<()> {
        let (folder, name) = disk::parent(path)?;
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let remove = || Ok(rustix::fs::unlinkat(folder, name, flags)?);
        match self.0 {
            Some((recorder, actor)) => {
                saved(recorder.remove(actor, path, is_folder, Vec::new, remove))
            }
            None => remove(),
        }
    }

    /// Both paths are in one folder.
    fn rename(self, from: &Path, to: &Path, has_target: bool) -> io::Result<()> {
        let (folder, old) = disk::parent(from)?;
        let new = to.file_name().ok_or(Errno::INVAL)?;
        let rename = || Ok(rustix::fs::renameat(&folder, old, &folder, new)?);
        let described = Rename { from, to, has_target, is_exchange: false };
        match self.0 {
            Some((recorder, actor)) => saved(recorder.rename(actor, described, rename)),
            None => rename(),
        }
    }
}

fn saved(outcome: Result<io::Result<()>, SaveError>) -> io::Result<()> {
    outcome
        .map_err(|error| io::Error::other(format!("it cannot be saved for undo, since {error}")))?
}
