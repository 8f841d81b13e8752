//! The types of a tool's arguments, read from its JSON Schema.
//!
//! The schema comes from a server. Whatever is not understood, is cyclic or is too large becomes
//! [`Shape::Any`], so reading one never fails.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use serde_json::{Map, Value as Json};

/// Each property, item, alternative and reference is a level.
const MAX_DEPTH: usize = 32;
/// References can make a small schema stand for a huge one.
const MAX_STEPS: usize = 10_000;
/// serde_json gives such a key a meaning of its own, so history could not read it back.
const RESERVED_PREFIX: &str = "$serde_json::";

#[derive(Debug, Clone, PartialEq)]
pub enum Shape {
    Any,
    /// Only while a schema is being read: in the result, null is absence.
    Null,
    Bool,
    Integer,
    Number,
    Text,
    Set(Box<Shape>),
    Record(Record),
    /// Two or more alternatives, each for another JSON type.
    Union(Vec<Shape>),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    pub fields: BTreeMap<String, Field>,
    /// The schema expects keys that it does not list.
    pub is_open: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    pub shape: Shape,
    /// It is there, and is not null.
    pub is_required: bool,
}

struct Reader<'a> {
    root: &'a Json,
    following: Vec<&'a str>,
    steps: usize,
}

impl Record {
    /// The arguments of the tool with this definition, which is its whole object in a list.
    pub fn of_tool(definition: &str) -> Self {
        let definition: Json = serde_json::from_str(definition).unwrap_or_default();
        let root = definition.get("inputSchema").unwrap_or(&Json::Null);
        let shape = Reader { root, following: Vec::new(), steps: 0 }.read(root, 0);
        shape.record().cloned().unwrap_or_else(Self::unknown)
    }

    pub fn unknown() -> Self {
        Self { fields: BTreeMap::new(), is_open: true }
    }

    fn either(mut self, mut other: Self) -> Self {
        for (name, field) in &mut self.fields {
            let twin = other.fields.remove(name);
            field.is_required &= twin.as_ref().is_some_and(|twin| twin.is_required);
            if let Some(twin) = twin {
                field.shape = std::mem::replace(&mut field.shape, Shape::Any).or(twin.shape);
            }
        }
        let optional = |(name, field): (String, Field)| (name, Field::optional(field.shape));
        self.fields.extend(other.fields.into_iter().map(optional));
        Self { is_open: self.is_open || other.is_open, ..self }
    }

    fn both(mut self, other: Self) -> Self {
        for (name, field) in other.fields {
            let own = self.fields.remove(&name).unwrap_or(Field::optional(Shape::Any));
            let is_required = own.is_required || field.is_required;
            self.fields.insert(name, Field { shape: own.shape.and(field.shape), is_required });
        }
        Self { is_open: self.is_open && other.is_open, ..self }
    }
}

impl Field {
    pub fn optional(shape: Shape) -> Self {
        Self { shape, is_required: false }
    }
}

impl Shape {
    /// The members of a union, or else the shape itself.
    pub fn alternatives(&self) -> &[Self] {
        match self {
            Self::Union(members) => members,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn record(&self) -> Option<&Record> {
        self.alternatives().iter().find_map(|shape| match shape {
            Self::Record(record) => Some(record),
            _ => None,
        })
    }

    fn into_alternatives(self) -> Vec<Self> {
        match self {
            Self::Union(members) => members,
            shape => vec![shape],
        }
    }

    fn from_alternatives(mut members: Vec<Self>) -> Self {
        match members.len() {
            0 | 1 => members.pop().unwrap_or(Self::Any),
            _ if members.contains(&Self::Any) => Self::Any,
            _ => Self::Union(members),
        }
    }

    fn or(self, other: Self) -> Self {
        let json_type = |shape: &Self| match shape {
            Self::Integer => discriminant(&Self::Number),
            _ => discriminant(shape),
        };
        let mut members = self.into_alternatives();
        for new in other.into_alternatives() {
            let twin = members.iter().position(|old| json_type(old) == json_type(&new));
            let merged = match (twin.map(|index| members.remove(index)), new) {
                (Some(Self::Set(old)), Self::Set(new)) => Self::Set(old.or(*new).into()),
                (Some(Self::Record(old)), Self::Record(new)) => Self::Record(old.either(new)),
                (Some(Self::Number), _) => Self::Number,
                (_, new) => new,
            };
            members.push(merged);
        }
        Self::from_alternatives(members)
    }

    /// The intersection of two shapes. It may admit more than both do, and never less.
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Any, other) => other,
            (Self::Record(own), Self::Record(other)) => Self::Record(own.both(other)),
            (own, _) => own,
        }
    }

    /// Removes null from the shape, and says whether it was admitted.
    fn without_null(self) -> (Self, bool) {
        let mut members = self.into_alternatives();
        let admits_null = members.iter().any(|shape| matches!(shape, Self::Null | Self::Any));
        members.retain(|shape| *shape != Self::Null);
        (Self::from_alternatives(members), admits_null)
    }

    fn of_value(value: &Json) -> Self {
        match value {
            Json::Null => Self::Null,
            Json::Bool(_) => Self::Bool,
            Json::Number(number) if number.is_f64() => Self::Number,
            Json::Number(_) => Self::Integer,
            Json::String(_) => Self::Text,
            Json::Array(_) => Self::Set(Self::Any.into()),
            Json::Object(_) => Self::Record(Record::unknown()),
        }
    }
}

impl<'a> Reader<'a> {
    fn read(&mut self, schema: &'a Json, depth: usize) -> Shape {
        self.steps += 1;
        if depth >= MAX_DEPTH || self.steps > MAX_STEPS {
            return Shape::Any;
        }
        let Some(schema) = schema.as_object() else {
            return Shape::Any;
        };
        let depth = depth + 1;
        let mut shape = self.own(schema, depth);
        if let Some(reference) = schema.get("$ref").and_then(Json::as_str) {
            shape = shape.and(self.follow(reference, depth));
        }
        for part in list(schema, "allOf") {
            shape = shape.and(self.read(part, depth));
        }
        for keyword in ["anyOf", "oneOf"] {
            shape = shape.and(union(list(schema, keyword).iter().map(|one| self.read(one, depth))));
        }
        match schema.get("nullable") {
            Some(Json::Bool(true)) => shape.or(Shape::Null),
            _ => shape,
        }
    }

    /// What the schema says without its references and combinations.
    fn own(&mut self, schema: &'a Map<String, Json>, depth: usize) -> Shape {
        match (schema.get("type"), schema.get("const"), list(schema, "enum")) {
            (Some(Json::String(name)), ..) => self.named(name, schema, depth),
            (Some(Json::Array(names)), ..) => {
                self.steps += names.len();
                let names: BTreeSet<_> = names.iter().filter_map(Json::as_str).collect();
                union(names.into_iter().map(|name| self.named(name, schema, depth)))
            }
            (_, Some(value), _) => Shape::of_value(value),
            (.., values @ [_, ..]) => {
                self.steps += values.len() / 16;
                union(values.iter().map(Shape::of_value))
            }
            _ if schema.contains_key("properties") => self.named("object", schema, depth),
            _ if schema.contains_key("items") => self.named("array", schema, depth),
            _ => Shape::Any,
        }
    }

    fn named(&mut self, name: &str, schema: &'a Map<String, Json>, depth: usize) -> Shape {
        match name {
            "null" => Shape::Null,
            "boolean" => Shape::Bool,
            "integer" => Shape::Integer,
            "number" => Shape::Number,
            "string" => Shape::Text,
            "array" => {
                let items =
                    if schema.contains_key("prefixItems") { None } else { schema.get("items") };
                let items = items.map_or(Shape::Any, |items| self.read(items, depth));
                Shape::Set(items.without_null().0.into())
            }
            "object" => Shape::Record(self.record(schema, depth)),
            _ => Shape::Any,
        }
    }

    fn record(&mut self, schema: &'a Map<String, Json>, depth: usize) -> Record {
        let Some(properties) = schema.get("properties").and_then(Json::as_object) else {
            return Record::unknown();
        };
        let required = list(schema, "required");
        self.steps += required.len() / 16;
        let required: BTreeSet<_> = required.iter().filter_map(Json::as_str).collect();
        // In the order of their names, so that the limits do not make key order matter.
        let properties: BTreeMap<_, _> = properties.iter().collect();
        let usable = properties.into_iter().filter(|(name, _)| !name.starts_with(RESERVED_PREFIX));
        let fields = usable.map(|(name, property)| {
            self.steps += name.len() / 256;
            let (shape, admits_null) = self.read(property, depth).without_null();
            let is_required = required.contains(name.as_str()) && !admits_null;
            (name.clone(), Field { shape, is_required })
        });
        let is_open = schema.contains_key("patternProperties")
            || schema.get("additionalProperties").is_some_and(|more| *more != false);
        Record { fields: fields.collect(), is_open }
    }

    fn follow(&mut self, reference: &'a str, depth: usize) -> Shape {
        self.steps += reference.len() / 256;
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        let Some(target) = target else { return Shape::Any };
        if self.following.contains(&reference) {
            return Shape::Any;
        }
        self.following.push(reference);
        let shape = self.read(target, depth);
        self.following.pop();
        shape
    }
}

fn union(members: impl Iterator<Item = Shape>) -> Shape {
    members.reduce(Shape::or).unwrap_or(Shape::Any)
}

fn list<'a>(schema: &'a Map<String, Json>, keyword: &str) -> &'a [Json] {
    schema.get(keyword).and_then(Json::as_array).map_or(&[], Vec::as_slice)
}
