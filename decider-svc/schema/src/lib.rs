//! The vocabulary that a policy is checked against: the actions, their fields and their events.

/// The event schema, `events.dwschema`.
pub const EVENTS: &str = include_str!("events.dwschema");

/// The action schema, `actions.cedarschema`, for a box with these labels. Each must be a name that
/// [`is_label`] accepts.
pub fn actions<'a>(labels: impl IntoIterator<Item = &'a str>) -> String {
    let fields: String = labels.into_iter().map(|label| format!(" {label}: Bool,")).collect();
    include_str!("actions.cedarschema").replace("Labels = {}", &format!("Labels = {{{fields} }}"))
}

/// Whether a policy could write `input.labels.<name>`.
pub fn is_label(name: &str) -> bool {
    const KEYWORDS: [&str; 10] =
        ["__cedar", "else", "false", "has", "if", "in", "is", "like", "then", "true"];
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        && !KEYWORDS.contains(&name)
}
