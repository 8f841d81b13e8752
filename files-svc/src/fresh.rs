//! A file that a program has just created, which it may delete or rename as if it were only writing.
//!
//! That is safe while the file holds nothing but what its creator's caller put there. An agent could
//! otherwise make an empty `.env`, wait for the operator to fill it, and rename it to read it.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use crate::callers::{Program, Thread};
use crate::lock;

/// A size and a time of last change.
type Content = (u64, i64, i64);

pub(crate) struct Fresh {
    process: u64,
    /// A shell becomes its last command, which must not inherit the files that the shell has made.
    program: Option<Program>,
    caller: Arc<str>,
    /// As the caller's last change left it. `None` once anyone else has changed it.
    content: Mutex<Option<Content>>,
}

impl Fresh {
    pub fn new(creator: &Thread, metadata: &Metadata) -> Arc<Self> {
        let (process, caller) = (creator.process, Arc::clone(&creator.origin.caller));
        Arc::new(Self {
            process,
            program: creator.program(),
            caller,
            content: Mutex::new(Some(content(metadata))),
        })
    }

    pub fn holds_for(&self, thread: &Thread, metadata: &Metadata) -> bool {
        self.process == thread.process
            && *lock(&self.content) == Some(content(metadata))
            && self.program.is_some()
            && self.program == thread.program()
    }

    /// For a thread that is about to change the file. Another caller ends its freshness.
    pub fn claim(self: &Arc<Self>, thread: &Thread) -> Option<Arc<Self>> {
        if self.caller != thread.origin.caller {
            *lock(&self.content) = None;
            return None;
        }
        Some(Arc::clone(self))
    }

    /// Makes a change that does not end a claimed file's freshness.
    pub fn change<T>(claimed: Option<&Arc<Self>>, file: &File, change: impl FnOnce() -> T) -> T {
        let Some(fresh) = claimed else { return change() };
        let now = || file.metadata().ok().as_ref().map(content);
        let mut expected = lock(&fresh.content);
        let untouched = expected.is_some() && *expected == now();
        let result = change();
        *expected = untouched.then(now).flatten();
        result
    }
}

fn content(metadata: &Metadata) -> Content {
    (metadata.size(), metadata.mtime(), metadata.mtime_nsec())
}
