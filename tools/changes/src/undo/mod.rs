//! `bulkhead undo` and `redo`.
//!
//! An undo is a run like any other: it saves whatever it replaces, and a redo is the undo of that run. If it is cut
//! short, the next one counts its changes among those to take back, and so arrives at the same result.

mod apply;
mod held;
mod outcome;
mod plan;
mod repositories;
mod reverse;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_change_store::record::RawPath;
use bulkhead_changes::{Event, Kind, Reverted, Run, RunRecord, StepId, Timeline};
use bulkhead_cli_args::changes::{How, Redo, Selection, Undo};
use bulkhead_proto::text::random_hex;

use crate::boxes::Boxes;
use crate::report::Report;
use crate::selection;
use crate::target::Target;
use crate::{Result, words};
use apply::Editor;
use held::HeldPart;
use outcome::Outcome;
use plan::Plan;

pub(crate) fn undo(options: &Undo) -> Result<ExitCode> {
    take_back(&options.selection, options.how, Kind::Undo)
}

pub(crate) fn redo(Redo { config, how, paths }: Redo) -> Result<ExitCode> {
    take_back(&Selection { config, paths, ..Selection::default() }, how, Kind::Redo)
}

fn take_back(selection: &Selection, how: How, kind: Kind) -> Result<ExitCode> {
    let boxes = Boxes::find(selection.config.as_deref())?;
    let _locks = lock_stores(&boxes)?;
    let runs = boxes.runs()?;
    let is_an_undo = |run: &Run| run.record.kind == Kind::Undo;
    let is_candidate = if kind == Kind::Undo { Run::makes_changes } else { is_an_undo };
    let verb = if kind == Kind::Undo { "undo" } else { "redo" };
    let place = if selection.paths.is_empty() { "" } else { " there" };
    let nothing = format!("there is nothing to {verb}{place}");
    let selected = selection::select(selection, &boxes, &runs, is_candidate)?;
    let held = HeldPart::find(selection, kind, &boxes, &runs, selected.as_ref())?;
    if held.stands_alone {
        let name = bulkhead_changes::run_name(&random_hex::<16>()?);
        words::print(&held.take_back(&boxes, &name, how.dry_run)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let Some((mut target, mut timeline)) = selected else {
        return Err(format!("{nothing}; `bulkhead runs{}` lists the runs", boxes.flag).into());
    };
    // What is left goes first, so that forcing it does not overwrite later work on what was undone before.
    target.with_undone = how.force && Report::of(&target, &timeline).is_empty();
    if Report::of(&target, &timeline).is_empty() {
        let id = target.run.short_id();
        let cause = if target.run.record.roots.is_empty() {
            "ran with undo off"
        } else {
            "has no such change left"
        };
        return Err(format!("{nothing}: run {id} {cause}").into());
    }

    let mut own = new_run(&target, &runs, kind)?;
    let mut editor = Editor::new(&own);
    if !how.dry_run {
        own.save()?.sync_all()?;
        let changes = timeline.changes(is_selected(&target, &timeline));
        if editor.open_folders(changes.iter().map(|change| change.path.as_path())) {
            timeline = selection::read(&boxes.runs()?, &target.run)?;
        }
    }
    let changes = timeline.changes(is_selected(&target, &timeline));
    let report = Report::of(&target, &timeline);
    let mut plan = Plan::new(&changes, &target.run, &timeline, how.force);
    if !how.dry_run {
        editor.apply(&mut plan, &timeline)?;
        let mut reverted = reverted(&target, &timeline, &plan, &own);
        if let Some(cut_short) = that_has_done_it_all(&own, &runs, &reverted) {
            own.record.reverted = Some(Vec::new());
            own.save()?;
            own = cut_short.clone();
            reverted.retain(|it| it.run != own.record.name);
        }
        own.record.reverted = Some(reverted);
        own.save()?.sync_all()?;
    }
    let command = match timeline.position(&target.run).filter(|_| selection.step.is_some()) {
        Some(run) => words::step_command(StepId { run, number: *target.steps.start() }, &timeline),
        None => target.run.record.command.clone(),
    };
    let outcome = Outcome { kind, how, target: &target, report: &report, plan: &plan, command };
    let held_lines = held.take_back(&boxes, &own.record.name, how.dry_run)?;
    words::print(&[held_lines, outcome.lines(&boxes.flag)].concat())?;
    Ok(if plan.left_alone.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Waits for any other undo, and keeps a running box from dropping old runs meanwhile.
fn lock_stores(boxes: &Boxes) -> Result<Vec<std::fs::File>> {
    let folders = boxes.box_dirs.iter().map(|it| it.join(bulkhead_changes::STORE_FOLDER));
    let lock = |folder: PathBuf| {
        let file = bulkhead_change_store::Store::at(&folder).lock_file();
        let locked = file.and_then(|file| file.lock().map(|()| file));
        Ok(locked.map_err(|error| format!("cannot lock {}: {error}", folder.display()))?)
    };
    folders.filter(|folder| folder.exists()).map(lock).collect()
}

fn new_run(target: &Target, runs: &[Run], kind: Kind) -> Result<Run> {
    let mut roots = target.run.record.roots.clone();
    roots.extend(
        runs.iter().filter(|run| run.is_unfinished()).flat_map(|run| run.record.roots.clone()),
    );
    roots.sort_by(|one, other| one.0.cmp(&other.0));
    roots.dedup();
    let args: Vec<_> = std::env::args_os().skip(1).map(bulkhead_proto::text::as_text).collect();
    let record = RunRecord {
        name: bulkhead_changes::run_name(&random_hex::<16>()?),
        kind,
        command: format!("bulkhead {}", args.join(" ")),
        roots,
        reverted: None,
        ..target.run.record.clone()
    };
    Ok(Run { box_dir: target.run.box_dir.clone(), record })
}

/// The interrupted run that has left `own` nothing to change. It must be the one that finishes, since a run with no changes
/// cannot be taken back.
fn that_has_done_it_all<'a>(own: &Run, runs: &'a [Run], reverted: &[Reverted]) -> Option<&'a Run> {
    let is_taken_up =
        |run: &Run| reverted.iter().any(|it| it.run == run.record.name && !it.paths.is_empty());
    let is_it =
        |run: &&Run| run.is_unfinished() && run.record.kind == own.record.kind && is_taken_up(run);
    if own.folder().exists() { None } else { runs.iter().rfind(is_it) }
}

/// A redo also takes back the interrupted undos that its target had finished, or it would stop where they did.
fn is_of_an_unfinished_undo(event: &Event, target: &Target, timeline: &Timeline) -> bool {
    timeline.runs.get(event.step.run).filter(|run| run.is_unfinished()).is_some_and(|run| {
        let mut finished = target.run.record.reverted.iter().flatten();
        !event.is_undone || target.paths.is_empty() && finished.any(|it| it.run == run.record.name)
    })
}

/// The target's events, and those of any undo that has not finished, whatever their paths.
fn is_selected<'a>(target: &'a Target, timeline: &'a Timeline) -> impl Fn(&Event) -> bool + 'a {
    let is_wanted = is_wanted(target, timeline);
    move |event| is_wanted(event) || is_of_an_unfinished_undo(event, target, timeline)
}

/// Whether an event is of the target's steps and paths.
fn is_wanted<'a>(target: &'a Target, timeline: &'a Timeline) -> impl Fn(&Event) -> bool + 'a {
    let has_step = target.has_step(timeline);
    let other_ends = target.other_ends_of_renames(&target.changes(timeline));
    move |event| {
        has_step(event.step, event.is_undone)
            && (target.has_path(&event.path) || other_ends.contains(&event.path))
    }
}

/// What the plan has dealt with. A path that was left alone stays for the next undo.
fn reverted(target: &Target, timeline: &Timeline, plan: &Plan, own: &Run) -> Vec<Reverted> {
    let entry = |run: &Run, steps, paths: BTreeSet<&Path>| Reverted {
        run: run.record.name.clone(),
        steps,
        until: timeline.read_at,
        paths: paths
            .into_iter()
            .filter(|path| !plan.is_left_alone(path))
            .map(RawPath::from)
            .collect(),
    };
    let is_wanted = is_wanted(target, timeline);
    let has_step = target.has_step(timeline);
    let events = timeline.events.iter().filter(|event| is_wanted(event));
    let notes = timeline
        .left_out
        .iter()
        .filter(|it| has_step(it.step, it.is_undone) && target.has_path(&it.folder));
    // An undo also deals with paths that it need not touch, and a redo must give those back too.
    let dealt_with = target.run.record.reverted.iter().flatten().flat_map(|it| &it.paths);
    let dealt_with = dealt_with.map(|path| &**path).filter(|path| target.has_path(path));
    let paths =
        events.map(|event| &*event.path).chain(notes.map(|note| &*note.folder)).chain(dealt_with);
    let mut reverted = vec![entry(&target.run, target.steps.clone(), paths.collect())];
    for (position, run) in timeline.runs.iter().enumerate() {
        if run.is_unfinished() && run.record.name != own.record.name {
            let events = timeline.events.iter().filter(|it| {
                it.step.run == position && is_of_an_unfinished_undo(it, target, timeline)
            });
            reverted.push(entry(run, 0..=u32::MAX, events.map(|event| &*event.path).collect()));
        }
    }
    reverted
}
