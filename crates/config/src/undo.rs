//! `[undo]`: whether the earlier state of each changed file is saved, and in how much space.

use std::ops::RangeInclusive;
use std::path::Path;

use crate::document::Table;
use crate::error::Diagnostic;
use crate::labels;
use crate::limits::{self, Bytes};
use crate::model::{Label, Undo};

const DEFAULT_SIZE: Bytes = Bytes(4 << 30);
const SIZES: RangeInclusive<Bytes> = Bytes(1 << 20)..=Bytes(1 << 50);

/// What a package manager can install again.
const DEPENDENCIES: &[&str] = &["**/node_modules", "**/site-packages"];
/// What a tool can make again. A name such as `build`, `dist` or `target` alone may hold a person's work.
const CACHES: &[&str] = &[
    "**/{__pycache__,.mypy_cache,.nox,.pytest_cache,.ruff_cache,.tox,.venv}",
    "**/{.next,.nuxt,.parcel-cache,.svelte-kit,.turbo}",
    "**/{.gradle/[0-9]*,.terraform/providers,.zig-cache}",
    "**/target/{debug,doc,release,*-*-*/debug,*-*-*/release}",
];
/// Folders with one of these labels are not saved. A config that lacks the label gets these patterns.
const LEFT_OUT: [(&str, &[&str]); 2] = [("dependencies", DEPENDENCIES), ("caches", CACHES)];

pub(crate) fn read(
    table: &Table<'_>,
    labels: &[Label],
    workspace: &Path,
) -> Result<Undo, Diagnostic> {
    table.allow_only(&["enabled", "max_size"])?;
    let max_size = table.get("max_size").map_or(Ok(DEFAULT_SIZE), |entry| {
        let size = entry.literal().and_then(|text| limits::size(text.trim()));
        size.filter(|size| SIZES.contains(size)).ok_or_else(|| {
            let cause = "`undo.max_size` is not a size from 1 MiB to 1 PiB";
            Diagnostic::new(cause, "write it like `max_size = \"20GiB\"`").at(&entry.span())
        })
    })?;
    let top = labels::escape(workspace);
    let patterns = |(name, defaults): (&str, &[&str])| -> Vec<String> {
        match labels.iter().find(|label| label.name == name) {
            Some(label) => label.patterns.clone(),
            None => defaults.iter().map(|pattern| format!("{top}/{pattern}")).collect(),
        }
    };
    Ok(Undo {
        is_enabled: table.flag("enabled")?.unwrap_or(true),
        max_size,
        left_out: LEFT_OUT.into_iter().flat_map(patterns).collect(),
    })
}
