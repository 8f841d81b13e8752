//! Records changes to the content and the attributes of regular files.
//!
//! All that one step does to a file in a row is one change. Its earlier state is saved once. The state that it leaves
//! is noted whenever the file is closed or rests, since an undo must tell the step's work from anyone's later edits.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{Outcome, Recording};
use crate::disk::{self, Found, Identity};
use crate::record::{Change, ChangeId, Hash, Record, Stamp, State};
use crate::saver::unreadable;
use crate::{MAX_TEXT_BYTES, SaveError, TEXT_SAMPLE_BYTES, is_text};

/// Up to these sizes, a file is saved whole before a write into it and before an append. It can then be merged, and
/// be had again whatever happens to it later. Of a larger one only the overwritten blocks are saved.
const MAX_WHOLE_FOR_A_WRITE: u64 = 1 << 20;
const MAX_WHOLE_FOR_AN_APPEND: u64 = 128 << 10;
/// Two commands may write one file in turn for hours. After this many whole saves, it is saved as a large file is.
const MAX_WHOLE_SAVES: u32 = 16;
const BLOCK_BYTES: u64 = 4096;
const MAX_BLOCKS_IN_A_RANGE: u64 = 256;
/// A file that a step writes again and again has its content kept only up to this much, and then at the run's end.
const MAX_KEPT_FOR_ONE_CHANGE: u64 = 8 << 20;
/// Git's index is merged too, though it is not text.
const MAX_INDEX_BYTES: u64 = 64 << 20;
const INDEX_SIGNATURE: &[u8] = b"DIRC";
/// Beyond this many files, those at rest are forgotten. Their next edit then begins a new change.
const MAX_FILES: usize = 100_000;

/// What an effect does to a regular file.
#[derive(Debug, Clone, Copy)]
pub enum Edit {
    /// It changes only the mode or the times.
    Attributes,
    /// It adds bytes at the end.
    Append,
    Write {
        offset: u64,
        length: u64,
    },
    Resize(u64),
    /// It may change any byte.
    Whole,
}

#[derive(Default)]
pub(super) struct EditedFiles {
    files: HashMap<Identity, EditedFile>,
    /// The files whose `progress` is `Editing` or `Resting`.
    unsettled: HashSet<Identity>,
    /// How often each file has been saved whole for a small edit.
    whole_saves: HashMap<Identity, u32>,
}

struct EditedFile {
    step: u32,
    /// One change for each of its names. It is empty once those changes are over.
    changes: Vec<ChangeId>,
    path: PathBuf,
    /// The state after the step's last edit. Any other state is someone else's work.
    left: State,
    earlier: Earlier,
    progress: Progress,
    kept_bytes: u64,
}

/// How the content from before the step is saved.
enum Earlier {
    /// It is saved whole, or there was none. So nothing that the step has put there since needs saving.
    Whole,
    /// It has this size, and of it these blocks are saved. The others are still in the file.
    InPlace { size: u64, blocks: BTreeSet<u64> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// The journal does not have the state that the change has left.
    Editing,
    /// The journal has that state without its content, since more edits are likely.
    Resting,
    /// The same, because copying the content is put off until the run ends.
    Deferred,
    Settled,
}

impl Edit {
    /// The bytes that it may overwrite or cut off, in a file of this size.
    fn range(self, size: u64) -> Range<u64> {
        let (start, end) = match self {
            Self::Attributes | Self::Append => (size, size),
            Self::Write { offset, length } => (offset, offset.saturating_add(length)),
            Self::Resize(new_size) => (new_size, size),
            Self::Whole => (0, size),
        };
        start.min(size)..end.min(size)
    }

    fn replaces_most_of(self, size: u64) -> bool {
        let range = self.range(size);
        range.end - range.start > size / 2
    }

    fn is_small_enough_to_copy(self, size: u64) -> bool {
        match self {
            Self::Attributes => false,
            _ if self.range(size).is_empty() => size <= MAX_WHOLE_FOR_AN_APPEND,
            _ => size <= MAX_WHOLE_FOR_A_WRITE,
        }
    }
}

impl Recording {
    pub(super) fn edit<T, E>(
        &mut self,
        step: u32,
        file: BorrowedFd<'_>,
        names: impl FnOnce() -> Vec<PathBuf>,
        edit: Edit,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        let found = Found::of_open(file)?;
        let Some(stamp) = found.state.stamp().filter(|_| found.link_count > 0) else {
            return Ok(effect());
        };
        let whole_saves = self.edited.whole_saves.get(&found.identity).copied().unwrap_or_default();
        let is_optional = edit.is_small_enough_to_copy(stamp.size) && whole_saves < MAX_WHOLE_SAVES;
        let is_whole = is_optional || edit.replaces_most_of(stamp.size);
        let goes_on = self.edited.files.get(&found.identity).is_some_and(|edited| {
            // Blocks are read by the file's path, which may have been changed from outside.
            let can_save_blocks = || {
                !is_whole && Found::at(&edited.path).is_ok_and(|it| it.identity == found.identity)
            };
            edited.step == step
                && edited.left == found.state
                && !edited.changes.is_empty()
                && (matches!(edited.earlier, Earlier::Whole) || can_save_blocks())
        });
        if goes_on {
            self.resume(found.identity)?;
        } else if !self.begin(step, &found, stamp, &names(), is_whole)? {
            return Ok(effect());
        } else if is_whole && !edit.replaces_most_of(stamp.size) {
            self.edited.whole_saves.insert(found.identity, whole_saves + 1);
        }
        self.save_blocks(found.identity, edit)?;
        let result = effect();
        if let Some(edited) = self.edited.files.get_mut(&found.identity)
            && let Ok(after) = Found::of_open(file)
        {
            edited.left = after.state;
        }
        Ok(result)
    }

    /// Begins a change under each name. Returns false if no name leads to the file any more.
    fn begin(
        &mut self,
        step: u32,
        found: &Found,
        stamp: Stamp,
        names: &[PathBuf],
        is_whole: bool,
    ) -> Result<bool, SaveError> {
        let is_own = self.end_changes_of(step, found);
        let mut present = Vec::new();
        for name in names {
            if Found::at(name).map_err(unreadable(name))?.identity == found.identity {
                present.push(name);
            }
        }
        let Some(path) = present.first() else { return Ok(false) };
        let content =
            if is_whole && !is_own { Some(self.saver.save_file(path, stamp)?) } else { None };
        let is_in_place = !is_whole && !is_own;
        let mut changes = Vec::new();
        for name in &present {
            let others = present.iter().filter(|other| *other != name);
            let change = Change {
                is_in_place,
                other_names: others.map(Into::into).collect(),
                ..Change::new(step, self.now(), name, found.state.clone().with_content(content))
            };
            changes.push(self.saver.append(&[Record::Change(change)])?);
        }
        let earlier = if is_in_place {
            Earlier::InPlace { size: stamp.size, blocks: BTreeSet::new() }
        } else {
            Earlier::Whole
        };
        self.edited.add(found, step, changes, path, earlier);
        Ok(true)
    }

    pub(super) fn begin_new_file(&mut self, step: u32, change: ChangeId, path: &Path, new: &Found) {
        // A deleted file may have had the same inode.
        self.end_changes_of(step, new);
        self.edited.whole_saves.remove(&new.identity);
        self.edited.add(new, step, vec![change], path, Earlier::Whole);
    }

    fn resume(&mut self, file: Identity) -> Result<(), SaveError> {
        let time = self.now();
        if let Some(edited) = self.edited.files.get_mut(&file)
            && edited.progress != Progress::Editing
        {
            let resumed = |change: &ChangeId| Record::Resumed { change: *change, time };
            self.saver.append(&edited.changes.iter().map(resumed).collect::<Vec<_>>())?;
            edited.progress = Progress::Editing;
            self.edited.unsettled.insert(file);
        }
        Ok(())
    }

    /// Saves the blocks of the earlier content that the edit is the first to touch.
    fn save_blocks(&mut self, file: Identity, edit: Edit) -> Result<(), SaveError> {
        let Some(EditedFile { changes, path, earlier: Earlier::InPlace { size, blocks }, .. }) =
            self.edited.files.get_mut(&file)
        else {
            return Ok(());
        };
        let touched = edit.range(*size);
        if touched.is_empty() {
            return Ok(());
        }
        self.saver.check_could_fit(touched.end - touched.start)?;
        let all = touched.start / BLOCK_BYTES..touched.end.div_ceil(BLOCK_BYTES);
        let unsaved: Vec<u64> = all.filter(|block| !blocks.contains(block)).collect();
        if unsaved.is_empty() {
            return Ok(());
        }
        let source = disk::open_file(path, file.1).map_err(unreadable(path))?;
        let is_next =
            |one: &u64, next: &u64| one + 1 == *next && !next.is_multiple_of(MAX_BLOCKS_IN_A_RANGE);
        for run in unsaved.chunk_by(is_next) {
            let offset = run.first().copied().unwrap_or_default() * BLOCK_BYTES;
            let length = (run.len() as u64 * BLOCK_BYTES).min(*size - offset);
            let content = self.saver.save_range(path, &source, offset, length)?;
            let range = |change: &ChangeId| Record::Range { change: *change, offset, content };
            self.saver.append(&changes.iter().map(range).collect::<Vec<_>>())?;
            blocks.extend(run);
        }
        Ok(())
    }

    /// Ends the file's changes, since it is about to get or lose a name, or another change begins. Returns whether its
    /// content is this step's own work, which needs no saving.
    pub(super) fn end_changes_of(&mut self, step: u32, found: &Found) -> bool {
        self.note_state(found.identity, None, Progress::Settled);
        let Some(edited) = self.edited.files.get_mut(&found.identity) else { return false };
        edited.changes.clear();
        let is_own = edited.step == step
            && edited.left == found.state
            && matches!(edited.earlier, Earlier::Whole);
        if !is_own {
            self.edited.files.remove(&found.identity);
        }
        is_own
    }

    /// Notes the state that the file's change has left, with the content if that may be needed for a merge.
    pub(super) fn settle(&mut self, file: Identity) {
        match self.edited.files.get(&file) {
            None | Some(EditedFile { progress: Progress::Settled, .. }) => {}
            Some(EditedFile {
                earlier: Earlier::Whole,
                kept_bytes: ..=MAX_KEPT_FOR_ONE_CHANGE,
                ..
            }) => self.settle_with_content(file),
            Some(_) => self.note_state(file, None, Progress::Deferred),
        }
    }

    /// A file that has rested since the last call is settled. Any other gets its state noted.
    pub(super) fn settle_open_files(&mut self) {
        for file in Vec::from_iter(self.edited.unsettled.iter().copied()) {
            match self.edited.files.get(&file).map(|edited| edited.progress) {
                Some(Progress::Editing) => self.note_state(file, None, Progress::Resting),
                _ => self.settle(file),
            }
        }
    }

    pub(super) fn settle_all(&mut self) {
        let files = self.edited.files.iter();
        let unsettled = files.filter(|(_, edited)| edited.progress != Progress::Settled);
        for file in Vec::from_iter(unsettled.map(|(file, _)| *file)) {
            self.settle_with_content(file);
        }
    }

    fn settle_with_content(&mut self, file: Identity) {
        let Some(edited) = self.edited.files.get(&file) else { return };
        let stamp = edited.left.stamp().filter(|stamp| match &edited.earlier {
            Earlier::Whole => true,
            Earlier::InPlace { size, blocks } => {
                let has_new_content = *size != stamp.size || !blocks.is_empty();
                has_new_content && stamp.size <= MAX_WHOLE_FOR_A_WRITE
            }
        });
        let path = edited.path.clone();
        let content = stamp.and_then(|stamp| self.save_for_merging(&path, stamp));
        self.note_state(file, content, Progress::Settled);
    }

    fn note_state(&mut self, file: Identity, content: Option<Hash>, progress: Progress) {
        let Some(edited) = self.edited.files.get_mut(&file) else { return };
        if edited.progress == Progress::Editing || content.is_some() {
            let after = edited.left.clone().with_content(content);
            let settled =
                |change: &ChangeId| Record::Settled { change: *change, after: after.clone() };
            // Without these records, a reader takes the next state that it knows of.
            let _ = self.saver.append(&edited.changes.iter().map(settled).collect::<Vec<_>>());
        }
        if content.is_some() {
            edited.kept_bytes += edited.left.stamp().unwrap_or_default().size;
        }
        edited.progress = progress;
        if progress != Progress::Resting {
            self.edited.unsettled.remove(&file);
        }
    }

    /// Stores the content that a step has left, if it is of a kind that can be merged and is still in the file.
    pub(super) fn save_for_merging(&mut self, path: &Path, stamp: Stamp) -> Option<Hash> {
        if stamp.size == 0 {
            return self.saver.save_file(path, stamp).ok();
        }
        if stamp.size > MAX_INDEX_BYTES || !self.saver.can_spare(stamp.size) {
            return None;
        }
        let file = disk::open_file(path, stamp.inode).ok()?;
        let mut start = vec![0; TEXT_SAMPLE_BYTES.min(stamp.size as usize)];
        file.read_exact_at(&mut start, 0).ok()?;
        let is_small_text = stamp.size <= MAX_TEXT_BYTES && is_text(&start);
        if !is_small_text && !start.starts_with(INDEX_SIGNATURE) {
            return None;
        }
        let content = self.saver.save_open_file(path, &file, stamp.size).ok()?;
        (Found::of_open(&file).ok()?.state.stamp() == Some(stamp)).then_some(content)
    }
}

impl EditedFiles {
    fn add(
        &mut self,
        found: &Found,
        step: u32,
        changes: Vec<ChangeId>,
        path: &Path,
        earlier: Earlier,
    ) {
        if self.files.len() >= MAX_FILES {
            self.files.retain(|file, _| self.unsettled.contains(file));
            self.whole_saves.clear();
        }
        let edited = EditedFile {
            step,
            changes,
            path: path.into(),
            left: found.state.clone(),
            earlier,
            progress: Progress::Editing,
            kept_bytes: 0,
        };
        self.files.insert(found.identity, edited);
        self.unsettled.insert(found.identity);
    }
}
