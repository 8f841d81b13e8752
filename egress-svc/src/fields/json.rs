//! Reads a value from a JSON document as it is written, since a parsed number may have been
//! rounded.

use bulkhead_canonical::json::{self, Object};
use serde_json::value::RawValue;

use super::error::Cause;
use super::folded;

pub fn value(body: &[u8], keys: &[String]) -> Result<Option<String>, Cause> {
    let mut value: &RawValue = serde_json::from_slice(body).map_err(|_| Cause::JsonShape)?;
    for key in keys {
        let next = match key.parse::<usize>() {
            Ok(index) if value.get().starts_with('[') => {
                json::array(value.get()).ok_or(Cause::JsonShape)?.get(index).copied()
            }
            _ => member(value, key)?,
        };
        let Some(next) = next else { return Ok(None) };
        value = next;
    }
    Ok(Some(serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().into())))
}

fn member<'a>(object: &'a RawValue, key: &str) -> Result<Option<&'a RawValue>, Cause> {
    let object = Object::parse(object.get()).ok_or(Cause::JsonShape)?;
    let wanted = folded(key);
    let mut alike = object.members().filter(|(name, _)| folded(name) == wanted);
    match (alike.next(), alike.next()) {
        (None, _) => Ok(None),
        (Some((name, value)), None) if name == key => Ok(Some(value)),
        _ => Err(Cause::RepeatedJsonKey),
    }
}
