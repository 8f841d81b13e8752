//! The first and the last step of starting a program in a sandbox, whatever confines it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use bulkhead_proto::text;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{SandboxError, SandboxKind, sys};

/// The first program of a sandbox.
pub struct Launch<'a> {
    /// The program's path inside the sandbox.
    pub program: &'a Path,
    pub argv: Vec<Vec<u8>>,
    /// Its whole environment.
    pub env: &'a [Vec<u8>],
    /// Standard input, output and error. It gets no other descriptor of the caller's.
    pub stdio: [BorrowedFd<'a>; 3],
    /// It starts with signal N ignored if bit N-1 is set.
    pub ignored_signals: u64,
}

impl Launch<'_> {
    /// `confined` may bring one more descriptor for the program.
    pub(crate) fn exec_if(
        &self,
        confined: Result<Option<impl AsFd>, SandboxError>,
        failed: impl FnOnce(SandboxError),
    ) -> ! {
        let Err(error) = confined.and_then(|more| {
            sys::reset_signals(self.ignored_signals);
            let descriptors: Vec<_> =
                (0..).zip(self.stdio.into_iter().chain(more.as_ref().map(AsFd::as_fd))).collect();
            sys::exec(&text::bytes(self.program), &self.argv, self.env, &descriptors, || ())
                .map_err(|source| SandboxError::Exec { path: self.program.into(), source })
        });
        failed(error);
        sys::exit_now(125)
    }
}

pub(crate) fn detach(kind: &SandboxKind) -> io::Result<()> {
    rustix::process::setsid()?;
    if let SandboxKind::Service(_) = kind {
        // A core file would put secrets and file contents on disk.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        sys::raise_file_limit()?;
    }
    Ok(())
}
