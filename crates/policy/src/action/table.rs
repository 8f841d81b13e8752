//! The table of built-in actions. `actions.cedarschema` declares the same names and fields.
//!
//! A new action whose input is a few strings needs no change to this crate, the decider or the policy
//! tools outside this file. It takes a variant, its place in [`Action::ALL`], [`Action::name`] and
//! [`Action::plain`], and an implementation of [`PlainAction`].

use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{GitFetchInput, GitPushInput, PythonInput};

use super::plain::{FieldKind, NotShowable, PlainAction, PlainInput, Values};
use crate::quoting::{quote, quote_path};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    FsRead,
    FsWrite,
    FsDelete,
    FsMove,
    /// This action is reserved, and is never raised.
    FsOther,
    NetConnect,
    HttpRequest,
    ShellExec,
    ShellSpawn,
    PythonRun,
    McpCall,
    GitFetch,
    GitPush,
    /// The action of some MCP tool. It is not built in, and so not among [`Self::ALL`].
    Tool,
}

impl Action {
    pub const ALL: [Self; 13] = [
        Self::FsRead,
        Self::FsWrite,
        Self::FsDelete,
        Self::FsMove,
        Self::FsOther,
        Self::NetConnect,
        Self::HttpRequest,
        Self::ShellExec,
        Self::ShellSpawn,
        Self::PythonRun,
        Self::McpCall,
        Self::GitFetch,
        Self::GitPush,
    ];
    pub const FILES: [Self; 4] = [Self::FsRead, Self::FsWrite, Self::FsDelete, Self::FsMove];
    pub const COMMANDS: [Self; 2] = [Self::ShellExec, Self::ShellSpawn];
    pub const NETWORK: [Self; 2] = [Self::NetConnect, Self::HttpRequest];
    pub const GIT: [Self; 2] = [Self::GitFetch, Self::GitPush];
    /// The actions that run a process, which ends with an exit status and has no `::error`.
    pub const PROCESSES: [Self; 3] = [Self::ShellExec, Self::ShellSpawn, Self::PythonRun];
    /// The actions that have `input.findings`.
    pub const SCANNED: [Self; 2] = [Self::HttpRequest, Self::McpCall];
    /// The actions that have `input.scores`.
    pub const SCORED: [Self; 5] =
        [Self::HttpRequest, Self::ShellExec, Self::ShellSpawn, Self::PythonRun, Self::McpCall];

    pub fn name(self) -> &'static str {
        match self {
            Self::FsRead => "fs:read",
            Self::FsWrite => "fs:write",
            Self::FsDelete => "fs:delete",
            Self::FsMove => "fs:move",
            Self::FsOther => "fs:other",
            Self::NetConnect => "net:connect",
            Self::HttpRequest => "http:request",
            Self::ShellExec => "shell:exec",
            Self::ShellSpawn => "shell:spawn",
            Self::PythonRun => "python:run",
            Self::McpCall => "mcp:call",
            Self::GitFetch => "git:fetch",
            Self::GitPush => "git:push",
            Self::Tool => "tool",
        }
    }

    /// The action's definition, if its input is a few strings.
    pub fn plain(self) -> Option<&'static dyn PlainAction> {
        match self {
            Self::PythonRun => Some(&PythonRun),
            Self::GitFetch => Some(&GitFetch),
            Self::GitPush => Some(&GitPush),
            _ => None,
        }
    }
}

/// A run of a script, of a module, of code given with `-c` or, with no field, of standard input.
struct PythonRun;

impl PlainAction for PythonRun {
    fn fields(&self) -> &'static [(&'static str, FieldKind)] {
        &[("script", FieldKind::Path), ("module", FieldKind::Name), ("code", FieldKind::Content)]
    }

    fn read(&self, input: &Input) -> Option<Values> {
        let Input::Python(python) = input else { return None };
        let PythonInput { script, module, code } = python.clone();
        Some(vec![("script", script), ("module", module), ("code", code)])
    }

    fn write(&self, input: &PlainInput) -> Input {
        let field = |name| input.get(name).map(String::from);
        Input::Python(PythonInput {
            script: field("script"),
            module: field("module"),
            code: field("code"),
        })
    }

    fn needs_permit(&self) -> bool {
        false
    }

    fn is_valid(&self, input: &PlainInput) -> bool {
        input.fields.len() <= 1
    }

    fn resource(&self, input: &PlainInput) -> String {
        match (input.get("script"), input.get("module"), input.get("code")) {
            (Some(script), ..) => script.into(),
            (_, Some(module), _) => format!("-m {module}"),
            (.., Some(_)) => "-c".into(),
            _ => "-".into(),
        }
    }

    fn words(&self, input: &PlainInput, resource: &str) -> String {
        match (input.get("code"), input.get("module")) {
            (Some(code), _) => format!("python -c {}", quote(code)),
            (_, Some(module)) => format!("python -m {}", quote(module)),
            _ => format!("python {}", quote_path(resource)),
        }
    }

    /// The decider is not told a script's arguments, or what comes on standard input.
    fn approval_suffix(&self, input: &PlainInput) -> &'static str {
        if input.fields.is_empty() {
            ", with any code on its standard input"
        } else {
            ", with any arguments"
        }
    }

    fn wider_approval(&self, input: &PlainInput, resource: &str) -> String {
        if input.get("code").is_some() {
            "python -c with any code".into()
        } else {
            format!("python {resource} with any arguments")
        }
    }

    fn text_for_model(&self, input: &PlainInput) -> Result<String, NotShowable> {
        match (input.get("code"), input.get("module"), input.get("script")) {
            (Some(code), ..) => Ok(code.into()),
            (_, Some(module), _) => Ok(format!("python -m {}", quote(module))),
            (.., Some(script)) => Ok(format!("python {}", quote(script))),
            _ => Err(NotShowable::StandardInput),
        }
    }
}

struct GitFetch;

impl PlainAction for GitFetch {
    fn fields(&self) -> &'static [(&'static str, FieldKind)] {
        &[("host", FieldKind::Name), ("repository", FieldKind::Name)]
    }

    fn read(&self, input: &Input) -> Option<Values> {
        let Input::GitFetch(fetch) = input else { return None };
        let GitFetchInput { host, repository } = fetch.clone();
        Some(vec![("host", Some(host)), ("repository", Some(repository))])
    }

    fn write(&self, input: &PlainInput) -> Input {
        let field = |name| input.get(name).unwrap_or_default().into();
        Input::GitFetch(GitFetchInput { host: field("host"), repository: field("repository") })
    }

    fn resource(&self, input: &PlainInput) -> String {
        ["host", "repository"].map(|name| input.get(name).unwrap_or_default()).join("/")
    }
}

/// One ref of a push.
struct GitPush;

impl PlainAction for GitPush {
    fn fields(&self) -> &'static [(&'static str, FieldKind)] {
        &[
            ("host", FieldKind::Name),
            ("repository", FieldKind::Name),
            ("ref", FieldKind::Name),
            ("operation", FieldKind::Name),
        ]
    }

    fn read(&self, input: &Input) -> Option<Values> {
        let Input::GitPush(push) = input else { return None };
        let GitPushInput { host, repository, r#ref, operation } = push.clone();
        let values =
            [("host", host), ("repository", repository), ("ref", r#ref), ("operation", operation)];
        Some(values.map(|(name, value)| (name, Some(value))).into())
    }

    fn write(&self, input: &PlainInput) -> Input {
        let field = |name| input.get(name).unwrap_or_default().into();
        Input::GitPush(GitPushInput {
            host: field("host"),
            repository: field("repository"),
            r#ref: field("ref"),
            operation: field("operation"),
        })
    }

    fn is_valid(&self, input: &PlainInput) -> bool {
        matches!(input.get("operation"), Some("create" | "update" | "force" | "delete"))
    }

    /// As in `github.com/me/tides update refs/heads/main`. A ref has no space, so it can be found again.
    fn resource(&self, input: &PlainInput) -> String {
        let [operation, name] = ["operation", "ref"].map(|it| input.get(it).unwrap_or_default());
        format!("{} {operation} {name}", GitFetch.resource(input))
    }
}
