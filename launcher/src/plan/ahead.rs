//! Says which folders the config lets be decided ahead. The policy has its say in the decider.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_sandbox::WORKLOADS_VIEW;

use super::{Caller, Plan, lies_in, overlap};

/// A project has one in each folder of Python code, and each is too small to be worth a mount.
const SCATTERED: &str = "__pycache__";

impl Plan<'_> {
    pub fn decides_ahead(&self) -> bool {
        let config = self.context.config;
        config.decides_ahead && config.has_its_own_view() && self.has_own_tracing()
    }

    /// The names that a folder must have. Init knows a mount point by its name alone.
    pub fn ahead_names(&self) -> Vec<String> {
        if !self.decides_ahead() {
            return Vec::new();
        }
        let names = self.left_out.iter().flat_map(|glob| last_names(glob));
        names.filter(|name| name != SCATTERED).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Where a folder lies in the workloads' view. The error says why no mount may go there.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux has a view"))]
    pub fn place_for_a_mount(&self, folder: &Path) -> Result<PathBuf, String> {
        let inside =
            |(number, root): (usize, &PathBuf)| Some((number, folder.strip_prefix(root).ok()?));
        let found = self.served.iter().enumerate().find_map(inside);
        let is_plain = folder.iter().all(|name| name != "..");
        let Some((number, rest)) = found.filter(|_| is_plain && self.decides_ahead()) else {
            return Err("it is not in the view".into());
        };
        if let Some(hard_deny) =
            self.protected().iter().find(|it| overlap(text::path(&it.path), folder))
        {
            return Err(format!("a path there {}", hard_deny.reason));
        }
        // Every sandbox that has this part of the view gets the mount.
        if let Some(caller) = self.callers.values().find(|caller| !caller.may_have_all_of(folder)) {
            return Err(format!("the config limits what {} has of it", caller.name));
        }
        Ok(self.context.runtime_dir.join(WORKLOADS_VIEW).join(number.to_string()).join(rest))
    }
}

impl Caller<'_> {
    /// It is also true for a caller that has none of the folder in its view.
    fn may_have_all_of(&self, folder: &Path) -> bool {
        // A sandbox's own mount of such a path would outlast the folder's.
        if self.viewed.iter().any(|path| path.starts_with(folder)) {
            return false;
        }
        let is_granted = || {
            let mut around = self.grants.iter().filter(|grant| folder.starts_with(&grant.path));
            around.any(|grant| grant.reads() && grant.writes())
                && !self.cut_out().iter().any(|path| overlap(path, folder))
        };
        !self.views(folder)
            || (lies_in(folder, &self.governed) || is_granted())
                && !self.deny().iter().any(|path| overlap(path, folder))
    }
}

/// The last name of each choice that ends a glob, if that name has no wildcard.
fn last_names(glob: &str) -> Vec<String> {
    let glob = glob.strip_suffix("/**").unwrap_or(glob);
    let (start, choices) =
        glob.strip_suffix('}').and_then(|it| it.rsplit_once('{')).unwrap_or((glob, ""));
    let whole = choices.split(',').map(|choice| format!("{start}{choice}"));
    let names = whole.filter_map(|glob| glob.rsplit('/').next().map(String::from));
    names
        .filter(|name| !name.is_empty() && !name.contains(['*', '?', '[', '{', '}', '\\']))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_last_name_with_no_wildcard_counts() {
        for (glob, names) in [
            ("/p/**/node_modules", &["node_modules"][..]),
            ("/p/deps/**", &["deps"]),
            (
                "/p/**/{.gradle/[0-9]*,.terraform/providers,.zig-cache}",
                &["providers", ".zig-cache"],
            ),
            ("/p/out-{a,b}", &["out-a", "out-b"]),
            ("/p/{a,b}/*.cache", &[]),
        ] {
            assert_eq!(last_names(glob), names, "{glob}");
        }
    }
}
