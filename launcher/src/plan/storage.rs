//! Warns of the parts of a repository that lie outside the box.
//!
//! A box or a download may have written the file or the link that names such a part. So the box gets one only by a grant.

use std::path::Path;

use bulkhead_preset::{git_storage, shown};

use super::access::AGENT;
use super::{Plan, lies_in};
use crate::grants::Grant;

const MAX_WARNINGS: usize = 8;

impl Plan<'_> {
    pub(super) fn absent_git_storage(&self) -> Vec<String> {
        let context = self.context;
        let Some(preset) = context.preset else { return Vec::new() };
        let is_shown = |path: &Path| {
            lies_in(path, &self.governed)
                || self.system.holds(path)
                || self.callers.get(AGENT).is_some_and(|agent| agent.is_granted(path))
        };
        let mut warned = Vec::new();
        let mut warnings = Vec::new();
        for part in git_storage(&context.config.workspace, context.operator, &preset.git_settings) {
            if is_shown(&part.path) || lies_in(&part.path, &warned) || warned.len() == MAX_WARNINGS
            {
                continue;
            }
            let path = part.path.clone();
            let grant = if part.is_written { Grant::Write(path) } else { Grant::Read(path) };
            let remedy = match context.grants.remedy(&grant, context.operator) {
                Some(remedy) => format!("if that is yours, to allow it: {remedy}"),
                None => "no grant can allow it".into(),
            };
            warnings.push(format!(
                "git will not work in the box as it does outside: {} leads to {}, which the box cannot see; {remedy}",
                shown(&part.named_by, context.operator),
                shown(&part.path, context.operator),
            ));
            warned.push(part.path);
        }
        warnings
    }
}
