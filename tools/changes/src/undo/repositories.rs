//! Keeps git's repositories sound. Their files refer to each other, so they cannot be taken back one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_change_store::disk::{self, Found};
use bulkhead_changes::Change;
use bulkhead_changes::git::{self, GitFile, repository_of_object, repository_of_ref};

use super::plan::{Action, Plan, Planner};
use super::reverse::Obstacle;
use crate::scratch_git;

impl Planner<'_> {
    pub fn keep_git_sound(&mut self, changes: &[Change], force: bool) {
        let refs = changes.iter().filter(|it| self.git.classify(&it.path) == Some(GitFile::Ref));
        let in_use = refs.filter(|change| {
            self.plan.left_alone.contains_key(&change.path)
                || self.is_packed_since(change)
                || !force && self.is_checked_out_since(&change.path)
        });
        let in_use: BTreeSet<_> =
            in_use.filter_map(|change| self.git.folder_of(&change.path)).collect();
        for folder in in_use {
            self.plan.leave_git_folder(folder, Obstacle::GitUsedSince);
        }
        for (objects, ids) in self.needed_objects(changes) {
            if let Some(folder) = self.git.folder_of(&objects)
                && scratch_git::lacks_any(&objects, &ids)
            {
                self.plan.leave_git_folder(folder, Obstacle::ObjectsMissing);
            }
        }
        // Later commits, stashes and worktrees may need an object, and one that nothing needs does no harm.
        let is_a_needless_removal = |(path, action): (&PathBuf, &Action)| {
            let repository =
                repository_of_object(path).filter(|_| self.git.classify(path).is_some())?;
            (action.wanted.is_absent() && !self.wanted(repository).is_absent())
                .then(|| path.clone())
        };
        for path in Vec::from_iter(self.plan.actions.iter().filter_map(is_a_needless_removal)) {
            self.plan.actions.remove(&path);
        }
    }

    /// Whether the file that the run left for a ref is gone only because git has moved its value among the packed ones.
    fn is_packed_since(&self, change: &Change) -> bool {
        change.after().file().is_some()
            && self.timeline.present(&change.path).is_absent()
            && !self.plan.actions.contains_key(&change.path)
            && git::is_packed(&change.path, self.timeline)
    }

    /// Whether the plan removes a branch that someone has switched to, here or in a worktree.
    fn is_checked_out_since(&self, branch: &Path) -> bool {
        let is_removed = self.plan.actions.get(branch).is_some_and(|it| it.wanted.is_absent());
        let Some(repository) = repository_of_ref(branch).filter(|_| is_removed) else {
            return false;
        };
        let worktrees = disk::children(&repository.join("worktrees")).unwrap_or_default();
        let heads =
            worktrees.iter().map(PathBuf::as_path).chain([repository]).map(|it| it.join("HEAD"));
        let mut heads = heads.filter(|head| !self.plan.actions.contains_key(head));
        let is_on_it = |head: PathBuf| {
            let head = self.timeline.present(&head);
            // In a repository with no commit yet, `HEAD` has named a missing branch all along.
            head.file().is_some_and(|file| file.stamp.modified >= self.run.started().into())
                && git::value_of_ref(&head, self.timeline)
                    .is_some_and(|it| repository.join(it) == branch)
        };
        heads.any(is_on_it) && !git::is_packed(branch, self.timeline)
    }

    /// By each folder of objects, the ids that the restored refs and index name and that the plan does not bring back.
    /// Git prunes an object along with whatever only that one leads to, so no others need be looked for.
    fn needed_objects(&self, changes: &[Change]) -> BTreeMap<PathBuf, Vec<String>> {
        let moves = self.git.ref_moves(self.timeline, changes).into_iter();
        let mut named: Vec<_> =
            moves.filter_map(|it| Some((it.git_folder.join(it.name), it.before?))).collect();
        for (path, Action { now, wanted, .. }) in &self.plan.actions {
            if self.git.classify(path) == Some(GitFile::Index) {
                let ids = scratch_git::newly_staged(now, wanted, &self.timeline.contents);
                named.extend(ids.into_iter().map(|id| (path.clone(), id)));
            }
        }
        named.retain(|(path, id)| {
            id.bytes().all(|it| it.is_ascii_hexdigit()) && !self.plan.is_left_alone(path)
        });

        let mut needed: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (path, id) in named {
            let repository = repository_of_ref(&path).unwrap_or(&path);
            let inside_git =
                repository.ancestors().take_while(|it| self.git.folder_of(it).is_some());
            let Some(objects) =
                inside_git.map(|it| it.join("objects")).find(|it| self.wanted(it).is_folder())
            else {
                continue;
            };
            let is_restored =
                |path: &PathBuf| self.plan.actions.get(path).is_some_and(|it| it.now.is_absent());
            let loose = id.split_at_checked(2).map(|(start, rest)| objects.join(start).join(rest));
            let packs = objects.join("pack");
            if !loose.iter().chain(self.plan.below(&packs)).any(is_restored) {
                needed.entry(objects).or_default().push(id);
            }
        }
        needed
    }
}

impl Plan {
    /// Lost objects are still put back, since that takes nothing away.
    pub fn leave_git_folder(&mut self, folder: &Path, obstacle: Obstacle) {
        for path in Vec::from_iter(self.below(folder).cloned()) {
            let is_harmless = |action: &Action| {
                action.now.is_absent()
                    && (action.wanted.is_folder() || repository_of_object(&path).is_some())
            };
            if !self.actions.get(&path).is_some_and(is_harmless) {
                self.actions.remove(&path);
            }
        }
        self.left_alone.retain(|path, _| !path.starts_with(folder));
        self.leave_alone(folder, obstacle);
    }

    /// A repository that works now must not be given refs whose objects could not be restored. One that has been
    /// deleted gets all that there is.
    pub fn leave_repositories_that_lack_objects(&mut self) {
        let failed = self.left_alone.iter().filter(|(_, it)| matches!(it, Obstacle::Failed(_)));
        let repositories = failed.filter_map(|(path, _)| repository_of_object(path));
        for repository in BTreeSet::from_iter(repositories.map(PathBuf::from)) {
            if Found::at(&repository.join("HEAD")).is_ok_and(|head| head.state.stamp().is_some()) {
                self.leave_git_folder(&repository, Obstacle::ObjectsMissing);
            }
        }
    }
}
