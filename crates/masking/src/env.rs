//! Masks a file of `NAME=value` lines. It keeps the names and the plainly public values, and nothing else.
//!
//! Parsers of such files disagree on quotes and escapes. Where they do, the reading that hides more is taken.

use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::values::{self, Pattern, USER_INFO};
use crate::{MASK, Piece, lines, split_after_continued_line, without_line_end};

/// Bundlers put the values of such variables into the pages that they build.
#[rustfmt::skip]
const PUBLIC_PREFIXES: &[&str] = &[
    "EXPO_PUBLIC_", "GATSBY_", "NEXT_PUBLIC_", "NUXT_PUBLIC_", "PUBLIC_", "REACT_APP_", "STORYBOOK_", "VITE_", "VUE_APP_",
];
/// With one of these in its name, not even a public prefix shows a value.
const SECRET_WORDS: [&str; 5] = ["PASSW", "PRIVATE", "SECRET", "_PASS", "_PWD"];
/// Under such a name, a small number or a common word is a secret too.
#[rustfmt::skip]
const SECRET_ENDINGS: &[&str] = &[
    "CODE", "CVV", "KEY", "OTP", "PASS", "PASSPHRASE", "PASSWD", "PASSWORD", "PIN", "PW", "PWD", "SALT", "SECRET", "TOKEN",
];
/// Many programs parse these as they start, so their stand-in is a URL.
const URL_ENDINGS: [&str; 4] = ["DSN", "ENDPOINT", "URI", "URL"];

static HEAD: Pattern = LazyLock::new(|| {
    Regex::new(
        r"(?-u)\A(?:\xef\xbb\xbf)?[ \t]*(?:export[ \t]+)?([A-Za-z_][\w.-]{0,79})[ \t]*=[ \t]*",
    )
    .ok()
});

/// One assignment.
struct Entry<'a> {
    /// All of its lines.
    real: &'a [u8],
    /// Up to the value.
    head: &'a [u8],
    name: &'a [u8],
    quote: &'a [u8],
    /// Without its quotes, and without a comment after it.
    value: &'a [u8],
}

/// A file with another name, such as the target of a `.env` link, counts if it has nothing but assignments.
pub(crate) fn is_one(name: &str, text: &[u8]) -> bool {
    let is_named = name.starts_with(".dev.vars")
        || name.contains(".env")
        || [".flaskenv", ".tfvars"].iter().any(|ending| name.ends_with(ending));
    let mut filled =
        lines(text).map(<[u8]>::trim_ascii).filter(|it| !matches!(it, [] | [b'#', ..]));
    is_named || filled.all(|line| Entry::parse(line).is_some_and(|it| !it.value.is_empty()))
}

pub(crate) fn pieces(mut text: &[u8]) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let piece = Entry::parse(text).map_or_else(
            || match split_after_continued_line(text, 0).0 {
                blank if blank.trim_ascii().is_empty() => Piece::public(blank),
                other => Piece::hidden(other, ""),
            },
            |entry| entry.piece(),
        );
        text = text.get(piece.real.len()..).unwrap_or_default();
        pieces.push(piece);
    }
    pieces
}

impl<'a> Entry<'a> {
    fn parse(text: &'a [u8]) -> Option<Self> {
        let found = HEAD.as_ref()?.captures(text)?;
        let head = found.get(0)?.as_bytes();
        let name = found.get(1)?.as_bytes();
        let rest = text.get(head.len()..)?;
        if let Some((quote @ [mark @ (b'"' | b'\'' | b'`')], inside)) = rest.split_at_checked(1) {
            let value = until_closing(inside, *mark);
            let real = split_after_continued_line(text, head.len() + 1 + value.len()).0;
            return Some(Self { real, head, name, quote, value });
        }
        let real = split_after_continued_line(text, 0).0;
        let whole = real.get(head.len()..)?;
        let comment = whole.windows(2).position(|pair| matches!(pair, [b' ' | b'\t', b'#']));
        let value = whole.get(..comment.unwrap_or(whole.len()))?.trim_ascii();
        // The last line of some base64 looks like a name with no value.
        let is_base64 =
            value.starts_with(b"=") || value.is_empty() && name.iter().any(u8::is_ascii_lowercase);
        (!is_base64).then_some(Self { real, head, name, quote: b"", value })
    }

    fn piece(&self) -> Piece<'a> {
        let name = self.name.to_ascii_uppercase();
        let is_a_url = URL_ENDINGS.iter().any(|ending| name.ends_with(ending.as_bytes()));
        let stand_in = if is_a_url { format!("https://{MASK}.invalid") } else { MASK.into() };
        let is_one_line = lines(self.real).count() == 1;
        let value =
            if is_one_line && self.is_public(&name) { self.value } else { stand_in.as_bytes() };
        let shown = [self.head, self.quote, value, self.quote].concat();
        if is_one_line && shown == without_line_end(self.real).trim_ascii_end() {
            Piece::public(self.real)
        } else {
            Piece::hidden(self.real, shown)
        }
    }

    fn is_public(&self, name: &[u8]) -> bool {
        let Self { value, quote, .. } = self;
        if PUBLIC_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes())) {
            let is_named_secret = SECRET_WORDS
                .iter()
                .any(|word| memchr::memmem::find(name, word.as_bytes()).is_some());
            // A shell takes `A=1 B=2` for two assignments, and `A= # text` has only a comment.
            let has_more = quote.is_empty()
                && value.iter().any(u8::is_ascii_whitespace)
                && (value.contains(&b'=') || value.starts_with(b"#"));
            let has_a_password = USER_INFO.as_ref().is_none_or(|it| it.is_match(value));
            let may_be_secret =
                is_named_secret || has_more || has_a_password || value.contains(&b'\n');
            return !may_be_secret && !values::has_a_known_secret(value);
        }
        let is_named_secret = SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending.as_bytes()));
        value.is_empty() || values::is_plain(value) && !is_named_secret
    }
}

/// All of the text, if the quote is never closed.
fn until_closing(text: &[u8], mark: u8) -> &[u8] {
    let mut is_escaped = false;
    let is_closing = |byte: &u8| {
        let closes = *byte == mark && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        closes
    };
    text.get(..text.iter().position(is_closing).unwrap_or(text.len())).unwrap_or_default()
}
