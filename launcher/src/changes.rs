//! Puts a run on the box's list, covers it with a snapshot where the view cannot save its changes, and sums up what it
//! changed.

use std::collections::BTreeSet;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_changes::git;
use bulkhead_changes::snapshot::{self, SnapshotError};
use bulkhead_changes::{Change, FileChange, Kind, Overview, Run, RunRecord, Timeline};
use bulkhead_config::{Config, HostEnv};
use bulkhead_preset::Preset;
use bulkhead_proto::text::{self, as_text};
use bulkhead_review::Reviewer;

use crate::Result;
use crate::context::LaunchContext;
use crate::plan::Plan;

/// The name of a `.git` that git must not find.
const SET_ASIDE: &str = ".git-unreviewed";
/// How long the end of a run searches for those.
const STRAYS_TIMEOUT: Duration = Duration::from_secs(10);

const FILES_SHOWN: usize = 6;
const HELD_SHOWN: usize = 12;
/// Files that a person runs, or that run when a person builds, tests, installs or pushes.
#[rustfmt::skip]
const RUN_BY_NAME: &[&str] = &[
    ".envrc", ".gitlab-ci.yml", ".mise.toml", ".npmrc", "CMakeLists.txt", "Cargo.toml", "Containerfile", "Dockerfile",
    "GNUmakefile", "Gemfile", "Jenkinsfile", "Justfile", "Makefile", "Rakefile", "Taskfile.yml", "build.gradle",
    "build.gradle.kts", "build.rs", "compose.yaml", "compose.yml", "conftest.py", "docker-compose.yaml",
    "docker-compose.yml", "justfile", "makefile", "mise.toml", "noxfile.py", "package.json", "pom.xml",
    "pyproject.toml", "setup.py", "tox.ini",
];
const RUN_BY_ENDING: [&str; 6] = [".config.js", ".config.mjs", ".config.ts", ".mk", ".ps1", ".sh"];
const RUN_BY_FOLDER: [&str; 4] = [".buildkite", ".cargo", ".circleci", ".github"];

/// What a run has changed, for its summary.
#[derive(Default)]
pub(crate) struct Changed {
    /// Phrases such as "changed 3 files".
    pub totals: Vec<String>,
    /// Whole lines.
    pub details: Vec<String>,
}

/// A run that starts now. If its changes are saved one by one, its roots are not known until its box is planned.
pub(crate) fn new_run(config: &Config, command: &str) -> Result<Run> {
    let kind = if config.has_its_own_view() { Kind::Box } else { Kind::Snapshot };
    let mut roots = Vec::new();
    if kind == Kind::Snapshot && config.undo.is_enabled {
        let is_elsewhere = |root: &&PathBuf| !root.starts_with(&config.workspace);
        let repositories =
            config.roots.iter().filter(is_elsewhere).filter(|it| git::is_git_folder(it));
        roots.extend([&config.workspace].into_iter().chain(repositories).map(Into::into));
    }
    let record = RunRecord {
        name: bulkhead_changes::run_name(&text::random_hex::<16>()?),
        kind,
        command: bulkhead_masking::mask_command(command),
        workspace: (&config.workspace).into(),
        roots,
        left_out: config.undo.left_out.clone(),
        reverted: None,
    };
    Ok(Run { box_dir: config.box_dir.clone(), record })
}

/// The caller holds the box's lock. Returns warnings.
pub(crate) fn take_snapshot(config: &Config, run: &Run) -> Result<Vec<String>> {
    if run.record.kind != Kind::Snapshot || !config.undo.is_enabled {
        return Ok(Vec::new());
    }
    let runs = bulkhead_changes::list_runs(std::slice::from_ref(&run.box_dir))?;
    let previous = runs.iter().rfind(|it| it.record.kind == Kind::Snapshot && it.folder().exists());
    match snapshot::take(run, previous, config.undo.max_size.0) {
        Ok(unsaved) => Ok(Vec::from_iter(unsaved.last().map(|largest| {
            format!(
                "undo does not cover {}, such as {}: each is unreadable, or does not fit in half of `[undo] max_size`",
                count(unsaved.len(), "file"),
                shown(largest, run)
            )
        }))),
        Err(error @ SnapshotError::TooMany) => Ok(vec![format!(
            "this run cannot be undone, since {error}; add its large folders to the label `caches`"
        )]),
        Err(error) => Err(format!(
            "the project cannot be saved for undo, since {error}\n  \
             fix: free some space with `bulkhead clean`, raise `[undo] max_size`, or run with --no-undo"
        )
        .into()),
    }
}

/// Makes the stores that the files checkpoint's sandbox mounts.
pub(crate) fn create_stores(context: &LaunchContext<'_>) -> std::io::Result<()> {
    if let Some(run) = context.saved_run() {
        DirBuilder::new().recursive(true).mode(0o700).create(run.store().folder())?;
    }
    context.substitutes().map_or(Ok(()), |store| store.create())
}

/// Called by the supervisor before the files checkpoint is given this plan.
pub(crate) fn list_run(plan: &Plan<'_>) -> Result<()> {
    let Some(mut run) = plan.context.run.clone() else { return Ok(()) };
    if plan.context.saved_run().is_some() {
        run.record.roots = plan.governed.iter().map(Into::into).collect();
        run.record.left_out.clone_from(&plan.left_out);
    }
    Ok(run.save().map(drop)?)
}

/// Called once the box has stopped, while its lock is still held. `which` is the flag that finds this box.
pub(crate) fn finish(config: &Config, run: &Run, which: &str) -> Result<Changed> {
    snapshot::note_alive(run);
    snapshot::finish(run, config.undo.max_size.0)?;
    bulkhead_changes::forget_runs(&run.box_dir)?;
    if !run.folder().exists() {
        return Ok(Changed::default());
    }
    let runs = bulkhead_changes::list_runs(std::slice::from_ref(&run.box_dir))?;
    Ok(sum_up(&Timeline::read(&runs, run)?, run, which).unwrap_or_default())
}

/// Switches off each repository that the box could write with no review, and that git on the host may come to obey.
/// Returns the warnings.
pub(crate) fn set_strays_aside(
    config: &Config,
    host_env: &HostEnv,
    run: &Run,
    preset: &Preset,
    reviewer: &Reviewer,
) -> Vec<String> {
    // The search lists the work tree, which a run that has changed nothing is spared.
    let may_have_changed = run.folder().exists() || !config.undo.is_enabled;
    if preset.unreviewed.is_none() || !may_have_changed {
        return Vec::new();
    }
    let ignored = preset.ignored_everywhere(config, host_env);
    let deadline = Instant::now() + STRAYS_TIMEOUT;
    let [mut moved, mut left, mut earlier] = [const { BTreeSet::new() }; 3];
    let mut first_name = None;
    // A repository hides those inside it from git, until it is set aside.
    let has_timed_out = loop {
        let strays = reviewer.strays(config, &ignored, deadline);
        let moved_before = moved.len();
        earlier.extend(strays.earlier);
        for entry in strays.changed {
            let Ok(name) = set_aside(&entry) else {
                left.insert(entry);
                continue;
            };
            if moved.first().is_none_or(|first| entry < *first) {
                first_name = Some(name);
            }
            moved.insert(entry);
        }
        if strays.has_timed_out || moved.len() == moved_before {
            break strays.has_timed_out;
        }
    };
    let risk =
        "after a `git add`, `commit -a` or checkout outside the box, git would run what that names";
    let warning = |who: &str, strays: BTreeSet<PathBuf>, outcome: &str| {
        let first = text::printable(&shown(strays.first()?, run));
        let more = if strays.len() > 1 {
            format!(" and {} more", strays.len() - 1)
        } else {
            String::new()
        };
        Some(format!("{who} could write {first}{more} with no review, and {risk}; {outcome}"))
    };
    let renamed = format!(
        "it is now called {}, and if you trust it, rename it back and have git ignore its folder",
        first_name.unwrap_or_default()
    );
    let unfinished = format!(
        "the search for repositories among packages and cargo's output took too long; the box could write a .git there \
         with no review, and {risk}"
    );
    let warnings = [
        warning("the box", moved, &renamed),
        warning("the box", left, "delete it first"),
        warning("an earlier run", earlier, "unless it is your own, delete it first"),
        has_timed_out.then_some(unfinished),
    ];
    warnings.into_iter().flatten().collect()
}

/// Returns the new name. The box chose the path, so no link in it is followed.
fn set_aside(entry: &Path) -> std::io::Result<String> {
    use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags, openat, renameat_with, unlinkat};
    let (folder, name) =
        entry.parent().zip(entry.file_name()).ok_or(std::io::ErrorKind::NotFound)?;
    let as_a_folder = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = bulkhead_proto::open_exact(folder, as_a_folder, Mode::empty())?;
    let rename = |new: String| {
        renameat_with(&folder, name, &folder, &new, RenameFlags::NOREPLACE).map(|()| new)
    };
    let new = match rename(SET_ASIDE.into()) {
        Err(rustix::io::Errno::EXIST) => {
            rename(format!("{SET_ASIDE}-{}", text::random_hex::<4>()?))
        }
        other => other,
    }?;
    let ignore_it = || -> std::io::Result<()> {
        let inside = openat(&folder, &new, as_a_folder | OFlags::NOFOLLOW, Mode::empty())?;
        // If one stays in the way, the next call fails.
        let _ = unlinkat(&inside, ".gitignore", AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        File::from(openat(&inside, ".gitignore", flags, Mode::from_raw_mode(0o644))?)
            .write_all(b"*\n")
    };
    // This only keeps `git add` and `git clean` from taking it, and a `.git` may be a file.
    let _ = ignore_it();
    Ok(new)
}

/// Whole lines, of which there are none if no change is held. Git has new content for the `staged` files.
pub(crate) fn held(
    config: &Config,
    run: &Run,
    staged: &[PathBuf],
    which: &str,
) -> Result<Vec<String>> {
    let held = bulkhead_substitutes::Store::of_box(&config.box_dir).held()?;
    let warning = staged.split_first().map(|(first, rest)| {
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        format!(
            "bulkhead: warning: git's index has a version of {}{more} that you have not accepted, \
             and a checkout, stash or reset outside the box would put it in place",
            shown(first, run)
        )
    });
    if held.is_empty() {
        return Ok(Vec::from_iter(warning));
    }
    let mut lines = vec![format!("bulkhead: {} held for your review", count(held.len(), "change"))];
    for (substitute, proposal) in held.iter().take(HELD_SHOWN) {
        let verb = proposal.as_ref().map_or("changed", |proposal| proposal.verb());
        lines.push(format!("  {verb} {}", shown(&substitute.path, run)));
    }
    if held.len() > HELD_SHOWN {
        lines.push(format!("  and {} more", held.len() - HELD_SHOWN));
    }
    lines.push(format!("  read `bulkhead diff{which}`, and then run `bulkhead accept{which}` or `bulkhead undo{which} PATH`"));
    lines.extend(warning);
    Ok(lines)
}

fn sum_up(timeline: &Timeline, run: &Run, which: &str) -> Option<Changed> {
    let position = timeline.position(run)?;
    let changes = timeline.changes(|event| event.step.run == position && !event.is_undone);
    let Overview { mut files, repositories, refs, .. } =
        Overview::of(&changes, timeline.runs.get(position)?, timeline);
    files.retain(|file| !file.change.is_of_a_folder());
    files.sort_by_key(|FileChange { change, .. }| {
        (!is_likely_run(change, run), !change.after().is_absent())
    });

    let mut changed = Changed::default();
    if !files.is_empty() {
        changed.totals.push(format!("changed {}", count(files.len(), "file")));
    }
    for repository in repositories.iter().filter(|it| it.after().is_absent()) {
        changed.totals.push(format!("deleted the repository {}", shown(&repository.path, run)));
    }
    if !refs.is_empty() {
        changed.totals.push(format!("moved {}", count(refs.len(), "git ref")));
    }
    for file @ FileChange { change, .. } in files.iter().take(FILES_SHOWN) {
        let note = if is_likely_run(change, run) { " (read it before you run it)" } else { "" };
        changed.details.push(format!("  {} {}{note}", file.verb(), shown(&change.path, run)));
    }
    if files.len() > FILES_SHOWN {
        changed.details.push(format!("  and {} more", files.len() - FILES_SHOWN));
    }
    if !changed.totals.is_empty() {
        changed.details.push(format!(
            "  `bulkhead diff{which}` shows the changes, and `bulkhead undo{which}` takes them back"
        ));
    }
    Some(changed)
}

fn is_likely_run(change: &Change, run: &Run) -> bool {
    let path = shown(&change.path, run);
    let mut names = path.rsplit('/');
    let name = names.next().unwrap_or_default();
    let is_executable = change.after().file().is_some_and(|file| file.mode & 0o111 != 0);
    let is_known = RUN_BY_NAME.contains(&name)
        || RUN_BY_ENDING.iter().any(|ending| name.ends_with(ending))
        || names
            .any(|folder| RUN_BY_FOLDER.contains(&folder) || folder == ".git" && name == "config");
    (is_executable || is_known) && !change.after().is_absent()
}

fn shown(path: &Path, run: &Run) -> String {
    as_text(path.strip_prefix(&*run.record.workspace).unwrap_or(path))
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
