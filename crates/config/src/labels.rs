//! `[labels]`: names for sets of files, which a policy reads as `input.labels.<name>`.

use std::path::{Path, PathBuf};

use bulkhead_proto::text::as_text;

use crate::document::{Entry, Table, Text, policy_names, refusing};
use crate::error::Diagnostic;
use crate::layer::LayerStack;
use crate::model::Label;
use crate::paths::{PathBases, Resolved};

const MAX_PATTERNS: usize = 256;
const MAX_PATTERN_BYTES: usize = 1024;
const WILDCARDS: [char; 5] = ['*', '?', '[', '{', '\\'];

/// A relative pattern starts at `top`. But a run in a subfolder may write only there, so `writable = ["."]` means
/// its `workspace`.
pub(crate) fn read(
    labels: &Table<'_>,
    stack: &LayerStack<'_>,
    top: &Path,
    workspace: &Path,
) -> Result<Vec<Label>, Diagnostic> {
    let label = |(name, entry): (String, &Entry<'_>)| {
        let texts = entry.texts()?;
        if texts.len() > MAX_PATTERNS {
            let cause = format!("`{}` has {} patterns", entry.full_key, texts.len());
            return Err(
                Diagnostic::new(cause, format!("write at most {MAX_PATTERNS}")).at(&entry.span())
            );
        }
        let key = format!("`{}` pattern", entry.full_key);
        let starts = texts.iter().flat_map(|text| {
            let start = if name == "writable" && text.value == "." { workspace } else { top };
            let further = stack.enclosing_projects(&text.span).iter().map(PathBuf::as_path);
            [start].into_iter().chain(further).map(move |start| (text, start))
        });
        let found = starts.map(|(text, start)| {
            pattern(text, start, &stack.bases(&text.span))
                .map_err(|diagnostic| refusing(&key, text, diagnostic))
        });
        let (patterns, places) = found.collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
        Ok(Label { name, patterns, places })
    };
    policy_names(labels, "label")?.into_iter().zip(&labels.entries).map(label).collect()
}

/// Returns the pattern as an absolute glob, and the path before its first wildcard.
fn pattern(
    text: &Text<'_>,
    start: &Path,
    path_bases: &PathBases<'_>,
) -> Result<(String, PathBuf), Diagnostic> {
    let (base, rest) = match (text.value.strip_prefix("~/"), text.value.strip_prefix('/')) {
        (Some(rest), _) => (path_bases.home, rest),
        (_, Some(rest)) => (Path::new("/"), rest),
        _ => (start, text.value),
    };
    let names: Vec<&str> = rest.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    if text.value.is_empty()
        || text.value.len() > MAX_PATTERN_BYTES
        || text.value.starts_with('!')
        || names.contains(&"..")
    {
        let cause = format!("it is empty, over {MAX_PATTERN_BYTES} bytes, negated, or has `..`");
        return Err(Diagnostic::new(cause, "write a glob such as \"customers/**\""));
    }
    let (plain, wild) =
        names.split_at(names.iter().take_while(|name| !name.contains(WILDCARDS)).count());
    // A file is decided by its real path, so a label on a linked folder must be on its target.
    let written = base.iter().chain(plain.iter().map(std::ffi::OsStr::new)).collect();
    let place = Resolved::new(path_bases.mapped(written))?.path;
    let start = escape(&place);
    let glob =
        [start.as_str()].into_iter().chain(wild.iter().copied()).collect::<Vec<_>>().join("/");
    globset::Glob::new(&glob).map_err(|error| {
        Diagnostic::new(error.kind().to_string(), "correct it, or put `\\` before the character")
    })?;
    Ok((glob, place))
}

/// A glob that matches only this path, and has no `/` at its end.
pub(crate) fn escape(path: &Path) -> String {
    globset::escape(as_text(path).trim_end_matches('/')).replace('\\', r"\\")
}
