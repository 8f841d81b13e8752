//! Adapts a preset to the portable engine. There the agent and the host's programs have only direct
//! grants. So they are granted the project, and the kernel blocks the files that the default policy
//! would have denied.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_proto::text::as_text;

use crate::catalog::Agent;
use crate::hooks::NOT_SECRETS;
use crate::host_files::{MAX_SEARCHED, entries_below};
use crate::overlay::PresetOverlay;
use crate::{Flags, hooks, quoting};

const DEPTH: usize = 64;
const HOOK_LABELS: [&str; 2] = [hooks::GIT, hooks::SETTINGS];

pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    config: &Config,
    agent: &Agent,
    own_folders: &[&PathBuf],
    flags: &Flags,
) {
    let is_writable = |root: &&PathBuf| {
        overlay.labels.get("writable").is_some_and(|all| all.contains(&quoting::glob(root)))
    };
    overlay.write.extend(
        overlay
            .roots
            .iter()
            .filter(is_writable)
            .chain([&config.workspace])
            .cloned()
            .collect::<Vec<_>>(),
    );
    overlay.write.extend(flags.writable.iter().cloned());
    let granted = flags
        .readable
        .iter()
        .chain(&flags.writable)
        .filter(|it| !it.starts_with(&config.workspace));
    let folders: Vec<_> =
        overlay.roots.iter().chain([&config.workspace]).chain(granted).cloned().collect();
    overlay.searched.extend(folders.iter().map(|folder| (folder.clone(), DEPTH)));
    overlay.read.extend(folders);
    let system = ["/bin", "/sbin", "/usr"].map(PathBuf::from);
    overlay
        .exec
        .extend(overlay.read.iter().chain(own_folders.iter().copied()).cloned().chain(system));
    // Nothing can be masked here, and git reads its config with no decision.
    if config.labels.iter().any(|label| label.name == NOT_SECRETS) {
        overlay.label(NOT_SECRETS, "**/.git".into());
    }
    // The project's tests need its packages, which the embedded Python cannot load.
    overlay.from_host = vec!["python", "python3"];
    overlay.env.insert("SHELL".into(), as_text(config.box_dir.join("bin/bash")));
    for (name, value) in &agent.portable_env {
        if let Some(value) = quoting::expand(value, |name| overlay.env.get(name).cloned()) {
            overlay.env.insert(name.clone(), value);
        }
    }
    overlay.warnings.push(
        "under the portable engine the agent and your programs use the project with no decision. The .env files, keys, \
         hooks and settings that it has now are kept from them, and only the shell's own file calls meet the policy"
            .into(),
    );
}

/// Finds the existing hooks and settings that a program outside the box would obey. Also
/// returns a warning if the project is too large to search.
pub(crate) fn find_hooks(config: &Config) -> (BTreeSet<PathBuf>, Option<String>) {
    let runs = hooks::globs_of(config, &HOOK_LABELS);
    let data = hooks::globs_of(config, &[crate::git::SUBMODULE_DATA]);
    let mut found = BTreeSet::new();
    let mut warning = None;
    for root in config.roots.iter().chain([&config.workspace]) {
        let entries = entries_below(root.clone(), DEPTH);
        if entries.len() >= MAX_SEARCHED {
            warning = Some(format!(
                "only the first {MAX_SEARCHED} files of {} were searched for secrets and hooks",
                root.display()
            ));
        }
        // A submodule's own folder may be called `config` too.
        let is_a_git_folder =
            |path: &Path| path.join("HEAD").is_file() && path.join("config").is_file();
        let is_data = |path: &Path| {
            is_a_git_folder(path) || path.ancestors().any(|above| data.is_match(above))
        };
        let is_hook = |path: &PathBuf| {
            runs.is_match(path) && !is_data(path)
                || path.ends_with(".git") && path.is_file()
                || path.ends_with("config") && path.parent().is_some_and(is_a_git_folder)
                || *path == config.workspace.join("HEAD")
        };
        found.extend(entries.into_iter().filter(is_hook));
    }
    (found, warning)
}

/// The names at the project's top that would run outside the box, whether or not they are there.
pub(crate) fn default_hook_paths(config: &Config) -> Vec<PathBuf> {
    let any = format!("{}/**/", quoting::glob(&config.top));
    let labels = config.labels.iter().filter(|label| HOOK_LABELS.contains(&label.name.as_str()));
    let patterns =
        labels.flat_map(|label| &label.patterns).filter_map(|pattern| pattern.strip_prefix(&any));
    let names = patterns.flat_map(|pattern| expand_braces(&pattern.replacen("*.git/", ".git/", 1)));
    let plain = names.filter(|name| !name.contains(['*', '?', '[']));
    plain.chain(["HEAD".into()]).map(|name| config.workspace.join(name)).collect()
}

/// `a/{b,c}` gives `a/b` and `a/c`.
fn expand_braces(pattern: &str) -> Vec<String> {
    let parts =
        pattern.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    let Some((before, (inside, after))) = parts else { return vec![pattern.into()] };
    inside
        .split(',')
        .flat_map(|choice| expand_braces(&format!("{before}{choice}{after}")))
        .collect()
}
