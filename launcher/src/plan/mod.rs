//! Derives from the config what each process of a box can reach. Starts nothing and writes nothing.

mod access;
mod ahead;
mod aliases;
mod extension;
pub(crate) mod gpu;
mod linked_names;
mod networks;
mod pointers;
mod portable;
mod program;
mod roots;
mod runners;
pub(crate) mod services;
mod setups;
mod ssh_includes;
#[cfg(target_os = "linux")]
pub(crate) mod standalone;
mod stubs;
mod surroundings;
mod system;
mod tools_folders;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_config::{BoxVariables, Process};
use bulkhead_proto::text;
use bulkhead_proto::v1::NamedPath;
use bulkhead_sandbox::tmp_in;

pub(crate) use access::{AGENT, Caller, Kind, PYTHON, SHELL};
pub(crate) use networks::Networks;
pub(crate) use program::Program;
pub use runners::CACHES as SERVER_CACHES;
pub(crate) use setups::{
    decider_setup, egress_setup, git_setup, mcp_setup, python_setup, usual_ports,
};
pub(crate) use system::System;

use crate::context::LaunchContext;
use linked_names::LinkedNames;

/// Relative to the box directory. The box can read these two and nothing else there.
pub(crate) const BIN: &str = "bin";
pub(crate) const CERTIFICATE: &str = "trust/cert.pem";
/// The alias program's name among the box's own files in a sandbox.
pub(crate) const ALIAS: &str = "alias";

pub(crate) struct Plan<'a> {
    pub context: &'a LaunchContext<'a>,
    /// The variables of each network.
    variables: Vec<BoxVariables>,
    pub system: System,
    /// The paths where the policy decides. One may lie inside another.
    pub governed: BTreeSet<PathBuf>,
    /// What the files checkpoint serves, in its order: the governed paths, and the grants that no
    /// mount can express. None lies inside another.
    served: Vec<PathBuf>,
    pub callers: BTreeMap<String, Caller<'a>>,
    pub networks: Networks,
    pub linked_names: LinkedNames,
    /// A rule in force that needs every exec decided. No grant may then open a way round that.
    pub rule_on_execs: Option<String>,
    /// Absolute globs for the folders whose changes are not saved.
    pub left_out: Vec<String>,
    pub warnings: Vec<String>,
}

impl<'a> Plan<'a> {
    pub fn new(
        context: &'a LaunchContext<'a>,
        system: System,
        variables: Vec<BoxVariables>,
        networks: Networks,
        named: &[NamedPath],
    ) -> Self {
        let mut plan = Self::unchecked(context, system, variables, networks, named);
        let replaceable: Vec<_> =
            context.config.programs().filter_map(|(_, tool)| plan.replaceable(tool)).collect();
        plan.warnings.extend([replaceable, plan.shortfalls()].concat());
        // The caller of one command may be an agent, which must not learn what the host has.
        if !context.is_one_command {
            plan.warnings.extend(plan.absent_folders());
            plan.warnings.extend(plan.linked_names.misplaced_environments(context));
        }
        plan
    }

    /// What the plan will be if the policy names no further path and no caller. It has no variables.
    pub fn guess(context: &'a LaunchContext<'a>, system: System) -> crate::Result<Self> {
        let networks = Networks::new(&context.config.contained_callers(), &[])?;
        Ok(Self::unchecked(context, system, Vec::new(), networks, &[]))
    }

    fn unchecked(
        context: &'a LaunchContext<'a>,
        system: System,
        variables: Vec<BoxVariables>,
        networks: Networks,
        named: &[NamedPath],
    ) -> Self {
        let (governed, warnings) =
            roots::governed(context.config, context.operator, &system, named);
        let callers = access::callers(context, &governed, &networks);
        let served =
            outermost(callers.values().flat_map(|caller| &caller.viewed).chain(&governed).cloned());
        let left_out = context.config.undo.left_out.clone();
        Self {
            context,
            variables,
            system,
            governed,
            served,
            callers,
            networks,
            linked_names: LinkedNames::find(&context.config.workspace),
            rule_on_execs: None,
            left_out,
            warnings,
        }
    }

    fn replaceable(&self, tool: &Process) -> Option<String> {
        let mut files = [&tool.program].into_iter().chain(&tool.interpreters);
        let path = files.find(|file| lies_in(&file.path, self.writable()))?.path.display();
        Some(format!(
            "{} runs {path}, which the box may be able to change and so gain its grants",
            tool.table
        ))
    }

    pub fn environment(&self, process: Option<&Process>) -> BTreeMap<String, String> {
        let LaunchContext { config, operator, git_variables, .. } = self.context;
        let mut environment = config.environment(process, operator, &self.variables_for(process));
        if let Some(name) = &self.linked_names.workspace
            && let Some(folder) = environment.get_mut("PWD")
            && Path::new(folder) == config.workspace
        {
            *folder = text::as_text(name);
        }
        git_variables.iter().cloned().chain(environment).collect()
    }

    /// The first network's temporary folder, as a sandbox sees it.
    pub fn tmp(&self) -> &str {
        self.variables.first().and_then(|variables| variables.tmp.as_deref()).unwrap_or("/tmp")
    }

    /// `None` stands for the agent.
    fn variables_for(&self, process: Option<&Process>) -> BoxVariables {
        let is_its = |(_, table): &(String, &Process)| {
            process.is_some_and(|process| process.table == table.table)
        };
        let caller = self.context.config.programs().find(is_its).map(|(caller, _)| caller);
        self.variables_in(self.networks.of(caller.as_deref().unwrap_or(access::AGENT)))
    }

    /// A tool with the host's network has the first one's temporary folder.
    fn variables_in(&self, network: Option<usize>) -> BoxVariables {
        self.variables.get(network.unwrap_or(0)).cloned().unwrap_or_default()
    }

    /// Whatever some caller might change.
    fn writable(&self) -> impl Iterator<Item = &PathBuf> {
        let grants = self.callers.values().flat_map(|caller| &caller.grants);
        self.governed.iter().chain(grants.filter(|grant| grant.writes()).map(|grant| &grant.path))
    }
}

/// The ports are the proxy's and the receiver's.
pub(crate) fn variables(
    context: &LaunchContext<'_>,
    network: usize,
    [proxy_port, receiver_port]: [u16; 2],
) -> std::io::Result<BoxVariables> {
    let is_in_place = context.host.backend.is_in_place();
    Ok(BoxVariables {
        proxy_port,
        receiver_port,
        password: if is_in_place { text::random_hex::<16>()? } else { String::new() },
        tmp: is_in_place.then(|| text::as_text(tmp_in(&context.runtime_dir, network))),
        placeholders: context.config.placeholders(&context.credentials),
    })
}

pub(crate) fn overlap(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}

fn lies_in<'p>(path: &Path, trees: impl IntoIterator<Item = &'p PathBuf>) -> bool {
    trees.into_iter().any(|tree| path.starts_with(tree))
}

/// The paths that lie inside no other, sorted.
fn outermost(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut sorted: Vec<PathBuf> = paths.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
    sorted.dedup_by(|later, earlier| later.starts_with(earlier));
    sorted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outermost_paths_cover_all_and_none_covers_another() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let mut path = || -> PathBuf {
                let names = (0..random.usize(1..4)).map(|_| ["a", "a-b", "b"][random.usize(..3)]);
                ["/"].into_iter().chain(names).collect()
            };
            let paths: Vec<PathBuf> = (0..8).map(|_| path()).collect();
            let kept = outermost(paths.clone());
            for path in &paths {
                assert_eq!(kept.iter().filter(|top| path.starts_with(top)).count(), 1, "{paths:?}");
            }
        }
    }
}
