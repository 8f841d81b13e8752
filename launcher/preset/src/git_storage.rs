//! Finds where a repository keeps its data, which may be anywhere on the host.
//!
//! The files and links that say so may be an agent's. So what is found here is only named or guarded, and never granted.

use std::path::Path;

use bulkhead_config::HostEnv;

use crate::git::{self, Setting};
use crate::host_files::read_text;
use crate::local_packages::Needed;
use crate::plumbing::Repository;

/// The folders of a git folder that people link elsewhere, and that hold the content of files.
const STORES: [&str; 4] = ["objects", "objects/pack", "lfs", "lfs/objects"];
/// Those that hold none. Hooks and settings are left out, since a box must not be given them to write.
const RECORDS: [&str; 3] = ["refs", "logs", "rr-cache"];
const MAX_PARTS: usize = 256;

/// The git folder of the workspace's repository, and whatever that or a submodule keeps elsewhere.
pub fn git_storage(workspace: &Path, host_env: &HostEnv, settings: &[Setting]) -> Vec<Needed> {
    let Some(repository) = git::top_of(workspace, host_env).and_then(Repository::at) else {
        return Vec::new();
    };
    let Repository { top, common, .. } = &repository;
    let mut parts = Vec::from_iter(part(common, &top.join(".git"), true));
    // The box does not get this setting from the user's own config.
    if let Some(lfs) = settings.iter().rfind(|it| it.is_local && it.key == "lfs.storage") {
        parts.extend(part(&common.join(&lfs.value), &lfs.file, true));
    }
    for folder in [common.clone()].into_iter().chain(git::submodules(common)) {
        parts.extend(linked(&folder, &RECORDS));
        parts.extend(object_stores(&folder));
    }
    parts
}

/// The stores of content that a git folder links to, or borrows from as alternates.
pub(crate) fn object_stores(git_folder: &Path) -> Vec<Needed> {
    let mut parts = linked(git_folder, &STORES);
    let mut waiting = vec![git_folder.join("objects")];
    while let Some(store) = waiting.pop() {
        let file = store.join("info/alternates");
        let text = read_text(&file).unwrap_or_default();
        for line in text.lines().filter(|it| !it.is_empty() && !it.starts_with('#')).take(MAX_PARTS)
        {
            // Git puts a path with unusual characters in quotes.
            let name =
                line.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(line);
            if let Some(found) = part(&store.join(name), &file, false)
                && parts.len() < MAX_PARTS
                && parts.iter().all(|known| known.path != found.path)
            {
                waiting.push(found.path.clone());
                parts.push(found);
            }
        }
    }
    parts
}

fn linked(git_folder: &Path, names: &[&str]) -> Vec<Needed> {
    let links = names.iter().map(|name| git_folder.join(name)).filter(|path| path.is_symlink());
    links.filter_map(|link| part(&link, &link, true)).collect()
}

fn part(path: &Path, named_by: &Path, is_written: bool) -> Option<Needed> {
    let path = path.canonicalize().ok().filter(|real| real.is_dir())?;
    Some(Needed { path, named_by: named_by.into(), is_written })
}
