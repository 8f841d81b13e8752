//! Decides what an undo does to each path, so that the result is a tree and any repository in it is sound.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use bulkhead_change_store::disk;
use bulkhead_changes::git::{GitFile, GitFolders, repository_of_object};
use bulkhead_changes::{Change, File, Node, Run, Source, Timeline};

use super::reverse::{Obstacle, Reverser, available};

/// For a folder that is needed, and whose removal is not being undone.
const NEW_FOLDER_MODE: u32 = 0o755;

#[derive(Default)]
pub(super) struct Plan {
    pub actions: BTreeMap<PathBuf, Action>,
    /// A git folder here stands for all that is in it.
    pub left_alone: BTreeMap<PathBuf, Obstacle>,
    /// Folders that the run made, and that stay because something in them does.
    pub kept_folders: BTreeSet<PathBuf>,
    /// For each file that gets its old path back, that path and the one that it has now.
    pub renames: Vec<(PathBuf, PathBuf)>,
}

pub(super) struct Action {
    pub now: Node,
    pub wanted: Node,
    /// The result keeps edits that someone else has made.
    pub is_merged: bool,
}

struct Planner<'a> {
    plan: Plan,
    run: &'a Run,
    timeline: &'a Timeline,
    git: GitFolders,
}

impl Plan {
    /// With `force`, each path gets its earlier state, whatever has happened to it since.
    pub fn new(changes: &[Change], run: &Run, timeline: &Timeline, force: bool) -> Self {
        let mut planner =
            Planner { plan: Self::default(), run, timeline, git: GitFolders::of(run) };
        changes.iter().for_each(|change| planner.reverse(change, force));
        let by_path: BTreeMap<&Path, &Change> = changes.iter().map(|it| (&*it.path, it)).collect();
        for change in changes {
            if let Some(old) = change.moved_from.as_deref().and_then(|old| by_path.get(old)) {
                planner.move_back(old, change);
            }
        }
        planner.keep_git_sound();
        planner.make_parents();
        planner.plan.keep_files_without_their_old_name();
        planner.keep_folders_in_use();
        planner.plan
    }

    pub fn is_left_alone(&self, path: &Path) -> bool {
        self.left_alone.contains_key(path)
            || path.ancestors().any(|it| self.left_alone.get(it) == Some(&Obstacle::GitUsedSince))
    }

    pub fn leave_alone(&mut self, path: &Path, obstacle: Obstacle) {
        self.actions.remove(path);
        self.left_alone.insert(path.into(), obstacle);
    }

    /// Otherwise such a file would be under neither name.
    pub fn keep_files_without_their_old_name(&mut self) {
        for (old, new) in self.renames.clone() {
            let is_removed = self.actions.get(&new).is_some_and(|action| action.wanted.is_absent());
            if is_removed && self.is_left_alone(&old) && !self.actions.contains_key(&old) {
                self.leave_alone(&new, Obstacle::OldNameUnavailable);
            }
        }
    }

    /// The paths of the actions in a folder, at any depth.
    pub fn below<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        let later = self.actions.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        later.map(|(path, _)| path).take_while(move |path| path.starts_with(folder))
    }
}

impl Planner<'_> {
    fn reverse(&mut self, change: &Change, force: bool) {
        let path = &change.path;
        let now = self.timeline.present(path);
        match (change.before(), change.after()) {
            (Node::LeftOut { at }, _) => return self.move_left_out_folder(at, path, now),
            (_, Node::LeftOut { .. }) => return,
            _ => {}
        }
        let (mut wanted, mut obstacle) = self.reverser(path).reverse_all(&now, &change.parts);
        if force
            && obstacle.as_ref().is_some_and(Obstacle::yields_to_force)
            && let Ok(before) = available(change.before())
        {
            wanted = before;
            obstacle = None;
        }
        // Git has merely gone on with such a file.
        if let Some(obstacle) =
            obstacle.filter(|_| self.git.classify(path) != Some(GitFile::Bookkeeping))
        {
            self.plan.left_alone.insert(path.clone(), obstacle);
        }
        let is_merged = is_merged(&wanted);
        self.want(path, Action { now, wanted, is_merged });
    }

    fn move_left_out_folder(&mut self, from: &Path, to: &Path, at_destination: Node) {
        let folder = self.timeline.present(from);
        if folder.is_folder() && at_destination.is_absent() {
            let wanted = Node::LeftOut { at: from.into() };
            self.want(to, Action { now: at_destination, wanted, is_merged: false });
            let now = Node::LeftOut { at: from.into() };
            self.want(from, Action { now, wanted: Node::Absent, is_merged: false });
            self.plan.renames.push((to.into(), from.into()));
        }
    }

    /// Has a moved file renamed back and not copied, along with any edits that it has had since.
    fn move_back(&mut self, old: &Change, new: &Change) {
        let now = self.timeline.present(&new.path);
        let Some(arrival) = new.parts.first().filter(|_| !now.is_absent() && !now.is_folder())
        else {
            return;
        };
        if new.is_renamed {
            self.plan.renames.push((old.path.clone(), new.path.clone()));
        }
        let is_edited = self.plan.left_alone.get(&new.path) == Some(&Obstacle::ChangedSince);
        if new.is_renamed && is_edited && self.timeline.present(&old.path).is_absent() {
            let reverser = self.reverser(&new.path);
            let (edited, obstacle) =
                reverser.reverse_all(&now, new.parts.get(1..).unwrap_or_default());
            if obstacle.is_none()
                && let Ok(wanted) = reverser.reverse(&edited, old.before(), &arrival.after)
            {
                self.plan.left_alone.remove(&old.path);
                self.plan.left_alone.remove(&new.path);
                self.want(&old.path, Action { now: Node::Absent, wanted, is_merged: true });
                self.want(
                    &new.path,
                    Action { now: now.clone(), wanted: Node::Absent, is_merged: false },
                );
            }
        }
        if let Node::File(moved) = now
            && let Some(Action { wanted: Node::File(wanted), .. }) =
                self.plan.actions.get_mut(&old.path)
            && self.timeline.contents.have_same_content(wanted, &moved)
        {
            *wanted = File { content: moved.content, ..wanted.clone() };
        }
    }

    /// Git's files refer to each other, so they cannot be taken back one by one.
    fn keep_git_sound(&mut self) {
        let is_a_ref = |path: &&PathBuf| self.git.classify(path) == Some(GitFile::Ref);
        let refs = self.plan.left_alone.keys().filter(is_a_ref);
        let in_use: BTreeSet<PathBuf> =
            refs.filter_map(|it| Some(self.git.folder_of(it)?.into())).collect();
        for folder in in_use {
            self.leave_git_folder(&folder);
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

    /// Lost objects are still put back, since that takes nothing away.
    fn leave_git_folder(&mut self, folder: &Path) {
        for path in Vec::from_iter(self.plan.below(folder).cloned()) {
            let restores =
                self.plan.actions.get(&path).is_some_and(|action| action.now.is_absent());
            if !restores || self.git.classify(&path) != Some(GitFile::Object) {
                self.plan.actions.remove(&path);
            }
        }
        self.plan.left_alone.retain(|path, _| !path.starts_with(folder));
        self.plan.leave_alone(folder, Obstacle::GitUsedSince);
    }

    fn make_parents(&mut self) {
        let placed = self.plan.actions.iter().filter(|(_, action)| !action.wanted.is_absent());
        for path in Vec::from_iter(placed.map(|(path, _)| path.clone())) {
            let parents = path.ancestors().skip(1).take_while(|parent| self.run.covers(parent));
            for parent in Vec::from_iter(parents).into_iter().rev() {
                let now = self.timeline.present(parent);
                match self.wanted(parent) {
                    Node::Folder { .. } => {}
                    Node::Absent if now.is_folder() => drop(self.plan.actions.remove(parent)),
                    Node::Absent => {
                        let wanted = Node::Folder { mode: NEW_FOLDER_MODE };
                        self.want(parent, Action { now, wanted, is_merged: false });
                    }
                    _ => {
                        self.plan.leave_alone(&path, Obstacle::InTheWay);
                        break;
                    }
                }
            }
        }
    }

    /// Goes from the deepest folder up, since one that stays keeps those above it.
    fn keep_folders_in_use(&mut self) {
        let is_removed = |(_, action): &(&PathBuf, &Action)| {
            matches!(action.now, Node::Folder { .. }) && !action.wanted.is_folder()
        };
        let folders = self.plan.actions.iter().rev().filter(is_removed);
        for folder in Vec::from_iter(folders.map(|(path, _)| path.clone())) {
            let children = disk::children(&folder);
            if children.is_ok_and(|all| all.iter().all(|child| self.wanted(child).is_absent())) {
                continue;
            }
            let is_a_git_folder = self.git.folder_of(&folder) == Some(&folder);
            if !self.wanted(&folder).is_absent() {
                self.plan.leave_alone(&folder, Obstacle::InTheWay);
            } else if is_a_git_folder {
                self.leave_git_folder(&folder);
            } else {
                self.plan.actions.remove(&folder);
                if self.git.classify(&folder).is_none() {
                    self.plan.kept_folders.insert(folder);
                }
            }
        }
    }

    fn want(&mut self, path: &Path, action: Action) {
        if self.timeline.contents.are_same(&action.now, &action.wanted)
            || action.now == Node::Unknown
        {
            self.plan.actions.remove(path);
        } else {
            self.plan.actions.insert(path.into(), action);
        }
    }

    /// What will be at the path, as the plan stands.
    fn wanted(&self, path: &Path) -> Node {
        let planned = self.plan.actions.get(path).map(|action| action.wanted.clone());
        planned.unwrap_or_else(|| self.timeline.present(path))
    }

    fn reverser(&self, path: &Path) -> Reverser<'_> {
        let is_git_index = self.git.classify(path) == Some(GitFile::Index);
        Reverser { contents: &self.timeline.contents, is_git_index }
    }
}

fn is_merged(node: &Node) -> bool {
    node.file().is_some_and(|file| matches!(file.content.source, Source::Bytes(_)))
}
