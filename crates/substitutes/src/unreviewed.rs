//! Knows by their names the folders in which the default policy may leave git's files unreviewed: `node_modules`,
//! `site-packages` and cargo's output. Nothing that git obeys elsewhere may lead into one.
//!
//! Only names count, and not where a path starts, since the box can move a repository or give it another work tree.

use std::ffi::OsStr;
use std::path::Path;

/// The folders of cargo's `target` that hold a build.
pub const CARGO_PROFILES: [&str; 2] = ["debug", "release"];

/// Whether a path may be such a folder, or lie in one. It need not be in its shortest form.
pub fn leads_in(path: &[u8]) -> bool {
    let names = || path.split(|byte| *byte == b'/');
    let mut is_below_a_target = false;
    let mut may_be_a_profile = false;
    for name in names() {
        let is_a_detour = matches!(name, b"" | b"." | b"..");
        if is_named(name, "node_modules")
            || is_named(name, "site-packages")
            || may_be_a_profile && CARGO_PROFILES.iter().any(|profile| is_named(name, profile))
            || is_below_a_target && is_a_detour
        {
            return true;
        }
        let is_a_target = is_named(name, "target");
        may_be_a_profile = is_a_target || may_be_a_profile && is_a_triple(name);
        is_below_a_target |= is_a_target;
    }
    false
}

/// Whether it has the form of `x86_64-unknown-linux-gnu`.
pub fn is_a_triple(name: &[u8]) -> bool {
    name.iter().filter(|byte| **byte == b'-').count() >= 2
}

/// Whether git would read the file as an index or a part of one. `git_folder` is one that may have any name.
pub fn is_an_index(path: &Path, git_folder: Option<&Path>) -> bool {
    let is_a_git_folder = |folder: &Path| {
        Some(folder) == git_folder
            || folder.extension().is_some_and(|it| is_named(it.as_encoded_bytes(), "git"))
            || is_dot_git(folder)
    };
    let is_whole = path.file_name().is_some_and(|it| is_named(it.as_encoded_bytes(), "index"));
    (is_whole || is_a_shared_index(path)) && path.ancestors().skip(1).any(is_a_git_folder)
}

pub fn is_dot_git(path: &Path) -> bool {
    path.file_name().is_some_and(|name| is_named(name.as_encoded_bytes(), ".git"))
}

pub fn is_a_shared_index(path: &Path) -> bool {
    path.file_stem().map(OsStr::as_encoded_bytes).is_some_and(|it| is_named(it, "sharedindex"))
}

/// Some volumes ignore case, take `ſ` for `s`, and pass over invisible characters.
fn is_named(name: &[u8], wanted: &str) -> bool {
    if name.is_ascii() {
        return name.eq_ignore_ascii_case(wanted.as_bytes());
    }
    let is_visible = |it: &char| {
        !matches!(it, '\u{ad}' | '\u{34f}' | '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{206f}')
            && !matches!(it, '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{e0000}'..='\u{e0fff}')
    };
    let visible: String = String::from_utf8_lossy(name).chars().filter(is_visible).collect();
    visible.to_lowercase().to_uppercase().eq_ignore_ascii_case(wanted)
}
