//! Finds the packages that a project takes from another folder, and not from a registry.
//!
//! The files and links that name them may be an agent's. So what is found here is only named, and never granted.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::host_files::{children, links_in, parse_settings, read_text};
use crate::toolchains::ENVIRONMENTS;

/// A folder is a package only if it has one of these.
const MANIFESTS: [&str; 5] = ["Cargo.toml", "go.mod", "package.json", "pyproject.toml", "setup.py"];
/// Their paths are in strings.
const TABLES: [&str; 3] = ["Cargo.toml", "package.json", "pyproject.toml"];
/// Their paths are words.
const LISTS: [&str; 3] = ["go.mod", "go.work", "requirements.txt"];
const MAX_NAMED: usize = 1000;

/// A folder that the project needs, wherever it is.
pub struct Needed {
    /// Canonical.
    pub path: PathBuf,
    /// The file or the link that leads there.
    pub named_by: PathBuf,
    /// Ordinary work changes it.
    pub is_written: bool,
}

/// Reads only the manifests at the top of the workspace, and what is installed there.
pub fn local_packages(workspace: &Path) -> Vec<Needed> {
    let mut named = Vec::new();
    let mut add = |file: &Path, word: &str| {
        let word = ["file:", "link:", "portal:"]
            .iter()
            .fold(word, |it, start| it.trim_start_matches(start));
        if word.starts_with("../") || word.starts_with('/') {
            named.push((file.with_file_name(word), file.to_owned()));
        }
    };
    for file in TABLES.map(|name| workspace.join(name)) {
        let mut waiting =
            Vec::from_iter(read_text(&file).and_then(|it| parse_settings(&file, &it)));
        while let Some(value) = waiting.pop() {
            match value {
                Value::String(text) => add(&file, &text),
                Value::Array(values) => waiting.extend(values),
                Value::Object(table) => waiting.extend(table.into_values()),
                _ => {}
            }
        }
    }
    for file in LISTS.map(|name| workspace.join(name)) {
        for line in read_text(&file).unwrap_or_default().lines() {
            let words = shlex::Shlex::new(line).take_while(|word| !word.starts_with("//"));
            words.for_each(|word| add(&file, &word));
        }
    }
    for file in editable_installs(workspace) {
        read_text(&file).unwrap_or_default().lines().for_each(|line| add(&file, line));
    }
    named.extend(linked_modules(workspace).map(|link| (link.clone(), link)));
    named
        .into_iter()
        .take(MAX_NAMED)
        .filter_map(|(path, named_by)| package(&path, named_by))
        .collect()
}

/// `pip install -e` leaves the package's folder in a `.pth` file.
fn editable_installs(workspace: &Path) -> impl Iterator<Item = PathBuf> {
    let versions = ENVIRONMENTS.iter().flat_map(|name| children(&workspace.join(name).join("lib")));
    let files = versions.flat_map(|version| children(&version.join("site-packages")));
    files.filter(|file| file.extension().is_some_and(|extension| extension == "pth"))
}

/// `npm link` leaves a link. So does pnpm for every package, but those stay in `node_modules`.
fn linked_modules(workspace: &Path) -> impl Iterator<Item = PathBuf> {
    let modules = workspace.join("node_modules");
    let is_a_scope =
        |path: &PathBuf| path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"@"));
    let scopes = children(&modules).into_iter().filter(is_a_scope);
    let links = scopes.chain([modules]).flat_map(|folder| links_in(&folder));
    links.filter(|link| link.read_link().is_ok_and(|it| !it.iter().any(|name| name == ".pnpm")))
}

fn package(path: &Path, named_by: PathBuf) -> Option<Needed> {
    let path = path.canonicalize().ok()?;
    let top = if path.ends_with("src") { path.parent()? } else { &path };
    let is_a_package = MANIFESTS.iter().any(|name| top.join(name).is_file());
    is_a_package.then_some(Needed { path, named_by, is_written: false })
}
