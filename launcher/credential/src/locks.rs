//! Takes the locks that an agent takes to renew its log-in, so that a refresh token is spent only once.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_config::login::Lock;

const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// The agents take a folder for abandoned after 10 seconds or more.
const TOUCH_INTERVAL: Duration = Duration::from_secs(2);
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// Dropping it releases the lock.
pub(crate) struct Held {
    _file: File,
    folder: Option<PathBuf>,
}

/// Takes all or none, since an agent may be waiting for one while it holds another.
pub(crate) fn take(locks: &[Lock]) -> io::Result<Vec<Held>> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let mut held = Vec::new();
        let mut busy = None;
        for lock @ (Lock::File(path) | Lock::Folder(path)) in locks {
            let taken =
                if matches!(lock, Lock::File(_)) { lock_file(path) } else { make_folder(path) };
            let taken =
                taken.map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
            let Some(taken) = taken else {
                busy = Some(path);
                break;
            };
            held.push(taken);
        }
        let Some(path) = busy else { return Ok(held) };
        drop(held);
        if Instant::now() > deadline {
            return Err(io::Error::other(format!("another program holds {}", path.display())));
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

fn lock_file(path: &Path) -> io::Result<Option<Held>> {
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(Held { _file: file, folder: None })),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn make_folder(path: &Path) -> io::Result<Option<Held>> {
    let age =
        fs::metadata(path).and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
    if age > Some(ABANDONED_AFTER) {
        drop(fs::remove_dir(path));
    }
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
        created => created?,
    }
    let folder = File::open(path)?;
    let touched = folder.try_clone()?;
    std::thread::spawn(move || {
        while touched.set_modified(SystemTime::now()).is_ok() {
            std::thread::sleep(TOUCH_INTERVAL);
        }
    });
    Ok(Some(Held { _file: folder, folder: Some(path.into()) }))
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(folder) = &self.folder {
            drop(fs::remove_dir(folder));
        }
    }
}
