//! `bulkhead runs`.

use std::process::ExitCode;

use bulkhead_changes::{Run, StepId, Timeline};
use bulkhead_cli_args::changes::{Runs, Selection};
use serde_json::json;

use crate::boxes::{Boxes, is_running};
use crate::report::Report;
use crate::selection;
use crate::target::Target;
use crate::{Result, words};

const RUNS_SHOWN: usize = 20;

pub(crate) fn show(options: &Runs) -> Result<ExitCode> {
    let boxes = Boxes::find(options.config.as_deref())?;
    let runs = boxes.runs()?;
    let lines = match &options.run {
        Some(id) => {
            let selection = Selection { run: Some(id.clone()), ..Selection::default() };
            match selection::select(&selection, &boxes, &runs, Run::makes_changes)? {
                Some((target, timeline)) => list_steps(&target.run, &timeline, options.json),
                None => return Err("no run has changes that are not undone".into()),
            }
        }
        None => list_runs(&runs, options)?,
    };
    words::print(&lines)?;
    Ok(ExitCode::SUCCESS)
}

fn list_runs(runs: &[Run], options: &Runs) -> Result<Vec<String>> {
    let hidden = if options.all { 0 } else { runs.len().saturating_sub(RUNS_SHOWN) };
    let (_, shown) = runs.split_at(hidden);
    let Some(first) = shown.first() else {
        return Ok(Vec::from_iter((!options.json).then(|| "No run is kept.".into())));
    };
    let timeline = selection::read(runs, first)?;
    let mut rows = vec![["RUN", "STARTED", "CHANGED", "COMMAND"].map(String::from)];
    let mut objects = Vec::new();
    for run in shown.iter().rev() {
        let (totals, mut state) = outcome(&Target::whole(run), &timeline);
        if is_running(run, runs) {
            state = "running";
        } else if run.is_unfinished() && state.is_empty() {
            state = "interrupted";
        } else if run.record.roots.is_empty() {
            state = "undo was off";
        }
        let started = words::time(run.started());
        let command = &run.record.command;
        let kind = if run.makes_changes() {
            "box".into()
        } else {
            format!("{:?}", run.record.kind).to_lowercase()
        };
        objects.push(json!({
            "id": run.id(), "kind": kind, "started": started, "command": command, "changed": totals, "state": state,
        }));
        rows.push([run.short_id().into(), started, summary(&totals, state), words::brief(command)]);
    }
    if options.json {
        return Ok(objects.iter().map(words::json_line).collect());
    }
    let mut lines = words::table(&rows);
    if hidden > 0 {
        lines.push(format!("--all also lists {}.", words::count(hidden, "earlier run")));
    }
    Ok(lines)
}

fn list_steps(run: &Run, timeline: &Timeline, as_json: bool) -> Vec<String> {
    let position = timeline.position(run);
    let mut rows = vec![["STEP", "CHANGED", "COMMAND"].map(String::from)];
    let mut objects = Vec::new();
    for step @ StepId { number, .. } in
        timeline.steps.keys().copied().filter(|it| Some(it.run) == position)
    {
        let (totals, state) =
            outcome(&Target { steps: number..=number, ..Target::whole(run) }, timeline);
        if totals.is_empty() {
            continue;
        }
        let id = words::step_id(step, timeline);
        let command = words::step_command(step, timeline);
        objects.push(json!({ "id": id, "command": command, "changed": totals, "state": state }));
        rows.push([id, summary(&totals, state), words::brief(&command)]);
    }
    if as_json { objects.iter().map(words::json_line).collect() } else { words::table(&rows) }
}

/// What the target changed, and whether that has been undone.
fn outcome(target: &Target, timeline: &Timeline) -> (Vec<String>, &'static str) {
    let whole = Target { with_undone: true, ..target.clone() };
    let totals = Report::of(&whole, timeline).totals();
    let has_step = whole.has_step(timeline);
    let events = timeline.events.iter().map(|event| (event.step, event.is_undone));
    let notes = timeline.left_out.iter().map(|note| (note.step, note.is_undone));
    let is_any_undone =
        events.chain(notes).any(|(step, is_undone)| is_undone && has_step(step, false));
    let state = if !is_any_undone {
        ""
    } else if Report::of(target, timeline).matters() {
        "partly undone"
    } else {
        "undone"
    };
    (totals, state)
}

fn summary(totals: &[String], state: &str) -> String {
    match (totals.join(", "), state) {
        (totals, "") if totals.is_empty() => "nothing".into(),
        (totals, "") => totals,
        (totals, state) => format!("{totals} ({state})").trim_start().into(),
    }
}
