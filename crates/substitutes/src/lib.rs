//! Keeps the files that a box sees in place of the host's: masked copies, and its own versions that await review.
//!
//! The box never gets a descriptor of a host's file that a `@mask` rule covers, nor a writable one of a file that a
//! `@review` rule covers. It works on the substitute, and a change reaches the host only as a [`Proposal`]: a copy in
//! memory, so that what is written is what was checked or shown.
//!
//! The files checkpoint and the operator's commands share the store, under its lock. Neither trusts a substitute's content
//! or the host's files, and no link is followed.

pub mod git_index;
mod proposal;
mod store;
pub mod unreviewed;
mod version;

use bulkhead_change_store::record::{Hash, RawPath, State};
use serde::{Deserialize, Serialize};

pub use proposal::{Obstacle, Proposal};
pub use store::{Lock, Store};
pub use version::{MAX_BYTES, Saving, Version};

/// What the box has at one path. It is stored as a journal's records are, so the order of the fields is the format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Substitute {
    pub path: RawPath,
    /// What the host had there when the two were last in step, with the hash of a file's content.
    pub base: State,
    pub origin: Origin,
    /// A box made the path, and nobody else has changed it.
    pub is_own: bool,
    /// The box sees nothing at the path.
    pub is_deleted: bool,
    /// The box has made a change that the host lacks.
    pub is_pending: bool,
    pub has_masked_text: bool,
    /// Why a change needs review, as the agent was told. Without this, it goes to the host when the file is closed.
    pub reason: Option<String>,
    pub author: Author,
}

/// What the box was shown of the host's file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// All of it.
    Whole,
    Masked,
    /// Git's version, which had this hash, since the host's has other content.
    Committed(Hash),
}

/// Who made the last change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Author {
    pub run: String,
    pub caller: String,
    /// The `Actor::key` of its step.
    pub step: u64,
    pub command: String,
    pub is_session: bool,
    pub is_git: bool,
}

impl Substitute {
    pub fn new(path: &std::path::Path, base: State, origin: Origin) -> Self {
        Self {
            path: path.into(),
            is_own: base == State::Absent,
            base,
            origin,
            is_deleted: false,
            is_pending: false,
            has_masked_text: origin == Origin::Masked,
            reason: None,
            author: Author::default(),
        }
    }

    /// Whether the box has removed a folder, which stays on the host because a deletion in it is held.
    pub fn is_a_deleted_folder(&self) -> bool {
        self.is_deleted && matches!(self.base, State::Folder { .. })
    }
}
