//! Opens a path that has been decided or checked, and nothing that a symbolic link could put in its
//! place.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::text;

/// Even if each byte must be escaped, the policy can take a path of this length.
const MAX_PATH_BYTES: usize = 16 << 10;
/// The longest path that one system call takes, and how to open a folder on the way.
#[cfg(target_os = "linux")]
const STEP: (usize, OFlags) = (4095, OFlags::PATH);
#[cfg(target_os = "macos")]
const STEP: (usize, OFlags) = (1023, OFlags::RDONLY);

/// Fails with `ELOOP` if any component is a symbolic link. A path that is too long for one system call takes several.
pub fn open_exact(path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    match path.as_os_str().as_encoded_bytes() {
        path if path.len() > MAX_PATH_BYTES => Err(Errno::NAMETOOLONG),
        path => open_in_steps(fs::CWD, path, flags, mode),
    }
}

fn open_in_steps(start: BorrowedFd<'_>, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let (longest, search) = STEP;
    if path.len() <= longest {
        return open_at(start, text::path(path), flags, mode);
    }
    // The rest must not be empty, nor start at the root.
    let is_a_boundary = |pair: &[u8]| matches!(pair, [b'/', next] if *next != b'/');
    let slash = path.windows(2).take(longest).rposition(is_a_boundary);
    let (first, rest) = path.split_at(slash.filter(|at| *at > 0).ok_or(Errno::NAMETOOLONG)? + 1);
    let search = search | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = open_at(start, text::path(first), search, Mode::empty())?;
    open_in_steps(folder.as_fd(), rest, flags, mode)
}

fn open_at(start: BorrowedFd<'_>, path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    return fs::openat2(start, path, flags, mode, fs::ResolveFlags::NO_SYMLINKS);
    #[cfg(target_os = "macos")]
    return fs::openat(
        start,
        path,
        flags | OFlags::from_bits_retain(libc::O_NOFOLLOW_ANY as u32),
        mode,
    );
}
