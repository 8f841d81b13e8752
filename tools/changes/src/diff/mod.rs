//! `bulkhead diff`.

mod held;
mod pager;
mod patch;

use std::collections::BTreeSet;
use std::process::ExitCode;

use bulkhead_changes::git::RefMove;
use bulkhead_changes::{FileChange, Kind, Run, StepId, Timeline};
use bulkhead_cli_args::changes::Diff;
use bulkhead_launcher::style::Style;
use serde_json::{Value, json};

use crate::boxes::{Boxes, is_running};
use crate::held::{Held, Shown};
use crate::report::Report;
use crate::selection;
use crate::{Result, words};
use pager::Pager;
use patch::Patch;

/// A file that many commands have changed is shown with the last of them.
const STEPS_SHOWN: usize = 5;
const STAGED_PATHS_SHOWN: usize = 5;

struct Printer<'a> {
    run: &'a Run,
    timeline: &'a Timeline,
    out: Pager,
}

/// A change that has no patch.
struct Note {
    text: String,
    json: Value,
    steps: Vec<StepId>,
}

pub(crate) fn show(options: &Diff) -> Result<ExitCode> {
    let boxes = Boxes::find(options.selection.config.as_deref())?;
    let runs = boxes.runs()?;
    let selected = selection::select(&options.selection, &boxes, &runs, Run::makes_changes)?;
    let mut all_held = crate::held::list(
        &boxes,
        &runs,
        &selection::absolute_paths(&options.selection.paths, &boxes),
    )?;
    if let Some((target, timeline)) = selected.as_ref().filter(|_| options.selection.names_a_run())
    {
        all_held.retain(|held| target.has_made(&held.substitute.author, timeline));
    }
    if selected.is_none() && all_held.is_empty() {
        let place = if options.selection.paths.is_empty() { "" } else { " there" };
        bulkhead_launcher::output::print(&[format!(
            "No run has changes{place} that are not undone."
        )]);
        return Ok(ExitCode::SUCCESS);
    }
    let mut out = Pager::open(!options.no_pager && !options.json);
    if options.json {
        held::json(&mut out, &all_held);
    } else if !all_held.is_empty() {
        held::heading(&mut out, &all_held, &boxes.flag);
        if options.stat {
            held::stat(&mut out, &all_held)
        } else {
            held::patches(&mut out, &all_held)
        }
        selected.iter().for_each(|_| out.line(Style::Plain, ""));
    }
    if !options.stat {
        Shown::note(&all_held)?;
    }
    let Some((mut target, timeline)) = selected else {
        return Ok(out.finish().map(|()| ExitCode::SUCCESS)?);
    };
    target.with_undone = Report::of(&target, &timeline).is_empty();
    let report = Report::of(&target, &timeline);
    let mut printer = Printer { run: &target.run, timeline: &timeline, out };
    if options.json {
        printer.json(&report);
    } else {
        let state = if target.run.record.roots.is_empty() {
            " · undo was off"
        } else if report.is_empty() {
            " · no changes"
        } else if target.with_undone {
            " · undone"
        } else if is_running(&target.run, &runs) {
            " · still running"
        } else {
            ""
        };
        printer.heading(state, &report);
        printer.later_left_out();
        if options.stat { printer.stat(&report) } else { printer.patches(&report) }
    }
    printer.out.finish()?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn print_patches(all: &[Held]) -> Result<()> {
    let mut out = Pager::open(false);
    held::patches(&mut out, all);
    out.line(Style::Plain, "");
    Ok(out.finish()?)
}

impl Printer<'_> {
    fn heading(&mut self, state: &str, report: &Report<'_>) {
        let run = self.run;
        let started = words::time(run.started());
        let command = words::brief(&run.record.command);
        self.out
            .line(Style::Yellow, &format!("run {} · {started} · {command}{state}", run.short_id()));
        if run.record.kind == Kind::Snapshot {
            self.out.line(Style::Dim, "These come from a snapshot, so they include edits made outside the box during the run.");
        }
        for Note { text, steps, .. } in self.notes(report) {
            self.out.line(Style::Plain, "");
            self.steps(&steps);
            self.out.line(Style::Bold, &text);
        }
    }

    /// A later run that changed only such folders is passed over, so it is named here.
    fn later_left_out(&mut self) {
        let position = self.timeline.position(self.run);
        let later = self
            .timeline
            .left_out
            .iter()
            .filter(|it| Some(it.step.run) > position && !it.is_undone);
        let folders: BTreeSet<_> =
            later.map(|note| words::path(&note.folder, self.run) + "/").collect();
        if !folders.is_empty() {
            let folders = words::brief(&Vec::from_iter(folders).join(", "));
            self.out.line(Style::Plain, "");
            self.out.line(
                Style::Dim,
                &format!("Later runs changed folders that are not saved: {folders}"),
            );
        }
    }

    fn patches(&mut self, report: &Report<'_>) {
        for file in &report.overview.files {
            for Patch { steps, lines, .. } in
                patch::patches(file, self.run, &self.timeline.contents)
            {
                if self.out.is_closed() {
                    return;
                }
                self.out.line(Style::Plain, "");
                self.steps(&steps);
                lines.iter().for_each(|(style, line)| self.out.line(*style, line));
            }
        }
    }

    fn stat(&mut self, report: &Report<'_>) {
        let mut rows = Vec::new();
        let mut all_added = 0;
        let mut all_removed = 0;
        for file in &report.overview.files {
            let (added, removed, _) = self.measure(file);
            all_added += added;
            all_removed += removed;
            let path = words::path(&file.change.path, self.run);
            let old =
                file.renamed_from.as_ref().map(|old| words::path(&old.path, self.run) + " => ");
            let lines =
                if added + removed == 0 { String::new() } else { format!("+{added} -{removed}") };
            let last_step =
                file.steps().last().map(|step| self.step_line(*step)).unwrap_or_default();
            rows.push([
                format!(" {}", file.verb()),
                old.unwrap_or_default() + &path,
                lines,
                last_step,
            ]);
        }
        if !rows.is_empty() {
            self.out.line(Style::Plain, "");
            words::table(&rows).iter().for_each(|line| self.out.line(Style::Plain, line));
            let files = words::count(rows.len(), "path");
            self.out.line(Style::Plain, &format!(" {files} changed, +{all_added} -{all_removed}"));
        }
    }

    fn json(&mut self, report: &Report<'_>) {
        let notes = self.notes(report).into_iter().map(|note| (note.json, note.steps));
        let files = report.overview.files.iter().map(|file| {
            let (added, removed, patch) = self.measure(file);
            let from = file.renamed_from.as_ref().map(|old| words::path(&old.path, self.run));
            let object = json!({
                "kind": if file.change.is_of_a_folder() { "folder" } else { "file" },
                "path": words::path(&file.change.path, self.run), "change": file.verb(), "from": from,
                "lines_added": added, "lines_removed": removed, "patch": patch,
            });
            (object, file.steps())
        });
        for (mut object, steps) in notes.chain(files).collect::<Vec<_>>() {
            let step = |step: &StepId| {
                let command = words::step_command(*step, self.timeline);
                json!({ "id": words::step_id(*step, self.timeline), "command": command })
            };
            if let Some(fields) = object.as_object_mut() {
                fields.insert("run".into(), self.run.id().into());
                fields.insert("steps".into(), steps.iter().map(step).collect());
            }
            self.out.line(Style::Plain, &words::json_line(&object));
        }
    }

    /// The numbers of added and removed lines, and the patch's text.
    fn measure(&self, file: &FileChange) -> (usize, usize, String) {
        let patches = patch::patches(file, self.run, &self.timeline.contents);
        let lines = patches.iter().flat_map(|patch| &patch.lines);
        let text = lines.map(|(_, line)| format!("{line}\n")).collect();
        (patches.iter().map(|it| it.added).sum(), patches.iter().map(|it| it.removed).sum(), text)
    }

    fn notes(&self, report: &Report<'_>) -> Vec<Note> {
        let mut notes = Vec::new();
        for repository in &report.overview.repositories {
            let path = words::path(&repository.path, self.run);
            let change = if repository.after().is_absent() { "deleted" } else { "added" };
            let json = json!({ "kind": "repository", "path": path, "change": change });
            let text = format!("{change} the git repository {path}");
            notes.push(Note { text, json, steps: repository.steps() });
        }
        notes.extend(report.overview.refs.iter().map(|moved| self.ref_note(moved)));
        for (index, staged) in report.staged() {
            let path = words::path(&index.path, self.run);
            let mut text = format!("changed git's index {path}");
            if let Some(staged) = &staged {
                let (shown, rest) = staged.split_at(staged.len().min(STAGED_PATHS_SHOWN));
                text += &format!(" for {}", shown.join(", "));
                if !rest.is_empty() {
                    text += &format!(" and {} more", rest.len());
                }
            }
            let json = json!({ "kind": "index", "path": path, "staged": staged });
            notes.push(Note { text, json, steps: index.steps() });
        }
        if report.overview.other_git_files > 0 {
            let text = format!(
                "changed {} of git's objects, logs and other files",
                report.overview.other_git_files
            );
            let json = json!({ "kind": "git_files", "count": report.overview.other_git_files });
            notes.push(Note { text, json, steps: Vec::new() });
        }
        for (folder, steps) in &report.left_out {
            let path = words::path(folder, self.run);
            let text =
                format!("changed {path}/, which holds dependencies or a cache and is not saved");
            let json = json!({ "kind": "left_out", "path": path });
            notes.push(Note { text, json, steps: steps.iter().copied().collect() });
        }
        notes
    }

    fn ref_note(&self, RefMove { git_folder, name, before, after, steps }: &RefMove) -> Note {
        let short = |value: &String| words::ref_value(value).to_owned();
        let mut text = match (before.as_ref().map(short), after.as_ref().map(short)) {
            (Some(before), Some(after)) => format!("moved the ref {name} from {before} to {after}"),
            (Some(before), None) => format!("deleted the ref {name}, which was at {before}"),
            (None, after) => format!("added the ref {name} at {}", after.unwrap_or_default()),
        };
        let path = words::path(git_folder, self.run);
        if path != ".git" {
            text += &format!(" in {path}");
        }
        let json =
            json!({ "kind": "ref", "path": path, "ref": name, "before": before, "after": after });
        Note { text, json, steps: steps.clone() }
    }

    fn steps(&mut self, steps: &[StepId]) {
        let (earlier, shown) = steps.split_at(steps.len().saturating_sub(STEPS_SHOWN));
        if !earlier.is_empty() {
            self.out
                .line(Style::Yellow, &format!("# {}", words::count(earlier.len(), "earlier step")));
        }
        for step in shown {
            self.out.line(Style::Yellow, &format!("# {}", self.step_line(*step)));
        }
    }

    fn step_line(&self, step: StepId) -> String {
        let command = words::brief(&words::step_command(step, self.timeline));
        format!("{}  {command}", words::step_id(step, self.timeline))
    }
}
