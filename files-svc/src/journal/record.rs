//! The journal's records, encoded with postcard. The journal is a file with no name that ends with
//! the run, so the encoding need not stay the same between releases.

use std::path::Path;

use bulkhead_checkpoint::service;
use serde::{Deserialize, Serialize};

use crate::disk::Identity;
use crate::lock_table::Lock;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Record<'a> {
    /// Forget every earlier record.
    Reset,
    /// The kernel's INIT request.
    InitRequest(&'a [u8]),
    /// The next entry in the list of filesystems.
    Device(u64),
    /// How many spare node ids, and how many handle numbers, have been given out.
    Counters {
        spare_ids: u64,
        last_handle: u64,
    },
    /// The kernel has looked up a new node.
    Node {
        id: u64,
        identity: Identity,
        lookups: u64,
        #[serde(borrow, with = "path_bytes")]
        path: &'a Path,
    },
    /// The number of lookups that the kernel holds of a node. At 0 the node is gone.
    Lookups {
        id: u64,
        lookups: u64,
    },
    /// A rename has given the node this path.
    Named {
        id: u64,
        #[serde(borrow, with = "path_bytes")]
        path: &'a Path,
    },
    /// The node's path was removed, or now leads to another file.
    Unnamed {
        id: u64,
    },
    LookupDenied {
        id: u64,
        denial: &'a str,
    },
    LookupPermitted {
        id: u64,
    },
    /// The node's file had other hard links when it was opened.
    HadOtherNames {
        id: u64,
    },
    /// Whether the kernel may keep the node's name for a long time.
    KeptName {
        id: u64,
        is_kept: bool,
    },
    /// The node may be some process's current folder.
    Entered {
        id: u64,
    },
    /// A rename is about to be made on disk.
    Renaming {
        #[serde(borrow, with = "path_bytes")]
        from: &'a Path,
        #[serde(borrow, with = "path_bytes")]
        to: &'a Path,
        exchange: bool,
        source: Identity,
    },
    RenameEnded,
    Opened {
        handle: u64,
        opening: Opening,
        #[serde(borrow)]
        writer: Option<&'a str>,
    },
    Closed {
        handle: u64,
    },
    /// The stored descriptor that holds a file's `fcntl` locks.
    Carrier {
        file: Identity,
        number: u64,
    },
    /// A request to take or to release a lock was granted.
    Locked {
        file: Identity,
        lock: Lock,
    },
}

/// What it takes to open a handle's file again.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Opening {
    pub node: u64,
    /// The access mode that was permitted.
    pub access: u32,
    /// The file's time of birth, which tells it from a later file with its inode number. Without it, the file is never
    /// reopened by path.
    pub birth: Option<u64>,
}

impl<'a> Record<'a> {
    /// Appends the record to `bytes`, with no allocation of its own.
    pub(super) fn encode(self, bytes: &mut Vec<u8>) {
        // Nothing in a record can fail to serialise, and a vector takes any write. If that ever
        // changed, stopping would keep half a record out of the journal.
        if let Err(error) = postcard::to_io(&self, bytes) {
            service::fail(format!("a record of the view's journal: {error}"));
        }
    }

    /// Takes one record off the front of `bytes`.
    pub(super) fn decode(bytes: &mut &'a [u8]) -> Option<Self> {
        let (record, rest) = postcard::take_from_bytes(bytes).ok()?;
        *bytes = rest;
        Some(record)
    }
}

/// Stores a path as its bytes, since serde's own form refuses a path that is not UTF-8.
mod path_bytes {
    use std::path::Path;

    use bulkhead_checkpoint::text;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(path.as_os_str().as_encoded_bytes())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<&'a Path, D::Error> {
        <&[u8]>::deserialize(deserializer).map(text::path)
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_checkpoint::text;

    use super::*;
    use crate::lock_table::{LockKind, Range};

    #[test]
    fn a_record_comes_back_whole_or_not_at_all() {
        let mut random = fastrand::Rng::with_seed(12);
        for _ in 0..200 {
            let name: Vec<u8> = (0..random.usize(..200)).map(|_| random.u8(..)).collect();
            let path = text::path(&name);
            let id = random.u64(..) >> random.u32(..64);
            let file = Identity { device: u64::MAX, inode: id, format: libc::S_IFREG };
            let kind = random.choice([LockKind::Unlock, LockKind::Shared, LockKind::Exclusive]);
            let lock =
                Lock { owner: id, handle: 1, pid: 2, range: Range::WHOLE, kind: kind.unwrap() };
            for record in [
                Record::InitRequest(&name),
                Record::Node { id, identity: file, lookups: 1, path },
                Record::Renaming { from: path, to: Path::new("/"), exchange: true, source: file },
                Record::Locked { file, lock },
            ] {
                let mut bytes = Vec::new();
                record.encode(&mut bytes);
                let mut rest = bytes.as_slice();
                assert_eq!(Record::decode(&mut rest), Some(record));
                assert!(rest.is_empty());
                assert_eq!(Record::decode(&mut &bytes[..random.usize(..bytes.len())]), None);
            }
        }
    }
}
