//! Reads `[checkpoint.<role>]`, which names a program to run in place of a built-in checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_service_spec::Service;

use crate::context::LoadContext;
use crate::document::Table;
use crate::error::Diagnostic;
use crate::model::{Config, Grant, List, Process};
use crate::paths::Resolved;
use crate::process;

pub(crate) fn read(
    context: &mut LoadContext<'_>,
    checkpoint: &Table<'_>,
    workspace: &Path,
) -> Result<BTreeMap<String, Process>, Diagnostic> {
    checkpoint.allow_only(&Service::checkpoint_names())?;
    let mut replacements = BTreeMap::new();
    for entry in &checkpoint.entries {
        let table = entry.table()?;
        table.allow_only(&["command", "env", "filesystem"])?;
        table.table("filesystem")?.allow_only(&["read", "read_file"])?;
        let mut process =
            process::read(context, &format!("[{}]", entry.full_key), &table, workspace)?;
        // When the program is an interpreter, its script is the real code, so that is granted too.
        if let Some(word) = process.args.iter_mut().find(|word| !word.starts_with('-'))
            && let Ok(Resolved { written, path, .. }) =
                context.stack.bases(&entry.key.span).resolve(word)
            && path.is_file()
        {
            *word = path.to_string_lossy().into();
            let through_link = Some(written).filter(|written| *written != path);
            process.grants.push(Grant {
                list: List::ReadFile,
                path,
                through_link,
                is_folder: false,
                from_preset: false,
                credential_store: None,
            });
        }
        replacements.insert(entry.key.value.to_owned(), process);
    }
    Ok(replacements)
}

/// Refuses a replacement checkpoint whose files overlap a path that the box can write. The
/// replacement has its role's authority, so the box must not be able to change its code. It
/// also must not read the project through a grant.
pub(crate) fn check_not_writable(config: &Config, writable: &[&PathBuf]) -> Result<(), Diagnostic> {
    for process in config.checkpoints.values() {
        let programs =
            [&process.program].into_iter().chain(&process.interpreters).map(|file| &file.found);
        let granted =
            process.grants.iter().map(|grant| grant.through_link.as_ref().unwrap_or(&grant.path));
        // Any word may be a path, or a list of them, to load code from. The program starts in `/`.
        let words =
            process.args.iter().chain(process.env.values()).flat_map(|word| word.split([':', '=']));
        let named = words.map(|word| Path::new("/").join(word));
        for path in programs.chain(granted).cloned().chain(named) {
            let Ok(Resolved { path, links, .. }) = Resolved::new(path) else { continue };
            let mut all = links.iter().chain([&path]);
            if let Some((path, place)) = all.find_map(|path| {
                Some((path, writable.iter().find(|place| path.starts_with(place))?))
            }) {
                return Err(overlap_error(process, path, "in", place));
            }
        }
        for Grant { path, .. } in &process.grants {
            if let Some(place) = writable.iter().find(|place| place.starts_with(path)) {
                return Err(overlap_error(process, path, "around", place));
            }
        }
    }
    Ok(())
}

fn overlap_error(process: &Process, path: &Path, how: &str, place: &Path) -> Diagnostic {
    let table = &process.table;
    let path = path.display();
    let place = place.display();
    let cause = format!("`{table}` uses {path}, which is {how} {place}, where the box may write");
    Diagnostic::new(
        cause,
        "keep a checkpoint's files apart from the workspace, the roots and every write grant",
    )
}
