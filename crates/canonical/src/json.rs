//! The strict JSON reader. It keeps each value as it was written, and finds what two parsers could
//! read differently, such as a repeated key.
//!
//! Only `check` is strict. Call it on an untrusted text first: the other readers accept a repeated key.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// An object's members as they were written, repeats included.
#[derive(Default)]
pub struct Object<'a>(Vec<(Key<'a>, &'a RawValue)>);

/// A decoded key. It borrows from the text unless it has an escape.
#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Object<'a> {
    /// Returns `None` unless the text is one JSON object.
    pub fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    /// Returns `None` for a key that is absent or repeated.
    pub fn get(&self, key: &str) -> Option<&'a RawValue> {
        let mut found = self.members().filter(|(name, _)| *name == key);
        let (_, value) = found.next()?;
        found.next().is_none().then_some(value)
    }

    /// Like [`Self::get`], for a member that is a string.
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

/// Returns the items as they were written, or `None` unless the text is one JSON array.
pub fn array(text: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(text).ok()
}

/// Returns `whole` with `part`, which must be a slice of it, replaced by `new`.
pub fn splice(whole: &str, part: &RawValue, new: &str) -> Option<String> {
    let start = part.get().as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    Some([whole.get(..start)?, new, whole.get(start + part.get().len()..)?].concat())
}

/// JavaScript writes half of a surrogate pair when it cuts a string, and parsers differ on what that means. This
/// puts U+FFFD in the place of each. Returns `None` if there is none.
pub fn replace_lone_surrogates(json: &[u8]) -> Option<Vec<u8>> {
    let code_unit = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut repaired = None;
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += offset;
        at += match (code_unit(at), code_unit(at + 6)) {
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
/// with valid JSON. Returns `None` if there is neither, or if some other `I` or `N` stands outside a
/// string.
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

/// Fails unless the text is JSON in which no object repeats a key.
pub fn check(text: &str) -> serde_json::Result<()> {
    serde_json::from_str::<Unambiguous>(text).map(drop)
}

/// Any JSON value in which no object repeats a key. Nothing of it is kept.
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

    /// Returns a JSON value, and whether some object in it repeats a key.
    fn random_value(random: &mut fastrand::Rng, depth: usize) -> (String, bool) {
        let scalars = ["1.50", "-0", "null", "true", r#""a""#, r#""}\",""#];
        if depth == 0 || random.u8(..4) == 0 {
            return (random.choice(scalars).unwrap().into(), false);
        }
        let is_object = random.bool();
        let mut keys = HashSet::new();
        let mut items = Vec::new();
        let mut has_repeat = false;
        for _ in 0..random.usize(..4) {
            let (value, inner_repeat) = random_value(random, depth - 1);
            let (written, key) =
                random.choice([("a", 'a'), (r"\u0061", 'a'), ("A", 'A'), ("b", 'b')]).unwrap();
            has_repeat |= inner_repeat || is_object && !keys.insert(key);
            items.push(if is_object { format!(r#""{written}": {value}"#) } else { value });
        }
        let items = items.join(", ");
        (if is_object { format!("{{{items}}}") } else { format!("[{items}]") }, has_repeat)
    }

    #[test]
    fn a_repeated_key_is_found_at_any_depth_and_other_members_are_read_as_written() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut compared = 0;
        for _ in 0..5000 {
            let (text, has_repeat) = random_value(&mut random, 3);
            assert_eq!(check(&text).is_err(), has_repeat, "{text}");
            let Some(object) = Object::parse(&text) else { continue };
            let tree: serde_json::Value = text.parse().unwrap();
            for (key, _) in object.members() {
                let count = object.members().filter(|(name, _)| *name == key).count();
                assert_eq!(object.get(key).is_some(), count == 1, "{text}");
                let Some(value) = object.get(key) else { continue };
                assert_eq!(value.get().parse::<serde_json::Value>().unwrap(), tree[key], "{text}");
                assert_eq!(splice(&text, value, value.get()).as_ref(), Some(&text));
                compared += 1;
            }
        }
        assert!(compared > 1000, "{compared}");
    }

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
