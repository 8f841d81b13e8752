//! A label goes by a file's real path. This adds the places that hooks, settings and `.env` files are linked to.

use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_proto::text::as_text;
use bulkhead_sandbox::links_along;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::catalog::Agent;
use crate::ground::{Ground, children, links_in};
use crate::offer::Offer;
use crate::quoting;

pub(crate) const GIT: &str = "git_runs";
pub(crate) const SETTINGS: &str = "hook_settings";
const FOLDERS: &str = "hook_folders";
const LINKED_ENV: &str = "linked_env";
const HARMLESS: [&str; 4] = [".dist", ".example", ".sample", ".template"];

pub(crate) fn offer(
    offer: &mut Offer,
    ground: &Ground<'_>,
    config: &Config,
    agents: &[Agent],
    git_runs: Vec<PathBuf>,
) {
    protect(offer, ground, GIT, git_runs);

    // The operator's own, when the project is where their dotfiles are kept.
    let states = agents.iter().filter_map(|agent| agent.state.as_ref());
    let own = states.flat_map(|state| {
        let (folder, extracts) = (
            state.outside(ground),
            state.extract.iter().map(|extract| ground.path(&extract.otherwise)),
        );
        state.copy.iter().chain(&state.share).map(move |name| folder.join(name)).chain(extracts)
    });
    protect(
        offer,
        ground,
        SETTINGS,
        own.chain(labelled_near_the_top(ground.workspace, config)).collect(),
    );

    for link in links_in(ground.workspace) {
        let (name, target) = (as_text(link.file_name().unwrap_or_default()), real(&link));
        if !ground.is_writable(&target) || target == ground.workspace || target.to_str().is_none() {
            continue;
        }
        let is_env = name == ".env" || name.starts_with(".env.");
        if is_env && target.is_file() && HARMLESS.iter().all(|ending| !name.ends_with(ending)) {
            offer.label(LINKED_ENV, quoting::glob(&target));
        } else if [".claude", ".cursor", ".gemini", ".vscode"].contains(&name.as_str()) {
            repeat_labels(offer, config, &name, &target);
            offer.label(FOLDERS, quoting::glob(&target));
        }
    }

    // The rules of this and of every other project.
    let configs = real(&ground.operator.config_home);
    offer.deny.extend(ground.is_writable(&configs).then_some(configs));
}

/// A single hook in a folder is often a link to a script in the project.
fn protect(offer: &mut Offer, ground: &Ground<'_>, label: &str, paths: Vec<PathBuf>) {
    let with_links = paths.into_iter().flat_map(|path| links_in(&path).into_iter().chain([path]));
    let is_exposed = |path: &PathBuf| {
        ground.is_writable(path) && path != ground.workspace && path.to_str().is_some()
    };
    for path in with_links {
        let (links, real) = (links_along(&path).into_iter().map(|(link, _)| link), real(&path));
        for place in links.chain([real]).filter(is_exposed) {
            offer.label(label, itself(&place));
            // A link in place of a folder on the way would lead to another hook.
            let above =
                place.ancestors().skip(1).find(|above| above.parent() == Some(ground.workspace));
            above
                .filter(|top| !top.ends_with(".git"))
                .inspect(|top| offer.label(FOLDERS, itself(top)));
        }
    }
}

/// A label follows a link that comes before its first wildcard, and this must not.
fn itself(path: &Path) -> String {
    let [folder, name] = [path.parent(), path.file_name().map(Path::new)]
        .map(|part| quoting::glob(part.unwrap_or(path)));
    let name = name.replace(',', "[,]");
    if path.is_symlink() { format!("{folder}/{{{name}}}") } else { quoting::glob(path) }
}

/// Repeats at `target` each pattern that starts `**/<name>`.
pub(crate) fn repeat_labels(offer: &mut Offer, config: &Config, name: &str, target: &Path) {
    let any = format!("{}/**/{name}", quoting::glob(&config.workspace));
    for label in &config.labels {
        for rest in label.patterns.iter().filter_map(|pattern| pattern.strip_prefix(&any)) {
            offer.label(&label.name, format!("{}{rest}", quoting::glob(target)));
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
fn real(path: &Path) -> PathBuf {
    bulkhead_config::resolve(path).unwrap_or_else(|| path.into())
}
