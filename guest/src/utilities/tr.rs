//! `tr`, on bytes as GNU's is. bashkit's complements leave out most of Unicode.

use std::io;

use super::streams::chunks;
use crate::escape;
use crate::job::Job;
use crate::notice::unsupported;
use crate::options::Options;

pub fn tr(job: &Job, args: &[String]) -> io::Result<i32> {
    let longs = ["--complement:c", "--delete:d", "--squeeze-repeats:s"];
    let parsed = Options::leading(args, "", &longs)?.allow_only("Ccds")?;
    let sets = parsed.operands.iter().map(|word| set(&escape::decode(word)));
    let mut sets = sets.collect::<io::Result<Vec<_>>>()?;
    if let Some(first) = sets.first_mut()
        && parsed.has("Cc")
    {
        *first = (0..=u8::MAX).filter(|byte| !first.contains(byte)).collect();
    }
    let deletes = parsed.has("d");
    let squeezes = parsed.has("s");
    // The table maps each byte to its replacement, or to `None` if it is deleted.
    let mut table: Vec<Option<u8>> = (0..=u8::MAX).map(Some).collect();
    let (from, to): (&[u8], Vec<Option<u8>>) = match (&sets[..], deletes, squeezes) {
        ([from], true, false) | ([from, _], true, true) => (from, vec![None]),
        ([_], false, true) => (&[], Vec::new()),
        ([from, to], false, _) if !to.is_empty() => (from, to.iter().copied().map(Some).collect()),
        _ => return Err(io::Error::other("wrong number of sets")),
    };
    for (from, to) in from.iter().zip(to.iter().chain(to.last().into_iter().cycle())) {
        if let Some(slot) = table.get_mut(usize::from(*from)) {
            *slot = *to;
        }
    }
    let squeezed = if squeezes { sets.last().cloned().unwrap_or_default() } else { Vec::new() };
    let mut last = None;
    chunks(job.input(), |chunk| {
        let changed = chunk.iter().filter_map(|byte| *table.get(usize::from(*byte))?);
        let kept =
            changed.filter(|byte| last.replace(*byte) != Some(*byte) || !squeezed.contains(byte));
        job.write(&kept.collect::<Vec<u8>>()).map(|()| true)
    })?;
    Ok(0)
}

/// Expands the ranges, classes and escapes in a set.
fn set(mut text: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        if let Some(rest) = text.strip_prefix(b"[:")
            && let Some(end) = rest.windows(2).position(|pair| pair == b":]")
        {
            let (name, rest) = rest.split_at(end);
            bytes.extend((0..=u8::MAX).filter(class(name)?));
            text = rest.get(2..).unwrap_or_default();
            continue;
        } else if let [b'[', b'=', _, b'=', b']', ..] | [b'[', _, b'*', b'0'..=b'9' | b']', ..] =
            text
        {
            return Err(unsupported("a repeat or an equivalence class"));
        }
        let Some(first) = byte(&mut text) else { return Ok(bytes) };
        let mut last = first;
        if let Some(rest) = text.strip_prefix(b"-").filter(|rest| !rest.is_empty()) {
            text = rest;
            last = byte(&mut text)
                .filter(|last| *last >= first)
                .ok_or_else(|| io::Error::other("a range is reversed"))?;
        }
        bytes.extend(first..=last);
    }
}

/// Takes one byte or backslash escape from the front of `text`.
fn byte(text: &mut &[u8]) -> Option<u8> {
    let first = *text.split_off_first()?;
    if first != b'\\' || text.is_empty() {
        return Some(first);
    }
    let digits = text.iter().take(3).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
    if digits > 0 {
        let digits = text.split_off(..digits)?.iter();
        return Some(digits.fold(0u8, |value, digit| value.wrapping_mul(8) + (digit - b'0')));
    }
    let letter = *text.split_off_first()?;
    Some(b"abtnvfr".iter().zip(7..).find(|(known, _)| **known == letter).map_or(letter, |it| it.1))
}

fn class(name: &[u8]) -> io::Result<fn(&u8) -> bool> {
    Ok(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| b" \t\n\x0B\x0C\r".contains(byte),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return Err(io::Error::other("invalid character class")),
    })
}
