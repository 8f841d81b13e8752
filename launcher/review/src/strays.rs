//! Finds the repositories among packages and cargo's output that git on the host may come to take for submodules.
//!
//! The box cannot put one in an index. But it can leave one where the user's own `git add`, `commit -a` or `checkout` will.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_policy_schema::label_globs;
use bulkhead_preset::plumbing::{GitError, Repository};
use bulkhead_proto::text::bytes;
use bulkhead_substitutes::unreviewed::{is_dot_git, leads_in};

/// No folder that the preset leaves unguarded lies deeper.
const MAX_DEPTH: usize = 16;
/// A `.git` with more entries counts as changed.
const MAX_ENTRIES: usize = 100_000;
/// For a repository of which it is not known which commits are new.
const MAX_COMMITS: usize = 200;

/// Each has the patterns of some folders in which nothing is reviewed, and then those of the exceptions.
pub(crate) type Unguarded = Vec<[Vec<String>; 2]>;

/// Each path is a `.git`.
#[derive(Default)]
pub struct Strays {
    /// It has changed during this run, in which nothing in it was reviewed.
    pub changed: BTreeSet<PathBuf>,
    /// Only an earlier run can have written it with no review.
    pub earlier: BTreeSet<PathBuf>,
    pub has_timed_out: bool,
}

pub(crate) struct Search<'a> {
    pub git: &'a Path,
    /// The text of the user's own ignore file.
    pub ignored: &'a str,
    pub started: SystemTime,
    pub deadline: Instant,
    pub found: BTreeSet<PathBuf>,
    pub has_timed_out: bool,
}

impl Search<'_> {
    /// Searches the `known` repositories, and each one in `top` that has such a folder in its work tree. `committed`
    /// gives the paths in the new commits of the known ones, by git folder.
    pub fn run(
        &mut self,
        top: &Path,
        known: Vec<Repository>,
        committed: &BTreeMap<PathBuf, BTreeSet<PathBuf>>,
    ) {
        let mut tops = self.tops_in(top);
        tops.retain(|top| known.iter().all(|it| it.top != *top));
        for repository in known.into_iter().chain(tops.iter().filter_map(|it| Repository::at(it))) {
            let timeout = self.deadline.saturating_duration_since(Instant::now());
            let committed = committed.get(&repository.common);
            let searched = self.search(&Repository { timeout, ..repository }, committed);
            // Where git fails in another way, so does `git add`.
            self.has_timed_out |= matches!(searched, Err(GitError::TimedOut(_)));
            if Instant::now() > self.deadline {
                self.has_timed_out = true;
                return;
            }
        }
    }

    /// `now` are this run's folders, and `ever` those of any run.
    pub fn finish(self, now: &Unguarded, ever: &Unguarded) -> Strays {
        let (mut changed, mut earlier) = (among(&self.found, now), among(&self.found, ever));
        earlier.extend(changed.iter().cloned());
        changed.retain(|entry| self.has_changed(entry));
        Strays { earlier: &earlier - &changed, changed, has_timed_out: self.has_timed_out }
    }

    /// An outer repository's git does not list what lies in an inner one, or in a folder that it ignores.
    fn tops_in(&mut self, top: &Path) -> BTreeSet<PathBuf> {
        let mut above = BTreeSet::new();
        let mut waiting = VecDeque::from([(PathBuf::new(), 0)]);
        // Git gets the other half of the time.
        let end = Instant::now() + self.deadline.saturating_duration_since(Instant::now()) / 2;
        while let Some((folder, depth)) = waiting.pop_front() {
            if Instant::now() > end {
                self.has_timed_out = true;
                break;
            }
            let entries = (!leads_in(&bytes(&folder))).then(|| top.join(&folder).read_dir().ok());
            // One that cannot be listed may have such a folder in it.
            let Some(entries) = entries.flatten() else {
                above.extend(
                    folder.ancestors().filter(|it| !leads_in(&bytes(it))).map(|it| top.join(it)),
                );
                continue;
            };
            let folders =
                entries.flatten().filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
            let folders = folders.map(|it| folder.join(it.file_name()));
            waiting.extend(
                folders.filter(|it| depth < MAX_DEPTH && !is_dot_git(it)).map(|it| (it, depth + 1)),
            );
        }
        above
    }

    fn search(
        &mut self,
        repository: &Repository,
        committed: Option<&BTreeSet<PathBuf>>,
    ) -> Result<(), GitError> {
        let mut paths = committed.cloned().unwrap_or_default();
        let mut searched = repository.addable(self.git, self.ignored, &mut |path| {
            // A file that is staged below a repository keeps git from listing that, until `git add` drops the file.
            for path in path.ancestors().take_while(|it| leads_in(&bytes(it))) {
                paths.insert(path.into());
            }
        });
        if committed.is_none() && self.has_changed(&repository.common) {
            searched = searched.and(repository.tips(self.git).and_then(|tips| {
                repository.changes(
                    self.git,
                    [&tips, &BTreeSet::new()],
                    MAX_COMMITS,
                    &mut |_, _, path| paths.extend(leads_in(&bytes(path)).then(|| path.into())),
                )
            }));
        }
        for path in paths {
            let entry = repository.top.join(&path).join(".git");
            // Git stages a link as a link.
            let has_a_link = || path.ancestors().any(|it| repository.top.join(it).is_symlink());
            if entry.symlink_metadata().is_ok() && !has_a_link() {
                self.found.insert(entry);
            }
        }
        searched
    }

    /// Whether it, or anything in it, may have changed since the run began. No program can set the time that tells.
    fn has_changed(&self, path: &Path) -> bool {
        let is_old = |found: &Metadata| {
            // Some volumes keep only whole seconds.
            let nanos =
                if found.ctime_nsec() == 0 { 999_999_999 } else { found.ctime_nsec() as u32 };
            SystemTime::UNIX_EPOCH + Duration::new(found.ctime().max(0) as u64, nanos)
                < self.started
        };
        let mut waiting = VecDeque::from([path.to_path_buf()]);
        for _ in 0..MAX_ENTRIES {
            let Some(path) = waiting.pop_front() else { return false };
            let Some(found) = path.symlink_metadata().ok().filter(is_old) else { return true };
            if found.is_dir() {
                let entries = path.read_dir().into_iter().flatten().flatten();
                waiting.extend(
                    entries.take(MAX_ENTRIES.saturating_sub(waiting.len())).map(|it| it.path()),
                );
            }
        }
        true
    }
}

/// Those in which something can be written with no review. An exception for a part of one leaves the rest.
fn among(entries: &BTreeSet<PathBuf>, unguarded: &Unguarded) -> BTreeSet<PathBuf> {
    let mut found = BTreeSet::new();
    for patterns in unguarded.iter().filter(|_| !entries.is_empty()) {
        let [folders, exceptions] =
            patterns.each_ref().map(|it| label_globs(it).unwrap_or_default());
        found.extend(
            entries.iter().filter(|it| folders.is_match(it) && !exceptions.is_match(it)).cloned(),
        );
    }
    found
}
