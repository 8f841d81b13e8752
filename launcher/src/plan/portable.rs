//! What the portable engine changes in the sandboxes. There is no view, so the kernel alone holds each grant.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_config::{Executable, Grant, List, Process};
use bulkhead_proto::text::bytes;
use bulkhead_proto::v1::{Portable, portable};
use bulkhead_sandbox::{Access, Backend, MEMBER, Sandbox};
use bulkhead_service_spec::{files, git, shell};

use super::access::{AGENT, Kind, SHELL};
use super::setups::all;
use super::{ALIAS, Caller, Plan, stubs};
use crate::context::LaunchContext;
use crate::host;

const INTERPRETER: &str = "interpreter";

impl Plan<'_> {
    pub(super) fn outline_portable(&self, caller: &Caller<'_>, sandbox: &mut Sandbox) {
        let context = self.context;
        for grant in &caller.grants {
            match self.access(caller, grant) {
                Some(access) => sandbox.expose(&grant.path, access),
                None => sandbox.hidden.extend([grant.path.clone()]),
            }
        }
        // The next run would trust whatever was written there.
        let trusted =
            context.host.binaries().filter(|path| path.exists() && caller.is_granted(path));
        // A mount needs an existing file as its mount point.
        let can_be_held = |path: &PathBuf| {
            context.host.backend == Backend::Seatbelt
                || path.canonicalize().is_ok_and(|real| real == *path)
        };
        sandbox.frozen.extend(trusted);
        if caller.kind != Kind::Shell
            && let Some(table) = caller.table
        {
            sandbox.frozen.extend(table.frozen.iter().filter(|path| can_be_held(path)).cloned());
        }
        sandbox
            .hidden
            .extend(context.config.targets.iter().filter_map(|target| target.file()).cloned());
        match caller.kind {
            Kind::Agent => self.lead_to_the_checkpoint(caller, sandbox),
            Kind::Shell => {
                context.show_as(sandbox, &context.host.interpreter(), INTERPRETER, Access::Read);
                sockets_of(caller)
                    .for_each(|(_, socket)| context.show(sandbox, socket, Access::Connect));
                sandbox.hidden.extend(caller.governed.iter().cloned());
            }
            Kind::Programs => context.show(sandbox, git::SOCKET, Access::Connect),
            Kind::Tool => {}
        }
    }

    /// Gives a workload without namespaces what a root of its own would have held.
    pub(super) fn add_in_place_basics(&self, caller: &Caller<'_>, sandbox: &mut Sandbox) {
        let context = self.context;
        let config = self.context.config;
        let network = caller.network_number();
        let variables = self.variables_in(network);
        [ALIAS, MEMBER].iter().for_each(|name| context.show(sandbox, name, Access::Read));
        if let Some(tmp) = &variables.tmp {
            sandbox.expose(Path::new(tmp), Access::Full);
        }
        if network.is_some() {
            sandbox.dials = vec![variables.proxy_port, variables.receiver_port];
        }
        if network == Some(0) {
            sandbox.listens = config.network.published.iter().map(|port| port.inside).collect();
        }
        context.streams.iter().for_each(|file| sandbox.expose(file, Access::Metadata));
        if context.host.backend == Backend::Seatbelt {
            // Tools look for their settings in each folder above, and many stop at any error but absence.
            if caller.kind.is_a_leaf() {
                sandbox.expose(&context.operator.home, Access::Metadata)
            } else {
                sandbox.hidden.extend([context.operator.home.clone()])
            }
            sandbox.hidden.extend(
                config.credential_stores.iter().filter(|store| !caller.is_granted(store)).cloned(),
            );
        }
    }

    /// The agent itself runs only its own program, its `exec` entries and the alias.
    fn lead_to_the_checkpoint(&self, agent: &Caller<'_>, sandbox: &mut Sandbox) {
        let context = self.context;
        context.show_public_sockets(sandbox);
        let own: Vec<_> = agent.own_programs().map(|file| file.path.clone()).collect();
        let mut programs = vec![PathBuf::from(context.inside(ALIAS))];
        if !context.host.backend.is_in_place() {
            for shell in ["bash", "sh", "zsh"]
                .into_iter()
                .filter_map(host::shell)
                .filter(|shell| !own.contains(shell))
            {
                sandbox.expose_as(&context.host.alias(), &shell, Access::Read);
                programs.push(shell);
            }
        }
        let mut programs: BTreeSet<_> =
            programs.into_iter().chain(own).chain(exec_entries(agent).cloned()).collect();
        if context.host.backend == Backend::Seatbelt {
            programs.extend(stubs::targets(Path::new("/"), &programs));
        }
        sandbox.programs = Some(programs);
    }

    /// All that the caller's grants give at this one's path. `None` if the kernel would give more.
    fn access(&self, caller: &Caller<'_>, grant: &Grant) -> Option<Access> {
        let any = |gives: fn(&Grant) -> bool| {
            caller.grants.iter().any(|other| grant.path.starts_with(&other.path) && gives(other))
        };
        let access = match (any(Grant::reads), any(Grant::writes)) {
            (true, true) => Access::Write,
            (true, false) => Access::Read,
            (false, true) => Access::WriteOnly,
            _ if any(|grant| grant.list == List::List) => Access::List,
            _ => Access::Metadata,
        };
        // A Landlock rule holds for every mount below it, and the box can read these folders.
        let has_a_root = !self.context.host.backend.is_in_place();
        let is_in_the_open =
            has_a_root && grant.path.starts_with("/tmp") || self.system.holds(&grant.path);
        (access.reads() || !is_in_the_open).then_some(access)
    }

    /// A warning for each thing in the config that this engine cannot give.
    pub(super) fn shortfalls(&self) -> Vec<String> {
        let tables = self
            .callers
            .values()
            .filter(|caller| self.context.host.is_portable() && !caller.kind.is_shared());
        let mut warnings = Vec::new();
        for (caller, Process { table, view, deny, .. }) in
            tables.filter_map(|caller| Some((caller, caller.table?)))
        {
            warnings.extend(view.then(|| format!("{table} has `view`, which the portable engine lacks, so it sees only its own lists")));
            for grant in caller.grants.iter().filter(|grant| self.access(caller, grant).is_none()) {
                let list = grant.list.name();
                let path = grant.path.display();
                warnings.push(format!(
                    "{table} `{list}` does not grant {path}: in /tmp or a system folder, the portable engine could not withhold its content"
                ));
            }
            // A mask needs an existing file as its mount point.
            let is_open = |path: &&PathBuf| {
                self.context.host.backend != Backend::Seatbelt
                    && caller.is_granted(path)
                    && !path.exists()
            };
            for path in deny.iter().filter(is_open) {
                warnings.push(format!("{table} `deny` cannot keep {} from being made under the portable engine; create it first", path.display()));
            }
        }
        warnings
    }

    /// Refuses a secret file inside a grant. A mount would hide it, and is lost when the file is renewed.
    pub(crate) fn check_secret_files_can_be_masked(&self) -> crate::Result<()> {
        let LaunchContext { host, config, .. } = self.context;
        if !host.is_portable() || host.backend == Backend::Seatbelt {
            return Ok(());
        }
        for secret in config.secret_files() {
            let mut grants = config.tables().flat_map(|table| &table.grants);
            if let Some(grant) = grants.find(|grant| secret.starts_with(&grant.path)) {
                return Err(format!(
                    "the secret file {} lies in the grant {}, where the portable engine could not hide a renewed one\n  \
                     fix: move it to a folder that no table is granted",
                    secret.display(),
                    grant.path.display()
                )
                .into());
            }
        }
        Ok(())
    }

    /// The interpreter's path inside a sandbox.
    pub(super) fn interpreter(&self) -> PathBuf {
        self.context.place_of(&self.context.host.interpreter(), INTERPRETER)
    }

    pub(super) fn portable_setup(&self) -> Portable {
        let fixed = |caller: &Caller<'_>| {
            let variables = self.variables_in(caller.network_number());
            let sockets =
                sockets_of(caller).map(|(name, socket)| (name, self.context.inside(socket)));
            // The client's own variables lead to another network, which is closed to this caller.
            let own = variables.of_the_network().chain(variables.of_the_tmp());
            let mut env: Vec<_> = sockets.collect();
            if self.networks.identities.len() > 1 && self.context.host.backend.is_in_place() {
                env.extend(own);
            }
            let env =
                env.into_iter().map(|(name, value)| format!("{name}={value}").into()).collect();
            portable::Variables { caller: caller.name.clone(), env }
        };
        let agent = self.callers.get(AGENT);
        // A git that the agent runs itself calls the alias through the embedded shell.
        let for_git = self.context.preset.map(|_| PathBuf::from(self.context.inside(ALIAS)));
        Portable {
            exec: all(agent.into_iter().flat_map(exec_entries).chain(&for_git)),
            deny: all(agent.into_iter().flat_map(Caller::deny)),
            from_host: self.context.config.from_host.clone(),
            fixed: self
                .callers
                .values()
                .filter(|caller| caller.kind.is_shared())
                .map(fixed)
                .collect(),
        }
    }

    /// The program to start for the agent, and its words up to the config's own arguments.
    pub(super) fn first_words<'p>(&self, agent: &'p Process) -> (&'p Executable, Vec<Vec<u8>>) {
        // Python, for one, finds its virtual environment by the path that it was called by.
        let script = bytes(&agent.program.found);
        // `#!/usr/bin/env python3` would find the alias.
        let past_env = || {
            let [_, .., real] = agent.interpreters.as_slice() else { return None };
            let name = real
                .found
                .file_name()?
                .to_str()
                .filter(|name| self.aliases().contains_key(*name))?;
            let text = std::fs::read(&agent.program.path).ok()?;
            let line = text.split(|byte| *byte == b'\n').next()?.split(u8::is_ascii_whitespace);
            let options = line
                .skip_while(|word| *word != name.as_bytes())
                .skip(1)
                .filter(|word| !word.is_empty());
            Some((
                real,
                [bytes(&real.found)]
                    .into_iter()
                    .chain(options.map(Vec::from))
                    .chain([script.clone()])
                    .collect(),
            ))
        };
        self.context
            .host
            .is_portable()
            .then(past_env)
            .flatten()
            .unwrap_or_else(|| (&agent.program, vec![script.clone()]))
    }
}

fn exec_entries<'c>(agent: &'c Caller<'_>) -> impl Iterator<Item = &'c PathBuf> {
    agent.grants.iter().filter(|grant| grant.list == List::Exec).map(|grant| &grant.path)
}

/// The interpreter's sockets, each after the variable that names it.
fn sockets_of(caller: &Caller<'_>) -> impl Iterator<Item = (&'static str, &'static str)> {
    let files = files::INTERPRETER_SOCKETS.into_iter().find(|(name, _)| *name == caller.name);
    let shell = (caller.name == SHELL).then_some(("BULKHEAD_SHELL_SOCKET", shell::CALLS_SOCKET));
    files.map(|(_, socket)| ("BULKHEAD_FILES_SOCKET", socket)).into_iter().chain(shell)
}
