//! Plain actions are those whose input is a few strings. The checks, the journal, approvals, masking
//! and the policy tools all work on a [`PlainInput`], and so need not know the action.

use bulkhead_proto::v1::ask::Input;

use super::Action;
use crate::quoting::quote;

/// Each field of a message by its name, with its value unless it is absent.
pub type Values = Vec<(&'static str, Option<String>)>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FieldKind {
    /// A name of what is acted on. It is logged.
    Name,
    /// Like a name, for an absolute path with no `.` or `..`. Rules see the home folder as `~`.
    Path,
    /// Data that may be secret. It is never logged, and the journal keeps it only if history does.
    Content,
}

/// Why a request cannot be shown to a decision model.
#[derive(Debug, thiserror::Error)]
pub enum NotShowable {
    #[error("a model is not asked about this action")]
    Action,
    #[error("the code comes from standard input, which the model cannot be shown")]
    StandardInput,
    #[error("the gateway did not give the request's content")]
    NoContent,
    #[error("the body is not plain text of at most 64 KiB")]
    Body,
}

/// The definition of a plain action. No default shows content to anyone but the operator.
pub trait PlainAction {
    /// The fields of `context.input`, apart from `caller`.
    fn fields(&self) -> &'static [(&'static str, FieldKind)];

    /// Takes the action's message apart. `None` if the input is another action's.
    fn read(&self, input: &Input) -> Option<Values>;

    /// Puts the action's message together.
    fn write(&self, input: &PlainInput) -> Input;

    /// If this is false, a request passes unless a forbid matches it.
    fn needs_permit(&self) -> bool {
        true
    }

    /// Whether these fields can occur together.
    fn is_valid(&self, _input: &PlainInput) -> bool {
        true
    }

    /// Names what is acted on, for denials and the log. It must hold no content.
    fn resource(&self, input: &PlainInput) -> String {
        input.names().map(|field| field.value.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// The whole request, as the operator is shown it and a scenario writes it.
    fn words(&self, input: &PlainInput, _resource: &str) -> String {
        let pair = |field: &Field| format!(" {}={}", field.name, quote(&field.value));
        format!("{}{}", input.action.name(), input.fields.iter().map(pair).collect::<String>())
    }

    /// Follows the words if an approval admits more than they say.
    fn approval_suffix(&self, _input: &PlainInput) -> &'static str {
        ""
    }

    /// Describes all requests with the same names, whatever their content. It is logged.
    fn wider_approval(&self, input: &PlainInput, resource: &str) -> String {
        format!("any {} {resource}", input.action.name()).trim_end().into()
    }

    /// What a decision model is shown, for an action in [`Action::SCORED`].
    fn text_for_model(&self, _input: &PlainInput) -> Result<String, NotShowable> {
        Err(NotShowable::Action)
    }
}

/// The input of a plain action, taken apart.
pub struct PlainInput {
    pub action: Action,
    pub definition: &'static dyn PlainAction,
    /// The fields that are present, in the definition's order.
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: &'static str,
    pub kind: FieldKind,
    pub value: String,
}

impl PlainInput {
    /// `None` if the input is not that of a plain action.
    pub fn of(input: &Input) -> Option<Self> {
        Action::ALL.into_iter().find_map(|action| {
            let definition = action.plain()?;
            Some(Self::new(action, definition, definition.read(input)?))
        })
    }

    /// A value that the definition does not list is dropped, so that nothing unclassified is stored.
    pub fn new(action: Action, definition: &'static dyn PlainAction, mut values: Values) -> Self {
        let field = |&(name, kind): &(&'static str, FieldKind)| {
            let (_, value) = values.iter_mut().find(|(own, _)| *own == name)?;
            Some(Field { name, kind, value: value.take()? })
        };
        Self { action, definition, fields: definition.fields().iter().filter_map(field).collect() }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|field| field.name == name).map(|field| field.value.as_str())
    }

    /// The fields that are not content.
    pub fn names(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| field.kind != FieldKind::Content)
    }

    /// Changes each field of a plain action's message. Returns `None` for any other message, so
    /// that one which cannot be redacted is not kept at all.
    pub fn rewrite(input: &Input, change: impl FnMut(&mut Field)) -> Option<Input> {
        let mut plain = Self::of(input)?;
        plain.fields.iter_mut().for_each(change);
        Some(plain.definition.write(&plain))
    }
}
