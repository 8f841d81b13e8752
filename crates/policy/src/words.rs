//! Describes a request in words, as a scenario would write it. The text is an agent's, and must
//! still be escaped for a terminal.

use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{
    Ask, CommandInput, Content, FileOperation, HttpInput, McpInput, PythonInput,
};

use crate::action::TOOL_CALL;
use crate::request::quote;
use crate::subject::{Subject, clip};

pub const FILE_VERBS: [(&str, FileOperation); 13] = [
    ("read", FileOperation::ReadContent),
    ("stat", FileOperation::ReadMetadata),
    ("list", FileOperation::Enumerate),
    ("readlink", FileOperation::ReadLink),
    ("cd", FileOperation::ChangeDir),
    ("access", FileOperation::Exec),
    ("write", FileOperation::WriteContent),
    ("mkdir", FileOperation::CreateDir),
    ("chmod", FileOperation::SetPermissions),
    ("symlink", FileOperation::Symlink),
    ("delete", FileOperation::RemoveFile),
    ("rmdir", FileOperation::RemoveDir),
    ("move", FileOperation::Rename),
];

pub fn of(ask: &Ask, Subject { resource, .. }: &Subject) -> String {
    clip(&match &ask.input {
        Some(Input::File(file)) => {
            let verb = FILE_VERBS.iter().find(|(_, operation)| *operation == file.operation());
            format!("{} {}", verb.map_or("use", |(verb, _)| verb), path(resource))
        }
        Some(Input::Connect(_)) => format!("connect {resource}"),
        Some(Input::Http(http)) => {
            let fields =
                http.fields.iter().map(|field| format!(" fields.{}={}", field.name, field.value));
            let size = (http.body_bytes > 0).then(|| format!(" body_bytes={}", http.body_bytes));
            let details: String = fields.chain(size).collect();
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
        Some(Input::Python(python)) => match (&python.code, &python.module) {
            (Some(code), _) => format!("python -c {}", quote(code)),
            (_, Some(module)) => format!("python -m {}", quote(module)),
            _ => format!("python {}", path(resource)),
        },
        None => String::new(),
    })
}

/// Says all that an approval would cover.
pub fn for_approval(ask: &Ask, subject: &Subject) -> String {
    match &ask.input {
        Some(Input::File(_)) => {
            format!(
                "{} {}",
                subject.action.name().trim_start_matches("fs:"),
                path(&subject.resource)
            )
        }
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
        // The decider is not told a script's arguments, or what comes on standard input.
        Some(Input::Python(python)) if *python == PythonInput::default() => {
            format!("{}, with any code on its standard input", of(ask, subject))
        }
        Some(Input::Python(_)) => format!("{}, with any arguments", of(ask, subject)),
        _ => of(ask, subject),
    }
}

/// What a decision model is shown, whole, or why it cannot be.
pub fn for_model(ask: &Ask) -> Result<String, &'static str> {
    Ok(match &ask.input {
        Some(Input::Command(command)) => command_line(command),
        Some(Input::Python(python)) => match (&python.code, &python.module, &python.script) {
            (Some(code), ..) => code.clone(),
            (_, Some(module), _) => format!("python -m {}", quote(module)),
            (.., Some(script)) => format!("python {}", quote(script)),
            _ => return Err("the code comes from standard input, which the model cannot be shown"),
        },
        Some(Input::Http(HttpInput { method, host, port, path, .. })) => {
            let Content { query, body } =
                ask.content.as_ref().ok_or("the gateway did not give the request's content")?;
            let body = body.as_ref().ok_or("the body is not plain text of at most 64 KiB")?;
            let mark = if query.is_empty() { "" } else { "?" };
            let gap = if body.is_empty() { "" } else { "\n\n" };
            format!("{method} {host}:{port}{path}{mark}{query}{gap}{body}")
        }
        Some(Input::Mcp(McpInput { server, tool: Some(tool), arguments, .. })) => {
            format!("{server}/{tool} {}", arguments.as_deref().unwrap_or("{}"))
        }
        _ => return Err("a model is not asked about this action"),
    })
}

fn command_line(command: &CommandInput) -> String {
    std::iter::once(&command.program)
        .chain(&command.args)
        .map(|word| quote(word))
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn path(spelled: &str) -> String {
    match spelled.strip_prefix("~/") {
        Some(rest) => format!("~/{}", quote(rest)),
        None if spelled == "~" => spelled.into(),
        None => quote(spelled).into(),
    }
}
