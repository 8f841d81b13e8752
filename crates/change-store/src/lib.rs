//! Saves the earlier state of each file before it is changed, so that the change can be undone.
//!
//! Trusts its caller to make every change through a [`Recorder`]. Does not trust the files: anything may change them at
//! any moment, and no link is followed.
//!
//! The process may be killed at any moment. So content is stored before the record that names it, and a record is
//! written before its effect. A record may therefore describe a change that never happened, and readers allow for that.

pub mod disk;
mod eviction;
pub mod journal;
mod objects;
pub mod record;
mod recorder;
mod saver;
mod scope;
mod store;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;

pub use objects::{Objects, hash_of};
pub use recorder::{Actor, Edit, Recorder, Rename, StepEnd};
pub use saver::Saver;
pub use scope::{Place, Scope};
pub use store::{JOURNAL, SNAPSHOT, Store};

/// No larger text is compared or merged, so none is kept for that purpose.
pub const MAX_TEXT_BYTES: u64 = 4 << 20;

/// Why an earlier state was not saved.
#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error("an undo is using the store")]
    Busy,
    #[error("it does not fit in the store")]
    Full,
    #[error("the store cannot be written: {0}")]
    Store(#[from] io::Error),
    #[error("{} cannot be read: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
}

/// Git's test: a file is text if its start has no zero byte.
pub fn is_text(start: &[u8]) -> bool {
    memchr::memchr(0, start.get(..TEXT_SAMPLE_BYTES).unwrap_or(start)).is_none()
}

const TEXT_SAMPLE_BYTES: usize = 8000;
