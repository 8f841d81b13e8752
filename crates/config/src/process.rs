//! Reads the tables that name a program: `[agent]` and `[tool.<name>]`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::context::LoadContext;
use crate::document::{Entry, Table, Text, refusing};
use crate::error::{ConfigError, Diagnostic};
use crate::model::{AGENT, Process};
use crate::paths::overlap;
use crate::{environment, folders, grants, program};

const AGENT_KEYS: &[&str] = &["command", "workspace", "env", "filesystem"];
const TOOL_KEYS: &[&str] =
    &["command", "workspace", "env", "filesystem", "network", "view", "trace"];

/// This check runs first, since a misspelt `workspace` would otherwise be reported as a wrong
/// current folder.
pub(crate) fn check_agent_keys(table: &Table<'_>) -> Result<(), Diagnostic> {
    let for_tools = |key: &&Entry<'_>| {
        TOOL_KEYS.contains(&key.key.value) && !AGENT_KEYS.contains(&key.key.value)
    };
    if let Some(key) = table.entries.iter().find(for_tools) {
        let cause =
            format!("`{}` is refused on `[agent]`: it is for tools and MCP servers", key.key.value);
        return Err(Diagnostic::new(cause, "remove it").at(&key.key.span));
    }
    table.allow_only(AGENT_KEYS)
}

/// Reads `[agent]`. `workspace` is the box's workspace, which has been checked already.
pub(crate) fn agent(
    context: &mut LoadContext<'_>,
    entry: &Entry<'_>,
    workspace: &Path,
) -> Result<Process, Diagnostic> {
    let table = entry.table()?;
    let workspace_key = table.get("workspace").map(|_| workspace.to_owned());
    Ok(Process { workspace: workspace_key, ..read(context, AGENT, &table, workspace)? })
}

/// Reads the table of a tool, or of a stdio MCP server, which may also have `further_keys`.
pub(crate) fn tool(
    context: &mut LoadContext<'_>,
    entry: &Entry<'_>,
    workspace: &Path,
    further_keys: &[&str],
) -> Result<Process, Diagnostic> {
    let label = format!("[{}]", entry.full_key);
    let table = entry.table()?;
    table.allow_only(&[TOOL_KEYS, further_keys].concat())?;
    let network = table.table("network")?;
    network.allow_only(&["contain_egress"])?;
    let contain_egress = network.flag("contain_egress")?.unwrap_or(true);
    if !contain_egress {
        context.warnings.push(format!(
            "{label} has the host's network, loopback included, and none of its traffic is decided"
        ));
    }
    let own = table.text("workspace")?.map(|text| folders::workspace(context, &label, &text));
    Ok(Process {
        workspace: own.transpose()?,
        view: table.flag("view")?.unwrap_or(false),
        trace: table.flag("trace")?.unwrap_or(true),
        contain_egress,
        ..read(context, &label, &table, workspace)?
    })
}

/// Reads the keys that all these tables share: `command`, `env` and `filesystem`.
pub(crate) fn read(
    context: &mut LoadContext<'_>,
    label: &str,
    table: &Table<'_>,
    workspace: &Path,
) -> Result<Process, Diagnostic> {
    let (name, args) = command(context, table)?;
    let env = env(context, &table.table("env")?)?;
    let lists = grants::read(context, label, &table.table("filesystem")?, workspace)?;
    let search_path = environment::declared_path(Some(&env), context.host_env);
    let (program, interpreters) =
        program::find(name.value, search_path, &context.stack.bases(&name.span))
            .map_err(|diagnostic| diagnostic.at(&name.span))?;

    for path in [&program].into_iter().chain(&interpreters).map(|file| &file.path) {
        let mut closed = lists.deny.iter().map(|path| &**path).chain([context.box_dir]);
        if let Some(closed) = closed.find(|closed| path.starts_with(closed)) {
            let diagnostic = grants::out_of_reach(path, closed, "move the program out of it");
            return Err(refusing(&format!("`{label}` command"), &name, diagnostic));
        }
    }
    let mut writable = lists.grants.iter().filter(|grant| grant.writes());
    if let Some(grant) = writable.find(|grant| program.path.starts_with(&grant.path)) {
        context.warnings.push(format!(
            "{label} command {} lies inside the writable grant {}, so the process can replace the \
             program it runs",
            program.path.display(),
            grant.path.display()
        ));
    }
    Ok(Process {
        table: label.to_owned(),
        name: name.value.to_owned(),
        program,
        interpreters,
        args,
        workspace: None,
        env,
        grants: lists.grants,
        deny: lists.deny,
        cut_out: lists.cut_out,
        masked: Vec::new(),
        frozen: Vec::new(),
        view: false,
        trace: true,
        contain_egress: true,
    })
}

fn command<'a>(
    context: &LoadContext<'_>,
    table: &Table<'a>,
) -> Result<(Text<'a>, Vec<String>), Diagnostic> {
    let entry = table.require("command", "[\"program\", \"argument\"]")?;
    let words = entry.texts()?;
    for (index, word) in words.iter().enumerate() {
        let is_known = |rest: &str| {
            index > 0
                && rest
                    .split_once('}')
                    .is_some_and(|(name, _)| environment::EXPANDED.contains(&name))
        };
        let is_a_found_path = index == 0 && context.stack.layer_at(&word.span).is_some();
        if !is_a_found_path && !word.value.split("${").skip(1).all(is_known) {
            let names = environment::EXPANDED.join(", ");
            let cause = format!(
                "`command` element {index} holds `${{`, and only an argument can name one of {names}"
            );
            let fix = "write the value itself; for a shell to expand, write `$NAME` without braces";
            return Err(Diagnostic::new(cause, fix).at(&word.span));
        }
    }
    match words.split_first() {
        Some((name, args)) if !name.value.is_empty() => {
            Ok((name.clone(), args.iter().map(|word| word.value.to_owned()).collect()))
        }
        _ => {
            let fix = "write the program, then its arguments";
            Err(Diagnostic::new("`command` names no program", fix).at(&entry.span()))
        }
    }
}

fn env(
    context: &LoadContext<'_>,
    table: &Table<'_>,
) -> Result<BTreeMap<String, String>, Diagnostic> {
    let mut env = BTreeMap::new();
    for entry in &table.entries {
        let name = entry.key.value;
        if !environment::is_valid_name(name) {
            let cause = format!("`env` name \"{name}\" is not a variable's name");
            let fix = "write a name without '=', spaces or control characters";
            return Err(Diagnostic::new(cause, fix).at(&entry.key.span));
        }
        if environment::is_reserved(name) && context.stack.layer_at(&entry.key.span).is_none() {
            let cause = format!(
                "`env` name \"{name}\" is set by the box itself, so a table cannot claim it"
            );
            let fix = if name.starts_with("PYTHON") {
                format!("remove it, or start `command` with \"env\", \"{name}=...\"")
            } else {
                "remove it".into()
            };
            return Err(Diagnostic::new(cause, fix).at(&entry.key.span));
        }
        let text = entry.text()?;
        let value = match name {
            "HOME" | "TMPDIR" => folder_variable(context, name, &text)
                .map_err(|diagnostic| refusing(&format!("`env.{name}`"), &text, diagnostic))?,
            _ => text.value.to_owned(),
        };
        env.insert(name.to_owned(), value);
    }
    Ok(env)
}

/// Expands the value of `HOME` or `TMPDIR`. Other variables are literal, so these are
/// accepted only when they are plainly written as paths.
fn folder_variable(
    context: &LoadContext<'_>,
    name: &str,
    Text { value, span }: &Text<'_>,
) -> Result<String, Diagnostic> {
    if !matches!(value.split('/').next(), Some("" | "~" | "." | "..")) {
        let fix = "write an absolute path, or one that starts with `~/` or `./`";
        return Err(Diagnostic::new("it must be absolute", fix));
    }
    let folder = context.stack.bases(span).resolve(value)?;
    // The operator's home is the default `HOME`, so it is allowed even if it contains the box
    // directory.
    let is_default = folder.path == context.host_env.home;
    if name == "HOME" && !is_default && overlap(&folder.path, context.box_dir) {
        let cause = format!("it is in or above the box directory {}", context.box_dir.display());
        return Err(Diagnostic::new(cause, "choose a directory beside it"));
    }
    Ok(folder.written.to_string_lossy().into_owned())
}

impl Process {
    /// Checks that the program and the granted paths are still what was loaded. The agent may have
    /// had the time and the rights to swap one.
    pub fn recheck(&self) -> Result<(), ConfigError> {
        let programs = [&self.program].into_iter().chain(&self.interpreters);
        let granted = self.grants.iter().map(|grant| (&grant.path, grant.is_folder));
        for (path, is_folder) in programs.map(|file| (&file.path, false)).chain(granted) {
            if let Some(change) = change_to(path, is_folder) {
                let cause = format!("`{}` cannot start: {} {change}", self.table, path.display());
                return Err(
                    Diagnostic::new(cause, "put it back as it was when the box started").into()
                );
            }
        }
        Ok(())
    }
}

fn change_to(path: &Path, was_folder: bool) -> Option<String> {
    match fs::symlink_metadata(path).map(|metadata| metadata.file_type()) {
        Err(error) => Some(format!("is not there: {error}")),
        Ok(kind) if kind.is_symlink() => Some("is a symbolic link now".into()),
        Ok(_) if !path.canonicalize().is_ok_and(|real| real == path) => {
            Some("lies behind a symbolic link now".into())
        }
        Ok(kind) if was_folder && !kind.is_dir() => Some("is no longer a directory".into()),
        Ok(kind) if !was_folder && !kind.is_file() => Some("is no longer a regular file".into()),
        Ok(_) => None,
    }
}
