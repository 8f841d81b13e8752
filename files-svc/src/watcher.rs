//! Watches for edits made outside the view, in the folders that the kernel knows.
//!
//! If a folder cannot be watched, or events are lost, watchers in the box miss the edit. The kernel's old attributes
//! still expire within a second (see `view::keeping`), and an open always checks the real file.

use std::collections::HashMap;
use std::ffi::OsString;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::edits::{Edit, Edits, Place};
use crate::lock;

/// The host's allowance of watches is shared with the operator's editor.
const MAX_WATCHES: usize = 16_384;
/// Folders below these get no watch once half are taken. They would otherwise leave none for the sources.
const BULKY_FOLDERS: [&str; 4] = [".git", "node_modules", "site-packages", "target"];
/// The view's own writes raise events too, several for each file. After one batch, the next is collected for this long.
const BATCH_DELAY: Duration = Duration::from_millis(5);
/// The two events of a move are not queued at once. After this long, the file has gone to a folder that is not watched.
const MOVE_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// It is more than the kernel queues by default, and keeps a flood from putting a round off for ever.
const MAX_EVENTS_IN_A_ROUND: usize = 65_536;

pub(crate) struct Watcher {
    /// Absent when the operator has no inotify instance left.
    inotify: Option<OwnedFd>,
    watches: Mutex<Watches>,
}

#[derive(Default)]
struct Watches {
    node_of: HashMap<i32, u64>,
    watch_of: HashMap<u64, i32>,
}

impl Watcher {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .inspect_err(|error| tracing::warn!(%error, "outside edits will be noticed late, and raise no events"));
        Self { inotify: inotify.ok(), watches: Mutex::default() }
    }

    pub fn watch(&self, node: u64, path: &Path) {
        let flags = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::EXCL_UNLINK
            | WatchFlags::DONT_FOLLOW;
        let is_bulky = path.iter().any(|name| BULKY_FOLDERS.iter().any(|bulky| name == *bulky));
        let mut watches = lock(&self.watches);
        if let Some(inotify) = &self.inotify
            && watches.node_of.len() < if is_bulky { MAX_WATCHES / 2 } else { MAX_WATCHES }
            && let Ok(watch) = inotify::add_watch(inotify, path, flags)
        {
            // A folder that was renamed from outside has one watch and, for a while, two nodes.
            if let Some(earlier) = watches.node_of.insert(watch, node) {
                watches.watch_of.remove(&earlier);
            }
            watches.watch_of.insert(node, watch);
        }
    }

    pub fn unwatch(&self, node: u64) {
        let mut watches = lock(&self.watches);
        if let Some((inotify, watch)) = self.inotify.as_ref().zip(watches.watch_of.remove(&node)) {
            watches.node_of.remove(&watch);
            // The watch of a deleted folder is gone already.
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    pub fn close_after_exit(&self) {
        if let Some(inotify) = &self.inotify {
            crate::late_close::after_exit(inotify.as_fd());
        }
    }

    pub fn is_watching(&self, node: u64) -> bool {
        lock(&self.watches).watch_of.contains_key(&node)
    }

    /// Reads the events in rounds. Each begins with `begin`, and gives `changed` at least all events from before that.
    pub fn run(&self, begin: impl Fn(), changed: impl Fn(Vec<(Place, Edit)>)) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut edits = Edits::default();
        // An interruption only makes a round end early.
        let wait = |timeout| _ = poll(&mut [PollFd::new(inotify, PollFlags::IN)], timeout);
        loop {
            wait(None);
            begin();
            let mut is_half_a_move = false;
            for _ in 0..MAX_EVENTS_IN_A_ROUND {
                match reader.next() {
                    Ok(event) => {
                        is_half_a_move = event.events().contains(ReadFlags::MOVED_FROM);
                        self.note(&event, &mut edits);
                    }
                    Err(Errno::AGAIN) if std::mem::take(&mut is_half_a_move) => {
                        wait(Some(&MOVE_TIMEOUT))
                    }
                    Err(Errno::AGAIN) => break,
                    Err(Errno::INTR) => {}
                    Err(error) => {
                        bulkhead_checkpoint::service::fail(format!("the watch for edits: {error}"))
                    }
                }
            }
            changed(edits.take());
            std::thread::sleep(BATCH_DELAY);
        }
    }

    fn note(&self, event: &inotify::Event<'_>, edits: &mut Edits) {
        let mut watches = lock(&self.watches);
        let Some(&node) = watches.node_of.get(&event.wd()) else { return };
        if event.events().contains(ReadFlags::IGNORED) {
            watches.node_of.remove(&event.wd());
            if watches.watch_of.get(&node) == Some(&event.wd()) {
                watches.watch_of.remove(&node);
            }
        }
        let name = event.file_name().map(|name| OsString::from_vec(name.to_bytes().into()));
        edits.add_event((node, name.unwrap_or_default()), event.events(), event.cookie());
    }
}
