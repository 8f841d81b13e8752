//! `bulkhead clean`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_change_store::{JOURNAL, Saver};
use bulkhead_changes::Run;
use bulkhead_cli_args::changes::{Clean, Selection};
use bulkhead_config::{BoxDir, BoxDirError, HostEnv};
use bulkhead_preset::shown;

use crate::boxes::Boxes;
use crate::selection;
use crate::space::{self, Kept};
use crate::{Result, words};

pub(crate) fn clean(options: &Clean) -> Result<ExitCode> {
    let host_env = HostEnv::from_environment()?;
    let chosen = match &options.folder {
        None if options.all_projects => space::all_boxes(&host_env),
        None => vec![Boxes::find(options.config.as_deref())?],
        Some(typed) => {
            let folder = host_env.cwd.join(typed);
            let folder = bulkhead_config::resolve(&folder).unwrap_or(folder);
            let mut found = space::all_boxes(&host_env);
            found.retain(|boxes| space::folder_of(boxes) == folder);
            if found.is_empty() {
                let fix = "`bulkhead list` shows the projects";
                return Err(format!("no box has run in {}\n  fix: {fix}", folder.display()).into());
            }
            found
        }
    };
    let mut status = ExitCode::SUCCESS;
    for boxes in chosen {
        let name = shown(&space::folder_of(&boxes), &host_env);
        match clean_boxes(&boxes, options) {
            Ok(freed) => words::print(&[format!(
                "{name}: freed {}. {}",
                words::size(freed),
                what_stays(options)
            )])?,
            Err(error) => {
                bulkhead_launcher::print_error(&format!("{name} was not cleaned: {error}"));
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}

fn what_stays(options: &Clean) -> String {
    if options.everything {
        return "Its next run starts afresh.".into();
    }
    let changes = if options.changes { "" } else { "the last changes (--changes), " };
    let log = if options.log { "" } else { "the log (--log), " };
    format!("It keeps {changes}{log}history and sessions (--everything).")
}

/// Returns the space that was freed.
fn clean_boxes(boxes: &Boxes, options: &Clean) -> Result<u64> {
    let box_dirs: Vec<_> = boxes.box_dirs.iter().filter(|it| BoxDir::id_in(it).is_some()).collect();
    let lock = |box_dir: &&PathBuf| match BoxDir::lock_only(box_dir) {
        Err(BoxDirError::Busy { .. }) => Err("its box is running\n  fix: stop it first".into()),
        other => Ok(other?),
    };
    let _locks = box_dirs.iter().map(lock).collect::<Result<Vec<_>>>()?;
    let size = || space::size_of(box_dirs.iter().flat_map(|box_dir| Kept(box_dir).everything()));
    let before = size();
    for box_dir in &box_dirs {
        let kept = Kept(box_dir);
        let mut doomed = if options.everything { kept.everything() } else { kept.caches() };
        if options.log {
            doomed.extend(kept.log());
        }
        if options.changes || options.everything || !drop_earlier_runs(boxes, box_dir)? {
            doomed.extend(kept.changes());
        }
        for path in doomed {
            remove(&path).map_err(|error| format!("cannot remove {}: {error}", path.display()))?;
        }
    }
    if let Some(state) = boxes.state.as_ref().filter(|_| options.everything) {
        remove(state).map_err(|error| format!("cannot remove {}: {error}", state.display()))?;
    }
    Ok(before.saturating_sub(size()))
}

/// Keeps what a bare `undo` or `redo` would take back, and everything later. Returns false if there is no such run.
fn drop_earlier_runs(boxes: &Boxes, box_dir: &Path) -> Result<bool> {
    let mut runs = boxes.runs()?;
    runs.retain(|run| run.box_dir == box_dir);
    let last = |is_candidate| selection::select(&Selection::default(), boxes, &runs, is_candidate);
    let last_changes = last(Run::makes_changes)?.map(|(target, _)| target.run);
    let last_undo = last(|run| !run.makes_changes())?.map(|(target, _)| target.run);
    // An undo that is older than the last changes is of earlier runs, and goes with them.
    let Some(first) = last_changes.or(last_undo) else { return Ok(false) };
    let (mut saver, _) = Saver::open(first.store(), &first.record.name, JOURNAL, None)?;
    saver.drop_older_runs(0)?;
    Ok(true)
}

/// Follows no link. Go's cache has folders that even their owner cannot write.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => {
            let mut folders = vec![path.to_path_buf()];
            while let Some(folder) = folders.pop() {
                // If this fails, the removal says why.
                let _ = fs::set_permissions(&folder, PermissionsExt::from_mode(0o700));
                let is_folder = |it: &PathBuf| it.symlink_metadata().is_ok_and(|it| it.is_dir());
                folders.extend(space::children(&folder).into_iter().filter(is_folder));
            }
            fs::remove_dir_all(path)
        }
        _ => fs::remove_file(path),
    }
}
