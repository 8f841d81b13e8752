//! Finds the project's secrets before a run, so that git in the box passes over those that it could not commit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_change_store::disk::Found;
use bulkhead_config::{Config, HostEnv};
use bulkhead_policy_schema::label_globs;
use bulkhead_proto::text::{as_text, hex, printable};
use bulkhead_substitutes::{Origin, Store, Version};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use crate::hooks::{GIT, LINKED_ENV, NOT_SECRETS, SECRETS};
use crate::host_files::{TrustedPaths, entries_within, read_text};
use crate::plumbing::Repository;
use crate::{Result, git, project};

const EXEMPTIONS: [&str; 2] = ["dependencies", NOT_SECRETS];
/// A secret that lies beyond these is masked all the same, and git is told why it cannot add it.
const MAX_DEPTH: usize = 12;
pub(crate) const MAX_ENTRIES: usize = 50_000;
/// Has one line for each secret that a start has named. It is in the box directory.
const ANNOUNCED: &str = "private/announced";
const ANNOUNCED_HEADER: &str = "bulkhead announced 1";
const NAMES_SHOWN: usize = 3;

#[derive(Default)]
pub(crate) struct Secrets {
    /// Each with the id of the blob that the index has for it.
    pub tracked: Vec<(PathBuf, String)>,
    pub untracked: Vec<PathBuf>,
    /// The lines of an ignore file for the untracked ones.
    pub ignore: String,
}

impl Secrets {
    /// Whether one differs from what git gives the box anyway.
    pub fn has_any_to_hide(&self) -> bool {
        let is_as_staged = |(path, id): &(PathBuf, String)| {
            let Ok((version, _)) = Version::read(path) else { return false };
            let header = format!("blob {}\0", version.bytes().len());
            let hash = if id.len() == 64 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY };
            hex(digest(hash, &[header.as_bytes(), version.bytes()].concat())) == *id
        };
        !self.untracked.is_empty() || !self.tracked.iter().all(is_as_staged)
    }
}

/// Lists the project's files, with the nearest first. It lists none if the config knows no secrets.
pub(crate) fn entries(config: &Config) -> Vec<PathBuf> {
    if !config.labels.iter().any(|label| label.name == SECRETS) {
        return Vec::new();
    }
    // Git in a subfolder adds from the whole repository.
    let above = config
        .roots
        .iter()
        .find(|root| config.workspace.starts_with(root) && root.join(".git").exists());
    entries_within(above.unwrap_or(&config.workspace).clone(), MAX_DEPTH, MAX_ENTRIES)
}

fn globs(config: &Config, names: &[&str]) -> globset::GlobSet {
    let labels = config.labels.iter().filter(|label| names.contains(&label.name.as_str()));
    label_globs(labels.flat_map(|label| &label.patterns)).unwrap_or_default()
}

/// Whether one of the paths is a repository's config that has something to mask.
pub(crate) fn has_a_token_for_git(config: &Config, paths: &[PathBuf]) -> bool {
    let configs =
        paths.iter().filter(|it| it.ends_with("config") || it.ends_with("config.worktree"));
    let with_a_token: Vec<_> = configs.filter(|path| has_a_secret(config, path)).collect();
    !with_a_token.is_empty() && {
        let (git, exempt) = (globs(config, &[GIT]), globs(config, &EXEMPTIONS));
        with_a_token.iter().any(|path| git.is_match(path) && !exempt.is_match(path))
    }
}

pub(crate) fn find(config: &Config, host_env: &HostEnv, mut found: Vec<PathBuf>) -> Secrets {
    let mut secrets = Secrets::default();
    let labelled = globs(config, &[SECRETS, LINKED_ENV]);
    found.retain(|path| labelled.is_match(path));
    if found.is_empty() {
        return secrets;
    }
    let exempt = globs(config, &EXEMPTIONS);
    found.retain(|path| !exempt.is_match(path) && has_a_secret(config, path));

    let git = git::program(&TrustedPaths::new(config, host_env));
    let mut staged: BTreeMap<PathBuf, BTreeMap<PathBuf, String>> = BTreeMap::new();
    for path in found.iter().cloned() {
        let repository = Repository::around(&path).filter(|it| !host_env.home.starts_with(&it.top));
        let top = repository.as_ref().map_or(&config.workspace, |it| &it.top);
        let blob = repository.as_ref().zip(git.as_ref()).and_then(|(repository, git)| {
            staged
                .entry(top.clone())
                .or_insert_with(|| staged_among(repository, git, &found))
                .remove(&path)
        });
        if let Some(blob) = blob {
            secrets.tracked.push((path, blob));
        } else {
            secrets.ignore.extend(path.strip_prefix(top).ok().and_then(ignore_line));
            secrets.untracked.push(path);
        }
    }
    secrets
}

fn staged_among(
    repository: &Repository,
    git: &Path,
    paths: &[PathBuf],
) -> BTreeMap<PathBuf, String> {
    let wanted: BTreeSet<_> =
        paths.iter().filter_map(|it| it.strip_prefix(&repository.top).ok()).collect();
    let mut staged = BTreeMap::new();
    // If git fails, they count as untracked, which hides more.
    let _ = repository.staged(git, &mut |id, path| {
        staged.extend(wanted.contains(path).then(|| (repository.top.join(path), id.into())))
    });
    staged
}

/// Whether a regular file has anything to mask, which a box has not itself written.
fn has_a_secret(config: &Config, path: &Path) -> bool {
    let Ok(now) = Found::at(path) else { return false };
    let substitute = Store::of_box(&config.box_dir).read(path).ok().flatten();
    let is_known = substitute
        .is_some_and(|it| it.origin == Origin::Whole && it.base.with_content(None) == now.state);
    if now.state.stamp().is_none() || is_known && config.diverts() {
        return false;
    }
    Version::read(path)
        .map_or(true, |(version, _)| bulkhead_masking::mask(path, version.bytes()).hides_anything())
}

/// Matches only this path from a repository's top. No pattern can name a line break.
fn ignore_line(path: &Path) -> Option<String> {
    let text = path.to_str().filter(|text| !text.contains(['\n', '\r']))?;
    let escape = |c: char| if " *?[\\".contains(c) { format!("\\{c}") } else { c.into() };
    Some(format!("/{}\n", text.chars().map(escape).collect::<String>()))
}

pub(crate) fn announce(config: &Config, tracked: &[PathBuf]) -> Result<Option<String>> {
    let record = config.shared_dir.join(ANNOUNCED);
    let earlier = read_text(&record).unwrap_or_default();
    let name =
        |path: &PathBuf| printable(&as_text(path.strip_prefix(&config.workspace).unwrap_or(path)));
    let names: Vec<_> = tracked.iter().map(name).collect();
    let new: Vec<_> =
        names.iter().filter(|name| !earlier.lines().any(|line| line == *name)).cloned().collect();
    if new.is_empty() {
        return Ok(None);
    }
    let lines = earlier.lines().skip(1).chain(new.iter().map(String::as_str));
    project::replace(
        &record,
        &([ANNOUNCED_HEADER].into_iter().chain(lines).collect::<Vec<_>>().join("\n") + "\n"),
    )?;
    let (shown, rest) = new.split_at(new.len().min(NAMES_SHOWN));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    Ok(Some(format!(
        "git gives the box whatever is committed, so it sees {}{more} as committed, and not masked",
        shown.join(", ")
    )))
}
