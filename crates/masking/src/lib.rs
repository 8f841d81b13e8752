//! Makes the masked copy of a file that holds secrets, and carries an edit of that copy over to the real text.
//!
//! Trusts nothing that it reads, and touches no file. The real text is cut into pieces, each of which is shown as one
//! line. Whatever is not understood is hidden.

mod env;
mod pem;
mod settings;
#[cfg(test)]
mod tests;
mod values;

use std::borrow::Cow;
use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use bulkhead_proto::MASK;
use memchr::memmem;
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};

/// A larger file is hidden whole.
const MAX_PARSED_BYTES: usize = 1 << 20;
/// After this long, a comparison is still right but finds fewer equal lines.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Masked<'a> {
    path: &'a Path,
    pieces: Vec<Piece<'a>>,
}

/// The real text with an edit of its masked copy.
pub struct Merged {
    pub text: Vec<u8>,
    /// The edit removes or replaces something that the copy did not show.
    pub loses_secrets: bool,
}

#[derive(Debug, thiserror::Error, PartialEq)]
#[error("the edit would make a later masked copy show a secret")]
pub struct Uncovers;

/// One or more whole lines of the real text.
#[derive(PartialEq, Eq, Hash)]
struct Piece<'a> {
    real: &'a [u8],
    shown: Cow<'a, [u8]>,
}

/// The path chooses the format.
pub fn mask<'a>(path: &'a Path, real: &'a [u8]) -> Masked<'a> {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default().to_lowercase();
    let pieces = if real.trim_ascii().is_empty() {
        lines(real).map(Piece::public).collect()
    } else if name.ends_with(".json") || name.ends_with(".tfstate") {
        vec![Piece::hidden(real, format!("{{\"{MASK}\": true}}"))]
    } else if real.len() > MAX_PARSED_BYTES || !is_plain_text(real) {
        vec![Piece::hidden(real, format!("# {MASK}"))]
    } else if settings::is_one(path, &name, real) {
        settings::pieces(real)
    } else if env::is_one(&name, real) {
        env::pieces(real)
    } else {
        pem::pieces(real)
    };
    Masked { path, pieces }
}

/// Masks what the scanner finds in a command line that is about to be stored, and keeps its other words if it can.
pub fn mask_command(command: &str) -> String {
    use bulkhead_scanner::{Kind, mask};
    let Some(whole) = mask(command) else { return command.into() };
    // Only a key's first words would be found.
    if whole == format!("<{}>", Kind::PrivateKey.name()) {
        return whole;
    }
    let words: Vec<_> =
        command.split(' ').map(|word| mask(word).unwrap_or_else(|| word.into())).collect();
    let masked = words.join(" ");
    mask(&masked).unwrap_or(masked)
}

/// Whether `after` has a stand-in for a secret that `before` did not have.
pub fn adds_marker(before: &[u8], after: &[u8]) -> bool {
    let count = |text| memmem::find_iter(text, MASK).count();
    count(after) > count(before)
}

impl Masked<'_> {
    pub fn text(&self) -> Vec<u8> {
        self.pieces.iter().flat_map(|piece| piece.shown.iter().copied()).collect()
    }

    pub fn hides_anything(&self) -> bool {
        self.pieces.iter().any(Piece::is_hidden)
    }

    /// Each line that the edit has kept gets its real text back.
    pub fn merge(&self, edited: &[u8]) -> Result<Merged, Uncovers> {
        if edited.len() > MAX_PARSED_BYTES {
            return Ok(Merged { text: edited.into(), loses_secrets: self.hides_anything() });
        }
        let old: Vec<&[u8]> = self.pieces.iter().map(|piece| &*piece.shown).collect();
        let new: Vec<&[u8]> = lines(edited).collect();
        let deadline = Some(Instant::now() + DIFF_TIMEOUT);
        let mut parts: Vec<&[u8]> = Vec::new();
        let mut kept = Vec::new();
        let mut loses_secrets = false;
        for operation in capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline) {
            let pieces = self.pieces.get(operation.old_range()).unwrap_or_default();
            if operation.tag() == DiffTag::Equal {
                parts.extend(pieces.iter().map(|piece| piece.real));
                kept.extend(pieces.iter().filter(|piece| piece.is_hidden()));
            } else {
                let added = new.get(operation.new_range()).unwrap_or_default();
                parts.extend(added);
                // The box may itself have written the line earlier.
                loses_secrets |=
                    pieces.iter().any(|it| it.is_hidden() && !added.contains(&it.real));
            }
        }
        let mut text = Vec::new();
        for part in parts {
            // A hidden last line is shown with a line end, whether or not it has one.
            if text.last().is_some_and(|last| *last != b'\n') {
                text.push(b'\n');
            }
            text.extend(part);
        }
        let again = mask(self.path, &text);
        let hidden: HashSet<_> = again.pieces.iter().map(Piece::without_line_ends).collect();
        if !kept.iter().all(|piece| hidden.contains(&piece.without_line_ends())) {
            return Err(Uncovers);
        }
        drop(hidden);
        drop(again);
        Ok(Merged { text, loses_secrets })
    }
}

impl<'a> Piece<'a> {
    fn public(line: &'a [u8]) -> Self {
        Self { real: line, shown: line.into() }
    }

    /// `shown` has no line end, and gets that of the real text.
    fn hidden(real: &'a [u8], shown: impl Into<Vec<u8>>) -> Self {
        let mut shown = shown.into();
        shown.extend(if real.ends_with(b"\r\n") { b"\r\n".as_slice() } else { b"\n" });
        Self { real, shown: shown.into() }
    }

    fn is_hidden(&self) -> bool {
        self.real != &*self.shown
    }

    fn without_line_ends(&self) -> [&[u8]; 2] {
        [self.real, &self.shown].map(without_line_end)
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

/// Splits the text after the line that has this offset.
fn split_after_line(text: &[u8], offset: usize) -> (&[u8], &[u8]) {
    let found = text.get(offset..).and_then(|rest| memchr::memchr(b'\n', rest));
    text.split_at(found.map_or(text.len(), |length| offset + length + 1))
}

/// Like `split_after_line`, but a line that ends in a backslash goes on.
fn split_after_continued_line(text: &[u8], offset: usize) -> (&[u8], &[u8]) {
    let mut split = split_after_line(text, offset);
    while without_line_end(split.0).ends_with(b"\\") && !split.1.is_empty() {
        split = split_after_line(text, split.0.len());
    }
    split
}

fn without_line_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// UTF-16 has zero bytes. Some parsers end a line at a lone carriage return and others do not.
fn is_plain_text(text: &[u8]) -> bool {
    !text.contains(&0) && lines(text).all(|line| !without_line_end(line).contains(&b'\r'))
}
