//! The names by which the operator has come to the workspace and the home, where those lead through symbolic links.
//!
//! A sandbox gets the links and no further mount, so they open nothing. They come only from the operator's variables.
//! If a file in the project could name one, an agent could find out which links the host has.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use bulkhead_preset::{ENVIRONMENTS, read_text, shown};
use bulkhead_sandbox::links_along;

use crate::context::LaunchContext;

pub(crate) struct LinkedNames {
    /// The operator's `PWD`, if that is another name of the workspace.
    pub workspace: Option<PathBuf>,
    /// Each link on the way, with its target as written.
    pub links: BTreeMap<PathBuf, PathBuf>,
}

impl LinkedNames {
    pub fn find(workspace: &Path) -> Self {
        let variable = |name| {
            let path = PathBuf::from(std::env::var(name).ok()?);
            let is_plain =
                path.is_absolute() && !path.components().any(|it| it == Component::ParentDir);
            // A sandbox has links of its own there.
            let is_the_hosts =
                links_along(&path).iter().all(|(link, _)| !link.starts_with("/proc"));
            (is_plain && is_the_hosts).then_some(path)
        };
        let workspace = variable("PWD").filter(|name| {
            name != workspace && name.canonicalize().is_ok_and(|real| real == workspace)
        });
        let home = variable("HOME");
        let links = workspace.iter().chain(&home).flat_map(|name| links_along(name)).collect();
        Self { workspace, links }
    }

    /// Warns of each virtual environment that knows the workspace by a name which the box lacks. Activating it would
    /// silently leave the system's Python first on `PATH`.
    pub fn misplaced_environments(&self, context: &LaunchContext<'_>) -> Vec<String> {
        let workspace = &context.config.workspace;
        let warning = |name: &str| {
            let script = read_text(&workspace.join(name).join("bin/activate"))?;
            let words = script.lines().filter_map(shlex::split).flatten();
            let mut values =
                words.filter_map(|word| word.strip_prefix("VIRTUAL_ENV=").map(PathBuf::from));
            let known_as = values.find(|value| value.is_absolute())?;
            let folder = known_as.parent()?;
            let is_missing =
                links_along(folder).iter().any(|(link, _)| !self.links.contains_key(link));
            (is_missing && folder.canonicalize().ok()? == *workspace).then(|| {
                let folder = shown(folder, context.operator);
                format!(
                    "{name} knows this folder as {folder}, so activating it in the box would give the system's Python; \
                     change to {folder}, and start the box there"
                )
            })
        };
        ENVIRONMENTS.into_iter().filter_map(warning).collect()
    }
}
