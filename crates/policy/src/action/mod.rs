//! The actions that rules name: the built-in ones, which `table.rs` lists, and those of MCP tools.

mod plain;
mod table;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display, Formatter};

use cedar_policy_core::ast::EntityUID;

pub use plain::{Field, FieldKind, NotShowable, PlainAction, PlainInput, Values};
pub use table::Action;

/// The fields of an `http:request`'s output that a model's reply gives.
pub const USAGE: [&str; 4] = ["input_tokens", "output_tokens", "cached_tokens", COST];
pub const COST: &str = "cost_micros";
/// The entity type of every built-in action.
pub const ACTION_TYPE: &str = "Box::Action";
pub const NAMESPACE: &str = "Box";
/// The method of an `mcp:call` that also raises its tool's action.
pub const TOOL_CALL: &str = "tools/call";
/// The only principal, as entity type and id.
pub const PRINCIPAL: (&str, &str) = ("Box::Agent", "self");
/// The only resource, as entity type and id.
pub const RESOURCE: (&str, &str) = ("Box::Resource", "unused");

/// An MCP tool, as in `github::Action::"create_issue"`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tool {
    pub namespace: String,
    pub name: String,
}

impl Action {
    /// Every input field of a file action. None is optional.
    pub const FILE_FIELDS: [&str; 4] = ["caller", "labels", "operation", "path"];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|action| action.name() == name)
    }

    /// A tool may have the name of a built-in action, so the type decides.
    pub fn of_event(action_type: &[String], name: &str) -> Option<Self> {
        match action_type {
            [namespace, kind] if kind == "Action" && namespace == NAMESPACE => Self::named(name),
            [_, kind] if kind == "Action" => Some(Self::Tool),
            _ => None,
        }
    }

    pub fn of_entity(entity: &EntityUID) -> Option<Self> {
        let is_built_in = namespace_of(entity)? == NAMESPACE;
        if is_built_in { Self::named(entity.eid().as_ref()) } else { Some(Self::Tool) }
    }

    /// The part of the name before the colon.
    pub fn category(self) -> &'static str {
        self.name().split(':').next().unwrap_or_default()
    }

    /// For a file action, the entity type of `input.operation`.
    pub fn operation_type(self) -> Option<&'static str> {
        match self {
            Self::FsRead => Some("Box::FsReadOperation"),
            Self::FsWrite => Some("Box::FsWriteOperation"),
            Self::FsDelete => Some("Box::FsDeleteOperation"),
            Self::FsMove => Some("Box::FsMoveOperation"),
            Self::FsOther => Some("Box::FsOtherOperation"),
            _ => None,
        }
    }

    pub fn is_file(self) -> bool {
        self.operation_type().is_some()
    }

    pub fn is_process(self) -> bool {
        Self::PROCESSES.contains(&self)
    }

    /// The fields of a plain action. Any other action has none.
    pub fn plain_fields(self) -> &'static [(&'static str, FieldKind)] {
        self.plain().map_or(&[], PlainAction::fields)
    }

    /// Whether this is a plain action with a path in this field.
    pub fn has_path_in(self, field: &str) -> bool {
        self.plain_fields().contains(&(field, FieldKind::Path))
    }
}

impl Tool {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of_event(action_type: &[String], name: &str) -> Option<Self> {
        if Action::of_event(action_type, name) != Some(Action::Tool) {
            return None;
        }
        action_type.first().map(|namespace| Self::new(namespace, name))
    }

    pub fn of_entity(entity: &EntityUID) -> Option<Self> {
        let namespace = namespace_of(entity).filter(|&namespace| namespace != NAMESPACE)?;
        Some(Self::new(namespace, entity.eid().as_ref()))
    }

    pub fn action_type(&self) -> String {
        format!("{}::Action", self.namespace)
    }
}

/// Formats the tool's action as a policy writes it.
impl Display for Tool {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}::\"{}\"", self.action_type(), self.name.escape_debug())
    }
}

/// The namespace of an entity of the type `<namespace>::Action`.
fn namespace_of(entity: &EntityUID) -> Option<&str> {
    let mut namespaces = entity.entity_type().name().as_ref().namespace_components();
    let first = namespaces.next()?;
    if entity.is_action() && namespaces.next().is_none() { Some(first.as_ref()) } else { None }
}
