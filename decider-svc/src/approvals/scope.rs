//! What an approval covers: the request that was shown or, as a separate choice, any request on its resource.

use std::hash::{BuildHasher, RandomState};

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, McpInput};
use bulkhead_policy::action::{FieldKind, PlainInput};
use bulkhead_policy::quoting::quote_path;
use bulkhead_policy::request::file_operation;
use bulkhead_policy::subject::Subject;

/// Digests of one ask. An approval is kept under one of them. Each digest is tagged with its kind,
/// so one kind cannot match another.
#[derive(Clone, Copy)]
pub struct Keys {
    /// Leaves out only what differs between a request and its retry.
    pub request: u64,
    /// This is the same for all the requests that [`wider`] describes.
    pub resource: u64,
    /// For a network request, the `request` key of the connection that it needs.
    pub connection: Option<u64>,
    /// For a network request, the `resource` key of that connection.
    server: Option<u64>,
}

impl Keys {
    pub fn of(ask: &Ask, hash: &RandomState) -> Option<Self> {
        let input = ask.input.as_ref()?;
        let server = match input {
            Input::Connect(connect) => Some(hash.hash_one(("server", &connect.host, connect.port))),
            Input::Http(http) => Some(hash.hash_one(("server", &http.host, http.port))),
            _ => None,
        };
        let no_details = 0;
        let (resource, details) = match input {
            Input::File(file) => {
                let (action, _) = file_operation(file.operation())?;
                (hash.hash_one(("file", &file.path)), hash.hash_one(action.name()))
            }
            Input::Connect(_) => (server?, no_details),
            Input::Http(http) => {
                let fields: Vec<_> =
                    http.fields.iter().map(|field| (&field.name, field.value)).collect();
                (
                    hash.hash_one(("url", server, &http.path)),
                    hash.hash_one((
                        &http.method,
                        http.body_bytes,
                        fields,
                        &http.model,
                        &ask.content,
                    )),
                )
            }
            Input::Command(it) => (
                hash.hash_one(("program", it.program_path.as_ref().unwrap_or(&it.program))),
                hash.hash_one((&it.program, &it.args, &it.cwd)),
            ),
            Input::Mcp(McpInput {
                server,
                method,
                tool,
                prompt,
                uri,
                arguments,
                request_id: _,
            }) => (
                hash.hash_one(("mcp", server, method, tool, prompt, uri)),
                hash.hash_one(arguments),
            ),
            other => {
                let PlainInput { action, fields, .. } = PlainInput::of(other)?;
                // Which content fields are present is part of the resource, and their values are not.
                let mut resource = Vec::new();
                for field in &fields {
                    let is_name = field.kind != FieldKind::Content;
                    resource.push((field.name, is_name.then_some(&field.value)));
                }
                let values: Vec<_> = fields.iter().map(|field| &field.value).collect();
                (hash.hash_one((action.name(), resource)), hash.hash_one(values))
            }
        };
        let request = |resource: u64, details: u64| {
            hash.hash_one(("request", resource, &ask.caller, details))
        };
        Some(Self {
            request: request(resource, details),
            resource,
            connection: server.map(|server| request(server, no_details)),
            server,
        })
    }

    /// The keys under which a single approval admits this ask. A connection's approval admits one
    /// request on it.
    pub fn for_single(&self) -> [Option<u64>; 2] {
        [Some(self.request), self.connection]
    }

    /// The keys under which a timed approval admits this ask. The requests on a connection were not
    /// shown to the operator, so the connection's approval admits them only if it is a wider one.
    pub fn for_timed(&self) -> [Option<u64>; 3] {
        [Some(self.request), Some(self.resource), self.server]
    }
}

/// What a wider approval admits, in words. It goes into the log, so it has only the resource of the request.
pub fn wider(ask: &Ask, subject: &Subject) -> String {
    let resource = quote_path(&subject.resource);
    let requests = match &ask.input {
        Some(Input::File(_)) => format!("any read, write, move or delete of {resource}"),
        Some(Input::Connect(_)) => format!("any connection or request to {resource}"),
        Some(Input::Http(_)) => format!("{resource} with any method, query and body"),
        Some(Input::Command(_)) => format!("{resource} with any arguments, in any folder"),
        other => match other.as_ref().and_then(PlainInput::of) {
            Some(input) => input.definition.wider_approval(&input, &subject.resource),
            None => format!("{resource} with any arguments"),
        },
    };
    format!("{requests}, from any caller")
}
