//! What the kernel has been told to keep of each node for a long time. `view::keeping` says when and why.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::{Node, Nodes};
use crate::journal::Record;
use crate::pinned_file::Stamp;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum KeptName {
    /// The kernel looks the name up again after the short time.
    #[default]
    No,
    /// Every caller may look the file up, for as long as this term of the decider lasts.
    InTerm(u64),
    /// The kernel may still have the name, but the term has ended or the path has changed.
    Undecided,
}

/// Attributes that the kernel may still have.
#[derive(Clone, Copy)]
pub(crate) struct KeptAttributes {
    pub stamp: Stamp,
    pub since: Instant,
}

impl Node {
    /// From now on, the name alone does not show that its lookup is permitted.
    pub fn end_term(&mut self) {
        if self.kept_name != KeptName::No {
            self.kept_name = KeptName::Undecided;
        }
    }

    pub fn is_kept(&self) -> bool {
        self.kept_name != KeptName::No || self.kept_attributes.is_some()
    }
}

impl Nodes {
    /// With no term, the reply that follows gives the name the short time.
    pub fn keep_name(&mut self, id: u64, term: Option<u64>) {
        let Some(node) = self.by_id.get_mut(&id) else { return };
        let is_kept = term.is_some();
        if is_kept != (node.kept_name != KeptName::No) {
            self.journal.note(Record::KeptName { id, is_kept });
        }
        node.kept_name = term.map_or(KeptName::No, KeptName::InTerm);
        if let Some(term) = term
            && !self.terms.contains(&term)
        {
            self.terms.push(term);
        }
    }

    /// The terms in which names have been kept, and which are not known to have ended.
    pub fn terms(&self) -> Vec<u64> {
        self.terms.clone()
    }

    /// Returns the nodes whose names were kept in the term.
    pub fn end_term(&mut self, term: u64) -> Vec<u64> {
        self.terms.retain(|known| *known != term);
        let mut ended = Vec::new();
        for (id, node) in &mut self.by_id {
            if node.kept_name == KeptName::InTerm(term) {
                node.end_term();
                ended.push(*id);
            }
        }
        ended
    }

    pub fn note_entered(&mut self, id: u64) {
        if self.by_id.contains_key(&id) && self.entered.insert(id) {
            self.journal.note(Record::Entered { id });
            self.try_to_save();
        }
    }

    /// The folders that may be some process's current one.
    pub fn entered(&self) -> &HashSet<u64> {
        &self.entered
    }

    /// The kept files that lie directly in a folder, with their paths.
    pub fn kept_in(&self, folder: &Path) -> Vec<(u64, Arc<Path>)> {
        let inside = folder.join("").into_os_string();
        let mut kept = Vec::new();
        let mut start = Some(inside.clone());
        while let Some(from) = start.take() {
            let after = (Bound::Included(&*from), Bound::Unbounded);
            for (key, id) in self.by_path.range::<OsStr, _>(after) {
                let path = key.0.as_os_str().as_bytes();
                let Some(rest) = path.strip_prefix(inside.as_bytes()) else { break };
                if let Some(slash) = rest.iter().position(|byte| *byte == b'/') {
                    // The byte after '/' is '0', so this comes next after all that is in the subfolder.
                    let mut next = OsString::from(&inside);
                    next.extend([OsStr::from_bytes(rest.split_at(slash).0), "0".as_ref()]);
                    start = Some(next);
                    break;
                }
                if self.by_id.get(id).is_some_and(|node| node.is_kept()) {
                    kept.push((*id, Arc::clone(&key.0)));
                }
            }
        }
        kept
    }
}
