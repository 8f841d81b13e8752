//! Finds the repositories among packages and cargo's output that git on the host may come to take for submodules.
//!
//! The box cannot put one in an index. But it can leave one where the user's own `git add`, `commit -a` or `checkout` will.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_preset::plumbing::Repository;
use bulkhead_proto::text::bytes;
use bulkhead_substitutes::unreviewed::leads_in;

/// The end of a run waits no longer for git to list the work tree.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The `.git` of each such repository.
#[derive(Default)]
pub(crate) struct Strays(pub BTreeSet<PathBuf>);

impl Strays {
    /// Takes a path that git has in its index or in a commit, or would add.
    pub fn note(&mut self, repository: &Repository, path: &Path) {
        if leads_in(&bytes(path)) {
            let folder = repository.top.join(path);
            let entry = folder.join(".git");
            // Git stages a link as a link.
            self.0.extend(
                (!folder.is_symlink() && entry.symlink_metadata().is_ok()).then_some(entry),
            );
        }
    }

    pub fn search_work_tree(&mut self, git: &Path, repository: &Repository) {
        let repository = Repository { timeout: TIMEOUT, ..repository.clone() };
        // Where this fails, so does `git add`.
        let _ = repository.addable(git, &mut |path| self.note(&repository, path));
    }
}
