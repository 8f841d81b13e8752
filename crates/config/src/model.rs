//! A config that has passed every check. Each path in it is absolute and canonical.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::checkout::Checkout;
use crate::error::Span;
use crate::limits::{Bytes, Limits};
use crate::login::Login;
use crate::paths::Resolved;
use crate::proxy::ProxySetting;
use crate::scores::Score;
use crate::source::Source;

/// `Process::table` of the agent.
pub(crate) const AGENT: &str = "[agent]";

/// The environment of the operator, who is the person that runs the launcher.
#[derive(Debug, Clone)]
pub struct HostEnv {
    /// The home folder, as a canonical path.
    pub home: PathBuf,
    /// The current folder, as a canonical path.
    pub cwd: PathBuf,
    /// The `PATH` variable, if it is set.
    pub path: Option<String>,
    /// Where a box that names no `box_dir` keeps its state.
    pub state_home: PathBuf,
    /// Has the user's config and policy, and those that `bulkhead init` writes.
    pub config_home: PathBuf,
    /// Has the machine's config and policy.
    pub machine_home: PathBuf,
    /// The engine for a config that names none.
    pub engine: Engine,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Native,
    Portable,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Portable => "portable",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Native, Self::Portable].into_iter().find(|engine| engine.name() == name)
    }
}

#[derive(Debug, Clone)]
pub struct Config {
    pub source: Source,
    pub name: String,
    /// The folder for the box's state, which may not exist yet.
    pub box_dir: PathBuf,
    /// It is 1 for the run that has the config's own box directory. A project's further runs count on from there.
    pub slot: u32,
    /// The box directory with the history and the log. It differs from `box_dir` while another of a project's runs has
    /// that one.
    pub shared_dir: PathBuf,
    /// It is set for a project's box.
    pub checkout: Option<Checkout>,
    pub policy: Option<Source>,
    /// The machine's, the user's and the default rules.
    pub shared_rules: String,
    /// Where the machine's and the user's files are or would be, and the folder of the projects' rules.
    pub shared_files: Vec<PathBuf>,
    /// The rules that this run's layers add to the policy.
    pub added_rules: String,
    pub agent: Option<Process>,
    /// The agent's workspace, or the current folder when no table names one.
    pub workspace: PathBuf,
    /// Where a label's relative pattern starts: the workspace, or the project's top above it.
    pub top: PathBuf,
    pub tools: BTreeMap<String, Process>,
    pub mcp: McpServers,
    /// `[checkpoint.<role>]`, by role.
    pub checkpoints: BTreeMap<String, Process>,
    /// `[files] roots`.
    pub roots: Vec<PathBuf>,
    /// Whether a dependency or cache folder may be decided once, and mounted natively.
    pub decides_ahead: bool,
    pub routes: Vec<Route>,
    pub(crate) secret_files: Vec<PathBuf>,
    pub labels: Vec<Label>,
    pub fields: Vec<Field>,
    /// Its own, without the defaults.
    pub(crate) prices: Vec<bulkhead_proto::v1::Price>,
    pub scores: Vec<Score>,
    pub targets: Vec<Target>,
    /// Whether the telemetry that the agent exports goes into the box's own log.
    pub logs_agent_telemetry: bool,
    pub network: Network,
    pub limits: Limits,
    pub undo: Undo,
    pub engine: Engine,
    /// `[shell] from_host`: utilities that the portable engine leaves to the host's programs.
    pub from_host: Vec<String>,
    /// Every known credential store under the operator's home, present or not. A store that is a
    /// link appears as the path that it leads to.
    pub credential_stores: Vec<PathBuf>,
    /// The links on the way to the config, the policy, the box directory, the secret files and the
    /// credential stores. Whoever replaces one chooses what is found there next time.
    pub guarded_links: Vec<PathBuf>,
    pub(crate) linked: Vec<LinkedPath>,
    /// Warnings for the start-up report, without the `bulkhead: warning: ` prefix.
    pub warnings: Vec<String>,
}

/// `[undo]`.
#[derive(Debug, Clone)]
pub struct Undo {
    pub is_enabled: bool,
    pub max_size: Bytes,
    /// Absolute globs for the folders whose changes are not saved.
    pub left_out: Vec<String>,
}

/// A path that gives the box access to something, and that leads through a symbolic link.
#[derive(Debug, Clone)]
pub(crate) struct LinkedPath {
    pub subject: String,
    pub span: Span,
    pub resolved: Resolved,
}

/// `[mcp.<name>]`, by name.
#[derive(Debug, Clone, Default)]
pub struct McpServers {
    pub stdio: BTreeMap<String, StdioServer>,
    /// Each HTTP server's destinations. A server's secret, if it has one, is in `Config::routes`.
    pub http: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Clone)]
pub struct StdioServer {
    pub process: Process,
    /// How long a request may go without an answer or news of progress.
    pub timeout: Duration,
}

/// `[agent]`, `[tool.<name>]` or a stdio `[mcp.<name>]`.
#[derive(Debug, Clone)]
pub struct Process {
    /// The table's name for messages, such as `[tool.git]`.
    pub table: String,
    /// Item 0 of `command`, as written.
    pub name: String,
    pub program: Executable,
    /// What the program's `#!` line leads to, in order. `#!/usr/bin/env node` gives two.
    pub interpreters: Vec<Executable>,
    /// Items 1 and later of `command`.
    pub args: Vec<String>,
    pub workspace: Option<PathBuf>,
    pub env: BTreeMap<String, String>,
    /// The entries of every `filesystem` list except `deny`.
    pub grants: Vec<Grant>,
    /// The paths of `filesystem.deny`, which need not exist.
    pub deny: Vec<PathBuf>,
    /// Folders of the config and the policy that lie strictly inside one of the grants.
    pub cut_out: Vec<PathBuf>,
    /// Secret files that a preset found in the folders that it grants. Only those that exist at
    /// the start are masked.
    pub masked: Vec<PathBuf>,
    /// Paths that a preset keeps read-only inside a folder that it grants.
    pub frozen: Vec<PathBuf>,
    /// Whether the tool sees the governed view, in which the policy decides each file operation.
    pub view: bool,
    /// Whether the policy decides the programs that the tool starts. It is off for a debugger,
    /// which must trace them itself.
    pub trace: bool,
    /// Whether traffic goes through the gateway. Otherwise the tool has the host's network.
    pub contain_egress: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Executable {
    /// The absolute path, as written or as found on `PATH`. It may be a link to `path`.
    pub found: PathBuf,
    pub path: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    pub list: List,
    pub path: PathBuf,
    /// The absolute path as written, when links lead from it to `path`.
    pub through_link: Option<PathBuf>,
    pub is_folder: bool,
    /// The credential store that `path` is, or lies in, under its usual name in the home. That name
    /// may be a link, so it is for reports and `credential_reads`, not for comparing with `path`.
    pub credential_store: Option<PathBuf>,
    /// Whether a preset added the grant. It is then installed software, or a folder that only the
    /// box uses.
    pub from_preset: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum List {
    Read,
    Write,
    ReadFile,
    WriteFile,
    List,
    Metadata,
    Exec,
}

impl List {
    /// The list's key in a `filesystem` table.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::ReadFile => "read_file",
            Self::WriteFile => "write_file",
            Self::List => "list",
            Self::Metadata => "metadata",
            Self::Exec => "exec",
        }
    }
}

/// `[egress.<name>]`, or the secret of an http `[mcp.<name>]`.
#[derive(Debug, Clone)]
pub struct Route {
    /// The key of its table, such as `egress.model`.
    pub name: String,
    pub destinations: Vec<String>,
    pub source: SecretSource,
    /// The variable that holds the placeholder in the box. For AWS, it holds a fake secret key.
    pub variable: String,
    /// The callers that may use the credential. An empty list means all of them.
    pub holders: Vec<String>,
    pub header: String,
    pub prefix: String,
    /// Whether the placeholder is also accepted in `Authorization: Bearer`.
    pub or_bearer: bool,
    /// Whether the secret goes in Basic authentication, in place of `header` and `prefix`.
    pub basic_auth: bool,
    /// The query parameter that carries the secret, in place of `header` and `prefix`.
    pub param: Option<String>,
    pub inject_always: bool,
    pub phantom_prefix: String,
    /// Further headers that go with the credential.
    pub headers: Vec<(String, Hidden)>,
    /// A preset knows its destinations for a model's.
    pub is_for_a_model: bool,
    /// For a registry's password, a regular expression for the paths of its downloads. It goes with nothing else.
    pub download_paths: Option<String>,
}

impl Route {
    /// A package manager has no placeholder to send, so the password is always added.
    pub fn for_downloads(destination: String, paths: String, prefix: &str, secret: Hidden) -> Self {
        Self {
            name: String::new(),
            destinations: vec![destination],
            source: SecretSource::Found(secret),
            variable: "PLACEHOLDER_REGISTRY".into(),
            holders: Vec::new(),
            header: "Authorization".into(),
            prefix: prefix.into(),
            or_bearer: false,
            basic_auth: false,
            param: None,
            inject_always: true,
            phantom_prefix: String::new(),
            headers: Vec::new(),
            is_for_a_model: false,
            download_paths: Some(paths),
        }
    }
}

#[derive(Debug, Clone)]
pub enum SecretSource {
    /// The operator's variable of the same name as the route's.
    Variable,
    File(PathBuf),
    /// With no profile, the SDK's default chain.
    Aws {
        profile: Option<String>,
    },
    Command(SecretCommand),
    /// An agent's log-in, which a preset has found.
    Login(Box<Login>),
    /// A key that a preset has found in an agent's settings.
    Found(Hidden),
}

/// A program that prints a secret. It runs outside the box.
#[derive(Debug, Clone)]
pub struct SecretCommand {
    /// What an error calls it.
    pub name: String,
    pub words: Vec<String>,
    /// The files that it runs. The box must not be able to write one.
    pub files: Vec<PathBuf>,
    /// It prints a JSON object, and this field is the secret.
    pub field: Option<String>,
    /// The operator's variables that it gets. A name may end in `*`.
    pub variables: Vec<String>,
    /// It runs again once its secret is this old. Otherwise it runs only at the start.
    pub lasts: Option<Duration>,
}

/// A secret, which `Debug` leaves out.
#[derive(Clone)]
pub struct Hidden(pub String);

impl fmt::Debug for Hidden {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Hidden").finish_non_exhaustive()
    }
}

/// `[network]`.
#[derive(Debug, Clone, Default)]
pub struct Network {
    pub hosts: Vec<HostMapping>,
    /// The content of each of `ca_files`.
    pub extra_roots_pem: Vec<String>,
    /// Each tunnel's destination as written, with its port.
    pub tunnels: Vec<(String, u16)>,
    pub published: Vec<PublishedPort>,
    pub asks_about_new_hosts: bool,
    pub(crate) upstream_proxy: ProxySetting,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PublishedPort {
    pub host: u16,
    pub inside: u16,
}

/// An entry of `[network] hosts`.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub struct HostMapping {
    /// Lowercase, without a trailing dot.
    pub name: String,
    pub ip: IpAddr,
    pub port: Option<u16>,
}

/// An entry of `[labels]`.
#[derive(Debug, Clone)]
pub struct Label {
    pub name: String,
    /// Absolute globs.
    pub patterns: Vec<String>,
    /// For each pattern, the path before its first wildcard.
    pub places: Vec<PathBuf>,
}

/// `[fields.<name>]`.
#[derive(Debug, Clone)]
pub struct Field {
    pub name: String,
    pub destinations: Vec<String>,
    pub json: Option<String>,
    pub form: Option<String>,
    pub scale: u64,
}

/// `[telemetry.<name>]`.
#[derive(Debug, Clone)]
pub struct Target {
    pub name: String,
    pub destination: Destination,
    pub denials: bool,
    pub permits: bool,
    pub traces: bool,
}

#[derive(Debug, Clone)]
pub enum Destination {
    /// A file, which may not exist yet.
    File(PathBuf),
    Otlp {
        url: String,
        secret: Option<TargetSecret>,
    },
}

#[derive(Debug, Clone)]
pub struct TargetSecret {
    pub variable: String,
    pub header: String,
    pub prefix: String,
}

impl Config {
    /// Whether the box masks files and holds changes. Otherwise a `@mask` or `@review` rule refuses.
    pub fn diverts(&self) -> bool {
        let rules = self.rules();
        self.has_its_own_view() && (rules.contains("@mask") || rules.contains("@review"))
    }

    /// The box's own policy and the shared ones, as one text.
    pub fn rules(&self) -> String {
        self.policy.as_ref().map_or("", |policy| &policy.text).to_owned() + &self.shared_rules
    }

    /// The paths from which some box takes its config or its rules. No box may read or change one.
    pub fn rule_files(&self) -> impl Iterator<Item = &PathBuf> {
        let own = self.policy.iter().chain([&self.source]).map(|source| &source.path);
        own.chain(&self.shared_files)
    }

    /// Whether Bulkhead's own files checkpoint sees each change that the box makes.
    pub fn has_its_own_view(&self) -> bool {
        self.engine == Engine::Native && !self.checkpoints.contains_key("files")
    }

    /// The paths that `file://` secrets and secret sources name. Nothing in the box may read or change one.
    pub fn secret_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.secret_files.iter()
    }

    /// The tools and the stdio servers, each with its caller's name.
    pub fn programs(&self) -> impl Iterator<Item = (String, &Process)> {
        programs(&self.tools, &self.mcp)
    }

    /// Every table that names a program.
    pub fn tables(&self) -> impl Iterator<Item = &Process> {
        self.programs().map(|(_, table)| table).chain(&self.agent)
    }

    /// Every caller whose traffic goes through the gateway.
    pub fn contained_callers(&self) -> Vec<String> {
        contained_callers(&self.tools, &self.mcp)
    }
}

impl McpServers {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.stdio.keys().chain(self.http.keys())
    }
}

fn programs<'a>(
    tools: &'a BTreeMap<String, Process>,
    mcp: &'a McpServers,
) -> impl Iterator<Item = (String, &'a Process)> {
    let tools = tools.iter().map(|(name, tool)| (format!("tool.{name}"), tool));
    tools.chain(mcp.stdio.iter().map(|(name, server)| (format!("mcp.{name}"), &server.process)))
}

pub(crate) fn contained_callers(
    tools: &BTreeMap<String, Process>,
    mcp: &McpServers,
) -> Vec<String> {
    let contained = programs(tools, mcp).filter(|(_, table)| table.contain_egress);
    let shared = ["agent", "shell", "python"].map(String::from);
    shared.into_iter().chain(contained.map(|(caller, _)| caller)).collect()
}

impl Target {
    pub fn file(&self) -> Option<&PathBuf> {
        match &self.destination {
            Destination::File(path) => Some(path),
            Destination::Otlp { .. } => None,
        }
    }

    pub fn otlp(&self) -> Option<(&str, Option<&TargetSecret>)> {
        match &self.destination {
            Destination::File(_) => None,
            Destination::Otlp { url, secret } => Some((url, secret.as_ref())),
        }
    }
}
