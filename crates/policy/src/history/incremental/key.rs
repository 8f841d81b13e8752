//! A list of values that can index a map, equal when Dogwood says so.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use dogwood_language::Value;

/// A key is one word wide, because each event in a window holds two.
#[derive(Clone)]
pub struct Key(Arc<Vec<Value>>);

impl From<Vec<Value>> for Key {
    fn from(mut values: Vec<Value>) -> Self {
        values.shrink_to_fit();
        Self(values.into())
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.0.iter().zip(&*other.0).all(|(a, b)| a.dom_eq(b))
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|value| hash(value, state));
    }
}

fn hash(value: &Value, state: &mut impl Hasher) {
    std::mem::discriminant(value).hash(state);
    match value {
        // Equal decimals can be spelled differently. No action has a field of that type.
        Value::Null | Value::Decimal(_) => {}
        Value::Bool(flag) => flag.hash(state),
        Value::Int(number) => number.hash(state),
        Value::String(text) => text.hash(state),
        Value::Entity { ty, id } => (ty, id).hash(state),
        Value::Array(items) => {
            items.len().hash(state);
            items.iter().for_each(|item| hash(item, state));
        }
        Value::Object(fields) => {
            fields.len().hash(state);
            for (name, field) in fields {
                name.hash(state);
                hash(field, state);
            }
        }
    }
}
