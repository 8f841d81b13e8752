//! Reads the numbers that `[fields.*]` name out of a request's body.
//!
//! A cap holds only if the gateway and the server read the same number. So whatever servers are known
//! to read in different ways is refused, and a field is absent only when the request plainly lacks it.

mod error;
mod form;
mod json;
mod number;

use bulkhead_canonical::Destination;
use bulkhead_checkpoint::proto::{egress_setup, http_input};
use error::{Cause, FieldError};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;

use crate::target::Server;
use crate::{BoxError, headers};

/// The largest body that is read.
pub const MAX_BODY_BYTES: usize = 1 << 20;

pub struct Field {
    name: String,
    destinations: Vec<Destination>,
    /// The keys of a JSON pointer.
    json: Option<Vec<String>>,
    form: Option<String>,
    scale: u64,
}

impl Field {
    pub fn new(field: egress_setup::Field) -> Result<Self, BoxError> {
        let keys = |pointer: String| {
            pointer
                .split('/')
                .skip(1)
                .map(|key| key.replace("~1", "/").replace("~0", "~"))
                .collect()
        };
        Ok(Self {
            destinations: field
                .destinations
                .iter()
                .map(|entry| entry.parse())
                .collect::<Result<_, _>>()?,
            name: field.name,
            json: field.json.map(keys),
            form: field.form,
            scale: field.scale,
        })
    }

    pub fn applies_to(&self, server: &Server, path: &str) -> bool {
        self.destinations.iter().any(|entry| entry.matches(&server.host, server.port, path))
    }

    /// `body` is absent if it was too large or too slow.
    pub fn read(
        &self,
        head: &Parts,
        body: Option<&[u8]>,
    ) -> Result<Option<http_input::Field>, FieldError> {
        let text = body.ok_or(Cause::NotHeld).and_then(|body| self.text(head, body));
        match text.and_then(|text| text.map(|text| number::scaled(&text, self.scale)).transpose()) {
            Ok(value) => {
                Ok(value.map(|value| http_input::Field { name: self.name.clone(), value }))
            }
            Err(cause) => Err(FieldError { name: self.name.clone(), cause }),
        }
    }

    fn text(&self, head: &Parts, body: &[u8]) -> Result<Option<String>, Cause> {
        // Many frameworks merge the query with the body.
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let dotted = self.json.as_ref().map(|keys| keys.join("."));
        let mut keys = self.form.iter().chain(self.json.iter().flatten()).chain(&dotted);
        if keys.any(|key| form::mentions(query, key) > 0) {
            return Err(Cause::InQuery);
        }
        if body.is_empty() {
            return Ok(None);
        }
        if !headers::is_absent_or_only(&head.headers, &CONTENT_ENCODING, "identity") {
            return Err(Cause::Compressed);
        }
        // Some servers go by the look of a body, and not by its stated type.
        let looks_like_json = body
            .iter()
            .find(|byte| byte.is_ascii_graphic())
            .is_some_and(|first| b"{[".contains(first));
        let holds_a_form = self.form.as_ref().is_some_and(|key| form::mentions(body, key) > 0);
        match (media_type(head)?.as_str(), &self.json, &self.form) {
            ("application/x-www-form-urlencoded", _, Some(key)) if !looks_like_json => {
                form::value(body, key)
            }
            (media, Some(keys), _)
                if (media == "application/json" || media.ends_with("+json")) && !holds_a_form =>
            {
                json::value(body, keys)
            }
            _ => Err(Cause::MediaType),
        }
    }
}

/// Refuses any charset but UTF-8, in which the server would read other text than the gateway does.
fn media_type(head: &Parts) -> Result<String, Cause> {
    let mut values = head.headers.get_all(CONTENT_TYPE).iter();
    let first = values.next().and_then(|value| value.to_str().ok());
    let value = if values.next().is_none() { first } else { None };
    let value = value.ok_or(Cause::ContentTypeCount)?.to_ascii_lowercase();
    let mut parts = value.split(';').map(str::trim);
    let media = parts.next().unwrap_or_default();
    if media.contains(',')
        || !parts.all(|parameter| matches!(parameter, "" | "charset=utf-8" | "charset=\"utf-8\""))
    {
        return Err(Cause::ContentTypeParameter);
    }
    Ok(media.into())
}

/// A key as the most lenient servers see it. Go's, for one, takes `ſ` for `s`.
fn folded(key: &str) -> String {
    let visible = key
        .split('\0')
        .next()
        .unwrap_or_default()
        .trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    visible.to_uppercase().to_lowercase().replace(['_', '-', '.', ' '], "")
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str = "application/json";
    const FORM: &str = "application/x-www-form-urlencoded";

    fn read(target: &str, media: &str, body: &[u8]) -> Result<Option<i64>, FieldError> {
        let json = Some("/order/amount".into());
        let form = Some("amount".into());
        let field =
            Field::new(egress_setup::Field { json, form, scale: 100, ..Default::default() })
                .unwrap();
        let (head, ()) =
            http::Request::post(target).header(CONTENT_TYPE, media).body(()).unwrap().into_parts();
        Ok(field.read(&head, Some(body))?.map(|field| field.value))
    }

    #[test]
    fn a_plain_value_is_read_and_a_plain_lack_is_none() {
        for (media, body, expected) in [
            (
                JSON,
                r#"{"amount": 1, "order": {"note": {"amount": 2}, "amount": 12.50}}"#,
                Some(1250),
            ),
            (
                "application/vnd.api+json; charset=UTF-8",
                r#"{"order": {"\u0061mount": "0.07"}}"#,
                Some(7),
            ),
            (JSON, r#"{"order": {}}"#, None),
            (JSON, "", None),
            (FORM, "note=a%26amount%3D9&%61mount=3&amount_off=1", Some(300)),
            (FORM, "note=1", None),
        ] {
            assert_eq!(read("/?page=1", media, body.as_bytes()), Ok(expected), "{body}");
        }
    }

    #[test]
    fn whatever_could_be_read_in_two_ways_is_refused() {
        for (target, media, body) in [
            ("/", JSON, r#"{"order": {"amount": 1, "amount": 9}}"#),
            ("/", JSON, r#"{"order": {"amount": 1, "\u0061mount": 9}}"#),
            ("/", JSON, r#"{"order": {"amount": 1}, "order": {"amount": 9}}"#),
            ("/", JSON, r#"{"order": {"Amount": 9}}"#),
            ("/", JSON, r#"{"order": {"amount": 1}} {"order": {"amount": 9}}"#),
            ("/", JSON, r#"[{"order": {"amount": 9}}]"#),
            ("/", JSON, r#"{"order": {"amount": [9]}}"#),
            ("/", JSON, r#"{"order": {"amount": 9e3}}"#),
            ("/", JSON, r#"{"order": {"amount": 0.001}}"#),
            ("/", JSON, r#"{"note": "&amount=9&"}"#),
            ("/", "application/json; charset=utf-16", r#"{"order": {"amount": 1}}"#),
            ("/", "text/plain", r#"{"order": {"amount": 9}}"#),
            ("/", FORM, r#" {"order": {"amount": 9}}"#),
            ("/", FORM, "amount=1&amount=9"),
            ("/", FORM, "note=1;amount=9"),
            ("/", FORM, "amount[]=9"),
            ("/", FORM, "amount=1&+AMOUNT=9"),
            ("/", FORM, "amount=010"),
            ("/?amount=9", FORM, "amount=1"),
            ("/?order%5Bamount%5D=9", JSON, ""),
        ] {
            assert!(read(target, media, body.as_bytes()).is_err(), "{target} {body}");
        }
    }

    #[test]
    fn a_mangled_body_is_refused_or_read_as_another_parser_reads_it() {
        let mut random = fastrand::Rng::with_seed(8);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let mut body = br#"{"a": [1, "x"], "order": {"amount": 125, "b": null}}"#.to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..body.len());
                let byte = *random.choice(b"{}[]\",:.-e09a \\\xff").unwrap();
                if random.bool() { body[at] = byte } else { body.insert(at, byte) }
            }
            if let Ok(ours) = read("/", JSON, &body) {
                let Ok(theirs) = serde_json::from_slice::<serde_json::Value>(&body) else {
                    continue;
                };
                let theirs = theirs
                    .pointer("/order/amount")
                    .map(|amount| (amount.as_f64().unwrap() * 100.0).round() as i64);
                assert_eq!(ours, theirs, "{}", body.escape_ascii());
                accepted += 1;
            }
        }
        assert!(accepted > 1000, "{accepted}");
    }
}
