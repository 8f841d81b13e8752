//! `bulkhead accept`. It is a run like any other, so `undo` takes it back.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_change_store::{Actor, Recorder};
use bulkhead_changes::{Kind, Run, RunRecord};
use bulkhead_cli_args::changes::Accept;
use bulkhead_proto::text::random_hex;
use bulkhead_substitutes::{Saving, Store};

use crate::boxes::Boxes;
use crate::held::{self, Held, Shown};
use crate::{Result, diff, selection, words};

const COMMAND: &str = "bulkhead accept";

#[derive(Default)]
struct Outcome {
    applied: Vec<Held>,
    left: Vec<String>,
    /// `diff` has not shown all that was applied.
    has_unshown: bool,
    is_saved: bool,
}

pub(crate) fn accept(options: &Accept) -> Result<ExitCode> {
    let boxes = Boxes::find(options.config.as_deref())?;
    let runs = boxes.runs()?;
    let paths = selection::absolute_paths(&options.paths, &boxes);
    let mut outcome = Outcome::default();
    for box_dir in &boxes.box_dirs {
        let store = Store::of_box(box_dir);
        if store.folder().exists() {
            // From here on a running box can change nothing that is held.
            let _lock = store.lock()?;
            let mut all = held::list(&boxes, &runs, &paths)?;
            all.retain(|held| held.box_dir == *box_dir);
            outcome.apply(all, box_dir, &runs, &paths)?;
        }
    }
    let Outcome { applied, left, has_unshown, is_saved } = outcome;
    if applied.is_empty() && left.is_empty() {
        let place = if paths.is_empty() { "" } else { " there" };
        return Err(format!("no change is held{place}").into());
    }
    if has_unshown {
        diff::print_patches(&applied)?;
    }
    let flag = &boxes.flag;
    let mut lines = Vec::new();
    if !applied.is_empty() {
        lines.push(format!("Applied {}:", words::count(applied.len(), "held change")));
        lines.extend(applied.iter().map(|held| format!("  {:9} {}", held.verb(), held.name)));
        lines.extend(is_saved.then(|| format!("`bulkhead undo{flag}` takes this back.")));
    }
    if !left.is_empty() {
        lines.push("Still held:".into());
        lines.extend(left.iter().cloned());
        lines.push(format!(
            "`bulkhead diff{flag}` shows what is held, and `bulkhead undo{flag} PATH` drops it."
        ));
    }
    words::print(&lines)?;
    Ok(if left.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Outcome {
    fn apply(
        &mut self,
        mut all: Vec<Held>,
        box_dir: &Path,
        runs: &[Run],
        paths: &[PathBuf],
    ) -> Result<()> {
        let shown = Shown::read(box_dir)?;
        let is_named = |held: &Held| paths.contains(&held.substitute.path.0);
        all.retain(|held| {
            let must_be_shown = shown.has_path(held) || !shown.is_empty() && !is_named(held);
            let unseen = (must_be_shown && !shown.has(held))
                .then(|| "it is not what `bulkhead diff` has shown".to_owned());
            let obstacle = held.obstacle(is_named(held)).or(unseen);
            self.left
                .extend(obstacle.as_ref().map(|obstacle| format!("  {}: {obstacle}", held.name)));
            obstacle.is_none()
        });
        if all.is_empty() {
            return Ok(());
        }
        // A file may take the place of a folder, which must be emptied first.
        all.sort_by_key(|held| !held.substitute.is_deleted);
        let recorder = new_run(box_dir, runs)?
            .map(|run| Recorder::new(run.store(), run.record.name.clone(), None, run.scope()));
        let actor = Actor { command: COMMAND.into(), ..Actor::default() };
        let saving = Saving(recorder.as_ref().map(|recorder| (recorder, &actor)));
        let store = Store::of_box(box_dir);
        for mut held in all {
            let Ok(proposal) = &held.proposal else { continue };
            held.substitute.is_own = false;
            match store.apply(&mut held.substitute, proposal, saving) {
                Ok(()) => {
                    self.has_unshown |= !shown.has(&held);
                    self.applied.push(held);
                }
                Err(error) => self.left.push(format!("  {}: {error}", held.name)),
            }
        }
        self.is_saved |= recorder.is_some();
        recorder.map(|recorder| recorder.finish()).transpose()?;
        Shown::forget_if_none_is_held(box_dir)
    }
}

/// `None` if the box's last run had undo off.
fn new_run(box_dir: &Path, runs: &[Run]) -> Result<Option<Run>> {
    let last = runs.iter().rfind(|run| run.box_dir == box_dir && run.is_a_box());
    let Some(last) = last.filter(|run| !run.record.roots.is_empty()) else { return Ok(None) };
    let name = bulkhead_changes::run_name(&random_hex::<16>()?);
    let record =
        RunRecord { name, kind: Kind::Accept, command: COMMAND.into(), ..last.record.clone() };
    let run = Run { box_dir: box_dir.into(), record };
    run.save()?.sync_all()?;
    Ok(Some(run))
}
