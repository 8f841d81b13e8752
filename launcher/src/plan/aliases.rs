//! The links in the box directory's `bin`, which comes first on the agent's `PATH`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bulkhead_config::Process;

use super::access::SHELL;
use super::{ALIAS, BIN, Plan, lies_in};

const PYTHONS: [&str; 2] = ["python", "python3"];
const SHELLS: [&str; 3] = ["bash", "sh", "zsh"];

impl Plan<'_> {
    /// Each name and its target.
    pub fn aliases(&self) -> BTreeMap<String, PathBuf> {
        let config = self.context.config;
        let host = &self.context.host;
        let mut aliases = BTreeMap::new();
        let alias = PathBuf::from(self.context.inside(ALIAS));
        let servers = config.mcp.stdio.values().map(|server| &server.process);
        for server in servers.filter(|server| self.owns_its_program(server)) {
            aliases.insert(server.name.clone(), server.program.found.clone());
        }
        aliases.extend(config.mcp.stdio.keys().map(|name| (format!("mcp-{name}"), alias.clone())));
        if host.is_portable() {
            let pythons =
                PYTHONS.into_iter().filter(|name| config.from_host.iter().all(|host| host != name));
            let names =
                aliases.into_keys().chain(SHELLS.into_iter().chain(pythons).map(String::from));
            return names.map(|name| (name, alias.clone())).collect();
        }
        let zsh = host.zsh.as_ref().unwrap_or(&host.bash);
        aliases.extend(
            SHELLS
                .map(String::from)
                .into_iter()
                .zip([&host.bash, &host.bash, zsh].map(Clone::clone)),
        );
        // A link would hide the Python that the operator chose.
        let missing = PYTHONS.into_iter().filter(|name| !self.is_on_the_path(name));
        aliases.extend(missing.filter_map(|name| Some((name.into(), host.python.clone()?))));
        aliases
    }

    /// Whether running the program means this server, whatever the arguments, as it does in Strands Box.
    pub(super) fn owns_its_program(&self, server: &Process) -> bool {
        let config = self.context.config;
        let name = server.name.as_str();
        let runs_it = |table: &&Process| table.program.path == server.program.path;
        let agents = config.agent.iter().flat_map(|agent| &agent.interpreters);
        !name.contains('/')
            && !SHELLS.contains(&name)
            && !name.starts_with("python")
            && config.tables().filter(runs_it).count() == 1
            && agents.into_iter().all(|file| file.path != server.program.path)
    }

    fn is_on_the_path(&self, name: &str) -> bool {
        let Some(shell) = self.callers.get(SHELL) else { return false };
        let path = self.environment(shell.table).remove("PATH").unwrap_or_default();
        let bin = self.context.config.box_dir.join(BIN);
        std::env::split_paths(&path).filter(|folder| folder.is_absolute() && *folder != bin).any(
            |folder| {
                folder.canonicalize().is_ok_and(|folder| {
                    let is_seen = self.system.holds(&folder)
                        || shell.is_granted(&folder)
                        || lies_in(&folder, &self.governed);
                    is_seen && folder.join(name).is_file()
                })
            },
        )
    }
}
