//! Labels the targets of linked hooks, settings and `.env` files. A label matches a file's real
//! path, so without this a link would escape it.

use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_proto::text::as_text;
use bulkhead_sandbox::links_along;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::catalog::Agent;
use crate::host_files::{TrustedPaths, children, links_in};
use crate::overlay::PresetOverlay;
use crate::quoting;

pub(crate) const GIT: &str = "git_runs";
pub(crate) const SETTINGS: &str = "hook_settings";
pub(crate) const FOLDERS: &str = "hook_folders";
pub(crate) const LINKED_ENV: &str = "linked_env";
pub(crate) const SECRETS: &str = "secrets";
pub(crate) const NOT_SECRETS: &str = "not_secrets";
const IN_EVERY_ROOT: [&str; 2] = [SECRETS, NOT_SECRETS];
const TEMPLATE_SUFFIXES: [&str; 4] = [".dist", ".example", ".sample", ".template"];

pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    config: &Config,
    agents: &[Agent],
    git_runs: Vec<PathBuf>,
) {
    protect(overlay, trusted_paths, GIT, git_runs);

    // A secret is one in the rest of the repository too, and in any further folder under the policy.
    let roots: Vec<_> = config
        .roots
        .iter()
        .chain(&overlay.roots)
        .filter(|it| !it.starts_with(&config.top))
        .cloned()
        .collect();
    let any = format!("{}/**/", quoting::glob(&config.top));
    for label in config.labels.iter().filter(|label| IN_EVERY_ROOT.contains(&label.name.as_str())) {
        let patterns = label.patterns.iter().filter_map(|pattern| pattern.strip_prefix(&any));
        for (pattern, root) in
            patterns.flat_map(|pattern| roots.iter().map(move |root| (pattern, root)))
        {
            let repeated = format!("{}/**/{pattern}", quoting::glob(root));
            if !label.patterns.contains(&repeated) {
                overlay.label(&label.name, repeated);
            }
        }
    }

    // The operator's own agent settings need the label too, when the project is where their
    // dotfiles are kept.
    let states = agents.iter().filter_map(|agent| agent.state.as_ref());
    let own = states.flat_map(|state| {
        let names =
            state.expand_names(trusted_paths, &[state.copy.as_slice(), &state.share].concat());
        let extracts = state.extract.iter().map(|extract| trusted_paths.path(&extract.otherwise));
        names.into_iter().map(|name| state.path_of(trusted_paths, &name)).chain(extracts)
    });
    protect(
        overlay,
        trusted_paths,
        SETTINGS,
        own.chain(labelled_near_the_top(trusted_paths.workspace, config)).collect(),
    );

    for link in links_in(trusted_paths.workspace) {
        let name = as_text(link.file_name().unwrap_or_default());
        let target = real_path(&link);
        if !trusted_paths.is_writable(&target)
            || target == trusted_paths.workspace
            || target.to_str().is_none()
        {
            continue;
        }
        let is_env = name == ".env" || name.starts_with(".env.");
        if is_env
            && target.is_file()
            && TEMPLATE_SUFFIXES.iter().all(|ending| !name.ends_with(ending))
        {
            overlay.label(LINKED_ENV, quoting::glob(&target));
        } else if has_settings_below(config, &name) {
            repeat_labels(overlay, config, &name, &target);
            overlay.label(FOLDERS, quoting::glob(&target));
        }
    }

    // This folder holds the rules of every project, so the box must not reach it.
    let configs = real_path(&trusted_paths.host_env.config_home);
    if trusted_paths.is_writable(&configs) {
        overlay.deny.insert(configs);
    }
}

/// Puts `label` on each of `paths` that the box can write, and on the links that lead to it.
/// Links inside each path are followed too, since a hook is often a link to a script in the
/// project.
fn protect(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    label: &str,
    paths: Vec<PathBuf>,
) {
    let with_links = paths.into_iter().flat_map(|path| links_in(&path).into_iter().chain([path]));
    let is_exposed = |path: &PathBuf| {
        trusted_paths.is_writable(path)
            && path != trusted_paths.workspace
            && path.to_str().is_some()
    };
    for path in with_links {
        let links = links_along(&path).into_iter().map(|(link, _)| link);
        let real_path = real_path(&path);
        for place in links.chain([real_path]).filter(is_exposed) {
            overlay.label(label, literal_pattern(&place));
            // A link in place of a folder on the way would lead to another hook.
            let above = place
                .ancestors()
                .skip(1)
                .find(|above| above.parent() == Some(trusted_paths.workspace));
            if let Some(top) = above
                && !top.ends_with(".git")
            {
                overlay.label(FOLDERS, literal_pattern(top));
            }
        }
    }
}

/// Returns a pattern for the path itself, even if it is a link. A label resolves the links
/// before its first wildcard, so a link's name is put in braces, which count as one.
fn literal_pattern(path: &Path) -> String {
    let folder = quoting::glob(path.parent().unwrap_or(path));
    let name = quoting::glob(path.file_name().map_or(path, Path::new));
    let name = name.replace(',', "[,]");
    if path.is_symlink() { format!("{folder}/{{{name}}}") } else { quoting::glob(path) }
}

fn has_settings_below(config: &Config, folder: &str) -> bool {
    let start = format!("{}/**/{folder}/", quoting::glob(&config.top));
    let settings = config.labels.iter().filter(|label| label.name == SETTINGS);
    settings.flat_map(|label| &label.patterns).any(|pattern| pattern.starts_with(&start))
}

/// Repeats at `target` each pattern that starts `**/<name>`.
pub(crate) fn repeat_labels(
    overlay: &mut PresetOverlay,
    config: &Config,
    name: &str,
    target: &Path,
) {
    let any = format!("{}/**/{name}", quoting::glob(&config.top));
    for label in &config.labels {
        for rest in label.patterns.iter().filter_map(|pattern| pattern.strip_prefix(&any)) {
            overlay.label(&label.name, format!("{}{rest}", quoting::glob(target)));
        }
    }
}

pub(crate) fn globs_of(config: &Config, labels: &[&str]) -> GlobSet {
    let mut globs = GlobSetBuilder::new();
    let named = config.labels.iter().filter(|label| labels.contains(&label.name.as_str()));
    let patterns = named.flat_map(|label| &label.patterns);
    for glob in patterns
        .filter_map(|pattern| GlobBuilder::new(pattern).literal_separator(true).build().ok())
    {
        globs.add(glob);
    }
    globs.build().unwrap_or_default()
}

fn labelled_near_the_top(workspace: &Path, config: &Config) -> Vec<PathBuf> {
    let globs = globs_of(config, &[SETTINGS]);
    let is_hidden = |path: &&PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let top = children(workspace);
    let below: Vec<_> = top.iter().filter(is_hidden).flat_map(|folder| children(folder)).collect();
    top.into_iter().chain(below).filter(|path| globs.is_match(path)).collect()
}

/// Where a path leads, or will once it exists.
fn real_path(path: &Path) -> PathBuf {
    bulkhead_config::resolve(path).unwrap_or_else(|| path.into())
}
