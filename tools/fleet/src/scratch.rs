//! The temporary folder that holds one process's boxes. One whose process was killed is removed by the next.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const PREFIX: &str = "bulkhead-fleet-";
/// The owning process locks this file, and then writes its pid there. So a file that is
/// neither empty nor locked marks an abandoned folder.
const LOCK: &str = "lock";

pub struct Scratch {
    root: Folder,
    homes: AtomicU64,
    _lock: File,
}

/// A folder that is removed when this is dropped, with all that a box has left in it.
pub struct Folder(pub PathBuf);

impl Scratch {
    pub fn create() -> io::Result<Self> {
        let entries = std::env::temp_dir().read_dir().into_iter().flatten().flatten();
        let own = entries
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
        for path in own.map(|entry| entry.path()) {
            if is_abandoned(&path) {
                drop(Folder(path));
            }
        }
        let made = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let root = Folder(made.keep().canonicalize()?);
        let mut lock = File::create(root.0.join(LOCK))?;
        lock.lock()?;
        writeln!(lock, "{}", std::process::id())?;
        Ok(Self { root, homes: 0.into(), _lock: lock })
    }

    pub fn new_home(&self) -> io::Result<Folder> {
        let path = self.root.0.join(self.homes.fetch_add(1, Relaxed).to_string());
        fs::create_dir(&path).map(|()| Folder(path))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.0).is_ok() {
            return;
        }
        // A task may have removed the permissions from its own folders, so they are restored first.
        let mut folders = vec![self.0.clone()];
        while let Some(folder) = folders.pop() {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            let entries = folder.read_dir().into_iter().flatten().flatten();
            folders.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
        if let Err(error) = fs::remove_dir_all(&self.0)
            && error.kind() != io::ErrorKind::NotFound
        {
            crate::print_notice(&format!("warning: cannot remove {}: {error}", self.0.display()));
        }
    }
}

fn is_abandoned(folder: &Path) -> bool {
    let is_own = folder
        .symlink_metadata()
        .is_ok_and(|it| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw());
    is_own
        && File::open(folder.join(LOCK)).is_ok_and(|lock| {
            lock.metadata().is_ok_and(|it| it.len() > 0) && lock.try_lock().is_ok()
        })
}
