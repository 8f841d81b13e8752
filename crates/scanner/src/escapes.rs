//! Undoes JSON's escapes, URL encoding, UTF-16 and a terminal's colours, but only for ASCII, since
//! the scanner's patterns match nothing else.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

/// Any number of layers of one kind come off in one round. This bounds how often the kinds alternate.
const MAX_ROUNDS: usize = 6;

/// A terminal's control sequence, or a non-breaking space.
static INVISIBLE: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(?-u)\x1b\[[0-9;]{0,32}[A-Za-z]|(\xc2\xa0)").ok());

/// Returns the decoded text, and whether every layer of escapes came off.
pub fn undo(text: &[u8]) -> (Cow<'_, [u8]>, bool) {
    // A secret in a UTF-16 file must be found too. ASCII in UTF-16 has a zero beside each byte.
    let mut text = match text {
        [0xff, 0xfe, ..]
        | [0xfe, 0xff, ..]
        | [1..=255, 0, 1..=255, 0, ..]
        | [0, 1..=255, 0, 1..=255, ..] => {
            Cow::Owned(text.iter().copied().filter(|byte| *byte != 0).collect())
        }
        _ => Cow::Borrowed(text),
    };
    let mut is_whole = false;
    for _ in 0..=MAX_ROUNDS {
        let Some(plainer) = decode_round(&text) else {
            is_whole = true;
            break;
        };
        text = plainer.into();
    }
    let as_shown = |found: &Captures<'_>| if found.get(1).is_some() { " " } else { "" };
    match INVISIBLE.as_ref().map(|invisible| invisible.replace_all(&text, as_shown)) {
        Some(Cow::Owned(shown)) => (shown.into(), is_whole),
        _ => (text, is_whole),
    }
}

/// Decodes one round of escapes. Returns `None` if the text has none.
fn decode_round(text: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    let mut copied = 0;
    let mut at = 0;
    while let Some(offset) = memchr::memchr2(b'\\', b'%', text.get(at..)?) {
        let start = at + offset;
        let (length, byte) = escape(text.get(start..)?);
        at = start + length;
        if let Some(byte) = byte {
            plain.reserve(text.len() - copied);
            plain.extend(text.get(copied..start)?);
            plain.extend(std::iter::repeat_n(b'\\', inner_slashes(text.get(start..at)?)));
            plain.push(byte);
            copied = at;
        }
    }
    (copied > 0).then(|| {
        plain.extend(text.get(copied..).unwrap_or_default());
        plain
    })
}

/// Reads the possible escape at the start of `text`. Returns its length, which is at least 1, and
/// the byte that it stands for if it really is an escape.
fn escape(text: &[u8]) -> (usize, Option<u8>) {
    if let [b'%', rest @ ..] = text {
        let percents = rest.as_chunks().0.iter().take_while(|pair| *pair == b"25").count() * 2;
        return match rest.get(percents..percents + 2).and_then(hex) {
            Some(byte) => (percents + 3, Some(byte)),
            None => (percents + 1, (percents > 0).then_some(b'%')),
        };
    }
    let slashes = text.iter().take_while(|byte| **byte == b'\\').count().max(1);
    match text.get(slashes..).unwrap_or_default() {
        [b'b' | b'f' | b'n' | b'r' | b't', ..] => (slashes + 1, Some(b'\n')),
        [byte @ (b'"' | b'/'), ..] => (slashes + 1, Some(*byte)),
        [b'u', a, b, c, d, ..] => match (hex(&[*a, *b]), hex(&[*c, *d])) {
            (Some(0), Some(low @ ..0x80)) => (slashes + 5, Some(low)),
            // Any other character, such as a non-breaking space, is read as a space.
            (Some(_), Some(_)) => (slashes + 5, Some(b' ')),
            _ => (slashes, None),
        },
        _ => (slashes, None),
    }
}

/// Counts the backslashes before a `\u` escape that belong to the layer below, in which its
/// character may complete an escape.
fn inner_slashes(escape: &[u8]) -> usize {
    match escape {
        [slashes @ .., b'u', _, _, _, _] => {
            slashes.len().unbounded_shr(slashes.len().trailing_zeros() + 1)
        }
        _ => 0,
    }
}

fn hex(pair: &[u8]) -> Option<u8> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    u8::try_from(digit(pair.first()?)? * 16 + digit(pair.get(1)?)?).ok()
}
