//! Decides what an undo does to each path, so that the result is a tree and any repository in it is sound.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use bulkhead_change_store::disk;
use bulkhead_changes::git::{GitFile, GitFolders};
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
    pub later_edits: LaterEdits,
}

/// What becomes of the edits that someone else has made since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LaterEdits {
    None,
    Merged,
    Replaced,
}

pub(super) struct Planner<'a> {
    pub plan: Plan,
    pub run: &'a Run,
    pub timeline: &'a Timeline,
    pub git: GitFolders,
}

impl Action {
    fn new(now: Node, wanted: Node) -> Self {
        Self { now, wanted, later_edits: LaterEdits::None }
    }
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
        changes.iter().for_each(|change| planner.move_left_out_folder(change));
        planner.keep_git_sound(changes, force);
        planner.make_parents();
        planner.plan.keep_files_without_their_old_name();
        planner.keep_folders_in_use();
        planner.plan
    }

    pub fn is_left_alone(&self, path: &Path) -> bool {
        self.left_alone.contains_key(path)
            || path
                .ancestors()
                .any(|it| self.left_alone.get(it).is_some_and(Obstacle::is_of_a_git_folder))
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
        if [change.before(), change.after()].iter().any(|it| matches!(it, Node::LeftOut { .. })) {
            return;
        }
        let now = self.timeline.present(path);
        let (mut wanted, mut obstacle) = self.reverser(path).reverse_all(&now, &change.parts);
        let mut later_edits =
            if is_merged(&wanted) { LaterEdits::Merged } else { LaterEdits::None };
        if force
            && obstacle.as_ref().is_some_and(Obstacle::yields_to_force)
            && let Ok(before) = available(change.before())
        {
            wanted = before;
            obstacle = None;
            later_edits = LaterEdits::Replaced;
        }
        // Git has merely gone on with such a file.
        if let Some(obstacle) =
            obstacle.filter(|_| self.git.classify(path) != Some(GitFile::Bookkeeping))
        {
            self.plan.left_alone.insert(path.clone(), obstacle);
        }
        self.want(path, Action { now, wanted, later_edits });
    }

    /// It stays if its old path has been taken, as by a new install, or if anything in it is to be changed.
    fn move_left_out_folder(&mut self, change: &Change) {
        let Node::LeftOut { at } = change.before() else { return };
        let old = &change.path;
        let is_free =
            self.timeline.present(old).is_absent() && self.plan.below(at).next().is_none();
        if is_free && self.timeline.present(at).is_folder() {
            let folder = change.before().clone();
            self.want(old, Action::new(Node::Absent, folder.clone()));
            self.want(at, Action::new(folder, Node::Absent));
            self.plan.renames.push((old.clone(), at.clone()));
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
                self.want(
                    &old.path,
                    Action { now: Node::Absent, wanted, later_edits: LaterEdits::Merged },
                );
                self.want(&new.path, Action::new(now.clone(), Node::Absent));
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
                        self.want(parent, Action::new(now, wanted));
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
            let is_emptied =
                children.is_ok_and(|all| all.iter().all(|it| self.wanted(it).is_absent()));
            if is_emptied || !self.plan.actions.contains_key(&folder) {
                continue;
            }
            // A repository goes whole or stays whole, and so does a submodule's inside it.
            let loses_its_head = self.plan.actions.contains_key(&folder.join("HEAD"));
            match self.git.folder_of(&folder) {
                _ if !self.wanted(&folder).is_absent() => {
                    self.plan.leave_alone(&folder, Obstacle::InTheWay)
                }
                Some(outermost) if outermost == folder || loses_its_head => {
                    self.plan.leave_git_folder(outermost, Obstacle::GitUsedSince)
                }
                Some(_) => drop(self.plan.actions.remove(&folder)),
                None => {
                    self.plan.actions.remove(&folder);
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
    pub fn wanted(&self, path: &Path) -> Node {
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
