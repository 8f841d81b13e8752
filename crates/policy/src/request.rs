//! Turns a checkpoint's ask into checked input for the policy, in canonical form.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use bulkhead_audit_log::Rename;
use bulkhead_proto::address::embedded_v4;
use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{
    Ask, CommandInput, FileInput, FileOperation, HttpInput, McpInput, Score, TokenEstimate,
};
use bulkhead_scanner::Kind;
use dogwood_language::Value;

use crate::action::{Action, Field, FieldKind, PlainInput, TOOL_CALL, Tool};
use crate::home::Home;
use crate::quoting::quote;
use crate::subject::{Details, Parent, Subject, clip, logged_args};
use crate::vocabulary::Vocabulary;

pub const MAX_ID_BYTES: usize = 128;
/// The limit for a caller, a host, a method and an MCP server.
const MAX_NAME_BYTES: usize = 255;
/// The limit for a path, a program, a URL path, an MCP item and a plain action's field. Only the
/// bus bounds a command's arguments.
const MAX_TEXT_BYTES: usize = 128 << 10;

#[derive(Debug, Clone)]
pub struct Request {
    pub id: String,
    pub action: Action,
    /// For [`Action::Tool`].
    pub tool: Option<Tool>,
    /// `context.input`.
    pub input: Vec<(Cow<'static, str>, Value)>,
    pub exemption: Exemption,
    /// The scores that its action has and `input` lacks. One without a failure has not been asked for.
    pub unscored: Vec<Score>,
    /// For a model call whose tokens a rule counts.
    pub estimate: Option<TokenEstimate>,
    /// The labels that its events have, beyond those of its path.
    pub history_labels: Vec<String>,
    pub file: FileClaims,
}

/// What `@mask` and `@review` rules need to know of a request on a file, and no condition sees.
#[derive(Debug, Clone, Copy, Default)]
pub struct FileClaims {
    pub operation: FileOperation,
    pub is_folder: bool,
    /// These three are as in `FileInput`.
    pub diverts: bool,
    pub is_known: bool,
    pub is_reviewed: bool,
}

/// What lets a request pass when no rule matches it.
#[derive(Debug, Clone, PartialEq)]
pub enum Exemption {
    None,
    Always,
    /// The path is a folder, given here in canonical form. It passes if a permit could match
    /// something below it.
    OnTheWay(String),
    /// A program removes a file that it has just made. No rule applies, and history does not count it.
    FreshDelete,
}

/// The field of an ask that breaks the contract.
#[derive(Debug, Clone, thiserror::Error)]
#[error("its {0} is not valid")]
pub struct InvalidField(pub &'static str);

type Checked<T> = Result<T, InvalidField>;

impl Request {
    /// `action` is what [`describe`] found for this ask.
    pub fn check(ask: &Ask, action: Action, vocabulary: &Vocabulary) -> Checked<Self> {
        require(is_caller(&ask.caller), "caller")?;
        let mut request = Self {
            id: ask.id.clone(),
            action,
            tool: None,
            input: Vec::with_capacity(11),
            exemption: if ask.needs_no_permit { Exemption::Always } else { Exemption::None },
            unscored: Vec::new(),
            estimate: if action == Action::HttpRequest { ask.estimate } else { None },
            history_labels: Vec::new(),
            file: FileClaims::default(),
        };
        request.set("caller", &ask.caller);
        match ask.input.as_ref().ok_or(InvalidField("input"))? {
            Input::File(file) => request.file(file, vocabulary)?,
            Input::Connect(connect) => {
                request.destination(&connect.host, connect.port)?;
                if let Some(ip) = &connect.ip {
                    request.address(ip.parse().map_err(|_| InvalidField("ip"))?);
                }
            }
            Input::Http(http) => request.http(http, vocabulary)?,
            Input::Command(command) => request.command(command, &vocabulary.home)?,
            Input::Mcp(mcp) => request.mcp(mcp)?,
            other => request.plain(other, &vocabulary.home)?,
        }
        if Action::SCANNED.contains(&action) {
            request.findings(ask)?;
        }
        if Action::SCORED.contains(&action) {
            request.scores(ask, vocabulary);
        }
        Ok(request)
    }

    /// Whether a hard deny of this request, once permitted, is an `::error` event. Commands and MCP
    /// calls have none, and a host has no outcome before its name is resolved.
    pub fn hard_deny_is_an_error(&self) -> bool {
        match self.action {
            Action::NetConnect => self.field("ip").is_some(),
            action => action.is_file() || action == Action::HttpRequest,
        }
    }

    /// Marks a request that is already under way, and that no rule needed scanned when it began.
    pub fn mark_unscannable(&mut self) {
        for (_, value) in self.input.iter_mut().filter(|(name, _)| name == "findings") {
            *value = Value::Array(vec![Value::String(Kind::Unscannable.name().into())]);
        }
    }

    /// The request to read the content of this request's file.
    pub fn as_a_read(&self) -> Option<Self> {
        let (action, id) = file_operation(FileOperation::ReadContent)?;
        let mut read = Self { action, ..self.clone() };
        let (_, operation) = read.input.iter_mut().find(|(name, _)| name == "operation")?;
        *operation = Value::Entity { ty: action.operation_type()?.into(), id: id.into() };
        Some(read)
    }

    #[inline]
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.input.iter().find(|(field, _)| *field == name).map(|(_, value)| value)
    }

    /// The value at a path of names below `context.input`.
    #[inline]
    pub fn nested_field(&self, path: &[String]) -> Option<&Value> {
        let (first, below) = path.split_first()?;
        below.iter().try_fold(self.field(first)?, |value, name| match value {
            Value::Object(fields) => fields.get(name),
            _ => None,
        })
    }

    /// Roughly the memory that it holds.
    pub fn bytes(&self) -> usize {
        fn size(value: &Value) -> usize {
            match value {
                Value::String(text) => 128 + text.len(),
                Value::Array(items) => items.iter().map(size).sum(),
                Value::Object(fields) => 128 + fields.values().map(size).sum::<usize>(),
                _ => 128,
            }
        }
        self.input.iter().map(|(_, value)| size(value)).sum()
    }

    fn file(&mut self, file: &FileInput, vocabulary: &Vocabulary) -> Checked<()> {
        require(is_resolved(&file.path), "path")?;
        require(file.moved_from.is_empty() || is_resolved(&file.moved_from), "moved_from")?;
        let (_, operation) = file_operation(file.operation()).ok_or(InvalidField("operation"))?;
        let ty = self.action.operation_type().ok_or(InvalidField("operation"))?;
        let path = vocabulary.home.canonical(&file.path);
        self.put("labels", vocabulary.labels_of(&file.path));
        match file.operation() {
            FileOperation::ReadMetadata | FileOperation::ChangeDir if file.folder => {
                self.exemption = Exemption::OnTheWay(path.clone());
            }
            _ if file.respelled => self.exemption = Exemption::Always,
            FileOperation::Rename if file.fresh => self.exemption = Exemption::Always,
            FileOperation::RemoveFile if file.fresh => self.exemption = Exemption::FreshDelete,
            _ => {}
        }
        self.file = FileClaims {
            operation: file.operation(),
            is_folder: file.folder,
            diverts: file.diverts,
            is_known: file.diverts && file.known,
            is_reviewed: file.diverts && file.reviewed,
        };
        self.set("path", path);
        self.put("operation", Value::Entity { ty: ty.into(), id: operation.into() });
        Ok(())
    }

    fn destination(&mut self, host: &str, port: u32) -> Checked<()> {
        let lowercase = !host.bytes().any(|byte| byte.is_ascii_uppercase());
        require(is_name(host) && lowercase && !host.ends_with('.') && !host.contains('/'), "host")?;
        require((1..=65535).contains(&port), "port")?;
        self.set("host", host);
        self.put("port", Value::Int(port.into()));
        Ok(())
    }

    fn address(&mut self, address: IpAddr) {
        self.set("ip", address.to_canonical().to_string());
        match address {
            IpAddr::V4(v4) => self.set("ip4", v4.to_string()),
            IpAddr::V6(v6) => {
                if let Some(v4) = embedded_v4(v6) {
                    self.set("ip4", v4.to_string());
                }
                self.set("ip6", v6.to_string());
            }
        }
    }

    fn http(&mut self, http: &HttpInput, vocabulary: &Vocabulary) -> Checked<()> {
        self.put("fields", vocabulary.fields_of(&http.fields).ok_or(InvalidField("fields"))?);
        self.destination(&http.host, http.port)?;
        require(is_name(&http.method), "method")?;
        let rooted = http.path.starts_with('/') || http.path == "*";
        require(rooted && is_text(&http.path) && !http.path.contains('?'), "path")?;
        self.set("method", &http.method);
        self.set("path", &http.path);
        if let Some(model) = &http.model {
            require(is_name(model), "model")?;
            self.set("model", model);
        }
        self.put("body_bytes", long(http.body_bytes));
        self.put("intercepted", Value::Bool(http.intercepted));
        Ok(())
    }

    fn command(&mut self, command: &CommandInput, home: &Home) -> Checked<()> {
        let CommandInput {
            program,
            args,
            cwd,
            program_path,
            credential_reads,
            expanded_args,
            subcommand,
        } = command;
        require(!program.is_empty() && is_text(program), "program")?;
        require(!args.iter().any(|word| word.contains('\0')), "args")?;
        require(cwd.starts_with('/') && is_text(cwd), "cwd")?;
        require(expanded_args.iter().all(|&index| (index as usize) < args.len()), "expanded_args")?;
        let words: Vec<_> = std::iter::once(program).chain(args).map(|word| quote(word)).collect();
        self.set("command", words.join(" "));
        self.set("program", program);
        self.set("cwd", cwd);
        for (name, word) in ["arg1", "arg2"].into_iter().zip(args) {
            self.set(name, word);
        }
        self.put("arg_count", long(args.len() as u64));
        // Sorted, so that two equal sets are equal in history too.
        let distinct: BTreeSet<_> = args.iter().cloned().collect();
        self.put("args", Value::Array(distinct.into_iter().map(Value::String).collect()));
        if let Some(subcommand) = subcommand {
            require(is_text(subcommand), "subcommand")?;
            self.set("subcommand", subcommand);
        }
        if let Some(path) = program_path {
            require(is_resolved(path), "program_path")?;
            self.set("program_path", home.canonical(path));
        }
        if !credential_reads.is_empty() {
            let resolved = credential_reads.iter().all(|path| is_resolved(path));
            require(resolved && program_path.is_some(), "credential_reads")?;
            let stores = credential_reads.iter().map(|path| Value::String(home.canonical(path)));
            self.put("credential_reads", Value::Array(stores.collect()));
        }
        Ok(())
    }

    fn mcp(&mut self, mcp: &McpInput) -> Checked<()> {
        require(is_name(&mcp.server), "server")?;
        require(is_name(&mcp.method), "method")?;
        self.set("server", &mcp.server);
        self.set("method", &mcp.method);
        for (name, item) in [("tool", &mcp.tool), ("prompt", &mcp.prompt), ("uri", &mcp.uri)] {
            if let Some(item) = item {
                require(is_text(item), name)?;
                self.set(name, item);
            }
        }
        Ok(())
    }

    fn plain(&mut self, input: &Input, home: &Home) -> Checked<()> {
        let input = PlainInput::of(input).ok_or(InvalidField("input"))?;
        require(input.definition.is_valid(&input), "input")?;
        if !input.definition.needs_permit() {
            self.exemption = Exemption::Always;
        }
        for Field { name, kind, mut value } in input.fields {
            if kind == FieldKind::Path {
                require(is_resolved(&value), name)?;
                value = home.canonical(&value);
            }
            require(is_text(&value), name)?;
            self.set(name, value);
        }
        Ok(())
    }

    fn findings(&mut self, ask: &Ask) -> Checked<()> {
        let names = ask.findings.iter().flat_map(|findings| &findings.kinds);
        require(names.clone().count() <= Kind::ALL.len(), "findings")?;
        let kinds: BTreeSet<_> = names
            .map(|name| Kind::named(name))
            .collect::<Option<_>>()
            .ok_or(InvalidField("findings"))?;
        self.put(
            "findings",
            Value::Array(kinds.iter().map(|kind| Value::String(kind.name().into())).collect()),
        );
        Ok(())
    }

    /// Adds the scores. No model is asked about what a hard deny refuses, or about an MCP message
    /// that calls no tool.
    fn scores(&mut self, ask: &Ask, vocabulary: &Vocabulary) {
        let is_scored = ask.floor.is_none()
            && !matches!(&ask.input, Some(Input::Mcp(call)) if call.method != TOOL_CALL);
        let mut values = BTreeMap::new();
        for name in vocabulary.scores_of(self.action).map(|score| &score.name).filter(|_| is_scored)
        {
            match ask.scores.iter().find(|score| score.name == *name) {
                Some(Score { value: Some(value), .. }) => {
                    _ = values.insert(name.clone(), Value::Int((*value).into()))
                }
                Some(failed) => self.unscored.push(failed.clone()),
                None => self.unscored.push(Score { name: name.clone(), ..Score::default() }),
            }
        }
        self.put("scores", Value::Object(values));
    }

    fn set(&mut self, name: &'static str, text: impl Into<String>) {
        self.put(name, Value::String(text.into()));
    }

    fn put(&mut self, name: &'static str, value: Value) {
        self.input.push((name.into(), value));
    }
}

/// The tool that the ask calls, if it is a `tools/call`.
pub fn called_tool<'a>(
    ask: &'a Ask,
    vocabulary: &Vocabulary,
) -> Checked<Option<(&'a McpInput, Tool)>> {
    match &ask.input {
        Some(Input::Mcp(call)) if call.method == TOOL_CALL => {
            let namespace = vocabulary.namespace(&call.server).ok_or(InvalidField("server"))?;
            if call.prompt.is_some() || call.uri.is_some() {
                return Err(InvalidField("tool"));
            }
            let name = call.tool.as_ref();
            Ok(Some((call, Tool::new(namespace, name.ok_or(InvalidField("tool"))?))))
        }
        _ => Ok(None),
    }
}

/// What an ask is about, for its denial and its log record. It works on an ask that fails the
/// checks too, as long as the ask selects an action.
///
/// `is_public` says whether the policy's own text contains a word, which is then no secret.
pub fn describe(ask: &Ask, home: &Home, is_public: impl Fn(&str) -> bool) -> Option<Subject> {
    let (action, resource, details) = match ask.input.as_ref()? {
        Input::File(file) => {
            let (action, operation) = file_operation(file.operation())?;
            let path = home.canonical(&file.path);
            let rename = (!file.moved_from.is_empty()).then(|| {
                let moved_from = clip(&home.canonical(&file.moved_from));
                Box::new(Rename { moved_from, moved_to: clip(&path) })
            });
            (action, path, Details::File { operation, rename })
        }
        Input::Connect(connect) => {
            let host = clip(&connect.host);
            let port = connect.port;
            let id = clip(&ask.id);
            let resource = authority(&host, port);
            (Action::NetConnect, resource, Details::Network { id, host, port, method: None })
        }
        Input::Http(http) => {
            let host = clip(&http.host);
            let port = http.port;
            let method = Some(clip(&http.method));
            let id = clip(&ask.id);
            let resource = authority(&host, port) + http.path.as_str();
            (Action::HttpRequest, resource, Details::Network { id, host, port, method })
        }
        Input::Command(command) => {
            let args = logged_args(&command.args, &command.expanded_args);
            let was_submitted = |word: &&String| args.contains(word);
            let subcommand =
                command.subcommand.as_ref().filter(|word| was_submitted(word) || is_public(word));
            let details = Details::Command {
                subcommand: subcommand.map(|word| clip(word)),
                args,
                cwd: clip(&command.cwd),
            };
            match &command.program_path {
                Some(path) => (Action::ShellSpawn, home.canonical(path), details),
                None => (Action::ShellExec, command.program.clone(), details),
            }
        }
        Input::Mcp(mcp) => {
            let item = [&mcp.tool, &mcp.prompt, &mcp.uri].into_iter().flatten().next();
            let resource = format!("{}/{}", mcp.server, item.unwrap_or(&mcp.method));
            let request_id = mcp.request_id.as_deref().map(clip);
            (Action::McpCall, resource, Details::Mcp { request_id, tool: None })
        }
        other => {
            let mut input = PlainInput::of(other)?;
            for field in input.fields.iter_mut().filter(|field| field.kind == FieldKind::Path) {
                field.value = home.canonical(&field.value);
            }
            (input.action, input.definition.resource(&input), Details::None)
        }
    };
    let parent = Parent::parse(&ask.traceparent);
    Some(Subject {
        action,
        resource: clip(&resource),
        caller: clip(&ask.caller),
        details,
        parent,
        signals: None,
    })
}

/// A count as a policy's `Long`. One too large for it still exceeds every budget.
pub fn long(count: u64) -> Value {
    Value::Int(count.try_into().unwrap_or(i64::MAX))
}

pub fn file_operation(operation: FileOperation) -> Option<(Action, &'static str)> {
    Some(match operation {
        FileOperation::Unspecified => return None,
        FileOperation::ReadContent => (Action::FsRead, "read_content"),
        FileOperation::ReadMetadata => (Action::FsRead, "read_metadata"),
        FileOperation::Enumerate => (Action::FsRead, "enumerate"),
        FileOperation::ReadLink => (Action::FsRead, "read_link"),
        FileOperation::ChangeDir => (Action::FsRead, "change_dir"),
        FileOperation::Exec => (Action::FsRead, "exec"),
        FileOperation::WriteContent => (Action::FsWrite, "write_content"),
        FileOperation::CreateDir => (Action::FsWrite, "create_dir"),
        FileOperation::SetPermissions => (Action::FsWrite, "set_permissions"),
        FileOperation::Symlink => (Action::FsWrite, "symlink"),
        FileOperation::RemoveFile => (Action::FsDelete, "remove_file"),
        FileOperation::RemoveDir => (Action::FsDelete, "remove_dir"),
        FileOperation::Rename => (Action::FsMove, "rename"),
    })
}

fn authority(host: &str, port: u32) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

fn require(holds: bool, field: &'static str) -> Checked<()> {
    if holds { Ok(()) } else { Err(InvalidField(field)) }
}

pub fn is_caller(caller: &str) -> bool {
    match caller.split_once('.') {
        Some(("tool" | "mcp", name)) => {
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
        }
        _ => matches!(caller, "agent" | "shell" | "python"),
    }
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic())
}

fn is_text(text: &str) -> bool {
    text.len() <= MAX_TEXT_BYTES && !text.contains('\0')
}

/// A pattern such as `~/app/*` would match `~/app/../.ssh`, so only the canonical form is accepted.
fn is_resolved(path: &str) -> bool {
    let plain = |rest: &str| rest.split('/').all(|name| !matches!(name, "" | "." | ".."));
    path == "/" || (is_text(path) && path.strip_prefix('/').is_some_and(plain))
}
