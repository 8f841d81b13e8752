//! Conversions between wire fields and the text and paths that they stand for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Marks a byte that is not UTF-8.
const ESCAPE: &str = "\u{fffd}";

/// Views a `bytes` field as a path.
pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Copies a path or a word into a `bytes` field.
pub fn bytes(text: impl AsRef<OsStr>) -> Vec<u8> {
    text.as_ref().as_bytes().to_vec()
}

/// Encodes a path or a word for a `string` field. No two get the same text, so a rule on one says
/// nothing about another.
///
/// A byte that is not UTF-8 becomes U+FFFD, `%` and its two hexadecimal digits. UTF-8 stays as it is, unless it reads
/// as such an escape itself. The bytes of its U+FFFD are then escaped too.
pub fn as_text(text: impl AsRef<OsStr>) -> String {
    let bytes = text.as_ref().as_bytes();
    let escaped = |byte: &u8| format!("{ESCAPE}%{byte:02X}");
    let mut encoded = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        let mut pieces = chunk.valid().split(ESCAPE);
        encoded.extend(pieces.next());
        for piece in pieces {
            if matches!(
                piece.as_bytes(),
                [b'%', b'8' | b'9' | b'A'..=b'F', b'0'..=b'9' | b'A'..=b'F', ..]
            ) {
                encoded.extend(ESCAPE.as_bytes().iter().map(escaped));
            } else {
                encoded.push_str(ESCAPE);
            }
            encoded.push_str(piece);
        }
        encoded.extend(chunk.invalid().iter().map(escaped));
    }
    encoded
}

/// Escapes whatever a terminal would act on: control characters and changes of text direction.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The same for a line of JSON, which by itself lets some of those through.
pub fn printable_json(json: &str) -> String {
    let mut line = String::with_capacity(json.len());
    for character in json.chars() {
        if is_unprintable(character) {
            line.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            line.push(character);
        }
    }
    line
}

fn is_unprintable(character: char) -> bool {
    let reorders = matches!(
        character,
        '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || reorders
}

/// Two lowercase digits for each byte.
pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    let digits = bytes.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

/// `N` random bytes from the operating system, in lowercase hexadecimal.
pub fn random_hex<const N: usize>() -> std::io::Result<String> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(hex(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_escapes_controls_and_keeps_accents() {
        assert_eq!(printable("café\n\x1b[2J\u{202e}"), "café\\n\\u{1b}[2J\\u{202e}");
    }

    #[test]
    fn only_what_is_not_utf8_or_reads_as_an_escape_is_respelled() {
        for same in ["/a b/café", "50%E9", "caf\u{fffd}", "\u{fffd}%", "\u{fffd}%20"] {
            assert_eq!(as_text(same), same);
        }
        assert_eq!(as_text(path(b"caf\xe9/.env")), "caf\u{fffd}%E9/.env");
        assert_eq!(as_text("\u{fffd}%E9"), "\u{fffd}%EF\u{fffd}%BF\u{fffd}%BD%E9");
    }

    #[test]
    fn no_two_names_share_a_spelling() {
        let pieces: [&[u8]; 10] = [
            ESCAPE.as_bytes(),
            b"\xef",
            b"\xbf",
            b"\xbd",
            b"%",
            b"%EF",
            b"%BF",
            b"%BD",
            b"E",
            b"F",
        ];
        let mut random = fastrand::Rng::with_seed(16);
        let mut names = std::collections::HashMap::new();
        for _ in 0..20_000 {
            let mut name = Vec::new();
            for _ in 0..random.usize(..7) {
                name.extend(pieces[random.usize(..pieces.len())]);
            }
            // A name's own encoding is the likeliest one to clash with it.
            for name in [as_text(path(&name)).into_bytes(), name] {
                assert_eq!(*names.entry(as_text(path(&name))).or_insert(name.clone()), name);
            }
        }
    }

    #[test]
    fn hex_spells_every_byte_with_two_digits() {
        let all: Vec<u8> = (0..=255).collect();
        assert_eq!(hex(&all), all.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    }
}
