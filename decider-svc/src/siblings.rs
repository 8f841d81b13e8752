//! The deciders of a project's other runs. They meet in one folder, where each has a socket and all share three locks.
//!
//! A lock ends with its holder, so a run that is killed keeps nothing from the others.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use bulkhead_bus::proto::{DeciderSetup, ToSibling};
use bulkhead_bus::{Channel, ChannelError};
use bulkhead_policy::history::Turns;

/// It is less than a checkpoint waits for its verdict, so that the denial can say why.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

type Waiter = Box<dyn FnOnce(Result<(), ChannelError>) + Send>;

pub struct Siblings {
    folder: PathBuf,
    slot: u32,
    /// Held by the decider that has the history open.
    history: File,
    /// Held by the decider that is next, so that the one which gives way cannot come straight back.
    queue: File,
    /// Held while a batch is written to the log. Its content is the slot that wrote last.
    log: File,
    /// The count of `History::network_events` that every sibling has acted on.
    told: AtomicU64,
    waiters: Sender<(u64, Waiter)>,
}

/// This decider alone writes the log and the journal, until this is dropped.
pub struct LogTurn<'a> {
    lock: &'a File,
    /// Another run has written since this one did.
    pub follows_another: bool,
}

impl Siblings {
    /// `None` for a box that is no project's.
    pub fn meet(setup: &DeciderSetup) -> io::Result<Option<Arc<Self>>> {
        if setup.siblings_folder.is_empty() {
            return Ok(None);
        }
        let folder = PathBuf::from(&setup.siblings_folder);
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let (waiters, waiting) = mpsc::channel::<(u64, Waiter)>();
        let siblings = Arc::new(Self {
            history: options.open(folder.join("history.lock"))?,
            queue: options.open(folder.join("queue.lock"))?,
            log: options.open(folder.join("log.lock"))?,
            folder,
            slot: setup.slot,
            told: 0.into(),
            waiters,
        });
        let teller = Arc::clone(&siblings);
        let tell = move || waiting.iter().for_each(|(events, then)| then(teller.tell(events)));
        std::thread::Builder::new().name("siblings".into()).spawn(tell)?;
        Ok(Some(siblings))
    }

    /// This decider must listen here before it takes a turn.
    pub fn own_socket(&self) -> PathBuf {
        self.socket(self.slot)
    }

    pub fn log_turn(&self) -> io::Result<LogTurn<'_>> {
        self.log.lock()?;
        let mut turn = LogTurn { lock: &self.log, follows_another: true };
        let mut last = [0; 4];
        let own = self.slot.to_le_bytes();
        turn.follows_another = self.log.read_at(&mut last, 0)? != own.len() || last != own;
        if turn.follows_another {
            self.log.write_all_at(&own, 0)?;
        }
        Ok(turn)
    }

    /// Calls `then` once the other runs have closed what this run's first `events` forbid.
    pub fn when_told(
        &self,
        events: u64,
        then: impl FnOnce(Result<(), ChannelError>) + Send + 'static,
    ) {
        if events <= self.told.load(SeqCst) {
            return then(Ok(()));
        }
        // The receiver lives as long as this does.
        let _ = self.waiters.send((events, Box::new(then)));
    }

    fn tell(&self, events: u64) -> Result<(), ChannelError> {
        if events > self.told.load(SeqCst) {
            for sibling in self.send_to_all(&ToSibling { closes_what_is_forbidden: true })? {
                sibling.set_receive_timeout(Some(CLOSE_TIMEOUT))?;
                match sibling.receive::<ToSibling>() {
                    // A gateway ends its connections when its decider has gone.
                    Ok(_) | Err(ChannelError::Closed) => {}
                    Err(error) => return Err(error),
                }
            }
            self.told.store(events, SeqCst);
        }
        Ok(())
    }

    /// A socket that takes no connection is that of a run which has ended.
    fn send_to_all(&self, message: &ToSibling) -> io::Result<Vec<Channel>> {
        let mut channels = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == "sock") && path != self.own_socket() {
                let channel = UnixStream::connect(path).ok().map(Channel::from);
                channels.extend(channel.filter(|channel| channel.send(message).is_ok()));
            }
        }
        Ok(channels)
    }

    fn socket(&self, slot: u32) -> PathBuf {
        self.folder.join(format!("{slot}.sock"))
    }
}

impl Turns for Siblings {
    fn slot(&self) -> u32 {
        self.slot
    }

    fn take(&self) -> io::Result<()> {
        self.queue.lock()?;
        let taken = self.history.try_lock().or_else(|_| {
            self.send_to_all(&ToSibling::default())?;
            self.history.lock()
        });
        self.queue.unlock().and(taken)
    }

    fn give_up(&self) -> io::Result<()> {
        self.history.unlock()
    }

    fn is_running(&self, slot: u32) -> bool {
        UnixStream::connect(self.socket(slot)).is_ok()
    }
}

impl Drop for LogTurn<'_> {
    fn drop(&mut self) {
        // It fails only for a descriptor that is not open.
        let _ = self.lock.unlock();
    }
}
