//! Reading a file that has many hard links. Each open is decided under every name, so opening it by each of them would
//! take time in the square of their number.
//!
//! The names are therefore leased together, and further opens use that lease while the file and its links are unchanged.
//! Only a folder that the host moves meanwhile goes unnoticed, for under a second. The caller gains nothing by that, since
//! it has just opened the same content.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_checkpoint::{LEASE_TIME, Lease};

use super::View;
use super::diverting::Located;
use crate::accesses::{self, Access};
use crate::callers::Thread;
use crate::disk::Identity;
use crate::lock;
use crate::pinned_file::Stamp;

/// With fewer names, verdicts cost about as much as the lease.
const MIN_NAMES: usize = 8;
/// At this many files, all are forgotten.
const MAX_FILES: usize = 64;

/// By file and caller.
pub(super) type ManyNames = HashMap<(Identity, Arc<str>), Arc<Names>>;

pub(super) struct Names {
    stamp: Stamp,
    since: Instant,
    paths: HashSet<PathBuf>,
    /// Absent if one of the names needs a verdict.
    lease: Option<Lease>,
}

impl View {
    /// The accesses that an open still needs under the file's names. There are none if a lease has covered it.
    pub(super) fn to_open_by_every_name(
        &self,
        thread: &Thread,
        found: &Located,
        own: Vec<Access>,
    ) -> Vec<Access> {
        let Located { path, pinned, info, substitute } = found;
        let on_every_name = |own| accesses::on_every_name(self.searcher(thread), path, *info, own);
        let stamp = Stamp::of(&pinned.metadata);
        let has_many = info.link_count >= MIN_NAMES as u64 && substitute.is_none();
        let read = match own.as_slice() {
            [read] if has_many && read.operation == Operation::ReadContent => read.clone(),
            _ => return on_every_name(own),
        };
        let caller = &thread.origin.caller;
        let diverts = self.substitutes.is_some();
        let admits = |names: &Names| {
            let admits = |lease| self.enforcer.admit_by(lease, caller, read.clone(), diverts);
            names.paths.contains(path) && names.lease.as_ref().is_some_and(admits)
        };
        let key = (info.identity, Arc::clone(caller));
        let known = lock(&self.many_names).get(&key).cloned();
        if let Some(names) = known.filter(|it| it.stamp == stamp && it.since.elapsed() < LEASE_TIME)
        {
            return if admits(&names) { Vec::new() } else { on_every_name(own) };
        }
        let since = Instant::now();
        let all = on_every_name(own);
        if all.len() < MIN_NAMES || !stamp.is_distinct() {
            return all;
        }
        let paths = all.iter().map(|access| access.path.clone()).collect();
        let lease = self.enforcer.lease_together(caller, &all, diverts);
        let names = Arc::new(Names { stamp, since, paths, lease });
        let mut files = lock(&self.many_names);
        if files.len() >= MAX_FILES {
            files.clear();
        }
        files.insert(key, Arc::clone(&names));
        drop(files);
        if admits(&names) { Vec::new() } else { all }
    }
}
