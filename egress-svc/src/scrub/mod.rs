//! Removes a secret from a reply while it streams. No type here implements `Debug` or `Display`.

mod body;

use std::sync::Arc;

use bulkhead_canonical::percent;
use http::header::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;

const REDACTED: &[u8] = b"[REDACTED]";

#[derive(Clone)]
pub struct Scrubber {
    /// Each form in which a secret may appear. The longest comes first, since one may hold another.
    forms: Arc<[Finder<'static>]>,
    keeps_length: bool,
}

/// Scrubs one text that arrives in chunks.
pub struct ScrubStream {
    scrubber: Scrubber,
    /// For each form, the end of what has arrived, which may be the start of a copy.
    tails: Vec<Vec<u8>>,
}

impl Scrubber {
    /// Finds each secret as it is, and as a URL or a JSON string encodes it. No form has a line
    /// break.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut forms: Vec<String> =
            secrets.into_iter().filter(|it| !it.is_empty()).flat_map(encodings).collect();
        forms.sort_by(|one, other| (other.len(), other).cmp(&(one.len(), one)));
        forms.dedup();
        Self {
            forms: forms.iter().map(|form| Finder::new(form).into_owned()).collect(),
            keeps_length: false,
        }
    }

    /// Pads or cuts what replaces a copy, for a text whose length has been stated.
    pub fn keeping_length(self) -> Self {
        Self { keeps_length: true, ..self }
    }

    pub fn keeps_length(&self) -> bool {
        self.keeps_length
    }

    pub fn start(&self) -> ScrubStream {
        ScrubStream { scrubber: self.clone(), tails: vec![Vec::new(); self.forms.len()] }
    }

    /// Scrubs a text that is all there.
    pub fn whole(&self, text: &[u8]) -> Vec<u8> {
        self.start().advance(text, true)
    }

    /// Scrubs each value, and drops any header that has the secret in its name.
    pub fn headers(&self, headers: &HeaderMap) -> HeaderMap {
        // Names are lowercased when they are parsed.
        let lowercase =
            |form: &Finder<'_>| String::from_utf8_lossy(form.needle()).to_ascii_lowercase();
        let lowercase: Vec<_> = self.forms.iter().map(lowercase).collect();
        let kept = headers
            .iter()
            .filter(|(name, _)| !lowercase.iter().any(|form| name.as_str().contains(form)));
        kept.filter_map(|(name, value)| {
            Some((name.clone(), HeaderValue::try_from(self.whole(value.as_bytes())).ok()?))
        })
        .collect()
    }

    /// Returns the scrubbed text up to the end of the last copy, and what follows it.
    fn replace<'a>(&self, form: &Finder<'_>, mut text: &'a [u8]) -> (Vec<u8>, &'a [u8]) {
        let length = if self.keeps_length { form.needle().len() } else { REDACTED.len() };
        let mut clean = Vec::with_capacity(text.len());
        while let Some((before, copy)) = form.find(text).map(|at| text.split_at(at)) {
            clean.extend(before);
            clean.extend(REDACTED.iter().chain(std::iter::repeat(&b'*')).take(length));
            text = copy.get(form.needle().len()..).unwrap_or_default();
        }
        (clean, text)
    }
}

/// The secret as the usual encoders of URLs and JSON would write it. For most keys these are all
/// the same.
fn encodings(secret: &str) -> Vec<String> {
    let in_url = percent::encode(secret, "");
    let in_form: String = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
    let lowercase = |(index, part): (usize, &str)| match part.split_at_checked(2) {
        Some((digits, rest)) if index > 0 => format!("%{}{rest}", digits.to_ascii_lowercase()),
        _ => part.into(),
    };
    let in_json = |escaped: &str, is_upper: bool| {
        let encode = |character: char| match (character, character as u32) {
            (_, code) if escaped.contains(character) && is_upper => format!(r"\u{code:04X}"),
            (_, code) if escaped.contains(character) => format!(r"\u{code:04x}"),
            ('"' | '\\', _) => format!(r"\{character}"),
            _ => character.into(),
        };
        secret.chars().map(encode).collect::<String>()
    };
    vec![
        secret.into(),
        in_url.replace("%2F", "/"),
        in_url.split('%').enumerate().map(lowercase).collect(),
        // A URL inside another, as in a redirect to a log-in.
        percent::encode(&in_form, ""),
        in_url,
        in_form,
        in_json("", false),
        // PHP, Go, Gson and .NET.
        in_json("", false).replace('/', r"\/"),
        in_json("<>&", false),
        in_json("<>&='", false),
        in_json("<>&+'\"", true),
    ]
}

impl ScrubStream {
    /// Returns what can be passed on now. After a chunk that `ends` the text, the next starts another.
    ///
    /// What is kept back depends on the secret's length but not on its bytes. Keeping only a true
    /// prefix would let a client that can have text echoed learn the secret one byte at a time.
    /// No copy spans a line break, so a finished line, and so an SSE event, is never kept back.
    pub fn advance(&mut self, chunk: &[u8], ends: bool) -> Vec<u8> {
        let mut passed: Option<Vec<u8>> = None;
        for (form, tail) in self.scrubber.forms.iter().zip(&mut self.tails) {
            tail.extend(passed.as_deref().unwrap_or(chunk));
            let (mut clean, rest) = self.scrubber.replace(form, tail);
            let in_line = rest.iter().rev().take_while(|byte| !matches!(byte, b'\n' | b'\r'));
            let kept = if ends { 0 } else { in_line.take(form.needle().len() - 1).count() };
            clean.extend(rest.split_at(rest.len() - kept).0);
            tail.drain(..tail.len() - kept);
            passed = Some(clean);
        }
        passed.unwrap_or_else(|| chunk.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_gives_the_same_text() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut text = |length, alphabet: &str| -> String {
            let length = random.usize(1..length);
            (0..length)
                .map(|_| random.choice(alphabet.as_bytes()).map(|b| *b as char).unwrap())
                .collect()
        };
        for round in 0..5000 {
            let secret = text(6, "ab");
            let body = text(40, "aaabbb\n");
            let mut scrubbing = Scrubber::new([&*secret]).start();
            let chunks = body.as_bytes().chunks(1 + round % 7);
            let mut seen: Vec<u8> =
                chunks.flat_map(|chunk| scrubbing.advance(chunk, false)).collect();
            let tail = scrubbing.advance(&[], true);
            assert!(tail.len() < secret.len() && !tail.contains(&b'\n'));
            seen.extend(tail);
            assert_eq!(seen, body.replace(&secret, "[REDACTED]").as_bytes(), "{secret} {body:?}");
        }
    }

    #[test]
    fn what_is_kept_back_says_nothing_about_the_secret() {
        let passed = |guess: &str| {
            Scrubber::new(["sk-secret"]).start().advance(guess.as_bytes(), false).len()
        };
        assert_eq!(passed("echoed: sk-se"), passed("echoed: sk-sx"));
        assert_eq!(passed("data: sk-se\n\n"), 13);
    }

    #[test]
    fn a_secret_is_found_as_a_url_or_json_encodes_it_and_can_keep_its_length() {
        let scrubber = Scrubber::new(["ab/c+d e\"fghijk"]);
        for form in ["ab%2Fc%2Bd%20e%22fghijk", "ab%2Fc%2Bd+e%22fghijk", r#"ab\/c+d e\"fghijk"#] {
            assert_eq!(scrubber.whole(form.as_bytes()), REDACTED, "{form}");
        }
        for form in
            [r"c2V+a/Zm\u003d", r"c2V\u002Ba/Zm=", "c2V%2ba%2fZm%3d", "c2V%252Ba%252FZm%253D"]
        {
            assert_eq!(Scrubber::new(["c2V+a/Zm="]).whole(form.as_bytes()), REDACTED, "{form}");
        }
        assert_eq!(scrubber.keeping_length().whole(b"<ab/c+d e\"fghijk>"), b"<[REDACTED]*****>");
    }

    #[test]
    fn a_header_loses_the_secret_from_its_value_and_its_name() {
        let headers = [("x-echo", "a Key9 b Key9"), ("x-echo", "plain"), ("x-key9", "1")];
        let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let scrubbed = Scrubber::new(["Key9"]).headers(&headers.into_iter().collect());
        let values: Vec<_> = scrubbed.values().collect();
        assert_eq!(values, ["a [REDACTED] b [REDACTED]", "plain"]);
    }
}
