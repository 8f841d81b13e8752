//! Each caller's direct grants, and which of its paths it sees through the view.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, Executable, Grant, Process};
use bulkhead_sandbox::Network;

use super::{Networks, lies_in, outermost, overlap};
use crate::context::LaunchContext;

pub(crate) const AGENT: &str = "agent";
pub(crate) const SHELL: &str = "shell";
pub(crate) const PYTHON: &str = "python";
const PROGRAMS: &str = "programs";

pub(crate) struct Caller<'a> {
    pub name: String,
    pub kind: Kind,
    pub network: Network,
    /// The shell and Python have the agent's table.
    pub table: Option<&'a Process>,
    pub grants: Vec<&'a Grant>,
    pub governed: BTreeSet<PathBuf>,
    /// The paths that are mounted from the view. Nothing is mounted inside one, since a mount on a FUSE name is lost
    /// when the kernel drops that name.
    pub viewed: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Agent,
    /// The shell or Python.
    Shell,
    /// A tool or a stdio MCP server.
    Tool,
    /// Under the portable engine, what the shell runs of the agent's `exec` entries. It has the agent's table.
    Programs,
}

impl Kind {
    /// All of its jobs run in one sandbox.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::Shell | Self::Programs)
    }

    /// It can start nothing in another sandbox.
    pub fn is_a_leaf(self) -> bool {
        matches!(self, Self::Tool | Self::Programs)
    }
}

pub(super) fn callers<'a>(
    context: &LaunchContext<'a>,
    governed: &BTreeSet<PathBuf>,
    networks: &Networks,
) -> BTreeMap<String, Caller<'a>> {
    let config = context.config;
    let agent = config.agent.as_ref();
    let tools = config.programs().map(|(name, table)| (name, Kind::Tool, Some(table)));
    let mut all = vec![
        (AGENT.into(), Kind::Agent, agent),
        (SHELL.into(), Kind::Shell, agent),
        (PYTHON.into(), Kind::Shell, agent),
    ];
    if agent.is_some() && context.host.is_portable() {
        all.push((PROGRAMS.into(), Kind::Programs, agent));
    }
    all.extend(tools);
    let caller = |(name, kind, table): (String, _, _)| {
        let network = networks
            .of(if kind == Kind::Programs { SHELL } else { &name })
            .map_or(Network::Host, Network::Box);
        (name.clone(), Caller::new(name, kind, network, table, governed, context))
    };
    all.into_iter().map(caller).collect()
}

impl<'a> Caller<'a> {
    fn new(
        name: String,
        kind: Kind,
        network: Network,
        table: Option<&'a Process>,
        all_governed: &BTreeSet<PathBuf>,
        context: &LaunchContext<'_>,
    ) -> Self {
        let sees_view = if context.host.is_portable() {
            kind == Kind::Shell
        } else {
            kind != Kind::Tool || table.is_some_and(|tool| tool.view)
        };
        let governed = if sees_view { all_governed.clone() } else { BTreeSet::new() };
        let mut grants: Vec<&Grant> = table.into_iter().flat_map(|table| &table.grants).collect();
        grants.retain(|grant| kind != Kind::Shell || !lies_in(&grant.path, &governed));
        let mut caller = Self { name, kind, network, table, grants, governed, viewed: Vec::new() };
        if context.host.is_portable() {
            return caller;
        }
        let inexpressible =
            caller.grants.iter().filter(|grant| !caller.fits_a_mount(grant, context));
        let mut paths: Vec<_> =
            inexpressible.map(|grant| &grant.path).chain(&caller.governed).collect();
        // A change is saved for undo only if it is made through the view.
        for grant in caller.grants.iter().filter(|it| it.writes() && context.saved_run().is_some())
        {
            let roots = all_governed.iter().filter(|root| overlap(root, &grant.path));
            paths.extend(
                roots.map(|root| if root.starts_with(&grant.path) { root } else { &grant.path }),
            );
        }
        caller.viewed = outermost(paths.into_iter().cloned());
        caller
    }

    /// Whether a plain mount can enforce this grant. A mount always shows content. Nor can it guard one name inside it:
    /// a mask needs an existing file, and is lost when the host replaces that file.
    fn fits_a_mount(&self, grant: &Grant, context: &LaunchContext<'_>) -> bool {
        let readable =
            self.grants.iter().any(|other| other.reads() && grant.path.starts_with(&other.path));
        let exports = context.config.targets.iter().filter_map(|target| target.file());
        let sources = (context.config.rule_files())
            .chain(exports)
            .chain(context.config.secret_files())
            .filter(|path| !lies_in(path, self.cut_out()))
            .cloned();
        let mut guarded: Vec<_> = sources.chain(self.deny().iter().cloned()).collect();
        if grant.writes() {
            // The next run would trust whatever was written there.
            guarded.extend(context.host.binaries());
        }
        readable && !guarded.iter().any(|path| path.starts_with(&grant.path))
    }

    /// The number of its network, or `None` if it has the host's.
    pub fn network_number(&self) -> Option<usize> {
        if let Network::Box(number) = self.network { Some(number) } else { None }
    }

    pub fn deny(&self) -> &'a [PathBuf] {
        self.table.map_or(&[], |table| &table.deny)
    }

    pub fn cut_out(&self) -> &'a [PathBuf] {
        self.table.map_or(&[], |table| &table.cut_out)
    }

    pub fn views(&self, path: &Path) -> bool {
        lies_in(path, &self.viewed)
    }

    pub fn is_granted(&self, path: &Path) -> bool {
        lies_in(path, self.grants.iter().map(|grant| &grant.path))
    }

    /// Its table's program and interpreters. An agent may run itself again from its shell.
    pub fn own_programs(&self) -> impl Iterator<Item = &'a Executable> {
        let all = self
            .table
            .into_iter()
            .flat_map(|table| [&table.program].into_iter().chain(&table.interpreters));
        all.filter(|file| self.kind != Kind::Shell || !lies_in(&file.path, &self.governed))
    }

    /// The tools and the servers that it can start.
    pub fn tools(&self, config: &'a Config) -> impl Iterator<Item = &'a Process> {
        let programs = if self.kind.is_a_leaf() { None } else { Some(config.programs()) };
        programs.into_iter().flatten().map(|(_, table)| table)
    }
}
