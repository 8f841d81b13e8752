//! The top level of `box.toml`, and the order in which its parts are checked.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_proto::text::printable;

use crate::document::{self, Table, Text, check_name};
use crate::error::{ConfigError, Diagnostic, Span};
use crate::forbidden::CredentialStores;
use crate::layer::{Layer, LayerStack};
use crate::model::{Config, Engine, HostEnv, Process, Source, contained_callers};
use crate::paths::{PathBases, Resolved, strictly_inside};
use crate::process::{self, AGENT};
use crate::source::read_text;
use crate::{
    checkpoints, fields, folders, labels, limits, mcp, network, routes, scores, telemetry,
};

const KEYS: &[&str] = &[
    "name",
    "box_dir",
    "policy",
    "preset",
    "agent",
    "tool",
    "egress",
    "mcp",
    "files",
    "shell",
    "network",
    "labels",
    "fields",
    "score",
    "telemetry",
    "checkpoint",
    "limits",
];

const MAX_NAME_BYTES: usize = 32;
pub(crate) const MAX_LABEL_BYTES: usize = 64;

/// Reads a config and the files that it names, and checks it against the real filesystem. Creates
/// nothing.
pub fn load(path: &Path, host_env: &HostEnv) -> Result<Config, ConfigError> {
    load_with(path, host_env, &[])
}

/// Like [`load`], with the layers that one run adds.
pub fn load_with(path: &Path, host_env: &HostEnv, layers: &[Layer]) -> Result<Config, ConfigError> {
    load_from(path, host_env, layers, None)
}

/// Like [`load`], for a standalone service: the current folder is never taken as the
/// workspace. Unless `[agent]` names one, the workspace is a path that does not exist.
pub fn load_anywhere(path: &Path, host_env: &HostEnv) -> Result<Config, ConfigError> {
    load_from(path, host_env, &[], Some(Path::new("/nonexistent/workspace")))
}

fn load_from(
    path: &Path,
    host_env: &HostEnv,
    layers: &[Layer],
    default_workspace: Option<&Path>,
) -> Result<Config, ConfigError> {
    let (source, file) = read_config(path, host_env)?;
    let stack = LayerStack::new(&source.text, layers);
    let config = check(&source, &stack, &file, host_env, default_workspace);
    let mut config = config.map_err(|diagnostic| stack.locate(diagnostic, path))?;
    for layer in layers.iter().filter(|layer| !layer.rules.is_empty()) {
        if config.policy.is_none() {
            let diagnostic = Diagnostic::new(
                "the config names no policy to add to",
                "add `policy = \"policy.dw\"`",
            );
            return Err(diagnostic.in_one_line(&layer.origin));
        }
        config.added_rules += &format!("\n{}", layer.rules);
    }
    Ok(config)
}

/// The value of `preset`, which must be one of `known`, and whether `[agent]` has a `command`.
pub fn read_preset(
    path: &Path,
    host_env: &HostEnv,
    known: &[&str],
) -> Result<(Option<String>, bool), ConfigError> {
    read_part(path, host_env, |top, _| {
        let preset = top.text("preset")?;
        if let Some(text) = preset.as_ref().filter(|text| !known.contains(&text.value)) {
            let diagnostic = Diagnostic::new(
                "no preset has that name",
                format!("write one of {}", known.join(", ")),
            );
            return Err(folders::refusing("`preset`", text, diagnostic));
        }
        Ok((preset.map(|text| text.value.into()), top.table("agent")?.get("command").is_some()))
    })
}

/// The folder of the box that a config describes. The rest of the config need not be loadable, so
/// the log can be read after a granted path is gone.
pub fn locate_box_dir(path: &Path, host_env: &HostEnv) -> Result<PathBuf, ConfigError> {
    read_part(path, host_env, |top, source| Ok(name_and_box_dir(top, source, host_env)?.1.path))
}

/// The policy that a config names. The rest of the config need not be loadable.
pub fn read_policy(path: &Path, host_env: &HostEnv) -> Result<Option<Source>, ConfigError> {
    read_part(path, host_env, |top, source| {
        Ok(policy(top, &path_bases(source, host_env))?.map(|(policy, _)| policy))
    })
}

/// The names of the labels, the fields and the scores. The rest of the config need not be loadable.
pub fn read_names(path: &Path, host_env: &HostEnv) -> Result<[Vec<String>; 3], ConfigError> {
    read_part(path, host_env, |top, _| {
        Ok([
            labels::names(&top.table("labels")?, "label")?,
            labels::names(&top.table("fields")?, "field")?,
            labels::names(&top.table("score")?, "score")?,
        ])
    })
}

/// The names of the MCP servers. The rest of the config need not be loadable.
pub fn read_server_names(path: &Path, host_env: &HostEnv) -> Result<Vec<String>, ConfigError> {
    read_part(path, host_env, |top, _| mcp::names(&top.table("mcp")?))
}

pub(crate) fn read_part<T>(
    path: &Path,
    host_env: &HostEnv,
    read: impl FnOnce(&Table<'_>, &Source) -> Result<T, Diagnostic>,
) -> Result<T, ConfigError> {
    let (source, _) = read_config(path, host_env)?;
    let read = || {
        let document = document::parse(&source.text)?;
        let top = Table::top(&document);
        top.allow_only(KEYS).and_then(|()| read(&top, &source))
    };
    read().map_err(|diagnostic| diagnostic.in_file(path, &source.text))
}

/// The state that the readers of all tables share while a config loads.
pub(crate) struct LoadContext<'a> {
    pub host_env: &'a HostEnv,
    pub stack: &'a LayerStack<'a>,
    pub path_bases: PathBases<'a>,
    pub box_dir: &'a Path,
    pub config: &'a Resolved,
    pub policy: Option<&'a Resolved>,
    pub stores: CredentialStores,
    pub secret_files: Vec<Resolved>,
    pub warnings: Vec<String>,
    linked: Vec<LinkedPath>,
}

/// A path that gives the box access to something, and that leads through a symbolic link.
#[derive(Debug, Clone)]
pub(crate) struct LinkedPath {
    subject: String,
    span: Span,
    resolved: Resolved,
}

impl LoadContext<'_> {
    /// If the path leads through a symbolic link, warns of that and keeps the path for
    /// `check_links`.
    pub fn note_links(&mut self, key: &str, text: &Text<'_>, resolved: &Resolved) {
        if resolved.through_link().is_some() {
            let subject = self.warn_of_link(key, text, resolved);
            self.linked.push(LinkedPath {
                subject,
                span: text.span.clone(),
                resolved: resolved.clone(),
            });
        }
    }

    /// Turns an error into `None` if the value came from an optional layer. Any other error is
    /// passed on.
    pub fn skip_if_optional<T>(
        &self,
        span: &Span,
        checked: Result<T, Diagnostic>,
    ) -> Result<Option<T>, Diagnostic> {
        match checked {
            Err(_) if self.stack.is_optional(span) => Ok(None),
            checked => checked.map(Some),
        }
    }

    /// Warns of a link, unless the entry came from a layer. Returns the words that name the
    /// entry.
    pub fn warn_of_link(&mut self, key: &str, text: &Text<'_>, resolved: &Resolved) -> String {
        let subject = format!("{key} \"{}\"", text.value);
        let target = resolved.path.display();
        if self.stack.layer_at(&text.span).is_none() {
            self.warnings.push(format!("{subject} leads through a symbolic link to {target}"));
        }
        subject
    }
}

fn read_config(path: &Path, host_env: &HostEnv) -> Result<(Source, Resolved), Diagnostic> {
    let file = Resolved::new(host_env.cwd.join(path))?;
    let text = read_text("config file", &file.path)?;
    Ok((Source { as_typed: path.to_owned(), path: file.path.clone(), text }, file))
}

pub(crate) fn path_bases<'a>(source: &'a Source, host_env: &'a HostEnv) -> PathBases<'a> {
    PathBases { config_folder: source.path.parent().unwrap_or(&source.path), home: &host_env.home }
}

fn name_and_box_dir<'a>(
    top: &Table<'a>,
    source: &Source,
    host_env: &HostEnv,
) -> Result<(&'a str, Resolved), Diagnostic> {
    let name = top.require("name", "\"my-box\"")?.text()?;
    check_name("box name", &name, MAX_NAME_BYTES)?;
    let written = top.text("box_dir")?;
    let path_bases = path_bases(source, host_env);
    let box_dir =
        folders::box_dir(written.as_ref(), name.value, &source.path, &path_bases, host_env)?;
    Ok((name.value, box_dir))
}

fn check(
    source: &Source,
    stack: &LayerStack<'_>,
    file: &Resolved,
    host_env: &HostEnv,
    default_workspace: Option<&Path>,
) -> Result<Config, Diagnostic> {
    let document = stack.parse()?;
    let top = Table::top(&document);
    top.allow_only(KEYS)?;
    let (name, box_dir) = name_and_box_dir(&top, source, host_env)?;
    let path_bases = path_bases(source, host_env);
    let (policy, policy_file) = policy(&top, &path_bases)?.unzip();
    let mut context = LoadContext {
        host_env,
        stack,
        path_bases,
        box_dir: &box_dir.path,
        config: file,
        policy: policy_file.as_ref(),
        stores: CredentialStores::under(&host_env.home),
        secret_files: Vec::new(),
        warnings: Vec::new(),
        linked: Vec::new(),
    };

    process::check_agent_keys(&top.table("agent")?)?;
    let workspace = match (top.table("agent")?.text("workspace")?, default_workspace) {
        (Some(text), _) => folders::workspace(&mut context, AGENT, &text)?,
        (None, Some(path)) => path.into(),
        (None, None) => folders::current_folder_as_workspace(&context)?,
    };
    let sources: Vec<_> = [source].into_iter().chain(&policy).map(|file| &*file.path).collect();
    let written = top.text("box_dir")?;
    folders::check_box_dir(&box_dir, written.is_none(), &sources, &workspace).map_err(
        |diagnostic| match &written {
            Some(text) => diagnostic.at(&text.span),
            None => diagnostic,
        },
    )?;

    let agent = top.get("agent").map(|entry| process::agent(&mut context, entry, &workspace));
    let agent = agent.transpose()?;
    let tools = tools(&mut context, &top.table("tool")?, &workspace)?;
    let files = top.table("files")?;
    files.allow_only(&["roots"])?;
    let mut roots = Vec::new();
    for text in files.texts("roots")? {
        let root = folders::root(&mut context, &text);
        roots.extend(context.skip_if_optional(&text.span, root)?);
    }
    let shell = top.table("shell")?;
    let engine = engine(&shell, host_env)?;
    let mcp = mcp::read(&mut context, &top.table("mcp")?, &workspace)?;
    let routes = routes::read(&mut context, &top, &mcp, &contained_callers(&tools, &mcp))?;
    let fields = fields::read(&top.table("fields")?)?;
    let network = network::read(&mut context, &top.table("network")?, &routes, &fields, &mcp)?;

    let labels = labels::read(&top.table("labels")?, &workspace, &host_env.home)?;
    let (targets, logs_agent_telemetry) = telemetry::read(&mut context, &top.table("telemetry")?)?;
    let checkpoints = checkpoints::read(&mut context, &top.table("checkpoint")?, &workspace)?;
    let guarded = [file, &box_dir]
        .into_iter()
        .chain(&policy_file)
        .chain(context.stores.iter())
        .chain(&context.secret_files);
    let config = Config {
        source: source.clone(),
        name: name.to_owned(),
        box_dir: box_dir.path.clone(),
        policy,
        added_rules: String::new(),
        agent,
        workspace,
        tools,
        mcp,
        checkpoints,
        roots,
        routes,
        labels,
        fields,
        scores: scores::read(&top.table("score")?)?,
        targets,
        logs_agent_telemetry,
        network,
        limits: limits::read(&top.table("limits")?)?,
        engine,
        from_host: shell.texts("from_host")?.iter().map(|name| name.value.into()).collect(),
        credential_stores: context.stores.paths(),
        guarded_links: guarded.flat_map(|guarded| guarded.links.clone()).collect(),
        linked: context.linked,
        warnings: context.warnings.iter().map(|warning| printable(warning)).collect(),
    };
    check_links(&config, [])?;
    Ok(config)
}

fn policy(
    top: &Table<'_>,
    path_bases: &PathBases<'_>,
) -> Result<Option<(Source, Resolved)>, Diagnostic> {
    let Some(text) = &top.text("policy")? else { return Ok(None) };
    let file = path_bases.resolve(text.value);
    let file = file.map_err(|diagnostic| folders::refusing("`policy`", text, diagnostic))?;
    let policy =
        read_text("policy file", &file.path).map_err(|diagnostic| diagnostic.at(&text.span))?;
    Ok(Some((Source { as_typed: text.value.into(), path: file.path.clone(), text: policy }, file)))
}

fn tools(
    context: &mut LoadContext<'_>,
    table: &Table<'_>,
    workspace: &Path,
) -> Result<BTreeMap<String, Process>, Diagnostic> {
    let mut tools = BTreeMap::<String, Process>::new();
    for entry in &table.entries {
        check_name("tool label", &entry.key, MAX_LABEL_BYTES)?;
        let tool = process::tool(context, entry, workspace, &[])?;
        let same =
            |other: &&Process| other.program.path == tool.program.path && other.args == tool.args;
        if let Some(twin) = tools.values().find(same) {
            let one = &twin.table;
            let other = &tool.table;
            context
                .warnings
                .push(format!("{one} and {other} have one command, so one is never used"));
        }
        tools.insert(entry.key.value.to_owned(), tool);
    }
    Ok(tools)
}

pub(crate) fn engine(shell: &Table<'_>, host_env: &HostEnv) -> Result<Engine, Diagnostic> {
    shell.allow_only(&["engine", "from_host"])?;
    let Some(text) = shell.text("engine")? else { return Ok(host_env.engine) };
    Engine::named(text.value).ok_or_else(|| {
        let cause = format!("`shell.engine` \"{}\" is not an engine", text.value);
        Diagnostic::new(cause, "write \"native\" or \"portable\", or remove the key").at(&text.span)
    })
}

impl Config {
    /// Repeats the checks on links and on replacement checkpoints, with the further roots that
    /// the policy names.
    pub fn check_links_under<'a>(
        &'a self,
        roots: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<(), ConfigError> {
        check_links(self, roots)
            .map_err(|diagnostic| diagnostic.in_file(&self.source.as_typed, &self.source.text))
    }
}

/// Refuses a link that sits in a writable folder and leads out of it. The box could have made
/// that link, and so one run could choose what the next is granted.
fn check_links<'a>(
    config: &'a Config,
    roots: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<(), Diagnostic> {
    let grants = config.tables().flat_map(|table| &table.grants);
    let granted = grants.filter(|grant| grant.writes()).map(|grant| &grant.path);
    let writable: Vec<_> =
        granted.chain(&config.roots).chain([&config.workspace]).chain(roots).collect();
    checkpoints::check_not_writable(config, &writable)?;
    for LinkedPath { subject, span, resolved } in &config.linked {
        for link in &resolved.links {
            let mut around =
                writable.iter().filter(|place| strictly_inside(link, place)).peekable();
            let Some(place) = around.peek().map(|place| place.display()) else { continue };
            if !around.any(|place| resolved.path.starts_with(place)) {
                let link = link.display();
                let cause = format!(
                    "{link} is a symbolic link that leads out of {place}, where the box may have \
                     made it"
                );
                let fix = format!("if you mean {}, write that path", resolved.path.display());
                return Err(Diagnostic::new(cause, fix).refusing(subject).at(span));
            }
        }
    }
    Ok(())
}
