//! The actions of an MCP server's tools, in Cedar's schema syntax.

use crate::shape::{Field, Record, Shape};

/// A namespace with one action for each tool. It can follow the text of [`crate::actions`].
pub fn tool_actions<'a>(
    namespace: &str,
    tools: impl IntoIterator<Item = (&'a str, &'a Record)>,
) -> String {
    let action = |(name, arguments): (&str, &Record)| {
        let mut input = arguments.clone();
        let caller = Field { shape: Shape::Text, is_required: true };
        // A tool that has an argument of this name keeps its declared type.
        input.fields.entry("caller".into()).or_insert(caller);
        format!(
            "  action {} appliesTo {{\n    principal: Box::Agent, resource: Box::Resource,\n    \
             context: {{ input: {} }},\n  }};\n",
            quoted(name),
            record(&input)
        )
    };
    format!("namespace {namespace} {{\n{}}}\n", tools.into_iter().map(action).collect::<String>())
}

fn record(record: &Record) -> String {
    let field = |(name, field): (&String, &Field)| {
        let mark = if field.is_required { "" } else { "?" };
        format!(" {}{mark}: {},", quoted(name), type_of(&field.shape))
    };
    format!("{{{} }}", record.fields.iter().map(field).collect::<String>())
}

/// Cedar has no fraction and no union. `tool_call/arguments.rs` in the policy crate says how a value of
/// such a shape reaches a rule.
fn type_of(shape: &Shape) -> String {
    match shape {
        Shape::Bool => "Bool".into(),
        Shape::Integer | Shape::Number => "Long".into(),
        Shape::Text | Shape::Any | Shape::Null | Shape::Union(_) => "String".into(),
        Shape::Set(element) => format!("Set<{}>", type_of(element)),
        Shape::Record(fields) => record(fields),
    }
}

/// Quotes the text as printable ASCII, whatever the server wrote.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.escape_default())
}
