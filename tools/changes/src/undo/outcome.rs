//! Says what an undo has done, or would do.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_changes::git::{GitFolders, RefMove};
use bulkhead_changes::{Kind, Node};
use bulkhead_cli_args::changes::How;

use super::plan::{Action, LaterEdits, Plan};
use crate::report::Report;
use crate::target::Target;
use crate::words;

/// Unless it is a dry run, only this many plain restorations and removals are listed.
const PATHS_SHOWN: usize = 20;

pub(super) struct Outcome<'a> {
    pub kind: Kind,
    pub how: How,
    pub target: &'a Target,
    /// What the target had changed.
    pub report: &'a Report<'a>,
    pub plan: &'a Plan,
    /// The command of the run, or of its one step.
    pub command: String,
}

impl Outcome<'_> {
    /// `flag` is what another verb needs in order to find this box.
    pub fn lines(&self, flag: &str) -> Vec<String> {
        let Self { kind, how, target, plan, .. } = *self;
        let run = &target.run;
        let mut lines = vec![self.heading()];
        lines.extend(self.files());
        lines.extend(self.git());
        let outermost =
            |path: &&PathBuf| path.parent().is_none_or(|it| !plan.kept_folders.contains(it));
        for folder in plan.kept_folders.iter().filter(outermost) {
            lines.push(format!(
                "  kept      {}/, which holds other files",
                words::path(folder, run)
            ));
        }
        for folder in self.report.left_out.keys() {
            let folder = words::path(folder, run);
            lines.push(format!("  not saved {folder}/ stays as it is; its tool can make it again"));
        }
        if !plan.left_alone.is_empty() {
            lines.push("Left alone:".into());
        }
        for (path, obstacle) in &plan.left_alone {
            lines.push(format!("  {}: {obstacle}", words::path(path, run)));
        }
        if !how.force && plan.left_alone.values().any(|obstacle| obstacle.yields_to_force()) {
            lines.push(
                "The same command with --force replaces those too, and first saves them.".into(),
            );
        }
        if run.record.kind == Kind::Snapshot {
            lines.push("The run was covered by a snapshot, so this includes edits made outside the box while it ran.".into());
        }
        if !how.dry_run && !plan.actions.is_empty() && kind == Kind::Undo {
            lines.push(format!("`bulkhead redo{flag}` reverses this."));
        }
        lines
    }

    fn heading(&self) -> String {
        let Target { run, steps, .. } = self.target;
        let id = run.short_id();
        let verb = match (self.kind == Kind::Undo, self.how.dry_run) {
            (true, true) => "Would undo",
            (true, false) => "Undid",
            (false, true) => "Would reverse",
            (false, false) => "Reversed",
        };
        if self.plan.actions.is_empty() && !self.plan.left_alone.is_empty() {
            return format!("Nothing of run {id} can be taken back now.");
        }
        let part = if self.plan.left_alone.is_empty() && self.target.paths.is_empty() {
            ""
        } else {
            " part of"
        };
        let subject = if self.target.is_whole_run() {
            format!("run {id}")
        } else if steps.start() == steps.end() {
            format!("step {id}.{}", steps.start())
        } else {
            format!("the steps from {id}.{}", steps.start())
        };
        format!("{verb}{part} {subject}: {}", words::brief(&self.command))
    }

    fn files(&self) -> Vec<String> {
        let run = &self.target.run;
        let git = GitFolders::of(run);
        let is_listed = |path: &Path, action: &Action| {
            let is_only_a_folder =
                [&action.now, &action.wanted].iter().all(|it| it.is_folder() || it.is_absent());
            let has_a_listed_child = || self.plan.below(path).next().is_some();
            git.classify(path).is_none() && !(is_only_a_folder && has_a_listed_child())
        };
        let moved: BTreeMap<_, _> = self.plan.renames.iter().cloned().collect();
        let new_names: BTreeSet<_> = moved.values().collect();
        let mut merged = Vec::new();
        let mut plain = Vec::new();
        for (path, action) in
            self.plan.actions.iter().filter(|(path, action)| is_listed(path, action))
        {
            let mut name = words::path(path, run);
            if let Some(new) = moved.get(path) {
                name += &format!(" (was {})", words::path(new, run));
            }
            match action.wanted {
                Node::Absent if new_names.contains(path) => {}
                _ if action.later_edits == LaterEdits::Merged => {
                    merged.push(format!("  merged    {name}, with the edits made since"))
                }
                _ if action.later_edits == LaterEdits::Replaced => {
                    merged.push(format!("  replaced  {name}, whose later edits a redo brings back"))
                }
                Node::Absent => plain.push(format!("  removed   {name}")),
                _ => plain.push(format!("  restored  {name}")),
            }
        }
        if !self.how.dry_run && plain.len() > PATHS_SHOWN {
            let rest = plain.split_off(PATHS_SHOWN).len();
            plain.push(format!("  and {rest} more"));
        }
        [merged, plain].concat()
    }

    fn git(&self) -> Vec<String> {
        let run = &self.target.run;
        let git = GitFolders::of(run);
        let mut counts = BTreeMap::new();
        for folder in self.plan.actions.keys().filter_map(|path| git.folder_of(path)) {
            *counts.entry(folder).or_insert(0) += 1;
        }
        let mut lines = Vec::new();
        for (folder, count) in counts {
            let name = words::path(folder, run);
            lines.push(match self.plan.actions.get(folder) {
                Some(action) if action.wanted.is_absent() => {
                    format!("  removed   the git repository {name}")
                }
                Some(action) if action.now.is_absent() => {
                    format!("  restored  the git repository {name}")
                }
                _ => format!("  restored  {count} of git's files in {name}"),
            });
        }
        let is_back = |moved: &&RefMove| !self.plan.is_left_alone(&moved.git_folder);
        for moved in self.report.overview.refs.iter().filter(is_back) {
            if let Some(before) = &moved.before {
                lines.push(format!(
                    "  restored  the ref {} to {}",
                    moved.name,
                    words::ref_value(before)
                ));
            }
        }
        lines
    }
}
