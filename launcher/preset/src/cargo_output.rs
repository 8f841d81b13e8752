//! Finds the folders that cargo builds in, and the files in them that may be copies of a secret.

use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_proto::text::as_text;
use bulkhead_substitutes::unreviewed::{CARGO_PROFILES, is_a_triple};

use crate::exemptions::WORKTREES;
use crate::host_files::{children, entries_within, parse_settings, read_text};

/// Each one costs a pattern and a search. The ones nearest the top are taken.
const MAX_TARGETS: usize = 8;
/// In one `target`, outside the folders that hold only what the compiler makes.
const MAX_ENTRIES: usize = 2000;
const MAX_DEPTH: usize = 4;
const COMPILERS_OWN: [&str; 5] = [".fingerprint", "build", "deps", "examples", "incremental"];

#[derive(Default)]
pub(crate) struct CargoOutput {
    /// Each is named `target`, and need not exist.
    pub targets: Vec<PathBuf>,
    /// What lies beside the programs, as Tauri's resources do, and what the project's own build scripts have made.
    pub copies: Vec<PathBuf>,
}

/// `entries` are the project's files, with the nearest first.
pub(crate) fn find(config: &Config, entries: &[PathBuf]) -> CargoOutput {
    let folders_with = |name: &'static str| {
        entries.iter().filter(move |path| path.ends_with(name)).filter_map(|path| path.parent())
    };
    let is_built = |folder: &&Path| {
        is_in_plain_sight(folder, &config.top)
            && (*folder == config.workspace || folder.join("Cargo.lock").is_file())
    };
    let mut output = CargoOutput::default();
    for folder in folders_with("Cargo.toml").filter(is_built).take(MAX_TARGETS) {
        let target = folder.join("target");
        let scripts = || {
            let inside = folders_with("build.rs").filter(|it| it.starts_with(folder));
            inside.filter_map(package_name).collect()
        };
        if let Some(copies) = search(&target, scripts) {
            output.targets.push(target);
            output.copies.extend(copies);
        }
    }
    output
}

/// A hook or a skill may run what is built in its own folder.
fn is_in_plain_sight(folder: &Path, top: &Path) -> bool {
    let Some(below) = folder.to_str().and(folder.strip_prefix(top).ok()) else { return false };
    let below = WORKTREES.iter().find_map(|it| below.strip_prefix(it).ok()).unwrap_or(below);
    let mut names = below.iter().map(|name| as_text(name).to_ascii_lowercase());
    names.all(|name| !name.starts_with('.') && !name.ends_with(".git"))
}

fn package_name(folder: &Path) -> Option<String> {
    let manifest = folder.join("Cargo.toml");
    let settings = parse_settings(&manifest, &read_text(&manifest)?)?;
    Some(settings.get("package")?.get("name")?.as_str()?.into())
}

/// Returns `None` if the folder is not plainly cargo's, or has too much to search. `scripts` gives the project's packages
/// that have a build script.
fn search(target: &Path, scripts: impl FnOnce() -> Vec<String>) -> Option<Vec<PathBuf>> {
    let mut parents = children(target);
    parents.retain(|it| it.file_name().is_some_and(|name| is_a_triple(name.as_encoded_bytes())));
    parents.push(target.into());
    // A repository there would know a profile's folder by a name that says nothing.
    if parents.iter().any(|it| it.is_symlink() || it.join(".git").symlink_metadata().is_ok()) {
        return None;
    }
    let profiles = parents.iter().flat_map(|it| CARGO_PROFILES.map(|name| it.join(name)));
    let profiles: Vec<_> = profiles.filter(|it| it.is_dir() && !it.is_symlink()).collect();
    let scripts = if profiles.is_empty() { Vec::new() } else { scripts() };
    let is_of_a_script = |folder: &PathBuf| {
        let name = as_text(folder.file_name().unwrap_or_default());
        let package = name.rsplit_once('-').map(|(package, _)| package);
        scripts.iter().any(|script| *script == name || Some(script.as_str()) == package)
    };
    let mut found = Vec::new();
    for profile in profiles {
        let mut places = children(&profile);
        if !places.is_empty() && !places.iter().any(|it| it.ends_with(".cargo-lock")) {
            return None;
        }
        places.retain(|place| !COMPILERS_OWN.iter().any(|name| place.ends_with(name)));
        if !scripts.is_empty() {
            places.extend(children(&profile.join("build")).into_iter().filter(is_of_a_script));
        }
        for place in places.into_iter().filter(|place| !place.is_symlink()) {
            let room = MAX_ENTRIES.checked_sub(found.len())?;
            found.extend(entries_within(place.clone(), MAX_DEPTH, room));
            found.push(place);
        }
    }
    (found.len() <= MAX_ENTRIES).then_some(found)
}
