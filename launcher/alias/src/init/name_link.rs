//! Gives a job's process the name that its caller typed, such as `pytest`, so that `ps` and `pkill` know it by that.
//!
//! The kernel names a process after the path that it was started by. That path may since lead elsewhere, so the job is
//! started by a new link of the same name. The box can change that link too, so init checks what was loaded.

use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_proto::v1::{Exec, StartJob};
use rustix::fs::{ABS, AtFlags, unlinkat};

pub(super) struct NameLink {
    pub path: PathBuf,
    program: Vec<u8>,
    argv: Vec<Vec<u8>>,
}

impl NameLink {
    /// Returns `None` if no link is needed, or none can be made.
    pub fn new(start: &StartJob) -> Option<Self> {
        let program = text::path(&start.program);
        let name = text::path(&start.process_name).file_name()?;
        if program.file_name() == Some(name) {
            return None;
        }
        let folder = format!("/dev/shm/.bulkhead-{}", text::random_hex::<8>().ok()?);
        fs::create_dir(&folder).ok()?;
        let link = Self {
            path: Path::new(&folder).join(name),
            program: start.program.clone(),
            argv: start.argv.clone(),
        };
        std::os::unix::fs::symlink(program, &link.path).ok()?;
        Some(link)
    }

    pub fn has_loaded(&self, exec: &Exec) -> bool {
        exec.executable == self.program && exec.argv == self.argv
    }
}

impl Drop for NameLink {
    fn drop(&mut self) {
        // Whatever is left goes with the box.
        let _ = fs::remove_file(&self.path);
        // INVARIANT: the sandbox's filter knows init by `ABS`, and would otherwise have it wait for itself.
        let _ = self.path.parent().map(|folder| unlinkat(ABS, folder, AtFlags::REMOVEDIR));
    }
}
