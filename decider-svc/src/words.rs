//! A request in words, as a scenario would write it. The text is an agent's, and is not yet fit for a terminal.

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, FileOperation};

use crate::action::TOOL_CALL;
use crate::request::quote;
use crate::telemetry::{Subject, clip};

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
        Some(Input::Command(command)) => {
            let words =
                std::iter::once(&command.program).chain(&command.args).map(|word| quote(word));
            format!("run {}", words.collect::<Vec<_>>().join(" "))
        }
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
        _ => of(ask, subject),
    }
}

fn path(spelled: &str) -> String {
    match spelled.strip_prefix("~/") {
        Some(rest) => format!("~/{}", quote(rest)),
        None if spelled == "~" => spelled.into(),
        None => quote(spelled).into(),
    }
}
