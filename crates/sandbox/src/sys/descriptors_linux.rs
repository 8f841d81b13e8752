//! Lists and closes this process's descriptors, on Linux.
#![allow(unsafe_code)]

use std::io;

use super::checked;

pub(super) const MAX_FILES: Option<u64> = None;

/// Closes the descriptors from `first` to `last`, or has the next exec do so.
///
/// # Safety
///
/// Unless `at_exec` is set, no owner of one of them may use or drop it afterwards.
pub(super) unsafe fn close_range(first: u32, last: u32, at_exec: bool) -> io::Result<()> {
    let flags = if at_exec { libc::CLOSE_RANGE_CLOEXEC } else { 0 };
    // SAFETY: the call takes no pointer, and the caller answers for the owners.
    checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

/// Every open descriptor's number, and perhaps others.
pub(super) fn descriptor_numbers() -> io::Result<Vec<i32>> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    Ok(names.filter_map(|name| name.to_str()?.parse().ok()).collect())
}
