//! Gets a denial printed on the standard error of the command that caused it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_wire::Link;
use bulkhead_wire::proto::{Notice, Noticed, notice};

/// The refused call is held this long at most, so that the denial comes before the program's own
/// error message and before its exit.
const PATIENCE: Duration = Duration::from_millis(250);

/// A link to the shell checkpoint, which knows which command a process belongs to.
pub struct Notices {
    link: Link,
    next_id: AtomicU64,
    waiting: Mutex<HashMap<u64, Sender<()>>>,
}

impl Notices {
    pub fn start(link: Link) -> std::io::Result<Arc<Self>> {
        link.set_send_timeout(Some(PATIENCE))?;
        let notices =
            Arc::new(Self { link, next_id: AtomicU64::new(0), waiting: Mutex::default() });
        let reader = Arc::clone(&notices);
        std::thread::Builder::new().name("notices".into()).spawn(move || {
            while let Ok(Noticed { id }) = reader.link.receive() {
                // Dropping the sender wakes the waiting thread.
                reader.waiting().remove(&id);
            }
        })?;
        Ok(notices)
    }

    /// Blocks until the text is printed, or briefly if that cannot be done.
    pub fn tell(&self, subject: notice::Subject, text: &str) {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, printed) = mpsc::channel();
        self.waiting().insert(id, sender);
        match self.link.send(&Notice { id, text: text.into(), subject: Some(subject) }) {
            Ok(()) => drop(printed.recv_timeout(PATIENCE)),
            Err(error) => tracing::warn!(%error, "a denial was not passed on to its command"),
        }
        self.waiting().remove(&id);
    }

    fn waiting(&self) -> MutexGuard<'_, HashMap<u64, Sender<()>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
