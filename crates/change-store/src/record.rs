//! The records of a run's journal.
//!
//! They are stored with postcard, which writes no names. So the order of the variants and of their fields is the format,
//! and only a new last variant can be added without a new version.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_proto::text;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The SHA-256 of some content, which names it in the store.
pub type Hash = [u8; 32];

/// Names a `Change` by its offset in the journal.
pub type ChangeId = u64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// Comes before the step's first change.
    Step(Step),
    Change(Change),
    /// Part of a file as it was before a change that is made in place.
    Range {
        change: ChangeId,
        offset: u64,
        content: Hash,
    },
    /// The state that a change has left. A later one for the same change replaces it.
    Settled {
        change: ChangeId,
        after: State,
    },
    /// The change goes on, so the state that it had left no longer holds.
    Resumed {
        change: ChangeId,
        time: u64,
    },
    /// One entry of a rename. A renamed folder has one for itself, and then one for everything in it.
    Move {
        step: u32,
        time: u64,
        from: RawPath,
        to: RawPath,
        state: State,
    },
    /// The step has changed something in this folder, which is not saved.
    LeftOut {
        step: u32,
        time: u64,
        folder: RawPath,
    },
    /// An undo has made a file with the content that another had. The two stamps then mean the same.
    Restored {
        original: Stamp,
        copy: Stamp,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Counted from 1 in each run.
    pub number: u32,
    /// The `Actor::key` of whoever made its changes.
    pub key: u64,
    pub command: String,
    /// It is a burst of the edits that `command` made itself, as an agent or an interactive shell does.
    pub is_session: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub step: u32,
    /// Nanoseconds since 1970. It never goes back within a journal.
    pub time: u64,
    pub path: RawPath,
    pub before: State,
    /// Absent if it is not known beforehand. A `Settled` then gives it.
    pub after: Option<State>,
    /// The earlier content is the later one, with this change's `Range` records written over it and cut to its size.
    pub is_in_place: bool,
    /// The file's other hard links.
    pub other_names: Vec<RawPath>,
}

/// What is at a path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum State {
    Absent,
    /// `content` is absent if it was not stored.
    File {
        mode: u32,
        stamp: Stamp,
        content: Option<Hash>,
    },
    Folder {
        mode: u32,
    },
    Link {
        target: RawPath,
    },
    /// A pipe or a socket. The mode includes its type.
    Special {
        mode: u32,
    },
    /// A folder whose content is not saved, and which is moved as a whole.
    LeftOut,
}

/// Tells one version of a file from another without reading it. A rename or a change of mode keeps it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    /// Nanoseconds since 1970.
    pub modified: i128,
}

/// A path that is stored as its bytes, since it need not be UTF-8.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RawPath(pub PathBuf);

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

impl Record {
    /// The stored content that it needs.
    pub fn hashes(&self) -> impl Iterator<Item = Hash> + use<> {
        let hashes = match self {
            Self::Change(Change { before, after, .. }) => {
                [before.content(), after.as_ref().and_then(State::content)]
            }
            Self::Range { content, .. } => [Some(*content), None],
            Self::Settled { after: state, .. } | Self::Move { state, .. } => {
                [state.content(), None]
            }
            Self::Step(_) | Self::Resumed { .. } | Self::LeftOut { .. } | Self::Restored { .. } => {
                [None, None]
            }
        };
        hashes.into_iter().flatten()
    }
}

impl Change {
    /// A change whose result is not known yet.
    pub fn new(step: u32, time: u64, path: &Path, before: State) -> Self {
        let path = path.into();
        Self { step, time, path, before, after: None, is_in_place: false, other_names: Vec::new() }
    }
}

impl State {
    pub fn content(&self) -> Option<Hash> {
        if let Self::File { content, .. } = self { *content } else { None }
    }

    pub fn stamp(&self) -> Option<Stamp> {
        if let Self::File { stamp, .. } = self { Some(*stamp) } else { None }
    }

    /// Changes nothing unless it is a regular file.
    pub fn with_content(self, content: Option<Hash>) -> Self {
        match self {
            Self::File { mode, stamp, .. } => Self::File { mode, stamp, content },
            other => other,
        }
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for RawPath {
    fn from(path: &P) -> Self {
        Self(path.as_ref().into())
    }
}

impl Deref for RawPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Serialize for RawPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_os_str().as_encoded_bytes())
    }
}

impl<'de> Deserialize<'de> for RawPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(text::path(<&[u8]>::deserialize(deserializer)?).into())
    }
}
