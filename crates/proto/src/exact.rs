//! Opens a path that has been decided or checked, and nothing that a symbolic link could put in its
//! place.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, Mode, OFlags};

/// Fails with `ELOOP` if any component is a symbolic link.
pub fn open_exact(path: &Path, flags: OFlags, mode: Mode) -> rustix::io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    return fs::openat2(fs::CWD, path, flags, mode, fs::ResolveFlags::NO_SYMLINKS);
    #[cfg(target_os = "macos")]
    return fs::open(path, flags | OFlags::from_bits_retain(libc::O_NOFOLLOW_ANY as u32), mode);
}
