//! Tells public values from those that may be secret.

use std::sync::LazyLock;

use bulkhead_scanner::{Kind, Scan};
use regex::bytes::Regex;

/// A pattern that is compiled at its first use. If that fails, its user hides the text.
pub(crate) type Pattern = LazyLock<Option<Regex>>;

/// The user and password of a URL. Over HTTP a token often stands alone as the user. Elsewhere, as in `ssh://git@host`,
/// a lone user is no secret.
pub(crate) static USER_INFO: Pattern = LazyLock::new(|| {
    let with_password = r"([a-z][a-z0-9+.-]*://)[^/\s]*:(?:[^/\s]*|\d*[^\d/\s]\S*)@";
    Regex::new(&format!(r"(?i-u){with_password}|(https?://)[^/\s]+@")).ok()
});

#[rustfmt::skip]
const PLAIN_WORDS: &[&str] = &[
    "true", "false", "yes", "no", "on", "off", "null", "none",
    "dev", "development", "local", "prod", "production", "staging", "test", "testing",
    "trace", "debug", "info", "warn", "warning", "error",
    "localhost", "127.0.0.1", "0.0.0.0", "utc", "utf-8",
];
/// Enough for a port.
const MAX_NUMBER_CHARACTERS: usize = 5;

/// Whether it is a boolean, a small number or one of the words that name a mode.
pub(crate) fn is_plain(value: &[u8]) -> bool {
    let is_a_number = value.len() <= MAX_NUMBER_CHARACTERS
        && value.iter().all(|byte| byte.is_ascii_digit() || b".-".contains(byte));
    is_a_number || PLAIN_WORDS.iter().any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether it holds a private key, or a token whose issuer gives it a shape of its own.
pub(crate) fn has_a_known_secret(text: &[u8]) -> bool {
    let mut scan = Scan::new(&[]);
    scan.text(text);
    scan.kinds().any(|kind| kind != Kind::CardNumber)
}
