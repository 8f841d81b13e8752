//! `[checkpoint.<role>]`: a program that takes the place of one of the box's own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::document::Table;
use crate::error::Problem;
use crate::load::Context;
use crate::model::{Config, Grant, List, Process};
use crate::paths::overlap;
use crate::process;

pub const ROLES: [&str; 5] = ["egress", "files", "mcp", "python", "shell"];

pub(crate) fn read(
    context: &mut Context<'_>,
    checkpoint: &Table<'_>,
    workspace: &Path,
) -> Result<BTreeMap<String, Process>, Problem> {
    checkpoint.allow_only(&ROLES, &[])?;
    let mut replacements = BTreeMap::new();
    for entry in &checkpoint.entries {
        let table = entry.table()?;
        table.allow_only(&["command", "env", "filesystem"], &[])?;
        table.table("filesystem")?.allow_only(&["read", "read_file"], &[])?;
        let mut process =
            process::read(context, &format!("[{}]", entry.full_key), &table, workspace)?;
        // An interpreter's script is as much the program as the interpreter is.
        if let Some((word, path)) =
            process.args.iter_mut().find(|word| !word.starts_with('-')).and_then(|word| {
                let path = context.anchors.resolve(word).ok()?.path;
                path.is_file().then_some((word, path))
            })
        {
            *word = path.to_string_lossy().into();
            process.grants.push(Grant {
                list: List::ReadFile,
                path,
                through_link: None,
                is_folder: false,
                credential_store: None,
            });
        }
        replacements.insert(entry.key.value.to_owned(), process);
    }
    Ok(replacements)
}

/// A replacement holds its role's authority, so the box must have no way to change its code. Nor may it
/// read the project through a grant.
pub(crate) fn check_apart(config: &Config, writable: &[&PathBuf]) -> Result<(), Problem> {
    for process in config.checkpoints.values() {
        let programs = [&process.program].into_iter().chain(&process.interpreters);
        let paths = programs
            .flat_map(|file| [&file.found, &file.path])
            .chain(process.grants.iter().map(|grant| &grant.path));
        for path in paths {
            if let Some(place) = writable.iter().find(|place| overlap(path, place)) {
                let (table, path, place) = (&process.table, path.display(), place.display());
                let cause = format!(
                    "`{table}` uses {path}, which is in or around {place}, where the box may write"
                );
                return Err(Problem::new(
                    cause,
                    "keep a checkpoint's files apart from the workspace, the roots and every write grant",
                ));
            }
        }
    }
    Ok(())
}
