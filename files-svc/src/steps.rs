//! What each operation on a file must be permitted to do. The view and the interpreter's calls share this.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bulkhead_checkpoint::proto::{Ending, FileOperation as Operation};
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::disk::{self, Facts};
use crate::failure::Result;
use crate::gate::Step;
use crate::hard_links::HardLinks;
use crate::lock;

/// Entries in a renamed folder. Beyond it the answer is EXDEV, on which `mv` copies instead.
const MAX_SUBTREE: usize = 200_000;

pub(crate) fn look_up(path: &Path, folder: bool) -> Step {
    Step { folder, ..Step::new(Operation::ReadMetadata, path) }
}

pub(crate) fn open(path: &Path, reads: bool, changes: bool, creates: bool) -> Vec<Step> {
    let ending = Some(Ending::DescriptorIssued);
    // An empty file that has just been made is not worth a line in the log as a read.
    let read = Step { ending, quiet: creates, ..Step::new(Operation::ReadContent, path) };
    let write = Step::new(Operation::WriteContent, path);
    reads.then_some(read).into_iter().chain((changes || creates).then_some(write)).collect()
}

pub(crate) fn remove(path: &Path, facts: Facts, is_folder: bool, fresh: bool) -> Vec<Step> {
    let operation = if is_folder { Operation::RemoveDir } else { Operation::RemoveFile };
    losing_a_name(path, facts).chain([Step { fresh, ..Step::new(operation, path) }]).collect()
}

pub(crate) fn hard_link(
    links: &Mutex<HardLinks>,
    old: &Path,
    facts: Facts,
    new: &Path,
) -> Vec<Step> {
    let mut steps = on_every_name(links, old, facts, read_and_write(old).into());
    steps.extend([Step::quiet(Operation::ReadContent, new), Step::new(making(facts.kind()), new)]);
    steps
}

/// The steps of Strands Box, then reading and writing all that moves.
pub(crate) fn rename(
    from: &Path,
    source: Facts,
    to: &Path,
    target: Option<Facts>,
) -> Result<Vec<Step>> {
    let mut steps = vec![
        Step { ending: None, ..Step::quiet(Operation::Rename, from) },
        Step::quiet(Operation::ReadContent, from),
    ];
    if let Some(target) = target {
        let removal =
            if target.kind().is_dir() { Operation::RemoveDir } else { Operation::RemoveFile };
        steps.extend(losing_a_name(to, target).chain([Step::quiet(removal, to)]));
    }
    for (path, kind) in subtree(from, source.kind())? {
        steps.extend((path != from).then(|| Step::quiet(Operation::ReadContent, &path)));
        steps.extend([
            Step::quiet(making(kind), &path),
            Step::quiet(making(kind), moved(&path, from, to)),
        ]);
    }
    steps.push(Step::new(Operation::Rename, to));
    Ok(steps)
}

/// The rename of a fresh file, which is how an editor saves. It does no more than a write to the target would.
pub(crate) fn save(from: &Path, to: &Path, target: Option<Facts>) -> Vec<Step> {
    let moving = |path: &Path| Step { fresh: true, ..Step::quiet(Operation::Rename, path) };
    let mut steps = vec![Step { ending: None, ..moving(from) }, moving(to)];
    steps.extend(target.into_iter().flat_map(|target| losing_a_name(to, target)));
    steps.push(Step::new(Operation::WriteContent, to));
    steps
}

/// The steps, and the same again for each other name of the file.
pub(crate) fn on_every_name(
    links: &Mutex<HardLinks>,
    path: &Path,
    facts: Facts,
    mut steps: Vec<Step>,
) -> Vec<Step> {
    if !facts.has_other_names() {
        return steps;
    }
    let names = lock(links).other_names(path, facts);
    match names {
        Ok(names) => {
            let again = names.iter().flat_map(|name| {
                steps.iter().map(|step| Step { path: name.clone(), quiet: true, ..step.clone() })
            });
            // These go first, so that a refused operation logs no permit.
            again.chain(steps.iter().cloned()).collect()
        }
        Err(obstacle) => {
            let reason = format!("has other hard links, and {obstacle}");
            steps.iter_mut().for_each(|step| step.refusal = Some(reason.clone()));
            steps
        }
    }
}

/// Where `path` is once `from` has been renamed to `to`.
pub(crate) fn moved(path: &Path, from: &Path, to: &Path) -> PathBuf {
    match path.strip_prefix(from) {
        Ok(rest) => to.components().chain(rest.components()).collect(),
        Err(_) => path.into(),
    }
}

fn making(kind: FileType) -> Operation {
    match kind {
        FileType::Directory => Operation::CreateDir,
        FileType::Symlink => Operation::Symlink,
        _ => Operation::WriteContent,
    }
}

/// Removing one name of a file would free its other names from the rules on this one.
fn losing_a_name(path: &Path, facts: Facts) -> impl Iterator<Item = Step> + use<> {
    facts.has_other_names().then(|| read_and_write(path)).into_iter().flatten()
}

fn read_and_write(path: &Path) -> [Step; 2] {
    [Operation::ReadContent, Operation::WriteContent].map(|operation| Step::quiet(operation, path))
}

/// `top` and everything below it. A folder that cannot be listed cannot be decided, so it fails.
fn subtree(top: &Path, kind: FileType) -> Result<Vec<(PathBuf, FileType)>> {
    let mut found = vec![(top.to_path_buf(), kind)];
    let mut next = 0;
    while let Some((path, kind)) = found.get(next).cloned() {
        next += 1;
        if kind == FileType::Directory {
            let (_, entries) = disk::children(&path)?;
            found.extend(entries.into_iter().map(|(name, kind)| (path.join(name), kind)));
        }
        if found.len() > MAX_SUBTREE {
            return Err(Errno::XDEV.into());
        }
    }
    Ok(found)
}
