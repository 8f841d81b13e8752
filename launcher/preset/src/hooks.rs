//! A label goes by a file's real path. This adds the places that hooks and settings are linked to.

use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use globset::{GlobBuilder, GlobSetBuilder};

use crate::catalog::Agent;
use crate::ground::{Ground, children, links_in};
use crate::offer::Offer;
use crate::quoting;

const GIT: &str = "git_runs";
const SETTINGS: &str = "hook_settings";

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

    // The rules of this and of every other project.
    let configs = real(&ground.operator.config_home);
    offer.deny.extend(ground.is_writable(&configs).then_some(configs));
}

/// A single hook in a folder is often a link to a script in the project.
fn protect(offer: &mut Offer, ground: &Ground<'_>, label: &str, paths: Vec<PathBuf>) {
    let with_links = paths.into_iter().flat_map(|path| links_in(&path).into_iter().chain([path]));
    for path in with_links.map(|path| real(&path)) {
        if ground.is_writable(&path) && path != ground.workspace && path.to_str().is_some() {
            offer.label(label, quoting::glob(&path));
        }
    }
}

fn labelled_near_the_top(workspace: &Path, config: &Config) -> Vec<PathBuf> {
    let mut globs = GlobSetBuilder::new();
    let patterns = config
        .labels
        .iter()
        .filter(|label| label.name == SETTINGS)
        .flat_map(|label| &label.patterns);
    for glob in patterns
        .filter_map(|pattern| GlobBuilder::new(pattern).literal_separator(true).build().ok())
    {
        globs.add(glob);
    }
    let globs = globs.build().unwrap_or_default();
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
