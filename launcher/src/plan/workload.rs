//! The sandboxes in which agent code runs.

use std::collections::BTreeSet;
use std::fs::{self, FileType};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use bulkhead_config::Process;
use bulkhead_sandbox::{Access, Sandbox, SandboxKind, WORKLOADS_VIEW, links_along};
use bulkhead_service_spec::python;

use super::access::{Kind, PYTHON, SHELL};
use super::{ALIAS, BIN, CERTIFICATE, Caller, Plan, gpu, runners};
use crate::grants::Grant;

/// How many entries of each granted folder are searched for sockets and pipes, where Landlock cannot guard them.
const MAX_SEARCHED: usize = 50_000;

impl Plan<'_> {
    pub fn sandbox(&self, caller: &Caller<'_>, reserved: &BTreeSet<PathBuf>) -> Sandbox {
        let mut sandbox = self.outline(caller);
        sandbox.kind = SandboxKind::Workload { reserved: reserved.clone() };
        sandbox.is_extensible = self.context.can_extend_the_view() && !caller.governed.is_empty();
        sandbox.shares_memory = !caller.kind.is_a_leaf();
        sandbox.explains_calls = self.has_own_tracing();
        sandbox.reports_displacements = self.decides_ahead() && !caller.viewed.is_empty();
        if caller.kind != Kind::Tool && self.context.first_grants.grants.contains(&Grant::Gpu) {
            gpu::show_in(&mut sandbox);
            // Through `/proc/PID/mem`, a parent could change the arguments of an exec after its decision.
            if gpu::needs_a_writable_proc() && self.rule_on_execs.is_none() {
                sandbox.open_proc();
            }
        }
        let hides_sockets =
            self.context.host.backend.landlock().is_some_and(|it| !it.guards_sockets());
        for grant in
            caller.grants.iter().filter(|it| it.may_hold_sockets() && !caller.views(&it.path))
        {
            // A read-only mount does not keep a pipe from being written, and in such a sandbox nor does Landlock.
            let hides_pipes = sandbox.is_extensible && !grant.writes();
            if hides_sockets || hides_pipes {
                let is_hidden = |kind: FileType| {
                    hides_sockets && kind.is_socket() || hides_pipes && kind.is_fifo()
                };
                sandbox.hidden.extend(find_in(&grant.path, is_hidden));
            }
        }
        sandbox
    }

    /// Whether Python's sandbox has the shell's process ids. A rule that gives it a network of its own keeps it apart.
    pub fn python_joins_shell(&self) -> bool {
        self.has_own_tracing() && self.networks.of(PYTHON) == self.networks.of(SHELL)
    }

    /// Whether the inits trace, and report to the shell checkpoint that comes with Bulkhead.
    pub fn has_own_tracing(&self) -> bool {
        !self.context.host.is_portable() && !self.context.config.checkpoints.contains_key(SHELL)
    }

    /// The children of `/tmp` under which some sandbox shows a part of the host.
    pub fn reserved(&self) -> BTreeSet<PathBuf> {
        let mut paths = Vec::new();
        for caller in self.callers.values() {
            let sandbox = self.outline(caller);
            paths.extend(sandbox.mounts.into_iter().map(|mount| mount.path));
            paths.extend(sandbox.links.into_keys());
        }
        let child = |path: &PathBuf| {
            Some(Path::new("/tmp").join(path.strip_prefix("/tmp").ok()?.iter().next()?))
        };
        paths.iter().filter_map(child).collect()
    }

    /// Folders that a caller expects to exist.
    pub fn expected_folders(&self, caller: &Caller<'_>) -> impl Iterator<Item = PathBuf> + use<> {
        let mut environment = self.environment(caller.table);
        ["HOME", "TMPDIR", "PWD"]
            .map(|name| environment.remove(name))
            .into_iter()
            .flatten()
            .map(PathBuf::from)
    }

    /// What a caller can read because the box needs it to, and not because of a grant.
    pub(super) fn essentials(&self, caller: &Caller<'_>) -> Vec<PathBuf> {
        let box_dir = &self.context.config.box_dir;
        let programs = caller.own_programs().map(|file| file.path.clone());
        let bin = (!caller.kind.is_a_leaf()).then(|| box_dir.join(BIN));
        let runner = self.cache_of(caller).and(caller.table);
        let companion = runner.and_then(|table| runners::companion(&table.program.path));
        programs.chain(bin).chain(companion).chain([box_dir.join(CERTIFICATE)]).collect()
    }

    pub(super) fn outline(&self, caller: &Caller<'_>) -> Sandbox {
        let mut sandbox =
            Sandbox::new(SandboxKind::Workload { reserved: BTreeSet::new() }, caller.network);
        let context = self.context;
        self.system.show_in(&mut sandbox, &context.runtime_dir);
        sandbox.folders.extend(self.expected_folders(caller));
        sandbox.links.extend(self.linked_names.links.clone());
        if context.host.backend.is_in_place() {
            self.add_in_place_basics(caller, &mut sandbox);
        } else {
            sandbox.links.insert("/var/tmp".into(), "/tmp".into());
            context.show_as(&mut sandbox, &context.host.alias(), ALIAS, Access::Read);
        }
        if let Some(cache) = self.cache_of(caller) {
            context.show_as(&mut sandbox, &cache, runners::CACHE, Access::Write);
        }
        for grant in &caller.grants {
            sandbox
                .links
                .extend(grant.through_link.iter().flat_map(|written| links_along(written)));
        }
        for path in self.essentials(caller).iter().filter(|path| !caller.views(path)) {
            sandbox.expose(path, Access::Read);
        }
        sandbox.links.extend(caller.own_programs().flat_map(|file| links_along(&file.found)));
        if context.host.is_portable() {
            self.outline_portable(caller, &mut sandbox)
        } else {
            self.outline_native(caller, &mut sandbox)
        }
        self.hide(caller, &mut sandbox);
        sandbox
    }

    fn outline_native(&self, caller: &Caller<'_>, sandbox: &mut Sandbox) {
        if caller.kind != Kind::Tool {
            self.context.show_public_sockets(sandbox);
        }
        if caller.name == PYTHON {
            self.context.show(sandbox, python::PRELUDE_FOLDER, Access::Read);
        }
        for (number, root) in self.served.iter().enumerate() {
            let top = self.context.runtime_dir.join(WORKLOADS_VIEW).join(number.to_string());
            for (path, rest) in
                caller.viewed.iter().filter_map(|path| Some((path, path.strip_prefix(root).ok()?)))
            {
                let source: PathBuf = top.components().chain(rest.components()).collect();
                sandbox.expose_as(&source, path, Access::Full);
            }
        }
        for grant in caller.grants.iter().filter(|grant| !caller.views(&grant.path)) {
            sandbox.expose(&grant.path, if grant.writes() { Access::Write } else { Access::Read });
        }
        self.add_tools_folders(caller, sandbox);
        self.add_stand_ins(caller, sandbox);
    }

    /// An exec must succeed before it can be handed to a tool's sandbox. So the alias stands in for a
    /// program that the caller cannot see, or whose interpreter it may not see.
    fn add_stand_ins(&self, caller: &Caller<'_>, sandbox: &mut Sandbox) {
        let is_server = |table: &Process| {
            self.context.config.mcp.stdio.values().any(|server| server.process.table == table.table)
        };
        for tool in caller.tools(self.context.config) {
            sandbox.links.extend(links_along(&tool.program.found));
            // Nothing can be mounted in the view, so a script there gets a stand-in interpreter.
            let (file, must_be_replaced) = match tool.interpreters.first() {
                Some(interpreter) if caller.views(&tool.program.path) => (interpreter, false),
                // A server's program, such as `npx`, still has other uses wherever it can run.
                Some(_) if is_server(tool) => {
                    (&tool.program, !tool.interpreters.iter().all(|file| sandbox.shows(&file.path)))
                }
                interpreter => (&tool.program, interpreter.is_some()),
            };
            sandbox.links.extend(links_along(&file.found));
            let is_own = caller.own_programs().any(|own| own.path == file.path);
            if (must_be_replaced || !sandbox.shows(&file.path))
                && !is_own
                && !caller.views(&file.path)
            {
                sandbox.expose_as(&self.context.host.alias(), &file.path, Access::Read);
            }
        }
    }

    /// Whether a hard deny lies in `/etc`, and the file's own mode may not keep other users from it.
    pub fn hides_public_files_in_etc(&self) -> bool {
        let is_public = |path: &PathBuf| {
            path.starts_with("/etc")
                && path.exists()
                && !super::lies_in(path, self.system.secrets())
        };
        // The host may replace one of these, and give it another mode.
        let config = self.context.config;
        let mut own_files = config.rule_files().chain(config.secret_files());
        if own_files.any(|path| path.starts_with("/etc") && path.exists()) {
            return true;
        }
        self.callers.values().any(|caller| {
            let kind = SandboxKind::Workload { reserved: BTreeSet::new() };
            let mut sandbox = Sandbox::new(kind, caller.network);
            self.hide(caller, &mut sandbox);
            sandbox.hidden.iter().any(is_public)
                || caller.deny().iter().any(|path| path.starts_with("/etc"))
        })
    }

    /// Applies the hard denies to what mounts show. In the view, the files checkpoint applies them.
    fn hide(&self, caller: &Caller<'_>, sandbox: &mut Sandbox) {
        let config = self.context.config;
        let hard_denies = (config.rule_files())
            .chain(config.secret_files())
            .chain([&config.box_dir, &config.shared_dir])
            .chain(caller.cut_out())
            .chain(caller.table.iter().flat_map(|table| &table.masked))
            .chain(caller.deny());
        sandbox.hidden.extend(hard_denies.cloned());

        let private = self
            .governed
            .iter()
            .chain(&config.credential_stores)
            .chain([&self.context.operator.home]);
        let in_system =
            |path: &&PathBuf| self.system.holds(path) && !self.system.folders.contains(path);
        sandbox
            .hidden
            .extend(private.filter(in_system).filter(|path| !caller.is_granted(path)).cloned());
    }
}

fn find_in(top: &Path, is_wanted: impl Fn(FileType) -> bool) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut left = MAX_SEARCHED;
    // Sockets and pipes are rarely deep, so the search goes level by level.
    let mut folders = std::collections::VecDeque::from([top.to_path_buf()]);
    while left > 0
        && let Some(folder) = folders.pop_front()
    {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(left) {
            left -= 1;
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => folders.push_back(entry.path()),
                Ok(kind) if is_wanted(kind) => found.push(entry.path()),
                _ => {}
            }
        }
    }
    found
}
