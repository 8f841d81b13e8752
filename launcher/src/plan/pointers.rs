//! Warns of the folders that a project points to, and that lie outside the box.
//!
//! A box or a download may have written the file or the link that names one. So the box gets it only by a grant.

use std::path::Path;

use bulkhead_preset::{Needed, git_storage, local_packages, shown};

use super::access::AGENT;
use super::{Plan, lies_in};
use crate::grants::Grant;

const MAX_WARNINGS: usize = 8;

impl Plan<'_> {
    pub(super) fn absent_folders(&self) -> Vec<String> {
        let context = self.context;
        let Some(preset) = context.preset else { return Vec::new() };
        let workspace = &context.config.workspace;
        let is_shown = |path: &Path| {
            lies_in(path, &self.governed)
                || self.system.holds(path)
                || self.callers.get(AGENT).is_some_and(|agent| agent.is_granted(path))
        };
        let storage = git_storage(workspace, context.operator, &preset.git_settings).into_iter();
        let storage = storage.map(|it| ("git will not work in the box as it does outside", it));
        let packages =
            local_packages(workspace).into_iter().map(|it| ("a local package is absent", it));
        let mut warned = Vec::new();
        let mut warnings = Vec::new();
        for (trouble, Needed { path, named_by, is_written }) in storage.chain(packages) {
            if is_shown(&path) || lies_in(&path, &warned) || warned.len() == MAX_WARNINGS {
                continue;
            }
            let grant =
                if is_written { Grant::Write(path.clone()) } else { Grant::Read(path.clone()) };
            let remedy = match context.grants.remedy(&grant, context.operator) {
                Some(remedy) => format!("if that is yours, to allow it: {remedy}"),
                None => "no grant can allow it".into(),
            };
            warnings.push(format!(
                "{trouble}: {} leads to {}, which the box cannot see; {remedy}",
                shown(&named_by, context.operator),
                shown(&path, context.operator),
            ));
            warned.push(path);
        }
        warnings
    }
}
