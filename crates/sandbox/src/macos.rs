//! The macOS system calls that a box needs. This file has not yet been run on a Mac.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_proto::v1::InitSetup;
use libc::{c_char, c_int};

use crate::{Backend, Sandbox, SandboxError, seatbelt};

const FILTER_PATH: c_int = 1;

// These are in libSystem, which every program links to.
unsafe extern "C" {
    static SANDBOX_CHECK_NO_REPORT: c_int;
    fn sandbox_init(profile: *const c_char, flags: u64, error: *mut *mut c_char) -> c_int;
    fn sandbox_check(pid: libc::pid_t, operation: *const c_char, filter: c_int, ...) -> c_int;
}

/// Adds nothing on macOS, where a process can neither tighten its sandbox nor trace another.
pub struct JobRules;

impl JobRules {
    pub fn open(_setup: &InitSetup) -> Result<Self, SandboxError> {
        Ok(Self)
    }

    pub fn apply<'a>(
        &self,
        _inherited: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Result<(), SandboxError> {
        Ok(())
    }
}

pub(crate) fn confine(sandbox: &Sandbox, _backend: Backend) -> Result<InitSetup, SandboxError> {
    let profile = CString::new(seatbelt::profile(sandbox)?);
    let profile = profile.map_err(|error| SandboxError::Seatbelt(error.to_string()))?;
    let mut error = std::ptr::null_mut();
    // SAFETY: with no flag the call reads the profile as text. It leaves `error` null, or at a string of
    // its own, which is not freed because this process then exits.
    unsafe {
        match sandbox_init(profile.as_ptr(), 0, &mut error) {
            0 => Ok(InitSetup::default()),
            _ if error.is_null() => Err(SandboxError::Seatbelt("no reason was given".into())),
            _ => Err(SandboxError::Seatbelt(CStr::from_ptr(error).to_string_lossy().into())),
        }
    }
}

/// Does nothing: on macOS launchd adopts orphans, so the box's processes are recognised by their sandbox instead.
pub(crate) fn adopt_orphans() -> io::Result<()> {
    Ok(())
}

/// The processes that may read `member` and may not read `stranger`. One with no sandbox may read both.
pub(crate) fn survivors(member: &Path, stranger: &Path) -> Vec<i32> {
    const MAX_PIDS: usize = 100_000;
    let [Ok(member), Ok(stranger)] = [member, stranger].map(|path| CString::new(text::bytes(path)))
    else {
        return Vec::new();
    };
    let mut pids = vec![0; MAX_PIDS];
    // SAFETY: the call writes at most the stated number of bytes.
    let count =
        unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), size_of_val(&*pids) as c_int) };
    pids.truncate(count.try_into().unwrap_or(0));
    // SAFETY: with this filter the call reads one more argument, a string. The flag is a constant.
    let check = |pid, path: &CString| unsafe {
        sandbox_check(
            pid,
            c"file-read-data".as_ptr(),
            FILTER_PATH | SANDBOX_CHECK_NO_REPORT,
            path.as_ptr(),
        )
    };
    pids.retain(|pid| *pid > 1 && check(*pid, &member) == 0 && check(*pid, &stranger) == 1);
    pids
}

/// The file behind a descriptor, if the sandbox must name it before its holder can `fstat` it.
pub fn path_of(descriptor: BorrowedFd<'_>) -> Option<PathBuf> {
    let path = rustix::fs::getpath(descriptor).ok()?;
    Some(text::path(path.as_bytes()).to_path_buf()).filter(|path| path.is_file())
}
