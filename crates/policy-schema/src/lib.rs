//! The vocabulary that a policy is checked against: the actions, their fields and their events.
//! The config's reader shares it with the evaluator, and both draw their diagnostics with it.
//!
//! Trusts nothing in a tool's definition, which comes from an MCP server.

mod excerpt;
mod labels;
mod parts;
mod shape;
mod statements;
mod stored;
mod tools;

pub use excerpt::{ExcerptLayout, Position};
pub use labels::{globs_of, label_globs, label_tops};
pub use parts::{Origin, Part, parts};
pub use shape::{Field, Record, Shape};
pub use statements::{blank_comments_and_strings, statements};
pub use stored::{
    Definitions, DefinitionsError, read_definitions, stored_tools, write_definitions,
};
pub use tools::tool_actions;

/// The event schema, `events.dwschema`.
pub const EVENTS: &str = include_str!("events.dwschema");

/// The action schema, `actions.cedarschema`, for a box with these labels, fields and scores. Each must be one
/// that [`is_name`] accepts.
pub fn actions(labels: &[String], fields: &[String], scores: &[String]) -> String {
    let labels: String = labels.iter().map(|label| format!(" {label}: Bool,")).collect();
    let numbers =
        |names: &[String]| names.iter().map(|name| format!(" {name}?: Long,")).collect::<String>();
    let fields = numbers(fields);
    let scores = numbers(scores);
    include_str!("actions.cedarschema")
        .replace("Labels = {}", &format!("Labels = {{{labels} }}"))
        .replace("Fields = {}", &format!("Fields = {{{fields} }}"))
        .replace("Scores = {}", &format!("Scores = {{{scores} }}"))
}

/// Whether a policy could write it after `input.labels.`, `input.fields.` or `input.scores.`.
pub fn is_name(name: &str) -> bool {
    const KEYWORDS: [&str; 10] =
        ["__cedar", "else", "false", "has", "if", "in", "is", "like", "then", "true"];
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        && !KEYWORDS.contains(&name)
}

/// The namespace of a server's tools, as in `github::Action::"create_issue"`.
pub fn namespace(server: &str) -> String {
    let plain = |character: char| if character.is_ascii_alphanumeric() { character } else { '_' };
    let name: String = server.chars().map(plain).collect();
    if name.starts_with(|first: char| first.is_ascii_digit()) {
        format!("_{name}")
    } else if is_name(&name) {
        name
    } else {
        name + "_"
    }
}
