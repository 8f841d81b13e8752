//! Proves that one commit descends from another.
//!
//! A commit is known here only by the hash of its content. So it does not matter who has supplied it: a forged commit,
//! a graft or a replace ref has another id, and proves nothing.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, Read};

use gix_hash::ObjectId;
use gix_object::{CommitRefIter, Kind};

pub const MAX_COMMIT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Graph {
    parents: HashMap<ObjectId, Vec<ObjectId>>,
}

impl Graph {
    /// Returns the commit's id.
    pub fn add(&mut self, content: &[u8], hash: gix_hash::Kind) -> Option<ObjectId> {
        let id = gix_object::compute_hash(hash, Kind::Commit, content).ok()?;
        self.parents.insert(id, CommitRefIter::from_bytes(content, hash).parent_ids().collect());
        Some(id)
    }

    /// Adds the commits in the output of `git cat-file --batch`.
    pub fn add_batch(&mut self, mut batch: impl BufRead, hash: gix_hash::Kind) -> io::Result<()> {
        let mut head = String::new();
        while batch.read_line(&mut head)? > 0 {
            let size = head.trim_end().rsplit(' ').next().and_then(|size| size.parse().ok());
            let size: usize =
                size.filter(|it| *it <= MAX_COMMIT_BYTES).ok_or(io::ErrorKind::InvalidData)?;
            let mut content = Vec::new();
            // A line break follows it.
            batch.by_ref().take(size as u64 + 1).read_to_end(&mut content)?;
            content.truncate(size);
            self.add(&content, hash);
            head.clear();
        }
        Ok(())
    }

    /// Succeeds if `old` is `new` or an ancestor of it. Otherwise it returns the ancestors whose parents are unknown.
    pub fn prove(&self, old: ObjectId, new: ObjectId) -> Result<(), Vec<ObjectId>> {
        let mut seen = HashSet::from([new]);
        let mut waiting = vec![new];
        let mut unknown = Vec::new();
        while let Some(id) = waiting.pop() {
            if id == old {
                return Ok(());
            }
            match self.parents.get(&id) {
                Some(parents) => waiting.extend(parents.iter().filter(|it| seen.insert(**it))),
                None => unknown.push(id),
            }
        }
        Err(unknown)
    }
}
