//! The top level of `box.toml`, and the order in which its parts are checked.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_proto::text::printable;

use crate::document::{self, Table, Text, check_name};
use crate::error::{ConfigError, Problem, Span};
use crate::forbidden::CredentialStores;
use crate::layer::{Layer, Stack};
use crate::model::{Config, Engine, HostEnv, Process, Source, contained_callers};
use crate::paths::{Anchors, Resolved, strictly_inside};
use crate::process::{self, AGENT};
use crate::source::read_text;
use crate::{checkpoints, fields, labels, limits, mcp, network, places, routes, scores, telemetry};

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
pub fn load(path: &Path, operator: &HostEnv) -> Result<Config, ConfigError> {
    load_with(path, operator, &[])
}

/// As [`load`], with what one run adds.
pub fn load_with(path: &Path, operator: &HostEnv, layers: &[Layer]) -> Result<Config, ConfigError> {
    load_from(path, operator, layers, None)
}

/// As [`load`], for a service that runs alone: the current folder is never taken as the workspace.
/// Unless `[agent]` names one, the workspace is a path that leads nowhere.
pub fn load_anywhere(path: &Path, operator: &HostEnv) -> Result<Config, ConfigError> {
    load_from(path, operator, &[], Some(Path::new("/nonexistent/workspace")))
}

fn load_from(
    path: &Path,
    operator: &HostEnv,
    layers: &[Layer],
    default_workspace: Option<&Path>,
) -> Result<Config, ConfigError> {
    let (source, file) = read_config(path, operator)?;
    let stack = Stack::new(&source.text, layers);
    let config = check(&source, &stack, &file, operator, default_workspace);
    let mut config = config.map_err(|problem| stack.locate(problem, path))?;
    for layer in layers.iter().filter(|layer| !layer.rules.is_empty()) {
        if config.policy.is_none() {
            let problem = Problem::new(
                "the config names no policy to add to",
                "add `policy = \"policy.dw\"`",
            );
            return Err(problem.in_one_line(&layer.origin));
        }
        config.added_rules += &format!("\n{}", layer.rules);
    }
    Ok(config)
}

/// The value of `preset`, which must be one of `known`, and whether `[agent]` has a `command`.
pub fn read_preset(
    path: &Path,
    operator: &HostEnv,
    known: &[&str],
) -> Result<(Option<String>, bool), ConfigError> {
    read_part(path, operator, |top, _| {
        let preset = top.text("preset")?;
        if let Some(text) = preset.as_ref().filter(|text| !known.contains(&text.value)) {
            let problem = Problem::new(
                "no preset has that name",
                format!("write one of {}", known.join(", ")),
            );
            return Err(places::refusing("`preset`", text, problem));
        }
        Ok((preset.map(|text| text.value.into()), top.table("agent")?.get("command").is_some()))
    })
}

/// The folder of the box that a config describes. The rest of the config need not be loadable, so
/// the log can be read after a granted path is gone.
pub fn locate_box_dir(path: &Path, operator: &HostEnv) -> Result<PathBuf, ConfigError> {
    read_part(path, operator, |top, source| Ok(identify(top, source, operator)?.1.path))
}

/// The policy that a config names. The rest of the config need not be loadable.
pub fn read_policy(path: &Path, operator: &HostEnv) -> Result<Option<Source>, ConfigError> {
    read_part(path, operator, |top, source| {
        Ok(policy(top, &anchors(source, operator))?.map(|(policy, _)| policy))
    })
}

/// The names of the labels, the fields and the scores. The rest of the config need not be loadable.
pub fn read_names(path: &Path, operator: &HostEnv) -> Result<[Vec<String>; 3], ConfigError> {
    read_part(path, operator, |top, _| {
        Ok([
            labels::names(&top.table("labels")?, "label")?,
            labels::names(&top.table("fields")?, "field")?,
            labels::names(&top.table("score")?, "score")?,
        ])
    })
}

/// The names of the MCP servers. The rest of the config need not be loadable.
pub fn read_server_names(path: &Path, operator: &HostEnv) -> Result<Vec<String>, ConfigError> {
    read_part(path, operator, |top, _| mcp::names(&top.table("mcp")?))
}

pub(crate) fn read_part<T>(
    path: &Path,
    operator: &HostEnv,
    read: impl FnOnce(&Table<'_>, &Source) -> Result<T, Problem>,
) -> Result<T, ConfigError> {
    let (source, _) = read_config(path, operator)?;
    let read = || {
        let document = document::parse(&source.text)?;
        let top = Table::top(&document);
        top.allow_only(KEYS).and_then(|()| read(&top, &source))
    };
    read().map_err(|problem| problem.in_file(path, &source.text))
}

/// What the checks of the tables share.
pub(crate) struct Context<'a> {
    pub operator: &'a HostEnv,
    pub stack: &'a Stack<'a>,
    pub anchors: Anchors<'a>,
    pub box_dir: &'a Path,
    pub config: &'a Resolved,
    pub policy: Option<&'a Resolved>,
    pub stores: CredentialStores,
    pub secret_files: Vec<Resolved>,
    pub warnings: Vec<String>,
    linked: Vec<Linked>,
}

/// A path that opens something to the box and was reached through a link.
#[derive(Debug, Clone)]
pub(crate) struct Linked {
    subject: String,
    span: Span,
    resolved: Resolved,
}

impl Context<'_> {
    /// Reports a path that is not what it seems, and keeps it for `check_links`.
    pub fn note_links(&mut self, key: &str, text: &Text<'_>, resolved: &Resolved) {
        if resolved.through_link().is_some() {
            let subject = self.warn_of_link(key, text, resolved);
            self.linked.push(Linked {
                subject,
                span: text.span.clone(),
                resolved: resolved.clone(),
            });
        }
    }

    /// An offer that is refused is left out. Anything else that is refused refuses the config.
    pub fn unless_offered<T>(
        &self,
        span: &Span,
        checked: Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        match checked {
            Err(_) if self.stack.is_offer(span) => Ok(None),
            checked => checked.map(Some),
        }
    }

    /// Returns the words that name the entry.
    pub fn warn_of_link(&mut self, key: &str, text: &Text<'_>, resolved: &Resolved) -> String {
        let subject = format!("{key} \"{}\"", text.value);
        let target = resolved.path.display();
        if self.stack.layer_at(&text.span).is_none() {
            self.warnings.push(format!("{subject} leads through a symbolic link to {target}"));
        }
        subject
    }
}

fn read_config(path: &Path, operator: &HostEnv) -> Result<(Source, Resolved), Problem> {
    let file = Resolved::new(operator.cwd.join(path))?;
    let text = read_text("config file", &file.path)?;
    Ok((Source { as_typed: path.to_owned(), path: file.path.clone(), text }, file))
}

pub(crate) fn anchors<'a>(source: &'a Source, operator: &'a HostEnv) -> Anchors<'a> {
    Anchors { config_folder: source.path.parent().unwrap_or(&source.path), home: &operator.home }
}

/// The box's name and folder.
fn identify<'a>(
    top: &Table<'a>,
    source: &Source,
    operator: &HostEnv,
) -> Result<(&'a str, Resolved), Problem> {
    let name = top.require("name", "\"my-box\"")?.text()?;
    check_name("box name", &name, MAX_NAME_BYTES)?;
    let (written, anchors) = (top.text("box_dir")?, anchors(source, operator));
    let box_dir = places::box_dir(written.as_ref(), name.value, &source.path, &anchors, operator)?;
    Ok((name.value, box_dir))
}

fn check(
    source: &Source,
    stack: &Stack<'_>,
    file: &Resolved,
    operator: &HostEnv,
    default_workspace: Option<&Path>,
) -> Result<Config, Problem> {
    let document = stack.parse()?;
    let top = Table::top(&document);
    top.allow_only(KEYS)?;
    let (name, box_dir) = identify(&top, source, operator)?;
    let anchors = anchors(source, operator);
    let (policy, policy_file) = policy(&top, &anchors)?.unzip();
    let mut context = Context {
        operator,
        stack,
        anchors,
        box_dir: &box_dir.path,
        config: file,
        policy: policy_file.as_ref(),
        stores: CredentialStores::under(&operator.home),
        secret_files: Vec::new(),
        warnings: Vec::new(),
        linked: Vec::new(),
    };

    process::check_agent_keys(&top.table("agent")?)?;
    let workspace = match (top.table("agent")?.text("workspace")?, default_workspace) {
        (Some(text), _) => places::workspace(&mut context, AGENT, &text)?,
        (None, Some(path)) => path.into(),
        (None, None) => places::current_folder_as_workspace(&context)?,
    };
    let sources: Vec<_> = [source].into_iter().chain(&policy).map(|file| &*file.path).collect();
    let written = top.text("box_dir")?;
    places::check_box_dir(&box_dir, written.is_none(), &sources, &workspace).map_err(
        |problem| match &written {
            Some(text) => problem.at(&text.span),
            None => problem,
        },
    )?;

    let agent = top.get("agent").map(|entry| process::agent(&mut context, entry, &workspace));
    let agent = agent.transpose()?;
    let tools = tools(&mut context, &top.table("tool")?, &workspace)?;
    let files = top.table("files")?;
    files.allow_only(&["roots"])?;
    let mut roots = Vec::new();
    for text in files.texts("roots")? {
        let root = places::root(&mut context, &text);
        roots.extend(context.unless_offered(&text.span, root)?);
    }
    let shell = top.table("shell")?;
    let engine = engine(&shell, operator)?;
    let mcp = mcp::read(&mut context, &top.table("mcp")?, &workspace)?;
    let routes = routes::read(&mut context, &top, &mcp, &contained_callers(&tools, &mcp))?;
    let fields = fields::read(&top.table("fields")?)?;
    let network = network::read(&mut context, &top.table("network")?, &routes, &fields, &mcp)?;

    let labels = labels::read(&top.table("labels")?, &workspace, &operator.home)?;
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

fn policy(top: &Table<'_>, anchors: &Anchors<'_>) -> Result<Option<(Source, Resolved)>, Problem> {
    let Some(text) = &top.text("policy")? else { return Ok(None) };
    let file = anchors.resolve(text.value);
    let file = file.map_err(|problem| places::refusing("`policy`", text, problem))?;
    let policy = read_text("policy file", &file.path).map_err(|problem| problem.at(&text.span))?;
    Ok(Some((Source { as_typed: text.value.into(), path: file.path.clone(), text: policy }, file)))
}

fn tools(
    context: &mut Context<'_>,
    table: &Table<'_>,
    workspace: &Path,
) -> Result<BTreeMap<String, Process>, Problem> {
    let mut tools = BTreeMap::<String, Process>::new();
    for entry in &table.entries {
        check_name("tool label", &entry.key, MAX_LABEL_BYTES)?;
        let tool = process::tool(context, entry, workspace, &[])?;
        let same =
            |other: &&Process| other.program.path == tool.program.path && other.args == tool.args;
        if let Some(twin) = tools.values().find(same) {
            let (one, other) = (&twin.table, &tool.table);
            context
                .warnings
                .push(format!("{one} and {other} have one command, so one is never used"));
        }
        tools.insert(entry.key.value.to_owned(), tool);
    }
    Ok(tools)
}

pub(crate) fn engine(shell: &Table<'_>, operator: &HostEnv) -> Result<Engine, Problem> {
    shell.allow_only(&["engine", "from_host"])?;
    let Some(text) = shell.text("engine")? else { return Ok(operator.engine) };
    Engine::named(text.value).ok_or_else(|| {
        let cause = format!("`shell.engine` \"{}\" is not an engine", text.value);
        Problem::new(cause, "write \"native\" or \"portable\", or remove the key").at(&text.span)
    })
}

impl Config {
    /// Repeats the checks on links and on replacements, once it is known which further roots the policy names.
    pub fn check_links_under<'a>(
        &'a self,
        roots: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<(), ConfigError> {
        check_links(self, roots)
            .map_err(|problem| problem.in_file(&self.source.as_typed, &self.source.text))
    }
}

/// A link that the box can replace would let one run choose what the next is given. So it may not
/// lead out of the place where it sits.
fn check_links<'a>(
    config: &'a Config,
    roots: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<(), Problem> {
    let grants = config.tables().flat_map(|table| &table.grants);
    let granted = grants.filter(|grant| grant.writes()).map(|grant| &grant.path);
    let writable: Vec<_> =
        granted.chain(&config.roots).chain([&config.workspace]).chain(roots).collect();
    checkpoints::check_apart(config, &writable)?;
    for Linked { subject, span, resolved } in &config.linked {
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
                return Err(Problem::new(cause, fix).refusing(subject).at(span));
            }
        }
    }
    Ok(())
}
