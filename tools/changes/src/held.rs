//! The changes that are held for review: which there are, which `diff` has shown, and how `undo` drops them.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_change_store::record::{Hash, RawPath};
use bulkhead_change_store::{hash_of, journal};
use bulkhead_changes::{File, Node, Run};
use bulkhead_proto::text::{self, as_text};
use bulkhead_substitutes::{Origin, Proposal, Store, Substitute, Version};

use crate::Result;
use crate::boxes::Boxes;

/// In the box directory. It lies apart from the store, which the files checkpoint can write.
const SHOWN: &str = "private/shown";
/// So many undos keep what they have dropped.
const MAX_UNDOS: usize = 20;

pub(crate) struct Held {
    pub box_dir: PathBuf,
    pub substitute: Substitute,
    pub proposal: io::Result<Proposal>,
    /// From the workspace, if it lies there.
    pub name: String,
}

/// What `diff` has shown of one box's held changes.
pub(crate) struct Shown {
    file: PathBuf,
    digests: BTreeMap<PathBuf, Hash>,
}

/// The held changes at or below the paths, or all if there are none.
pub(crate) fn list(boxes: &Boxes, runs: &[Run], paths: &[PathBuf]) -> Result<Vec<Held>> {
    let mut all = Vec::new();
    for box_dir in boxes.holding(paths) {
        let run = runs.iter().rfind(|run| run.box_dir == *box_dir);
        let workspace = run.map_or(boxes.host_env.cwd.as_path(), |run| &run.record.workspace);
        let held = Store::of_box(box_dir).held().map_err(unreadable)?;
        for (substitute, proposal) in held.into_iter().filter(|(it, _)| is_among(&it.path, paths)) {
            let name = as_text(substitute.path.strip_prefix(workspace).unwrap_or(&substitute.path));
            all.push(Held { box_dir: box_dir.clone(), substitute, proposal, name });
        }
    }
    Ok(all)
}

fn is_among(path: &Path, paths: &[PathBuf]) -> bool {
    paths.is_empty() || paths.iter().any(|wanted| path.starts_with(wanted))
}

fn unreadable(error: io::Error) -> String {
    format!(
        "the held changes cannot be read: {error}\n  fix: remove that file, which drops its change"
    )
}

impl Held {
    pub fn verb(&self) -> &'static str {
        self.proposal.as_ref().map_or("changed", Proposal::verb)
    }

    /// Why `accept` would leave it.
    pub fn obstacle(&self, is_named: bool) -> Option<String> {
        match &self.proposal {
            Err(error) => Some(format!("it cannot be read: {error}")),
            Ok(Proposal { obstacle: Some(obstacle), .. }) => Some(obstacle.to_string()),
            Ok(Proposal { loses_secrets: true, .. }) if !is_named => Some(
                "it would lose content that the box could not see, so it is accepted only by name"
                    .into(),
            ),
            Ok(_) => None,
        }
    }

    /// What the host has and would get, with each secret that the box did not see masked.
    pub fn nodes(&self) -> Option<[Node; 2]> {
        let Proposal { before, after, own, .. } = self.proposal.as_ref().ok()?;
        let is_masked = self.substitute.origin != Origin::Whole;
        let node = |version: &Version, masks: bool| match version {
            Version::Absent => Node::Absent,
            Version::File { mode, bytes } if masks => Node::File(File::with_bytes(
                *mode,
                bulkhead_masking::mask(&self.substitute.path, bytes).text(),
            )),
            Version::File { mode, bytes } => Node::File(File::with_bytes(*mode, bytes.clone())),
            Version::Link(target) => Node::Link { target: target.clone() },
            Version::Folder => Node::Folder { mode: 0 },
        };
        Some([node(before, is_masked), node(if is_masked { own } else { after }, false)])
    }

    fn digest(&self) -> Option<Hash> {
        let describe = |version: &Version| match version {
            Version::File { mode, bytes } => format!("{mode} {}", text::hex(hash_of(bytes))),
            other => format!("{other:?}"),
        };
        let Proposal { before, after, .. } = self.proposal.as_ref().ok()?;
        Some(hash_of([before, after].map(describe).join("\n").as_bytes()))
    }
}

impl Shown {
    pub fn read(box_dir: &Path) -> Result<Self> {
        let file = box_dir.join(SHOWN);
        let records = journal::read::<Vec<(RawPath, Hash)>>(&file);
        let records = records
            .map_err(|error| format!("{}: {error}\n  fix: remove that file", file.display()))?;
        let digests = records
            .into_iter()
            .flat_map(|(_, all)| all)
            .map(|(path, digest)| (path.0, digest))
            .collect();
        Ok(Self { file, digests })
    }

    pub fn is_empty(&self) -> bool {
        self.digests.is_empty()
    }

    pub fn has_path(&self, held: &Held) -> bool {
        self.digests.contains_key(&held.substitute.path.0)
    }

    pub fn has(&self, held: &Held) -> bool {
        held.digest()
            .is_some_and(|digest| self.digests.get(&held.substitute.path.0) == Some(&digest))
    }

    pub fn note(all: &[Held]) -> Result<()> {
        for of_one_box in all.chunk_by(|one, other| one.box_dir == other.box_dir) {
            let Some(first) = of_one_box.first() else { continue };
            let mut shown = Self::read(&first.box_dir)?;
            shown.digests.extend(
                of_one_box
                    .iter()
                    .filter_map(|it| Some((it.substitute.path.0.clone(), it.digest()?))),
            );
            let all: Vec<_> =
                shown.digests.into_iter().map(|(path, digest)| (RawPath(path), digest)).collect();
            std::fs::write(shown.file, journal::whole_file(&all)?)?;
        }
        Ok(())
    }

    /// Once nothing is held, what was shown is of no more use.
    pub fn forget_if_none_is_held(box_dir: &Path) -> Result<()> {
        let file = box_dir.join(SHOWN);
        if file.exists() && Store::of_box(box_dir).held()?.is_empty() {
            std::fs::remove_file(file)?;
        }
        Ok(())
    }
}

/// Takes the changes from the box, and keeps them for a redo under the name of the undo.
pub(crate) fn drop_all(all: &[Held], undo: &str) -> Result<()> {
    for of_one_box in all.chunk_by(|one, other| one.box_dir == other.box_dir) {
        let Some(Held { box_dir, .. }) = of_one_box.first() else { continue };
        let store = Store::of_box(box_dir);
        let _lock = store.lock()?;
        let dropped = store.dropped_by(undo);
        dropped.create()?;
        for held in of_one_box {
            if let Some(substitute) = store.read(&held.substitute.path)? {
                store.transfer(&substitute, &dropped, &substitute.path)?;
            }
        }
        for old in store.undos()?.iter().rev().skip(MAX_UNDOS) {
            std::fs::remove_dir_all(store.dropped_by(old).folder())?;
        }
        Shown::forget_if_none_is_held(box_dir)?;
    }
    Ok(())
}

/// The last undo that has dropped a change at or below the paths.
pub(crate) fn last_drop(boxes: &Boxes, paths: &[PathBuf]) -> Result<Option<String>> {
    let mut last = None;
    for store in boxes.holding(paths).map(|box_dir| Store::of_box(box_dir)) {
        for undo in store.undos()? {
            let is_free =
                |path: &Path| store.read(path).is_ok_and(|now| now.is_none_or(|it| !it.is_pending));
            if store
                .dropped_by(&undo)
                .all()?
                .iter()
                .any(|it| is_among(&it.path, paths) && is_free(&it.path))
            {
                last = last.max(Some(undo));
            }
        }
    }
    Ok(last)
}

/// Holds again what an undo has dropped, unless the box has changed that path since. Returns a line for each.
pub(crate) fn restore(
    boxes: &Boxes,
    undo: &str,
    paths: &[PathBuf],
    dry_run: bool,
) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for store in boxes.box_dirs.iter().map(|box_dir| Store::of_box(box_dir)) {
        let dropped = store.dropped_by(undo);
        for substitute in dropped.all()?.into_iter().filter(|it| is_among(&it.path, paths)) {
            let _lock = store.lock()?;
            let name = as_text(
                substitute.path.strip_prefix(&boxes.host_env.cwd).unwrap_or(&substitute.path),
            );
            if store.read(&substitute.path)?.is_some_and(|it| it.is_pending) {
                lines.push(format!("  left      {name}, which the box has changed since"));
                continue;
            }
            lines.push(format!("  held      {name}"));
            if !dry_run {
                dropped.transfer(&substitute, &store, &substitute.path)?;
                store.note_restored()?;
            }
        }
    }
    Ok(lines)
}
