//! Reads a value from a JSON document as it is written, since a parsed number may have been
//! rounded.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{FieldResult, folded};

const MALFORMED: &str = "the body is not JSON of the shape that its pointer names";

/// An object's members, repeats included.
struct Members<'a>(Vec<(String, &'a RawValue)>);

pub fn value(body: &[u8], keys: &[String]) -> FieldResult<Option<String>> {
    let mut value: &RawValue = serde_json::from_slice(body).map_err(|_| MALFORMED)?;
    for key in keys {
        let next = match key.parse::<usize>() {
            Ok(index) if value.get().starts_with('[') => {
                serde_json::from_str::<Vec<&RawValue>>(value.get())
                    .map_err(|_| MALFORMED)?
                    .get(index)
                    .copied()
            }
            _ => member(value, key)?,
        };
        let Some(next) = next else { return Ok(None) };
        value = next;
    }
    Ok(Some(serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().into())))
}

fn member<'a>(object: &'a RawValue, key: &str) -> FieldResult<Option<&'a RawValue>> {
    let Members(mut members) = serde_json::from_str(object.get()).map_err(|_| MALFORMED)?;
    let wanted = folded(key);
    members.retain(|(name, _)| folded(name) == wanted);
    match members.as_slice() {
        [] => Ok(None),
        [(name, value)] if name == key => Ok(Some(value)),
        _ => Err("a key is repeated, or spelled in another way"),
    }
}

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
