//! Lists and closes this process's descriptors, on macOS. This file has not yet been run on a Mac.
#![allow(unsafe_code)]

use std::io;

/// A limit on open files above this is refused.
const OPEN_MAX: u64 = 10_240;
pub(super) const MAX_FILES: Option<u64> = Some(OPEN_MAX);

/// Closes the descriptors from `first` to `last`, or has the next exec do so.
///
/// # Safety
///
/// Unless `at_exec` is set, no owner of one of them may use or drop it afterwards.
pub(super) unsafe fn close_range(first: u32, last: u32, at_exec: bool) -> io::Result<()> {
    for number in descriptor_numbers()?
        .into_iter()
        .filter(|number| (first..=last).contains(&number.unsigned_abs()))
    {
        // SAFETY: neither call takes a pointer, and the caller answers for the owners. One that is not open fails.
        unsafe {
            if at_exec {
                libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC)
            } else {
                libc::close(number)
            }
        };
    }
    Ok(())
}

/// Every open descriptor's number, and perhaps others.
pub(super) fn descriptor_numbers() -> io::Result<Vec<i32>> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    Ok((0..limit.unwrap_or(OPEN_MAX).clamp(OPEN_MAX, 1 << 16) as i32).collect())
}
