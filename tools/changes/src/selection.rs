//! Turns `--run`, `--step`, `--from-step` and paths into a target.

use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use bulkhead_change_store::JOURNAL;
use bulkhead_changes::{Run, StepId, Timeline};
use bulkhead_cli_args::changes::Selection;

use crate::Result;
use crate::boxes::Boxes;
use crate::report::Report;
use crate::target::Target;

/// `None` if the selection names no run, and none that `is_candidate` has any change left.
pub(crate) fn select(
    selection: &Selection,
    boxes: &Boxes,
    runs: &[Run],
    is_candidate: fn(&Run) -> bool,
) -> Result<Option<(Target, Timeline)>> {
    let paths: Vec<_> = absolute_paths(&selection.paths, boxes);
    let step = selection.step.as_deref().or(selection.from_step.as_deref());
    let (run_of_step, number) = step.map(parse_step).transpose()?.unzip();
    let found = match run_of_step.flatten().or(selection.run.as_deref()).filter(|id| *id != "last")
    {
        Some(id) => {
            let run = find_run(id, runs, boxes)?;
            Some((Target { paths, ..Target::whole(run) }, read(runs, run)?))
        }
        None => {
            let is_meant =
                |run: &Run| is_candidate(run) && boxes.is_meant(&run.record.workspace, &paths);
            last_with_changes(runs, &paths, is_meant)?
        }
    };
    let Some((mut target, timeline)) = found else { return Ok(None) };
    if let Some(number) = number {
        let run = timeline.position(&target.run).unwrap_or_default();
        if !timeline.steps.contains_key(&StepId { run, number }) {
            let id = target.run.short_id();
            let fix = format!("`bulkhead runs{} {id}` lists its steps", boxes.flag);
            return Err(format!("run {id} has no step {number}\n  fix: {fix}").into());
        }
        target.steps = number..=if selection.step.is_some() { number } else { u32::MAX };
    }
    Ok(Some((target, timeline)))
}

pub(crate) fn read(runs: &[Run], first: &Run) -> Result<Timeline> {
    let fix = "remove that run's folder, or drop all saved changes with `bulkhead clean --changes`";
    Ok(Timeline::read(runs, first).map_err(|error| format!("{error}\n  fix: {fix}"))?)
}

/// The last run whose changes matter, or else the last that has any.
fn last_with_changes(
    runs: &[Run],
    paths: &[PathBuf],
    is_candidate: impl Fn(&Run) -> bool,
) -> Result<Option<(Target, Timeline)>> {
    let mut candidates: Vec<_> =
        runs.iter().filter(|run| is_candidate(run) && run.folder().exists()).collect();
    // Runs can overlap, so they are ordered by their last change. One that still has no journal is going on.
    candidates.sort_by_cached_key(|run| {
        let last_change =
            run.folder().join(JOURNAL).metadata().and_then(|journal| journal.modified());
        last_change.unwrap_or_else(|_| SystemTime::now())
    });
    // Each timeline goes twice as far back, so that neither the usual case nor a long search reads much in vain.
    let mut count = 1;
    let mut minor = None;
    loop {
        let newest = candidates.split_off(candidates.len().saturating_sub(count));
        let Some(first) = newest.iter().min_by_key(|run| run.started()) else {
            break;
        };
        let timeline = read(runs, first)?;
        for run in newest.iter().rev() {
            let target = Target { paths: paths.into(), ..Target::whole(run) };
            let report = Report::of(&target, &timeline);
            if report.matters() {
                return Ok(Some((target, timeline)));
            } else if minor.is_none() && !report.is_empty() {
                minor = Some(target);
            }
        }
        count *= 2;
    }
    let Some(target) = minor else { return Ok(None) };
    let timeline = read(runs, &target.run)?;
    Ok(Some((target, timeline)))
}

fn find_run<'a>(id: &str, runs: &'a [Run], boxes: &Boxes) -> Result<&'a Run> {
    let found: Vec<_> =
        runs.iter().filter(|run| !id.is_empty() && run.id().starts_with(id)).collect();
    let fix = format!("`bulkhead runs{} --all` lists those that are kept", boxes.flag);
    match found.as_slice() {
        [run] => Ok(run),
        [] => Err(format!("there is no run {id:?}\n  fix: {fix}").into()),
        _ => Err(format!("several runs begin with {id:?}\n  fix: give more of the id").into()),
    }
}

/// Returns the run's id, if it is given, and the step's number.
fn parse_step(text: &str) -> Result<(Option<&str>, u32)> {
    let (run, number) =
        text.split_once('.').map_or((None, text), |(run, number)| (Some(run), number));
    let fix = "write it as `bulkhead diff` shows it, such as 3f2a91c0.4, or give only its number";
    Ok((run, number.parse().map_err(|_| format!("{text:?} is not a step\n  fix: {fix}"))?))
}

pub(crate) fn absolute_paths(typed: &[PathBuf], boxes: &Boxes) -> Vec<PathBuf> {
    typed.iter().flat_map(|path| absolute(path, boxes)).collect()
}

/// The path as it is typed, and with its folder resolved. It need not exist, and may itself be a link.
fn absolute(typed: &Path, boxes: &Boxes) -> Vec<PathBuf> {
    let mut path = PathBuf::new();
    for name in boxes.host_env.cwd.join(typed).components() {
        if name == Component::ParentDir {
            path.pop();
        } else {
            path.push(name);
        }
    }
    let resolved = path.parent().zip(path.file_name());
    let resolved = resolved.and_then(|(folder, name)| Some(folder.canonicalize().ok()?.join(name)));
    resolved.into_iter().chain([path]).collect()
}
