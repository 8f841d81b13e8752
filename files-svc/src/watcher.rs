//! Watches for edits made outside the view, in the folders that the kernel knows.
//!
//! It only shortens the time for which the kernel keeps old attributes. If a folder cannot be
//! watched, or events are lost, those still expire, and an open always checks the real file.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::lock;

/// The host's allowance of watches is shared with the operator's editor.
const MAX_WATCHES: usize = 8192;
/// The view's own writes raise events too, several for each file. After one batch, the next is collected for this long.
const BATCH_DELAY: Duration = Duration::from_millis(5);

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
        let inotify = inotify::init(CreateFlags::CLOEXEC)
            .inspect_err(|error| tracing::warn!(%error, "outside edits will be noticed late"));
        Self { inotify: inotify.ok(), watches: Mutex::default() }
    }

    pub fn watch(&self, node: u64, path: &Path) {
        let flags = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::DONT_FOLLOW;
        let mut watches = lock(&self.watches);
        if let Some(inotify) = &self.inotify
            && watches.node_of.len() < MAX_WATCHES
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

    /// Calls `changed` with a watched node and, if the change is to something in it, that name.
    pub fn run(&self, changed: impl Fn(u64, Option<OsString>)) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut batch = BTreeSet::new();
        loop {
            let event = match reader.next() {
                Ok(event) => event,
                Err(rustix::io::Errno::INTR) => continue,
                Err(error) => {
                    bulkhead_checkpoint::service::fail(format!("the watch for edits: {error}"))
                }
            };
            if let Some(node) = lock(&self.watches).node_of.get(&event.wd()) {
                let name = event.file_name().map(|name| OsString::from_vec(name.to_bytes().into()));
                batch.extend([(*node, name), (*node, None)]);
            }
            if reader.is_buffer_empty() {
                std::mem::take(&mut batch).into_iter().for_each(|(node, name)| changed(node, name));
                std::thread::sleep(BATCH_DELAY);
            }
        }
    }
}
