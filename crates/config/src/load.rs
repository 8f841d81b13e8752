//! The top level of `box.toml`, and the order in which its parts are checked.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_proto::text::printable;

use crate::context::LoadContext;
use crate::document::{MAX_LABEL_BYTES, Table, check_name, refusing};
use crate::error::{ConfigError, Diagnostic};
use crate::forbidden::CredentialStores;
use crate::layer::{
    CONFIG_NAME, ConfigFile, GRANTS_NAME, Layer, LayerStack, POLICY_NAME, PROJECTS,
};
use crate::links::check_links;
use crate::model::{AGENT, Config, Engine, HostEnv, Process, contained_callers};
use crate::paths::{PathBases, Resolved};
use crate::source::{Source, read_text};
use crate::{
    checkpoints, fields, folders, labels, limits, mcp, network, prices, process, routes, scores,
    telemetry, undo,
};

pub(crate) const KEYS: &[&str] = &[
    "name",
    "box_dir",
    "policy",
    "defaults",
    "skip_defaults",
    "preset",
    "agent",
    "tool",
    "egress",
    "secret-source",
    "experimental-features",
    "mcp",
    "files",
    "shell",
    "network",
    "labels",
    "fields",
    "prices",
    "score",
    "telemetry",
    "checkpoint",
    "limits",
    "undo",
];

const MAX_NAME_BYTES: usize = 32;

/// Reads a config and the files that it names, and checks it against the real filesystem. Creates
/// nothing.
pub fn load(path: &Path, host_env: &HostEnv) -> Result<Config, ConfigError> {
    load_with(&ConfigFile::named(path), host_env, &[])
}

/// Like [`load`], with the layers that one run adds.
pub fn load_with(
    file: &ConfigFile,
    host_env: &HostEnv,
    layers: &[Layer],
) -> Result<Config, ConfigError> {
    load_from(file, host_env, layers, None)
}

/// Like [`load`], for a standalone service: the current folder is never taken as the
/// workspace. Unless `[agent]` names one, the workspace is a path that does not exist.
pub fn load_anywhere(path: &Path, host_env: &HostEnv) -> Result<Config, ConfigError> {
    load_from(&ConfigFile::named(path), host_env, &[], Some(Path::new("/nonexistent/workspace")))
}

fn load_from(
    file: &ConfigFile,
    host_env: &HostEnv,
    layers: &[Layer],
    default_workspace: Option<&Path>,
) -> Result<Config, ConfigError> {
    let (source, resolved) = read_config(&file.path, host_env)?;
    let stack = LayerStack::new(file, &source, host_env, layers)?;
    let document = stack.parse().map_err(|diagnostic| stack.locate(diagnostic))?;
    let top = Table::top(&document);
    let config = check(&top, &stack, &resolved, host_env, default_workspace);
    let mut config = config.map_err(|diagnostic| stack.locate(diagnostic))?;
    config.policy = config.policy.map(|policy| file.mapped(policy, host_env)).transpose()?;
    config.shared_rules = stack.shared_rules(&top)?;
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

pub(crate) fn read_config(
    path: &Path,
    host_env: &HostEnv,
) -> Result<(Source, Resolved), Diagnostic> {
    let file = Resolved::new(host_env.cwd.join(path))?;
    let text = read_text("config file", &file.path)?;
    Ok((Source { as_typed: path.to_owned(), path: file.path.clone(), text }, file))
}

fn path_bases<'a>(source: &'a Source, host_env: &'a HostEnv) -> PathBases<'a> {
    let config_folder = source.path.parent().unwrap_or(&source.path);
    PathBases { config_folder, home: &host_env.home, checkout: None }
}

pub(crate) fn name_and_box_dir<'a>(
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

/// A project's run works in the current folder, if that lies in `top`.
pub(crate) fn workspace_in(top: &Path, file: &ConfigFile, host_env: &HostEnv) -> PathBuf {
    let is_in_subfolder = file.checkout.is_some() && host_env.cwd.starts_with(top);
    if is_in_subfolder { host_env.cwd.clone() } else { top.into() }
}

/// The files of the machine and the user, and the folder with each project's. The machine's are left out if it has none.
fn shared_files(host_env: &HostEnv) -> Vec<Resolved> {
    let machines = [CONFIG_NAME, POLICY_NAME].map(|name| host_env.machine_home.join(name));
    let machines = machines.into_iter().filter(|path| path.exists());
    let users = [CONFIG_NAME, POLICY_NAME, GRANTS_NAME, PROJECTS];
    let users = users.map(|name| host_env.config_home.join(name));
    machines.chain(users).filter_map(|path| Resolved::new(path).ok()).collect()
}

fn check(
    top: &Table<'_>,
    stack: &LayerStack<'_>,
    file: &Resolved,
    host_env: &HostEnv,
    default_workspace: Option<&Path>,
) -> Result<Config, Diagnostic> {
    let source = stack.own;
    top.allow_only(KEYS)?;
    let (name, box_dir) = name_and_box_dir(top, source, host_env)?;
    let (policy, policy_file) = policy(top, stack)?.unzip();
    let mut context = LoadContext {
        host_env,
        stack,
        box_dir: &box_dir.path,
        config: file,
        policy: policy_file.as_ref(),
        stores: CredentialStores::under(&host_env.home),
        secret_files: Vec::new(),
        warnings: Vec::new(),
        linked: Vec::new(),
    };

    process::check_agent_keys(&top.table("agent")?)?;
    let default_top = stack.file.checkout.as_ref().map(|it| &*it.top).or(default_workspace);
    let top_folder = match (top.table("agent")?.text("workspace")?, default_top) {
        (Some(text), _) => folders::workspace(&mut context, AGENT, &text)?,
        (None, Some(path)) => path.into(),
        (None, None) => folders::current_folder_as_workspace(&context)?,
    };
    let workspace = workspace_in(&top_folder, stack.file, host_env);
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
    files.allow_only(&["roots", "decide_ahead"])?;
    let mut roots = Vec::new();
    for text in files.texts("roots")? {
        let root = folders::root(&mut context, &text);
        roots.extend(context.skip_if_optional(&text.span, root)?);
    }
    let shell = top.table("shell")?;
    let engine = engine(&shell, host_env)?;
    let mcp = mcp::read(&mut context, &top.table("mcp")?, &workspace)?;
    let routes = routes::read(&mut context, top, &mcp, &contained_callers(&tools, &mcp))?;
    let fields = fields::read(&top.table("fields")?)?;
    let network = network::read(&mut context, &top.table("network")?, &routes, &fields, &mcp)?;

    let labels = labels::read(&top.table("labels")?, stack, &top_folder, &workspace)?;
    let undo = undo::read(&top.table("undo")?, &labels, &top_folder)?;
    let (targets, logs_agent_telemetry) = telemetry::read(&mut context, &top.table("telemetry")?)?;
    let checkpoints = checkpoints::read(&mut context, &top.table("checkpoint")?, &workspace)?;
    let shared_files = shared_files(host_env);
    let (slot, own_dir) = stack.file.slot.clone().unwrap_or((1, box_dir.path.clone()));
    let guarded = [file, &box_dir]
        .into_iter()
        .chain(&shared_files)
        .chain(&policy_file)
        .chain(context.stores.iter())
        .chain(&context.secret_files);
    let mut config = Config {
        source: source.clone(),
        name: name.to_owned(),
        box_dir: Resolved::new(own_dir)?.path,
        slot,
        shared_dir: box_dir.path.clone(),
        checkout: stack.file.checkout.clone(),
        policy,
        shared_rules: String::new(),
        shared_files: shared_files.iter().map(|file| file.path.clone()).collect(),
        top: top_folder,
        added_rules: String::new(),
        agent,
        workspace,
        tools,
        mcp,
        checkpoints,
        roots,
        decides_ahead: files.flag("decide_ahead")?.unwrap_or(true),
        routes,
        secret_files: context.secret_files.iter().map(|file| file.path.clone()).collect(),
        labels,
        fields,
        prices: prices::read(&top.table("prices")?)?,
        scores: scores::read(&top.table("score")?)?,
        targets,
        logs_agent_telemetry,
        network,
        limits: limits::read(&top.table("limits")?)?,
        undo,
        engine,
        from_host: shell.texts("from_host")?.iter().map(|name| name.value.into()).collect(),
        credential_stores: context.stores.paths(),
        guarded_links: guarded.flat_map(|guarded| guarded.links.clone()).collect(),
        linked: context.linked,
        warnings: context.warnings.iter().map(|warning| printable(warning)).collect(),
    };
    check_links(&config, [])?;
    config.label_inner_worktrees();
    Ok(config)
}

pub(crate) fn policy(
    top: &Table<'_>,
    stack: &LayerStack<'_>,
) -> Result<Option<(Source, Resolved)>, Diagnostic> {
    let Some(text) = &top.text("policy")? else { return Ok(None) };
    let file = PathBases { checkout: None, ..stack.bases(&text.span) }.resolve(text.value);
    let file = file.map_err(|diagnostic| refusing("`policy`", text, diagnostic))?;
    let policy =
        read_text("policy file", &file.path).map_err(|diagnostic| diagnostic.at(&text.span))?;
    // Nobody has typed the path of a project's config, so its policy's own name would not tell where that is.
    let as_typed =
        if stack.file.checkout.is_some() { file.written.clone() } else { text.value.into() };
    Ok(Some((Source { as_typed, path: file.path.clone(), text: policy }, file)))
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
