//! Describes a request in words, for the operator or for a decision model. The text is an agent's,
//! and must still be escaped for a terminal.

use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{Ask, CommandInput, Content, HttpInput, McpInput};

use crate::action::{NotShowable, PlainInput, TOOL_CALL};
use crate::quoting::{quote, quote_path};
use crate::subject::{Subject, clip};

/// The request on one line, cut to the length that the log holds.
pub fn of(ask: &Ask, Subject { action, resource, .. }: &Subject) -> String {
    clip(&match &ask.input {
        // The resource has been clipped already.
        Some(Input::File(_)) => {
            return format!("{} {}", action.name().trim_start_matches("fs:"), quote_path(resource));
        }
        Some(Input::Connect(_)) => format!("connect {resource}"),
        Some(Input::Http(http)) => {
            let fields =
                http.fields.iter().map(|field| format!(" fields.{}={}", field.name, field.value));
            let size = (http.body_bytes > 0).then(|| format!(" body_bytes={}", http.body_bytes));
            let model = http.model.as_ref().map(|model| format!(" model={}", quote(model)));
            let details: String = fields.chain(model).chain(size).collect();
            let with = if details.is_empty() { "" } else { " with" };
            format!("{} {}{with}{details}", http.method, quote(resource))
        }
        Some(Input::Command(command)) => format!("run {}", command_line(command)),
        Some(Input::Mcp(call)) => {
            let verb = if call.method == TOOL_CALL { "call" } else { "mcp" };
            let method = (call.method != TOOL_CALL).then_some(&call.method);
            let words = [
                Some(&call.server),
                method,
                call.tool.as_ref(),
                call.prompt.as_ref(),
                call.uri.as_ref(),
                call.arguments.as_ref(),
            ];
            format!(
                "{verb} {}",
                words.into_iter().flatten().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
            )
        }
        _ => plain(ask).map(|input| input.definition.words(&input, resource)).unwrap_or_default(),
    })
}

/// Says all that an approval would cover.
pub fn for_approval(ask: &Ask, subject: &Subject) -> String {
    match &ask.input {
        Some(Input::Command(command)) => {
            let program =
                command.program_path.as_ref().map(|file| format!(" program_path={}", quote(file)));
            let place = format!("cwd={}{}", quote(&command.cwd), program.unwrap_or_default());
            format!("{} with {}", of(ask, subject), clip(&place))
        }
        Some(Input::Http(_)) => match ask.content.as_ref().filter(|it| !it.query.is_empty()) {
            Some(content) => {
                format!("{}, and the query {}", of(ask, subject), clip(&quote(&content.query)))
            }
            None => of(ask, subject),
        },
        _ => {
            let suffix = plain(ask).map_or("", |input| input.definition.approval_suffix(&input));
            of(ask, subject) + suffix
        }
    }
}

/// What a decision model is shown, whole, or why it cannot be.
pub fn for_model(ask: &Ask) -> Result<String, NotShowable> {
    Ok(match &ask.input {
        Some(Input::Command(command)) => command_line(command),
        Some(Input::Http(HttpInput { method, host, port, path, .. })) => {
            let Content { query, body } = ask.content.as_ref().ok_or(NotShowable::NoContent)?;
            let body = body.as_ref().ok_or(NotShowable::Body)?;
            let mark = if query.is_empty() { "" } else { "?" };
            let gap = if body.is_empty() { "" } else { "\n\n" };
            format!("{method} {host}:{port}{path}{mark}{query}{gap}{body}")
        }
        Some(Input::Mcp(McpInput { server, tool: Some(tool), arguments, .. })) => {
            format!("{server}/{tool} {}", arguments.as_deref().unwrap_or("{}"))
        }
        _ => {
            let input = plain(ask).ok_or(NotShowable::Action)?;
            input.definition.text_for_model(&input)?
        }
    })
}

fn command_line(command: &CommandInput) -> String {
    std::iter::once(&command.program)
        .chain(&command.args)
        .map(|word| quote(word))
        .collect::<Vec<_>>()
        .join(" ")
}

fn plain(ask: &Ask) -> Option<PlainInput> {
    PlainInput::of(ask.input.as_ref()?)
}
