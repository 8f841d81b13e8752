//! Encodes any bytes as text, and decodes them without loss.
//!
//! bashkit keeps words, variables and most utilities' data in `String`s. So a byte that is not
//! UTF-8 crosses it as one of the last 256 private code points, and so does each byte of such a
//! code point if the data really holds one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

const BASE: u32 = 0x10_FF00;

/// Returns the character that stands for this byte.
fn escaped(byte: u8) -> char {
    char::from_u32(BASE + u32::from(byte)).unwrap_or_default()
}

/// Keeps valid UTF-8 as it is, and escapes every other byte.
pub fn encode(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        // Every escape begins with this byte, so text without it can be copied whole.
        if chunk.valid().as_bytes().contains(&0xF4) {
            for character in chunk.valid().chars() {
                if u32::from(character) >= BASE {
                    text.extend(character.to_string().bytes().map(escaped))
                } else {
                    text.push(character)
                }
            }
        } else {
            text.push_str(chunk.valid());
        }
        text.extend(chunk.invalid().iter().copied().map(escaped));
    }
    text
}

/// Escapes every byte that is not ASCII. This is for a utility that must count bytes.
pub fn encode_each(bytes: &[u8]) -> String {
    let code = |byte: &u8| u32::from(*byte) + if byte.is_ascii() { 0 } else { BASE };
    bytes.iter().map(code).filter_map(char::from_u32).collect()
}

/// Escapes each character that could mean something in a word of the shell.
pub fn inert(text: &str) -> String {
    let is_plain = |it: char| !it.is_ascii() || it.is_ascii_alphanumeric();
    text.chars().map(|it| if is_plain(it) { it } else { escaped(it as u8) }).collect()
}

/// Undoes both `encode` and `encode_each`.
pub fn decode(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut rest = text.as_ref();
    if !rest.contains(&0xF4) {
        return rest.to_vec();
    }
    let mut bytes = Vec::with_capacity(rest.len());
    loop {
        rest = match rest {
            [0xF4, 0x8F, high @ 0xBC..=0xBF, low @ 0x80..=0xBF, rest @ ..] => {
                bytes.push((high << 6) | (low & 0x3F));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return bytes,
        }
    }
}

/// Escapes an argument, a variable or a file name from the system.
pub fn word(word: impl AsRef<OsStr>) -> String {
    encode(word.as_ref().as_bytes())
}

/// Turns an escaped word into the real path.
pub fn path(text: impl AsRef<OsStr>) -> PathBuf {
    OsString::from_vec(decode(text.as_ref().as_bytes())).into()
}

/// Cuts a stream so that no piece ends inside a character.
#[derive(Default)]
pub struct CharacterSplitter {
    held: Vec<u8>,
}

impl CharacterSplitter {
    /// Returns what is complete so far, and holds back a partial character. An empty `chunk` marks
    /// the end of the stream.
    pub fn next(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut piece = std::mem::take(&mut self.held);
        piece.extend_from_slice(chunk);
        if !chunk.is_empty() {
            let begins_a_character = |start: &usize| {
                let tail = std::str::from_utf8(piece.get(*start..).unwrap_or_default());
                tail.is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
            };
            let mut starts = piece.len().saturating_sub(3)..piece.len();
            if let Some(start) = starts.find(begins_a_character) {
                self.held = piece.split_off(start);
            }
        }
        piece
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back_however_the_stream_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet = [b'a', 0, 0x80, 0x8F, 0xA9, 0xBC, 0xBF, 0xC3, 0xE2, 0xF4, 0xF4, 0xFF];
        for _ in 0..20_000 {
            let bytes: Vec<u8> = (0..12).map(|_| random.choice(alphabet).unwrap()).collect();
            let mut through = |data: &[u8], change: fn(&[u8]) -> Vec<u8>| {
                let mut whole = CharacterSplitter::default();
                let chunks = data.chunks(random.usize(1..6)).chain([&[][..]]);
                chunks.flat_map(|chunk| change(&whole.next(chunk))).collect::<Vec<u8>>()
            };
            let text = through(&bytes, |piece| encode(piece).into_bytes());
            assert_eq!(text, encode(&bytes).as_bytes());
            assert_eq!(through(&text, |piece| decode(piece)), bytes);
        }
    }
}
