//! Has a folder that was decided ahead unmounted before a program removes or renames it. The kernel would refuse that
//! call without asking the view.
//!
//! The caller can change the path after it has been read here. That only makes its call fail, since the view decides the
//! call itself.

use std::ffi::CStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bulkhead_proto::text::{self, printable};
use bulkhead_sandbox::linux::{Call, Displacement};
use bulkhead_service_spec::files::{BEFORE_MOVE, BEFORE_REMOVAL, IN_USE};
use rustix::io::Errno;

use super::Init;

/// Most paths are shorter, and reading more may take a second page.
const USUAL_PATH_BYTES: usize = 256;

/// The memory of the last caller. A package manager renames each file, and opening this is a third of what that costs.
#[derive(Default)]
pub(super) struct LastCaller(Option<(i32, File)>);

impl LastCaller {
    /// Called when a thread has other memory, or has ended.
    pub fn forget(&mut self) {
        self.0 = None;
    }

    fn read_path(&mut self, thread: i32, address: u64) -> Option<PathBuf> {
        if self.0.as_ref().is_none_or(|(known, _)| *known != thread) {
            self.0 = File::open(format!("/proc/{thread}/mem")).ok().map(|memory| (thread, memory));
        }
        let (_, memory) = self.0.as_ref()?;
        [USUAL_PATH_BYTES, libc::PATH_MAX as usize].into_iter().find_map(|most| {
            // The read stops short at the end of the caller's memory.
            let mut bytes = vec![0; most];
            let length = memory.read_at(&mut bytes, address).ok()?;
            let path = CStr::from_bytes_until_nul(bytes.get(..length)?).ok()?;
            Some(text::path(path.to_bytes()).into())
        })
    }
}

impl Init {
    pub(super) fn make_way(&mut self, call: &Call, names: [Option<Displacement>; 2]) {
        let failure = names.into_iter().flatten().find_map(|name| {
            let path = self.last_caller.read_path(call.thread, name.path)?;
            let errno = self.unmount(call.thread, name, &path)?;
            Some((errno, path))
        });
        // Init hears nothing more of a thread that it does not trace.
        if self.tracer.job_of(call.thread).is_none() {
            self.last_caller.forget();
        }
        if let Some((Errno::XDEV, path)) = &failure {
            self.tell(call.thread, &format!("'{}' {IN_USE}", printable(&text::as_text(path))));
        }
        let Some(calls) = &self.obstacles.calls else { return };
        match failure {
            Some((errno, _)) => calls.fail(call, errno.raw_os_error()),
            None => calls.answer(call, true),
        }
    }

    /// Returns the error that the call must have, if the mount stays.
    fn unmount(&self, thread: i32, name: Displacement, path: &Path) -> Option<Errno> {
        let last = path.file_name()?.to_str()?;
        self.setup.ahead_names.iter().find(|known| *known == last)?;
        let start = match name.folder {
            libc::AT_FDCWD => format!("/proc/{thread}/cwd"),
            descriptor => format!("/proc/{thread}/fd/{descriptor}"),
        };
        let question =
            format!("{}{last}", if name.is_moved { BEFORE_MOVE } else { BEFORE_REMOVAL });
        let answer =
            rustix::fs::getxattr(Path::new(&start).join(path.parent()?), question, &mut [0_u8; 0]);
        answer.err().filter(|errno| [Errno::NOTEMPTY, Errno::XDEV].contains(errno))
    }
}
