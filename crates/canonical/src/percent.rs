//! Percent-encoding (RFC 3986, section 2).

use std::borrow::Cow;

/// Escapes all but the unreserved characters and the ASCII characters in `kept`.
pub fn encode(text: &str, kept: &str) -> String {
    let mut encoded = String::with_capacity(text.len());
    for byte in text.bytes() {
        if is_unreserved(byte) || kept.as_bytes().contains(&byte) {
            encoded.push(byte.into());
        } else {
            encoded.push_str(&format!("%{byte:02X}"));
        }
    }
    encoded
}

/// Decodes the escapes of unreserved characters, and puts the other escapes in upper case. A `%`
/// that starts no escape stays as it is.
pub(crate) fn normalise(text: &str) -> Cow<'_, str> {
    let Some((start, rest)) = text.split_once('%') else { return text.into() };
    let mut normal = String::from(start);
    for piece in rest.split('%') {
        match split_escape(piece) {
            Some((byte, rest)) if is_unreserved(byte) => {
                normal.push(byte.into());
                normal.push_str(rest);
            }
            Some((byte, rest)) => normal.push_str(&format!("%{byte:02X}{rest}")),
            None => normal.extend(["%", piece]),
        }
    }
    normal.into()
}

/// Writes each `%` that starts no escape as `%25`. A server that accepts such a sign reads it as itself.
pub fn escape_strays(text: &str) -> Cow<'_, str> {
    let Some((start, rest)) = text.split_once('%') else { return text.into() };
    let sign = |piece| if split_escape(piece).is_some() { "%" } else { "%25" };
    let pieces = rest.split('%').flat_map(|piece| [sign(piece), piece]);
    std::iter::once(start).chain(pieces).collect::<String>().into()
}

/// Whether some `%` is not followed by two hexadecimal digits.
pub(crate) fn has_broken_escape(text: &str) -> bool {
    text.split('%').skip(1).any(|piece| split_escape(piece).is_none())
}

/// Splits the text after a `%` into the escaped byte and the rest.
fn split_escape(text: &str) -> Option<(u8, &str)> {
    let (digits, rest) = text.split_at_checked(2)?;
    // `from_str_radix` would also take a sign.
    if !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    Some((u8::from_str_radix(digits, 16).ok()?, rest))
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}
