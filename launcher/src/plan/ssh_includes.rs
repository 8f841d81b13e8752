//! Finds the files that the system's ssh config includes.
//!
//! ssh stops at one that belongs to neither root nor its user, and in a user namespace root's files are `nobody`'s.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_preset::read_text;
use globset::Glob;

use super::System;

const FOLDER: &str = "/etc/ssh";
const MAX_FILES: usize = 64;

/// Returns each file's canonical path and its text. It takes only files that a box can read anyway.
pub(super) fn find(system: &System) -> BTreeMap<PathBuf, String> {
    let is_public = |path: &PathBuf| {
        let is_open = |it: &Path| it.metadata().is_ok_and(|found| found.mode() & 0o004 != 0);
        system.holds(path) && path.ancestors().all(is_open)
    };
    let mut found = BTreeMap::new();
    let mut waiting = Vec::from_iter(read_text(&Path::new(FOLDER).join("ssh_config")));
    while let Some(config) = waiting.pop() {
        for path in config.lines().flat_map(included).filter(is_public) {
            if found.len() < MAX_FILES
                && !found.contains_key(&path)
                && let Some(text) = read_text(&path)
            {
                waiting.push(text.clone());
                found.insert(path, text);
            }
        }
    }
    found
}

fn included(line: &str) -> Vec<PathBuf> {
    let is_a_separator = |it: char| it.is_whitespace() || it == '=';
    let Some((keyword, rest)) = line.trim_start().split_once(is_a_separator) else {
        return Vec::new();
    };
    if !keyword.eq_ignore_ascii_case("include") {
        return Vec::new();
    }
    let patterns = shlex::split(rest.trim_start_matches(is_a_separator)).unwrap_or_default();
    patterns
        .iter()
        .filter_map(|pattern| matching(&Path::new(FOLDER).join(pattern)))
        .flatten()
        .collect()
}

/// Only the last name may be a pattern.
fn matching(pattern: &Path) -> Option<Vec<PathBuf>> {
    let name = Glob::new(pattern.file_name()?.to_str()?).ok()?.compile_matcher();
    let entries = pattern.parent()?.read_dir().ok()?.flatten();
    let entries = entries.filter(|entry| name.is_match(entry.file_name()));
    Some(entries.filter_map(|entry| entry.path().canonicalize().ok()).collect())
}
