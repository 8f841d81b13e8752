//! What a sandbox's init needs in order to explain a path that a failed command cannot reach.

use std::path::PathBuf;

use bulkhead_config::Ungrantable;
use bulkhead_proto::text::bytes;
use bulkhead_proto::v1::{Surroundings, surroundings};
use bulkhead_sandbox::Sandbox;
use bulkhead_service_spec::Service;

use super::setups::all;
use super::{Caller, Plan, lies_in};
use crate::context::LaunchContext;

/// How many entries at the top of the workspace are searched for links, and how many links are kept.
const MAX_ENTRIES: usize = 2000;
const MAX_LINKS: usize = 16;

impl Plan<'_> {
    /// Returns `None` where no grant would help, as in a tool, or where init does not see each command.
    pub fn surroundings(&self, caller: &Caller<'_>, sandbox: &Sandbox) -> Option<Surroundings> {
        let LaunchContext { config, operator, host, preset, .. } = self.context;
        if caller.kind.is_a_leaf()
            || host.is_portable()
            || config.checkpoints.contains_key(Service::SHELL.name)
        {
            return None;
        }
        let Ungrantable { mut closed, too_wide } = Ungrantable::by_name(operator);
        closed.extend(caller.deny().iter().chain([&config.box_dir]).cloned());
        if let Some(checkout) = &config.checkout {
            closed.extend(checkout.other_reached_by(&checkout.main).map(PathBuf::from));
        }
        let entries = config.workspace.read_dir().into_iter().flatten().flatten().take(MAX_ENTRIES);
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        // Whether the agent may read a link is not decided here. Only a preset's box is known to let it.
        let links =
            links.filter(|entry| preset.is_some() && !lies_in(&entry.path(), caller.deny()));
        let links = links.filter_map(|entry| {
            let target = config.workspace.join(entry.path().read_link().ok()?);
            Some(surroundings::Link { path: bytes(entry.path()), target: bytes(target) })
        });
        let on_path = std::env::split_paths(operator.path.as_deref().unwrap_or_default());
        let read_only = sandbox.mounts.iter().filter(|mount| !mount.access.writes());
        Some(Surroundings {
            operator_home: bytes(&operator.home),
            own_home: bytes(self.environment(caller.table).get("HOME")?),
            workspace: bytes(&config.workspace),
            links: links.take(MAX_LINKS).collect(),
            closed: all(closed),
            too_wide: all(too_wide),
            program_folders: all(on_path.filter(|folder| folder.is_absolute())),
            is_of_a_project: config.checkout.is_some(),
            read_only: all(read_only.map(|mount| &mount.path)),
        })
    }
}
