//! Reads JSON without rewriting it, and finds what two parsers could read differently.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// An object's members as they were written, repeats included.
#[derive(Default)]
pub struct Object<'a>(Vec<(Key<'a>, &'a RawValue)>);

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    /// Returns `None` for a key that is absent or repeated.
    pub fn get(&self, key: &str) -> Option<&'a RawValue> {
        let mut found = self.members().filter(|(name, _)| *name == key);
        let (_, value) = found.next()?;
        found.next().is_none().then_some(value)
    }

    pub fn text(&self, key: &str) -> Option<String> {
        serde_json::from_str(self.get(key)?.get()).ok()
    }

    /// A member that is absent, or is not an object, is read as an empty object.
    pub fn object(&self, key: &str) -> Self {
        self.get(key).and_then(|value| Self::parse(value.get())).unwrap_or_default()
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.0.iter().map(|(key, value)| (&*key.0, *value))
    }

    /// Returns one of `keys` if a lenient parser would take another key of this object for it.
    pub fn find_lookalike_key(&self, keys: &[&'static str]) -> Option<&'static str> {
        self.members().find_map(|(name, _)| lookalike_of(name, keys))
    }
}

/// Returns the one of `words` that a lenient parser would mistake `word` for. Go's parser ignores
/// case, and C's stops at a NUL. Pydantic also takes a field by its name in Python, which has
/// underscores between its words.
pub fn lookalike_of(word: &str, words: &[&'static str]) -> Option<&'static str> {
    let folded = word.split('\0').next().unwrap_or_default().to_uppercase().to_lowercase();
    let folded = if folded.starts_with('_') { folded } else { folded.replace('_', "") };
    words.iter().copied().find(|known| *known != word && known.eq_ignore_ascii_case(&folded))
}

pub fn array(text: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(text).ok()
}

/// Returns `whole` with `part`, which must be a slice of it, replaced by `new`.
pub fn splice(whole: &str, part: &RawValue, new: &str) -> Option<String> {
    let start = part.get().as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    Some([whole.get(..start)?, new, whole.get(start + part.get().len()..)?].concat())
}

/// JavaScript writes half of a surrogate pair when it cuts a string, and parsers differ on what that means. This
/// puts U+FFFD in the place of each. `None` if there is none.
pub fn replace_lone_surrogates(json: &[u8]) -> Option<Vec<u8>> {
    let unit = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut repaired = None;
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += offset;
        at += match (unit(at), unit(at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 12,
            (Some(0xd800..=0xdfff), _) => {
                repaired
                    .get_or_insert_with(|| json.to_vec())
                    .get_mut(at..at + 6)?
                    .copy_from_slice(b"\\ufffd");
                6
            }
            _ => 2,
        };
    }
    repaired
}

/// Python writes `Infinity` and `NaN`, and reads them, though they are not JSON. This replaces them
/// with valid JSON. Returns `None` if there is neither.
pub fn replace_non_finite_numbers(text: &str) -> Option<String> {
    let mut finite = String::new();
    let mut rest = text;
    let mut in_string = false;
    while let Some(at) = if in_string { rest.find(['"', '\\']) } else { rest.find(['"', 'I', 'N']) }
    {
        let (before, found) = rest.split_at(at);
        let (length, new) = match found.as_bytes() {
            [b'"', ..] => (1, "\""),
            [b'\\', ..] => (2, found.get(..2)?),
            _ if found.starts_with("Infinity") => ("Infinity".len(), "1e308"),
            _ if found.starts_with("NaN") => ("NaN".len(), "null"),
            _ => return None,
        };
        in_string ^= new == "\"";
        finite.extend([before, new]);
        rest = found.get(length..)?;
    }
    Some(finite + rest).filter(|finite| finite != text)
}

/// Fails unless it is JSON in which no object repeats a key.
pub fn check(text: &str) -> serde_json::Result<()> {
    serde_json::from_str::<Unambiguous>(text).map(drop)
}

struct Unambiguous;

impl<'a> Deserialize<'a> for Unambiguous {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($kind:ty)),*) => { $(fn $method<E>(self, _: $kind) -> Result<Self, E> { Ok(self) })* };
}

impl<'a> Visitor<'a> for Unambiguous {
    type Value = Self;

    accept!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some((key, Self)) = members.next_entry::<Key<'a>, Self>()? {
            if !keys.insert(key) {
                return Err(A::Error::custom("a key is repeated"));
            }
        }
        Ok(self)
    }
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_half_a_pair_is_replaced() {
        let repaired =
            replace_lone_surrogates(br#""\ud83d\uDE00 \\ud83d \ud83d\ud83d\ude00 \ude00""#)
                .unwrap();
        assert_eq!(
            serde_json::from_slice::<String>(&repaired).unwrap(),
            "😀 \\ud83d \u{fffd}😀 \u{fffd}"
        );
        assert_eq!(replace_lone_surrogates(&repaired), None);
    }

    #[test]
    fn pythons_numbers_are_replaced_outside_strings_only() {
        let written = r#"{"a\"NaN\\":[-Infinity,NaN],"Infinity":1}"#;
        assert_eq!(
            replace_non_finite_numbers(written).unwrap(),
            r#"{"a\"NaN\\":[-1e308,null],"Infinity":1}"#
        );
        assert_eq!(
            ["Now serving", "{}", "\"\\é"].map(replace_non_finite_numbers),
            [None, None, None]
        );
    }
}
