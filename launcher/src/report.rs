//! Composes the start-up report.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_config::{BoxDir, Change, Config, Engine, Grant, Label, Process, PublishedPort};
use bulkhead_preset::shown;
use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::{FileForbid, Started};
use bulkhead_sandbox::Backend;

use crate::context::LaunchContext;
use crate::plan::{Plan, overlap};

pub const SHADOW_RUN: &str = "SHADOW MODE: THE POLICY STOPS NOTHING. What it would refuse is logged and passes, and only the hard denies and the machine's and the user's rules hold.";

pub(crate) fn compose(
    context: &LaunchContext<'_>,
    box_dir: &BoxDir,
    policy: &Started,
    plan: &Plan<'_>,
) -> Vec<String> {
    let config = context.config;
    let tables: Vec<&Process> = config.tables().collect();
    let mut lines = Vec::new();
    for Process { table, grants, .. } in &tables {
        for grant in grants.iter().filter(|grant| grant.credential_store.is_some()) {
            lines.push(format!(
                "bulkhead: {table}: exposes {} ({})",
                grant.path.display(),
                grant.list.name()
            ));
        }
    }

    let mut warnings =
        [config.warnings.as_slice(), &policy.warnings, &plan.warnings, &plan.context.git_warnings]
            .concat();
    warnings.extend(bypasses(config, &policy.file_forbids, &plan.governed));
    warnings.extend(policy.file_forbids.iter().flat_map(|forbid| undecided_places(forbid, plan)));
    if !context.host.clock_ahead.is_zero() {
        let ahead = humantime::format_duration(context.host.clock_ahead);
        warnings.push(format!("history's clock is {ahead} ahead, and will not go back"));
    }
    let backend = context.host.backend;
    if let Backend::Landlock(_) = backend {
        warnings.push("BULKHEAD_NO_NAMESPACES is set, so this box is only a rehearsal: it can reach its gateway's ports on any host, and sees every path's metadata".into());
    }
    if let Some(landlock) = backend.landlock()
        && !landlock.guards_sockets()
        && tables.iter().flat_map(|table| &table.grants).any(Grant::may_hold_sockets)
    {
        warnings.push(format!(
            "Landlock ABI {} cannot refuse a connection to a Unix socket. Those in granted folders \
             are hidden when a sandbox starts; one made there later can be reached",
            landlock.number()
        ));
    }
    lines.extend(warnings.iter().map(|warning| format!("bulkhead: warning: {warning}")));

    for (role, table) in &config.checkpoints {
        let command = [&[as_text(&table.program.found)], table.args.as_slice()].concat().join(" ");
        lines.push(format!("bulkhead: the {role} checkpoint is replaced by {command}"));
    }
    lines.extend(headline(context, box_dir));
    if context.shadow {
        lines.push(format!("bulkhead: {SHADOW_RUN}"));
    }
    if context.verbose {
        let kernel = backend
            .landlock()
            .map_or("Seatbelt".into(), |abi| format!("Landlock ABI {}", abi.number()));
        lines.push(format!("bulkhead: {kernel} · the policy decides these paths:"));
        lines.extend(plan.governed.iter().map(|root| format!("  {}", root.display())));
        let names = plan.ahead_names();
        if !names.is_empty() {
            lines.push(format!(
                "bulkhead: a dependency or cache folder is decided ahead at its first use, if the policy says \
                 the same of all that is in it: {}",
                names.join(", ")
            ));
        }
        lines.extend(tables.iter().flat_map(|table| describe(table, plan)));
    }
    lines
}

/// The one line of a quiet start.
fn headline(context: &LaunchContext<'_>, box_dir: &BoxDir) -> Option<String> {
    let config = context.config;
    let mut parts = Vec::new();
    let change = match box_dir.change() {
        Change::Created => Some("created"),
        Change::Updated => Some("updated"),
        Change::Unchanged => None,
    };
    let typed = config.source.as_typed.display();
    let engine = format!("{} engine", context.host.engine.name());
    match context.preset {
        Some(_) if context.is_one_command && !context.verbose => {}
        Some(preset) => {
            parts.push(format!(
                "box for {} · preset {}",
                shown(&config.workspace, context.operator),
                preset.name
            ));
            let hosts: Vec<_> = preset.model_hosts.iter().map(ToString::to_string).collect();
            parts.push(if hosts.is_empty() {
                "no model".into()
            } else {
                format!("model at {}", hosts.join(", "))
            });
            if context.verbose {
                parts.push(format!("config {typed}"));
            }
            parts.push(engine);
        }
        None => {
            parts.extend(
                change.map(|change| format!("box {} {change} · config {typed}", box_dir.id())),
            );
            if context.with_agent {
                parts.push(format!("starting workload · {engine}"));
            } else if context.verbose {
                parts.push(engine);
            }
        }
    }
    for PublishedPort { host, inside } in &config.network.published {
        parts.push(format!("127.0.0.1:{host} leads to the box's port {inside}"));
    }
    (!parts.is_empty()).then(|| format!("bulkhead: {}", parts.join(" · ")))
}

/// A warning for each path of a `forbid` that the box can use with no decision: in a system folder,
/// or in its own `/tmp`.
fn undecided_places(forbid: &FileForbid, plan: &Plan<'_>) -> Vec<String> {
    let denied = plan.context.config.agent.iter().flat_map(|agent| &agent.deny);
    // The home may lie under /tmp, and the box has none of it that it was not given.
    let closed: Vec<_> =
        denied.chain(plan.system.secrets()).chain([&plan.context.operator.home]).collect();
    let warning = |path: &Path| {
        if plan.governed.iter().any(|root| overlap(root, path))
            || closed.iter().any(|place| path.starts_with(place))
        {
            return None;
        }
        let cause = if forbid.reads && plan.system.holds(path) {
            "system folders are read with no decision. To close it, put it in `agent.filesystem.deny`"
        } else if path.starts_with("/tmp") && !plan.context.host.backend.is_in_place() {
            "the box has a /tmp of its own, where nothing is decided"
        } else {
            return None;
        };
        Some(format!("{} stops nothing in {}: {cause}", forbid.rule, path.display()))
    };
    forbid.beginnings.iter().filter_map(|beginning| warning(Path::new(beginning))).collect()
}

/// A warning for each direct grant that bypasses a `forbid` or a label.
pub(crate) fn bypasses(
    config: &Config,
    forbids: &[FileForbid],
    governed: &BTreeSet<PathBuf>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    for table in config.tables() {
        // A preset that grants the project says so itself, once.
        let grants = table
            .grants
            .iter()
            .filter(|grant| !grant.from_preset || config.engine != Engine::Portable);
        warnings.extend(grants.filter_map(|grant| bypass(config, table, grant, forbids, governed)));
    }
    for label in &config.labels {
        warnings.extend(config.tables().flat_map(|table| unseen_uses(table, label)));
    }
    warnings
}

/// Refuses a direct grant that would lift a forbid of the machine or the user. A preset's are Bulkhead's own choice.
pub(crate) fn check_binding_rules_hold(
    config: &Config,
    forbids: &[FileForbid],
    governed: &BTreeSet<PathBuf>,
) -> crate::Result<()> {
    let binding: Vec<_> = forbids.iter().filter(|forbid| forbid.is_binding).cloned().collect();
    for table in config.tables() {
        let mut own = table.grants.iter().filter(|grant| !grant.from_preset);
        if let Some(bypass) = own.find_map(|grant| bypass(config, table, grant, &binding, governed))
        {
            return Err(format!(
                "{bypass}, and no config may lift a rule of the machine or the user\n  \
                 fix: remove that entry, and pass --read or --write, which the policy decides"
            )
            .into());
        }
    }
    Ok(())
}

/// A warning, if a direct grant bypasses a `forbid` that could match a file in it.
fn bypass(
    config: &Config,
    table: &Process,
    grant: &Grant,
    forbids: &[FileForbid],
    governed: &BTreeSet<PathBuf>,
) -> Option<String> {
    let path = as_text(&grant.path);
    // Strands Box needs the agent's state both granted and permitted, which makes it a root.
    let is_state = table.grants.iter().any(|other| other.writes() && other.path == grant.path)
        && !config.roots.iter().chain([&config.workspace]).any(|root| overlap(root, &grant.path));
    let could_match = |forbid: &&FileForbid| {
        let inside = |beginning: &String| {
            beginning.starts_with(&format!("{path}/")) || path.starts_with(beginning)
        };
        // A rule such as `*/.env` could match anywhere, but it was written for the governed files.
        let in_reach = match forbid.beginnings.as_slice() {
            [] => !is_state && governed.iter().any(|root| overlap(root, &grant.path)),
            beginnings => beginnings.iter().any(inside),
        };
        in_reach && (forbid.reads && grant.reads() || forbid.writes && grant.writes())
    };
    let rules: Vec<&str> =
        forbids.iter().filter(could_match).map(|forbid| forbid.rule.as_str()).collect();
    (!rules.is_empty()).then(|| {
        let table = &table.table;
        let list = grant.list.name();
        let rules = rules.join(", ");
        format!("{table} `{list}` grants {path} with no decision, so {rules} cannot stop it there")
    })
}

/// A warning for each direct grant that lets labelled files be used with no event in history.
fn unseen_uses(table: &Process, label: &Label) -> Vec<String> {
    let covers = |grant: &&Grant| {
        (grant.reads() || grant.writes())
            && !grant.from_preset
            && label.places.iter().any(|place| overlap(place, &grant.path))
    };
    let warning = |grant: &Grant| {
        let table = &table.table;
        let list = grant.list.name();
        let path = grant.path.display();
        let label = &label.name;
        format!(
            "{table} `{list}` grants {path} with no decision, so no rule sees its files labelled {label}"
        )
    };
    table.grants.iter().filter(covers).map(warning).collect()
}

fn describe(process: &Process, plan: &Plan<'_>) -> Vec<String> {
    let table = &process.table;
    let program = process.program.path.display();
    let entry =
        |list: &str, path: &Path, note: &str| format!("  {list:12}{}{note}", path.display());
    let mut lines =
        vec![format!("bulkhead: {table} runs {program} with no policy decision over these paths:")];
    for grant in &process.grants {
        let note = if grant.credential_store.is_some() { "  (credential store)" } else { "" };
        lines.push(entry(grant.list.name(), &grant.path, note));
    }
    lines.extend(process.deny.iter().map(|path| entry("deny", path, "")));
    if process.grants.is_empty() && process.deny.is_empty() {
        lines.push("  (no filesystem entry)".into());
    }
    lines.push(entry("exec", &process.program.path, "  (command, implicit)"));
    lines.extend(
        process
            .interpreters
            .iter()
            .map(|file| entry("exec", &file.path, "  (interpreter, implicit)")),
    );
    lines.push(format!("bulkhead: {table} runtime minimum, added by Core:"));
    lines.extend(plan.system.folders.iter().map(|folder| entry("read", folder, "")));
    lines.push(entry("write", plan.tmp().as_ref(), "  (the box's own)"));
    let environment = plan.environment(Some(process));
    let variable = |name: &str| environment.get(name).cloned().unwrap_or_default();
    lines.push(format!("bulkhead: {table} HOME={} PATH={}", variable("HOME"), variable("PATH")));
    lines
}
