//! What was at a path at some moment, and where its content can be had now.

use std::path::PathBuf;
use std::rc::Rc;

use bulkhead_change_store::record::{Hash, Stamp};

#[derive(Debug, Clone, PartialEq)]
pub enum Node {
    Absent,
    File(File),
    Folder {
        mode: u32,
    },
    Link {
        target: PathBuf,
    },
    /// A pipe or a socket. The mode includes its type.
    Special {
        mode: u32,
    },
    /// A folder whose content is not saved, and which a rename has put at this path.
    LeftOut {
        at: PathBuf,
    },
    /// The folder that holds it cannot be searched.
    Unknown,
}

#[derive(Debug, Clone, PartialEq)]
pub struct File {
    pub mode: u32,
    /// For a copy that an undo has made, this is the stamp of the original.
    pub stamp: Stamp,
    pub content: Content,
    /// Its other hard links, where they are known.
    pub other_names: Vec<PathBuf>,
}

/// The bytes of `source`, with some ranges written over them, and cut or padded to `size`.
#[derive(Debug, Clone, PartialEq)]
pub struct Content {
    pub source: Source,
    pub size: u64,
    /// The number of the topmost layer of ranges, which `Contents` holds.
    pub(crate) layer: Option<usize>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Saved(Hash),
    /// The file that is at this path now, as long as it has this stamp.
    Live(PathBuf, Stamp),
    /// The result of a merge.
    Bytes(Rc<[u8]>),
    /// The file that had this stamp. It was not saved, and has been changed since.
    Lost(Stamp),
}

impl Node {
    pub fn file(&self) -> Option<&File> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        *self == Self::Absent
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. } | Self::LeftOut { .. })
    }

    pub fn mode(&self) -> Option<u32> {
        match self {
            Self::File(File { mode, .. }) | Self::Folder { mode } | Self::Special { mode } => {
                Some(*mode)
            }
            _ => None,
        }
    }
}

impl File {
    /// A file that no disk has held yet.
    pub fn with_bytes(mode: u32, bytes: Vec<u8>) -> Self {
        let size = bytes.len() as u64;
        let content = Content { source: Source::Bytes(bytes.into()), size, layer: None };
        Self { mode, stamp: Stamp::default(), content, other_names: Vec::new() }
    }
}

impl Content {
    pub fn is_lost(&self) -> bool {
        matches!(self.source, Source::Lost(_))
    }
}
