//! Carries out a plan, and records each step as a box's changes are recorded.
//!
//! Every new file is first made under a temporary name. So nothing is removed until all that replaces it exists, and
//! each file changes in one step. No link is followed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bulkhead_change_store::disk::{self, Found};
use bulkhead_change_store::record::{Stamp, State};
use bulkhead_change_store::{Actor, Edit, Place, Recorder, Rename, SaveError};
use bulkhead_changes::{File, Node, Run, Source, Timeline};
use rustix::fs::{AtFlags, Mode, OFlags};

use super::plan::{Action, Plan};
use super::reverse::Obstacle;

const OWNERS_RIGHTS: u32 = 0o700;
/// A setuid program would lend the operator's rights to content that may be an agent's.
const FILE_MODE_BITS: u32 = 0o1777;

pub(super) struct Editor {
    recorder: Recorder,
    actor: Actor,
    /// The start of each temporary name.
    prefix: String,
    /// By the path that it is meant for, each file that has a temporary name.
    staged: BTreeMap<PathBuf, Staged>,
    /// The paths whose files have been moved to a temporary name.
    vacated: BTreeSet<PathBuf>,
}

struct Staged {
    at: PathBuf,
    moved_from: Option<PathBuf>,
}

impl Editor {
    /// An undo may take the store beyond its size. The next box that saves anything then makes room.
    pub fn new(run: &Run) -> Self {
        Self {
            recorder: Recorder::new(run.store(), run.record.name.clone(), None, run.scope()),
            actor: Actor { command: run.record.command.as_str().into(), ..Actor::default() },
            prefix: format!(".bulkhead-undo-{}-", run.short_id()),
            staged: BTreeMap::new(),
            vacated: BTreeSet::new(),
        }
    }

    /// Gives the owner all rights in these folders and those above them, and returns whether that changed any. The
    /// changes are this undo's own, so its plan takes them back.
    pub fn open_folders<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> bool {
        let folders: BTreeSet<&Path> = paths.flat_map(Path::ancestors).collect();
        let mut has_opened = false;
        for folder in folders {
            if self.recorder.scope().place(folder, true) == Place::Saved
                && let Ok(Found { state: State::Folder { mode }, .. }) = Found::at(folder)
                && mode & OWNERS_RIGHTS != OWNERS_RIGHTS
            {
                has_opened |= self.set_mode(folder, mode | OWNERS_RIGHTS, true).is_ok();
            }
        }
        has_opened
    }

    /// An action that fails is moved to the plan's `left_alone`, and the others go on.
    pub fn apply(&mut self, plan: &mut Plan, timeline: &Timeline) -> io::Result<()> {
        // Files are made in the order of their old times, so that a build still sees what is newer than what.
        let mut files =
            paths(plan, |_, action| !action.wanted.is_absent() && !action.wanted.is_folder());
        files.sort_by_key(|path| {
            plan.actions.get(path).and_then(|it| Some(it.wanted.file()?.stamp.modified))
        });
        let (in_place, files): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|path| self.is_in_place(plan, path));
        // A file that is edited where it is cannot be moved too, and none can be moved twice.
        let mut sources = BTreeSet::from_iter(in_place.iter().cloned());
        let (moved, copied): (Vec<_>, Vec<_>) = files
            .iter()
            .cloned()
            .partition(|path| movable_source(plan, path).is_some_and(|it| sources.insert(it)));
        self.each(plan, &copied, |this, plan, path| this.stage_copy(plan, path, timeline));
        self.each(plan, &moved, |this, plan, path| this.stage_by_moving(plan, path, timeline));
        plan.keep_files_without_their_old_name();
        plan.leave_repositories_that_lack_objects();

        let removed = paths(plan, |path, Action { now, wanted, .. }| {
            let is_a_file = !now.is_absent() && !now.is_folder() && !self.vacated.contains(path);
            is_a_file && (wanted.is_absent() || wanted.is_folder())
        });
        self.each(plan, &removed, |this, plan, path| this.remove(plan, path, timeline));
        self.change_folders(plan, timeline);
        self.each(plan, &files, |this, plan, path| this.place(plan, path, timeline));
        self.each(plan, &[in_place, moved].concat(), |this, plan, path| {
            this.edit_in_place(plan, path, timeline)
        });
        self.clear_staged(plan);
        self.link_again(plan, timeline);

        let mut folders = paths(plan, |_, action| matches!(action.wanted, Node::Folder { .. }));
        folders.reverse();
        self.each(plan, &folders, |this, plan, path| {
            this.set_mode(path, action(plan, path)?.wanted.mode().unwrap_or(OWNERS_RIGHTS), true)
        });
        self.recorder.finish()
    }

    /// Folders are removed before others are made, since two names may be one on a volume that ignores case. One that
    /// still holds a left-out folder is removed once that has been moved.
    fn change_folders(&mut self, plan: &mut Plan, timeline: &Timeline) {
        let mut removed =
            paths(plan, |_, it| matches!(it.now, Node::Folder { .. }) && !it.wanted.is_folder());
        removed.reverse();
        removed.retain(|path| self.remove(plan, path, timeline).is_err());
        let made =
            paths(plan, |_, it| matches!(it.wanted, Node::Folder { .. }) && !it.now.is_folder());
        self.each(plan, &made, |this, _, path| {
            let make =
                || in_parent(path, |folder, name| rustix::fs::mkdirat(folder, name, Mode::RWXU));
            recorded(this.recorder.create(&this.actor, path, true, make))
        });
        let left_out = paths(plan, |_, action| matches!(action.wanted, Node::LeftOut { .. }));
        self.each(plan, &left_out, |this, plan, path| match &action(plan, path)?.wanted {
            Node::LeftOut { at } => this.rename(at, path, false),
            _ => Ok(()),
        });
        self.each(plan, &removed, |this, plan, path| this.remove(plan, path, timeline));
    }

    fn each(
        &mut self,
        plan: &mut Plan,
        paths: &[PathBuf],
        work: impl Fn(&mut Self, &Plan, &Path) -> io::Result<()>,
    ) {
        for path in paths {
            if plan.actions.contains_key(path)
                && let Err(error) = work(self, plan, path)
            {
                plan.leave_alone(path, Obstacle::Failed(error.to_string()));
            }
        }
    }

    /// A large file is not copied for a small change. A root has no folder in which to put a temporary name.
    fn is_in_place(&self, plan: &Plan, path: &Path) -> bool {
        let Some(wanted) = plan.actions.get(path).and_then(|action| action.wanted.file()) else {
            return false;
        };
        let is_its_own_source =
            matches!(&wanted.content.source, Source::Live(source, _) if source == path);
        let is_a_root =
            path.parent().is_none_or(|it| self.recorder.scope().place(it, true) == Place::Outside);
        is_a_root || is_its_own_source && Found::at(path).is_ok_and(|found| found.link_count == 1)
    }

    fn stage_copy(&mut self, plan: &Plan, path: &Path, timeline: &Timeline) -> io::Result<()> {
        let at = self.temporary_name(plan, path, timeline);
        self.staged.insert(path.into(), Staged { at: at.clone(), moved_from: None });
        let wanted = &action(plan, path)?.wanted;
        let make = || match wanted {
            Node::File(file) => {
                let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let open =
                    |folder, name: &OsStr| rustix::fs::openat(folder, name, flags, Mode::RUSR);
                let mut new = fs::File::from(in_parent(&at, open)?);
                timeline.contents.write(&file.content, &mut new)?;
                new.set_permissions(PermissionsExt::from_mode(file.mode & FILE_MODE_BITS))
            }
            Node::Link { target } => {
                in_parent(&at, |folder, name| rustix::fs::symlinkat(target, folder, name))
            }
            other => make_special(&at, other.mode().unwrap_or_default()),
        };
        recorded(self.recorder.create(&self.actor, &at, false, make))?;
        wanted.file().map_or(Ok(()), |file| self.note_restored(file, &at))
    }

    fn stage_by_moving(&mut self, plan: &Plan, path: &Path, timeline: &Timeline) -> io::Result<()> {
        let source = action(plan, path)?.wanted.file().map(|file| &file.content.source);
        let Some(Source::Live(source, _)) = source else { return Ok(()) };
        check_unchanged(plan, source, timeline)?;
        let at = self.temporary_name(plan, path, timeline);
        self.rename(source, &at, false)?;
        self.vacated.insert(source.clone());
        self.staged.insert(path.into(), Staged { at, moved_from: Some(source.clone()) });
        Ok(())
    }

    fn place(&mut self, plan: &Plan, path: &Path, timeline: &Timeline) -> io::Result<()> {
        let now = &action(plan, path)?.now;
        let has_target = !now.is_absent() && !now.is_folder() && !self.vacated.contains(path);
        if has_target {
            check_unchanged(plan, path, timeline)?;
        }
        let staged = self.staged.get(path).ok_or(io::ErrorKind::NotFound)?;
        self.rename(&staged.at, path, has_target)?;
        self.staged.remove(path);
        Ok(())
    }

    /// Removes the copies that could not be put in place, and puts each moved file back where it was.
    fn clear_staged(&mut self, plan: &mut Plan) {
        for Staged { at, moved_from } in std::mem::take(&mut self.staged).into_values() {
            let Some(source) = moved_from else {
                // It may never have been made.
                let _ = self.unlink(&at, false);
                continue;
            };
            let obstacle = match self.rename(&at, &source, false) {
                Ok(()) => Obstacle::OldNameUnavailable,
                Err(error) => Obstacle::Failed(format!("it is now {}: {error}", at.display())),
            };
            plan.leave_alone(&source, obstacle);
        }
    }

    /// For a file that stays at its path, or has just been moved there.
    fn edit_in_place(&mut self, plan: &Plan, path: &Path, timeline: &Timeline) -> io::Result<()> {
        let is_a_root = || io::Error::other("it is a root, which cannot be replaced");
        let wanted = action(plan, path)?.wanted.file().ok_or_else(is_a_root)?;
        let came_from = match &wanted.content.source {
            Source::Live(source, _) if self.vacated.contains(source) => source,
            _ => check_unchanged(plan, path, timeline).map(|()| path)?,
        };
        let now = action(plan, came_from)?.now.file().ok_or_else(is_a_root)?;
        if now.content == wanted.content && now.mode == wanted.mode {
            return Ok(());
        }
        let inode = Found::at(path)?.identity.1;
        let mut file = disk::open_file_for(path, inode, OFlags::RDWR)?;
        let pinned = file.try_clone()?;
        let edit = |edit, effect: &mut dyn FnMut() -> io::Result<()>| {
            let names = || vec![path.into()];
            recorded(self.recorder.edit(
                &self.actor,
                (pinned.as_fd(), Some(path)),
                names,
                edit,
                effect,
            ))
        };
        let content = &wanted.content;
        if content.source != now.content.source {
            edit(Edit::Whole, &mut || {
                file.set_len(0).and_then(|()| timeline.contents.write(content, &mut file))
            })?;
        } else if *content != now.content {
            edit(Edit::Resize(content.size), &mut || file.set_len(content.size))?;
            timeline.contents.for_each_range(content, |offset, range| {
                edit(Edit::Write { offset, length: range.len() as u64 }, &mut || {
                    file.write_all_at(range, offset)
                })
            })?;
        }
        let mode = PermissionsExt::from_mode(wanted.mode & FILE_MODE_BITS);
        edit(Edit::Attributes, &mut || file.set_permissions(fs::Permissions::clone(&mode)))?;
        self.note_restored(wanted, path)
    }

    /// Makes the restored names of one file hard links again, as far as they still have the same content.
    fn link_again(&mut self, plan: &Plan, timeline: &Timeline) {
        let mut first_names = HashMap::new();
        for (path, action) in &plan.actions {
            let Some(wanted) = action.wanted.file().filter(|file| file.stamp != Stamp::default())
            else {
                continue;
            };
            let is_untouched = |name: &&PathBuf| {
                !plan.actions.contains_key(*name)
                    && self.recorder.scope().place(name, false) == Place::Saved
            };
            let first = *first_names.entry(wanted.stamp).or_insert(path);
            let mut others = wanted.other_names.iter().filter(is_untouched).chain([first]);
            let is_equal = |other: &&PathBuf| {
                *other != path
                    && timeline.contents.are_same(&timeline.present(other), &timeline.present(path))
            };
            if let Some(other) = others.find(is_equal) {
                // If this fails, the name has the right content in a file of its own.
                let _ = self.link(other, path);
            }
        }
    }

    fn link(&self, existing: &Path, path: &Path) -> io::Result<()> {
        if Found::at(existing)?.identity == Found::at(path)?.identity {
            return Ok(());
        }
        let at = path.with_file_name(format!("{}link", self.prefix));
        let (from_folder, from) = disk::parent(existing)?;
        let link = || {
            in_parent(&at, |folder, to| {
                rustix::fs::linkat(from_folder, from, folder, to, AtFlags::empty())
            })
        };
        recorded(self.recorder.create(&self.actor, &at, false, link))?;
        self.rename(&at, path, true).or_else(|_| self.unlink(&at, false))
    }

    fn remove(&self, plan: &Plan, path: &Path, timeline: &Timeline) -> io::Result<()> {
        check_unchanged(plan, path, timeline)?;
        self.unlink(path, action(plan, path)?.now.is_folder())
    }

    fn unlink(&self, path: &Path, is_folder: bool) -> io::Result<()> {
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let unlink = || in_parent(path, |folder, name| rustix::fs::unlinkat(folder, name, flags));
        recorded(self.recorder.remove(&self.actor, path, is_folder, Vec::new, unlink))
    }

    /// Unless `has_target`, nothing may be at `to`.
    fn rename(&self, from: &Path, to: &Path, has_target: bool) -> io::Result<()> {
        if !has_target && Found::at(to)?.state != State::Absent {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let (from_folder, from_name) = disk::parent(from)?;
        let rename = || {
            in_parent(to, |folder, name| rustix::fs::renameat(from_folder, from_name, folder, name))
        };
        recorded(self.recorder.rename(
            &self.actor,
            Rename { from, to, has_target, is_exchange: false },
            rename,
        ))
    }

    fn set_mode(&self, path: &Path, mode: u32, is_folder: bool) -> io::Result<()> {
        recorded(
            self.recorder.set_mode(&self.actor, path, is_folder, || disk::set_mode(path, mode)),
        )
    }

    fn note_restored(&self, wanted: &File, path: &Path) -> io::Result<()> {
        match Found::at(path)?.state.stamp().filter(|_| wanted.stamp != Stamp::default()) {
            Some(copy) => self.recorder.restored(wanted.stamp, copy).map_err(io::Error::other),
            None => Ok(()),
        }
    }

    /// A name in the nearest folder that is there now and stays.
    fn temporary_name(&self, plan: &Plan, path: &Path, timeline: &Timeline) -> PathBuf {
        let stays = |folder: &&Path| {
            timeline.present(folder).is_folder()
                && plan.actions.get(*folder).is_none_or(|action| action.wanted.is_folder())
        };
        let folder = path.ancestors().skip(1).find(stays).unwrap_or(path);
        folder.join(format!("{}{}", self.prefix, self.staged.len()))
    }
}

fn paths(plan: &Plan, is_wanted: impl Fn(&Path, &Action) -> bool) -> Vec<PathBuf> {
    plan.actions
        .iter()
        .filter(|(path, action)| is_wanted(path, action))
        .map(|(path, _)| path.clone())
        .collect()
}

fn action<'a>(plan: &'a Plan, path: &Path) -> io::Result<&'a Action> {
    plan.actions.get(path).ok_or_else(|| io::Error::other("the file that it was moved to stays"))
}

/// Another path that gives up its file, from which this one's content can be had. Editing a file that has further names
/// would change those too.
fn movable_source(plan: &Plan, path: &Path) -> Option<PathBuf> {
    let wanted = plan.actions.get(path)?.wanted.file()?;
    let Source::Live(source, _) = &wanted.content.source else { return None };
    let now = plan.actions.get(source)?.now.file()?;
    let needs_no_edit = now.content == wanted.content && now.mode == wanted.mode;
    let is_usable = needs_no_edit || Found::at(source).ok()?.link_count == 1;
    (is_usable && source != path).then(|| source.clone())
}

/// A running box, or anyone else, may have changed the path since the plan was made.
fn check_unchanged(plan: &Plan, path: &Path, timeline: &Timeline) -> io::Result<()> {
    if timeline.present(path) == action(plan, path)?.now {
        Ok(())
    } else {
        Err(io::Error::other("it was changed while this command ran"))
    }
}

fn in_parent<T>(
    path: &Path,
    call: impl FnOnce(OwnedFd, &OsStr) -> rustix::io::Result<T>,
) -> io::Result<T> {
    let (folder, name) = disk::parent(path)?;
    Ok(call(folder, name)?)
}

fn recorded(outcome: Result<io::Result<()>, SaveError>) -> io::Result<()> {
    outcome.map_err(|error| io::Error::other(format!("it cannot be saved first, since {error}")))?
}

#[cfg(target_os = "linux")]
fn make_special(path: &Path, mode: u32) -> io::Result<()> {
    use rustix::fs::FileType;
    let kind = FileType::from_raw_mode(mode);
    if !matches!(kind, FileType::Fifo | FileType::Socket) {
        return Err(io::Error::other("it was a device"));
    }
    in_parent(path, |folder, name| rustix::fs::mknodat(folder, name, kind, Mode::RUSR, 0))?;
    disk::set_mode(path, mode & FILE_MODE_BITS)
}

#[cfg(not(target_os = "linux"))]
fn make_special(_: &Path, _: u32) -> io::Result<()> {
    Err(io::Error::other("it was a pipe or a socket"))
}
