//! Folders of the box's own, which the operator's tools must find under a preset.

use bulkhead_sandbox::{Access, Sandbox};

use super::{Caller, Plan};
use crate::trust::BROWSER_STORE;

impl Plan<'_> {
    /// They are for the callers that have the preset's home.
    pub(super) fn add_tools_folders(&self, caller: &Caller<'_>, sandbox: &mut Sandbox) {
        let Some(preset) = self.context.preset.filter(|it| caller.is_granted(it.home())) else {
            return;
        };
        if !self.context.host.backend.is_in_place() {
            // The browser opens it for writing.
            self.context.show(sandbox, BROWSER_STORE, Access::Write);
        }
        // No mount point can be made inside a read-only grant.
        if let Some((own, path)) = &preset.pnpm_store
            && (path.is_dir() || !sandbox.shows(path))
        {
            sandbox.expose_as(own, path, Access::Write);
        }
    }
}
