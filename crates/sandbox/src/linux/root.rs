//! Builds a layout into a new root, and enters it.
//!
//! Sources and targets are opened without following any link, and then used by descriptor, so an
//! agent that swaps a folder for a link meanwhile gets a refusal and not another part of the host.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    CWD, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, openat, openat2, statvfs, symlinkat,
};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
    mount_change, move_mount, open_tree, unmount,
};

use super::layout::{Entry, Layout, in_scaffold};
use super::{Enclosure, sys};
use crate::SandboxError;

pub(super) const INERT: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;

struct Builder<'a> {
    runtime_dir: &'a Path,
    root: OwnedFd,
    /// The tmpfs mounts that hold mount points. They become read-only at the end.
    scaffolds: Vec<OwnedFd>,
    /// Masked paths that do not exist. Building below one would create files on the host.
    absent: Vec<PathBuf>,
}

/// Must run in a new mount namespace.
pub(super) fn enter(layout: &Layout, runtime_dir: &Path) -> Result<(), SandboxError> {
    let start = || -> io::Result<OwnedFd> {
        // The supervisor's mounts on the view arrive here, and nothing that is done here goes back.
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let root = scaffold()?;
        attach(&root, &open_exact(&runtime_dir.join(Enclosure::NEW_ROOT))?)?;
        Ok(root)
    };
    let root = start().map_err(SandboxError::mount("/"))?;
    let mut builder = Builder { runtime_dir, root, scaffolds: Vec::new(), absent: Vec::new() };
    for (path, entry) in layout {
        let is_in_scaffold = in_scaffold(layout, path);
        if builder.absent.iter().any(|absent| path.starts_with(absent)) {
            continue;
        }
        builder.apply(path, entry, is_in_scaffold).map_err(|error| match entry {
            Entry::Proc(_) => SandboxError::Proc(error),
            _ => SandboxError::mount(path)(error),
        })?;
    }
    builder.pivot().map_err(SandboxError::PivotRoot)
}

impl Builder<'_> {
    /// Applies one entry. Mount points are created only in a scaffold, and never on the host.
    fn apply(&mut self, path: &Path, entry: &Entry, is_in_scaffold: bool) -> io::Result<()> {
        let mount = match entry {
            Entry::Bind { source, access } => {
                bind(source, if access.writes() { INERT } else { INERT | READ_ONLY })?
            }
            Entry::Mask if is_in_scaffold => return Ok(()),
            Entry::Mask => return self.mask(path),
            // A device can still be written, but root cannot change the mode of the host's node.
            Entry::Device => bind(path, MountAttrFlags::MOUNT_ATTR_NOSUID | READ_ONLY)?,
            Entry::Folder => return self.make_folders(path).map(drop),
            Entry::Link(target) => {
                let (folder, name) = self.make_parent(path)?;
                return Ok(symlinkat(target, folder, name)?);
            }
            Entry::Proc(access) if access.writes() => new_proc(MountAttrFlags::empty())?,
            // Usually read-only, because root may write /proc/sys without any capability.
            Entry::Proc(_) => new_proc(READ_ONLY)?,
            Entry::SharedMemory(Some(source)) => bind(source, INERT)?,
            Entry::SharedMemory(None) => new_mount("tmpfs", &[("mode", "1777")], INERT)?,
            Entry::Terminals => {
                let options = [("ptmxmode", "0666"), ("mode", "0600")];
                new_mount("devpts", &options, MountAttrFlags::MOUNT_ATTR_NOSUID)?
            }
        };
        let target = if !is_in_scaffold {
            self.open(path)?
        } else if is_folder(&mount)? {
            self.make_folders(path)?
        } else {
            let (folder, name) = self.make_parent(path)?;
            openat(folder, name, OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, Mode::empty())?
        };
        attach(&mount, &target)
    }

    fn mask(&mut self, path: &Path) -> io::Result<()> {
        let target = match self.open(path) {
            // What this process cannot find, the sandbox cannot either.
            Err(Errno::NOENT | Errno::ACCESS | Errno::NOTDIR) => {
                self.absent.push(path.into());
                return Ok(());
            }
            other => other?,
        };
        if !is_folder(&target)? {
            return attach(
                &bind(&self.runtime_dir.join(Enclosure::EMPTY_FILE), INERT | READ_ONLY)?,
                &target,
            );
        }
        let mask = scaffold()?;
        attach(&mask, &target)?;
        self.scaffolds.push(mask);
        Ok(())
    }

    fn open(&self, path: &Path) -> Result<OwnedFd, Errno> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        openat2(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    fn make_folders(&self, path: &Path) -> io::Result<OwnedFd> {
        match self.open(path) {
            Err(Errno::NOENT) => {
                let (folder, name) = self.make_parent(path)?;
                mkdirat(folder, name, Mode::from_raw_mode(0o755))?;
                Ok(self.open(path)?)
            }
            other => Ok(other?),
        }
    }

    fn make_parent<'p>(&self, path: &'p Path) -> io::Result<(OwnedFd, &'p std::ffi::OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.make_folders(parent)?, name))
    }

    fn pivot(self) -> io::Result<()> {
        for scaffold in self.scaffolds.iter().chain([&self.root]) {
            sys::restrict_mount(scaffold.as_fd(), READ_ONLY.bits().into(), false)?;
        }
        rustix::process::fchdir(&self.root)?;
        // The old root lands on top of the new one, and is then detached from there.
        rustix::process::pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        std::env::set_current_dir("/")
    }
}

pub(super) fn open_exact(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?)
}

pub(super) fn is_folder(descriptor: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(descriptor)?.st_mode) == FileType::Directory)
}

pub(super) fn bind(source: &Path, flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let mount = open_tree(open_exact(source)?, "", copy)?;
    sys::restrict_mount(mount.as_fd(), flags.bits().into(), true)?;
    Ok(mount)
}

fn scaffold() -> io::Result<OwnedFd> {
    new_mount("tmpfs", &[("mode", "0755")], INERT)
}

/// A `/proc` for the caller's pid namespace. In a user namespace, the kernel refuses one that treats access times
/// differently from the host's, which WSL2 mounts with `noatime`.
pub(super) fn new_proc(mut flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let host = statvfs("/proc")?.f_flag.bits();
    if host & libc::ST_NOATIME != 0 {
        flags |= MountAttrFlags::MOUNT_ATTR_NOATIME;
    } else if host & libc::ST_RELATIME == 0 {
        flags |= MountAttrFlags::MOUNT_ATTR_STRICTATIME;
    }
    if host & libc::ST_NODIRATIME != 0 {
        flags |= MountAttrFlags::MOUNT_ATTR_NODIRATIME;
    }
    new_mount("proc", &[], flags | INERT | MountAttrFlags::MOUNT_ATTR_NOEXEC)
}

fn new_mount(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        fsconfig_set_string(&context, *key, *value)?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

pub(super) fn attach(mount: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(mount, "", target, "", by_descriptor)?)
}
