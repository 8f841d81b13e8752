//! Why a call did not succeed.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, Clone)]
pub(crate) enum Failure {
    /// The caller gets EACCES, and this sentence on its standard error.
    Denied(Arc<str>),
    Os(Errno),
    /// The effect happened, but the decider could not record it. The caller gets EIO, and this sentence.
    Unrecorded(String),
}

impl Failure {
    /// Whether the path, or a folder on its way, is not there.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Os(Errno::NOENT | Errno::STALE))
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Os(errno)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Os(Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

#[cfg(target_os = "linux")]
impl From<Failure> for fuser::Errno {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Denied(_) => Self::EACCES,
            Failure::Unrecorded(_) => Self::EIO,
            // The kernel would take this to mean that the view lacks the call, and never send it again.
            Failure::Os(Errno::NOSYS) => Self::EOPNOTSUPP,
            Failure::Os(errno) => Self::from_i32(errno.raw_os_error()),
        }
    }
}
