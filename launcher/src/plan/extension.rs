//! Adds a governed path to the plan of a box that is running.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_sandbox::{Mount, Sandbox};

use super::{Plan, lies_in};
use crate::Result;

/// The most mounts that one path may take.
const MAX_PARTS: usize = 200;

impl Plan<'_> {
    pub fn governs(&self, path: &Path) -> bool {
        lies_in(path, &self.governed)
    }

    /// `config` has the path among its roots. Returns the mounts that each caller now needs, and whether they show the
    /// path as a whole. They do not if it lies around something that is mounted already, which must stay as it is.
    pub fn govern(
        &mut self,
        path: &Path,
        config: &Config,
    ) -> Result<(BTreeMap<String, Vec<Mount>>, bool)> {
        let before = self.outlines();
        let mounted = before.values().flat_map(|sandbox| &sandbox.mounts).map(|mount| &mount.path);
        let taken: Vec<_> = mounted.chain(&self.served).collect();
        let parts = parts_around(path, &taken);
        if parts.len() > MAX_PARTS {
            return Err(format!(
                "it lies around what the box has already, and has over {MAX_PARTS} entries"
            )
            .into());
        }
        for part in &parts {
            // A root is known by its place in this list, so a new one goes last.
            if !lies_in(part, &self.served) {
                self.served.push(part.clone());
            }
        }
        for caller in self.callers.values_mut().filter(|caller| !caller.governed.is_empty()) {
            caller.governed.insert(path.into());
            let new: Vec<_> = parts.iter().filter(|part| !caller.views(part)).cloned().collect();
            caller.viewed.extend(new);
        }
        self.governed.insert(path.into());
        self.left_out.clone_from(&config.undo.left_out);
        let new_mounts = |(name, mut sandbox): (String, Sandbox)| {
            let old = before.get(&name).map(|old| old.mounts.as_slice()).unwrap_or_default();
            sandbox.mounts.retain(|mount| parts.contains(&mount.path) && !old.contains(mount));
            (name, sandbox.mounts)
        };
        Ok((self.outlines().into_iter().map(new_mounts).collect(), parts == [path]))
    }

    fn outlines(&self) -> BTreeMap<String, Sandbox> {
        self.callers.iter().map(|(name, caller)| (name.clone(), self.outline(caller))).collect()
    }
}

/// The largest files and folders at or below `path` that have none of `taken` inside.
fn parts_around(path: &Path, taken: &[&PathBuf]) -> Vec<PathBuf> {
    if !taken.iter().any(|it| it.starts_with(path) && *it != path) {
        return vec![path.into()];
    }
    let entries = path.read_dir().into_iter().flatten().flatten().take(MAX_PARTS + 1);
    let plain =
        entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_file()));
    let free = plain.map(|entry| entry.path()).filter(|it| !taken.contains(&it));
    free.flat_map(|entry| parts_around(&entry, taken)).collect()
}
