//! A file that a program has just created, which it may delete or rename as if it were only writing. The contract
//! calls such a file "fresh".
//!
//! That is safe while the file holds nothing but what its creator's caller put there. An agent could
//! otherwise make an empty `.env`, wait for the operator to fill it, and rename it to read it.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use crate::callers::{Program, Thread};
use crate::lock;

/// A size and a time of last change.
type SizeAndTime = (u64, i64, i64);

pub(crate) struct NewlyCreated {
    process: u64,
    /// A shell becomes its last command, which must not inherit the files that the shell has made.
    program: Option<Program>,
    caller: Arc<str>,
    /// The state after the caller's last change, or `None` once anyone else has changed the file.
    expected: Mutex<Option<SizeAndTime>>,
}

impl NewlyCreated {
    pub fn new(creator: &Thread, metadata: &Metadata) -> Arc<Self> {
        Arc::new(Self {
            process: creator.process,
            program: creator.program(),
            caller: Arc::clone(&creator.origin.caller),
            expected: Mutex::new(Some(size_and_time(metadata))),
        })
    }

    /// Whether the thread runs the program that created the file, and nobody else has changed it.
    pub fn holds_for(&self, thread: &Thread, metadata: &Metadata) -> bool {
        self.process == thread.process
            && *lock(&self.expected) == Some(size_and_time(metadata))
            && self.program.is_some()
            && self.program == thread.program()
    }

    /// Called before a thread changes the file. If the thread has another caller, the file stops counting as new.
    pub fn claim(self: &Arc<Self>, thread: &Thread) -> Option<Arc<Self>> {
        if self.caller != thread.origin.caller {
            *lock(&self.expected) = None;
            return None;
        }
        Some(Arc::clone(self))
    }

    /// Runs `change`, after which a claimed file still counts as new.
    pub fn change<T>(claimed: Option<&Arc<Self>>, file: &File, change: impl FnOnce() -> T) -> T {
        let Some(newly_created) = claimed else { return change() };
        let now = || file.metadata().ok().as_ref().map(size_and_time);
        let mut expected = lock(&newly_created.expected);
        let untouched = expected.is_some() && *expected == now();
        let result = change();
        *expected = if untouched { now() } else { None };
        result
    }
}

fn size_and_time(metadata: &Metadata) -> SizeAndTime {
    (metadata.size(), metadata.mtime(), metadata.mtime_nsec())
}
