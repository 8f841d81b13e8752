//! Finds the rules in a policy's text without the parser, so that it works on a text with mistakes.

use std::ops::Range;

/// Each rule and macro, from its first word to its `;`. The text need not parse.
pub fn statements(source: &str) -> Vec<Range<usize>> {
    let masked = blank_comments_and_strings(source);
    let mut start = 0;
    let mut spans = Vec::new();
    for piece in masked.split_inclusive(';') {
        let first = start + piece.len() - piece.trim_start().len();
        spans.extend(
            Some(first..start + piece.trim_end().len()).filter(|span| span.start < span.end),
        );
        start += piece.len();
    }
    spans
}

/// Replaces each byte of a comment, and of a string between its quotes, with a space. Every offset stays
/// the same, which the callers rely on.
pub fn blank_comments_and_strings(source: &str) -> String {
    let mut masked = String::with_capacity(source.len());
    let mut characters = source.chars().peekable();
    let blank = |masked: &mut String, character: char| {
        masked.extend(std::iter::repeat_n(' ', character.len_utf8()))
    };
    while let Some(character) = characters.next() {
        if character == '/' && characters.peek() == Some(&'/') {
            blank(&mut masked, character);
            while let Some(next) = characters.next_if(|next| !matches!(next, '\n' | '\r')) {
                blank(&mut masked, next);
            }
            continue;
        }
        masked.push(character);
        if character == '"' {
            while let Some(next) = characters.next_if(|next| *next != '"') {
                blank(&mut masked, next);
                characters
                    .next_if(|_| next == '\\')
                    .into_iter()
                    .for_each(|escaped| blank(&mut masked, escaped));
            }
            masked.extend(characters.next());
        }
    }
    masked
}
