//! The held changes that an undo drops, or that a redo holds again.

use std::path::PathBuf;

use bulkhead_changes::{Kind, Run, Timeline};
use bulkhead_cli_args::changes::Selection;

use crate::boxes::Boxes;
use crate::held::{self, Held};
use crate::report::Report;
use crate::target::Target;
use crate::{Result, selection, words};

#[derive(Default)]
pub(super) struct HeldPart {
    /// They are of a later run than any other change, or all that is left of their run.
    pub stands_alone: bool,
    to_drop: Vec<Held>,
    /// The undo whose dropped changes come back.
    to_restore: Option<String>,
    paths: Vec<PathBuf>,
}

impl HeldPart {
    pub fn find(
        selection: &Selection,
        kind: Kind,
        boxes: &Boxes,
        runs: &[Run],
        selected: Option<&(Target, Timeline)>,
    ) -> Result<Self> {
        let paths = selection::absolute_paths(&selection.paths, boxes);
        let is_later =
            |run: &String| selected.is_none_or(|(target, _)| *run > target.run.record.name);
        if kind == Kind::Redo {
            let is_selected =
                |undo: &String| selected.is_some_and(|(target, _)| *undo == target.run.record.name);
            let to_restore =
                held::last_drop(boxes, &paths)?.filter(|undo| is_later(undo) || is_selected(undo));
            return Ok(Self {
                stands_alone: to_restore.as_ref().is_some_and(is_later),
                to_restore,
                paths,
                ..Self::default()
            });
        }
        let mut to_drop = held::list(boxes, runs, &paths)?;
        // To name a held file is to mean that change, whatever else has been done to the file.
        if !selection.names_a_run()
            && to_drop.iter().any(|it| paths.contains(&it.substitute.path.0))
        {
            return Ok(Self { stands_alone: true, to_drop, paths, to_restore: None });
        }
        let last_run = to_drop.iter().map(|it| it.substitute.author.run.clone()).max();
        let mut stands_alone = true;
        match (last_run.filter(|run| is_later(run) && !selection.names_a_run()), selected) {
            (Some(run), _) => to_drop.retain(|it| it.substitute.author.run == run),
            (None, Some((target, timeline))) => {
                to_drop.retain(|it| target.has_made(&it.substitute.author, timeline));
                stands_alone = !to_drop.is_empty() && Report::of(target, timeline).is_empty();
            }
            (None, None) => to_drop.clear(),
        }
        Ok(Self {
            stands_alone: stands_alone && !to_drop.is_empty(),
            to_drop,
            paths,
            to_restore: None,
        })
    }

    /// `undo` is the name of this undo. Returns the lines to print.
    pub fn take_back(&self, boxes: &Boxes, undo: &str, dry_run: bool) -> Result<Vec<String>> {
        if let Some(undo) = &self.to_restore {
            let heading = if dry_run { "Would hold again:" } else { "Held again:" };
            return Ok(
                [vec![heading.into()], held::restore(boxes, undo, &self.paths, dry_run)?].concat()
            );
        }
        if self.to_drop.is_empty() {
            return Ok(Vec::new());
        }
        if !dry_run {
            held::drop_all(&self.to_drop, undo)?;
        }
        let verb = if dry_run { "Would drop" } else { "Dropped" };
        let mut lines =
            vec![format!("{verb} {}:", words::count(self.to_drop.len(), "held change"))];
        lines.extend(self.to_drop.iter().map(|it| format!("  {:9} {}", it.verb(), it.name)));
        lines.extend(
            (self.stands_alone && !dry_run)
                .then(|| format!("`bulkhead redo{}` reverses this.", boxes.flag)),
        );
        Ok(lines)
    }
}
