//! What each operation on a file must be permitted to do. The view and the interpreter's calls share this.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bulkhead_checkpoint::proto::{Ending, FileOperation as Operation};
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::disk::{self, FileInfo, moved};
use crate::failure::Result;
use crate::hard_links::HardLinks;
use crate::lock;

/// The most entries in a renamed folder. Beyond it the answer is EXDEV, on which `mv` copies instead.
const MAX_SUBTREE: usize = 200_000;

/// One thing that an operation does to one path.
#[derive(Debug, Clone)]
pub(crate) struct Access {
    pub path: PathBuf,
    pub operation: Operation,
    /// The path is a folder.
    pub folder: bool,
    /// The calling program has just created the file.
    pub newly_created: bool,
    /// The path is a case variant of another access's path, on a volume that ignores case.
    pub is_case_variant: bool,
    /// A permit is not logged, because another access represents the operation in the log.
    pub quiet: bool,
    /// What a success is recorded as, if anything.
    pub ending: Option<Ending>,
    /// Why the access is refused whatever the policy says.
    pub refusal: Option<String>,
    /// The old path, if this access represents a rename in the log.
    pub moved_from: Option<PathBuf>,
    /// The box knows all of the host's content at the path, or there is none.
    pub is_known: bool,
    /// It releases a held change that has been found safe.
    pub is_reviewed: bool,
}

/// What a search for a file's other names needs.
pub(crate) struct Searcher<'a> {
    pub links: &'a Mutex<HardLinks>,
    pub may_open: Box<dyn Fn(&Path) -> bool + 'a>,
}

impl Access {
    pub fn new(operation: Operation, path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            operation,
            folder: false,
            newly_created: false,
            is_case_variant: false,
            quiet: false,
            ending: Some(Ending::Completed),
            refusal: None,
            moved_from: None,
            is_known: false,
            is_reviewed: false,
        }
    }

    pub fn quiet(operation: Operation, path: impl Into<PathBuf>) -> Self {
        Self { quiet: true, ..Self::new(operation, path) }
    }
}

pub(crate) fn look_up(path: &Path, folder: bool) -> Access {
    Access { folder, ..Access::new(Operation::ReadMetadata, path) }
}

pub(crate) fn open(path: &Path, reads: bool, changes: bool, creates: bool) -> Vec<Access> {
    let ending = Some(Ending::DescriptorIssued);
    // An empty file that has just been made is not worth a line in the log as a read.
    let read = Access { ending, quiet: creates, ..Access::new(Operation::ReadContent, path) };
    let write = Access::new(Operation::WriteContent, path);
    reads.then_some(read).into_iter().chain((changes || creates).then_some(write)).collect()
}

pub(crate) fn remove(
    path: &Path,
    info: FileInfo,
    is_folder: bool,
    newly_created: bool,
) -> Vec<Access> {
    let operation = if is_folder { Operation::RemoveDir } else { Operation::RemoveFile };
    losing_a_name(path, info)
        .chain([Access { newly_created, ..Access::new(operation, path) }])
        .collect()
}

/// A new name gives access to the content, so it needs a read and a write under every old name.
pub(crate) fn hard_link(
    searcher: Searcher<'_>,
    old: &Path,
    info: FileInfo,
    new: &Path,
) -> Vec<Access> {
    let mut accesses = on_every_name(searcher, old, info, read_and_write(old).into());
    accesses.extend([
        Access::quiet(Operation::ReadContent, new),
        Access::new(creating_operation(info.kind()), new),
    ]);
    accesses
}

/// The accesses that Strands Box decides for a rename, then a read and a write of everything that moves.
pub(crate) fn rename(
    from: &Path,
    source: FileInfo,
    to: &Path,
    target: Option<FileInfo>,
) -> Result<Vec<Access>> {
    rename_with(from, source, to, target, Vec::new())
}

/// The same for a folder in which the box also has the files `only_in_the_box`.
pub(crate) fn rename_with(
    from: &Path,
    source: FileInfo,
    to: &Path,
    target: Option<FileInfo>,
    only_in_the_box: Vec<(PathBuf, FileType)>,
) -> Result<Vec<Access>> {
    let mut accesses = vec![
        Access { ending: None, ..Access::quiet(Operation::Rename, from) },
        Access::quiet(Operation::ReadContent, from),
    ];
    if let Some(target) = target {
        let removal =
            if target.kind().is_dir() { Operation::RemoveDir } else { Operation::RemoveFile };
        accesses.extend(losing_a_name(to, target).chain([Access::quiet(removal, to)]));
    }
    for (path, kind) in subtree(from, source.kind())?.into_iter().chain(only_in_the_box) {
        if path != from {
            accesses.push(Access::quiet(Operation::ReadContent, &path));
        }
        accesses.extend([
            Access::quiet(creating_operation(kind), &path),
            Access::quiet(creating_operation(kind), moved(&path, from, to)),
        ]);
    }
    accesses.push(Access { moved_from: Some(from.into()), ..Access::new(Operation::Rename, to) });
    Ok(accesses)
}

/// The rename of a newly created file, which is how an editor saves. It does no more than a write to the target would.
pub(crate) fn rename_newly_created(
    from: &Path,
    to: &Path,
    target: Option<FileInfo>,
) -> Vec<Access> {
    let moving =
        |path: &Path| Access { newly_created: true, ..Access::quiet(Operation::Rename, path) };
    let mut accesses = vec![Access { ending: None, ..moving(from) }, moving(to)];
    if let Some(target) = target {
        accesses.extend(losing_a_name(to, target));
    }
    let write = Access::new(Operation::WriteContent, to);
    accesses.push(Access { moved_from: Some(from.into()), ..write });
    accesses
}

/// The accesses, and the same again for each other hard link to the file.
pub(crate) fn on_every_name(
    searcher: Searcher<'_>,
    path: &Path,
    info: FileInfo,
    mut accesses: Vec<Access>,
) -> Vec<Access> {
    if !info.has_other_names() {
        return accesses;
    }
    let names = lock(searcher.links).other_names(path, info, &searcher.may_open);
    match names {
        Ok(names) => {
            let again = names.iter().flat_map(|name| {
                accesses.iter().map(|access| Access {
                    path: name.clone(),
                    quiet: true,
                    ..access.clone()
                })
            });
            // These go first, so that a refused operation logs no permit.
            again.chain(accesses.iter().cloned()).collect()
        }
        Err(obstacle) => {
            let reason = format!("has other hard links, and {obstacle}");
            accesses.iter_mut().for_each(|access| access.refusal = Some(reason.clone()));
            accesses
        }
    }
}

fn creating_operation(kind: FileType) -> Operation {
    match kind {
        FileType::Directory => Operation::CreateDir,
        FileType::Symlink => Operation::Symlink,
        _ => Operation::WriteContent,
    }
}

/// Removing one name of a file would free its other names from the rules on this one.
fn losing_a_name(path: &Path, info: FileInfo) -> impl Iterator<Item = Access> + use<> {
    info.has_other_names().then(|| read_and_write(path)).into_iter().flatten()
}

fn read_and_write(path: &Path) -> [Access; 2] {
    [Operation::ReadContent, Operation::WriteContent]
        .map(|operation| Access::quiet(operation, path))
}

/// `top` and everything below it. A folder that cannot be listed cannot be decided, so it fails.
fn subtree(top: &Path, kind: FileType) -> Result<Vec<(PathBuf, FileType)>> {
    let mut entries_below = vec![(top.to_path_buf(), kind)];
    let mut next = 0;
    while let Some((path, kind)) = entries_below.get(next).cloned() {
        next += 1;
        if kind == FileType::Directory {
            let (_, entries) = disk::children(&path)?;
            entries_below.extend(entries.into_iter().map(|(name, kind)| (path.join(name), kind)));
        }
        if entries_below.len() > MAX_SUBTREE {
            return Err(Errno::XDEV.into());
        }
    }
    Ok(entries_below)
}
