//! Reads a value from a URL-encoded form.

use super::error::Cause;
use super::folded;

pub fn value(body: &[u8], key: &str) -> Result<Option<String>, Cause> {
    let found = form_urlencoded::parse(body).find(|(name, _)| name == key);
    if mentions(body, key) != usize::from(found.is_some()) {
        return Err(Cause::RepeatedFormKey);
    }
    Ok(found.map(|(_, value)| value.into_owned()))
}

/// How many pairs some server would take for this key. Some also split at `;`, or read `key[]`,
/// `[key]` or `key]`.
pub fn mentions(form: &[u8], key: &str) -> usize {
    let parts = |name: &str| -> Vec<String> {
        name.split(['[', ']']).map(folded).filter(|part| !part.is_empty()).collect()
    };
    let key = parts(key);
    let pairs = form.split(|byte| *byte == b';').flat_map(form_urlencoded::parse);
    pairs.filter(|(name, _)| parts(name).starts_with(&key)).count()
}
