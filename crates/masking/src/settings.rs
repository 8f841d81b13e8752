//! Masks the credentials in the settings of git or a package manager. The other settings stay, since the tool needs them.

use std::path::Path;
use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::{Captures, Regex};

use crate::values::{self, Pattern, USER_INFO};
use crate::{MASK, Piece, lines, split_after_continued_line, without_line_end};

#[rustfmt::skip]
const NAMES: &[&str] = &[
    ".gitconfig", ".npmrc", ".pypirc", ".terraformrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "config.worktree",
    "gradle.properties", "pip.conf",
];
const SECRET_KEY: &str = "token|secret|pass(?:word|wd|phrase)?|(?:access|api|private)[_-]?key";

/// A line up to the value of a key that names a secret. It may be commented out, or follow a section's heading.
static SECRET_HEAD: Pattern = LazyLock::new(|| {
    let before = r"\A(?:\xef\xbb\xbf)?[ \t#;]*(?:\[.*?\][ \t]*)?";
    let key = format!(r"(?:key|[^\s=\[]*?(?:{SECRET_KEY}|_auth|authident|extraheader))");
    Regex::new(&format!(r#"(?i-u){before}{key}["']?(?:[ \t]*[=:]|[ \t])[ \t]*"#)).ok()
});
/// A secret inside a value, as in a URL's query or in the script of a credential helper.
static INLINE: Pattern = LazyLock::new(|| {
    let value = r#"(?:"[^"]*"|'[^']*'|[^\s&;,"'$][^\s&;,"']*)"#;
    Regex::new(&format!(r#"(?i-u)((?:{SECRET_KEY})(?:[ \t]*=[ \t]*\\?|"?:[ \t]+))({value})"#)).ok()
});

/// A password before a host with no scheme, and the registries that take a token as the start of the path.
static ELSEWHERE: Pattern = LazyLock::new(|| {
    let before = r#"(proxy[ \t]*[=:][ \t]*"?)[^\s/:@]+:[^\s/]*(@)"#;
    Regex::new(&format!(r"(?i-u){before}|((?:\.fury\.io|dl\.cloudsmith\.io)/)[\w-]{{16,}}(/)")).ok()
});

pub(crate) fn is_one(path: &Path, name: &str, text: &[u8]) -> bool {
    // A file can be moved with its folder, so the path alone must not choose this more lenient format.
    let is_gits = || {
        let mut filled =
            lines(text).map(<[u8]>::trim_ascii).filter(|it| !matches!(it, [] | [b'#' | b';', ..]));
        let is_in_git = path.iter().any(|folder| folder.as_encoded_bytes().ends_with(b".git"));
        // A submodule's branch may have this name too. Its file starts with an id.
        let is_a_ref = text.get(..40).is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit));
        let has_a_section = filled
            .next()
            .is_none_or(|line| line.starts_with(b"[") || line.starts_with(b"\xef\xbb\xbf["));
        is_in_git && is_a_ref
            || has_a_section
                && (is_in_git || memmem::find(text, b"repositoryformatversion").is_some())
    };
    NAMES.contains(&name) || name == "config" && is_gits()
}

pub(crate) fn pieces(mut text: &[u8]) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let (mut real, mut rest) = split_after_continued_line(text, 0);
        let line = joined(real);
        let head = SECRET_HEAD.as_ref().and_then(|pattern| pattern.find(&line));
        let head = head.map(|found| found.as_bytes());
        // In YAML and INI files, a value goes on in the lines that are indented further.
        while head.is_some() && indentation(rest) > indentation(text) {
            (real, rest) = split_after_continued_line(text, real.len());
        }
        match shown(&joined(real), head) {
            Some(shown) if shown == joined(real) => pieces.extend(lines(real).map(Piece::public)),
            Some(shown) => pieces.push(Piece::hidden(real, shown)),
            None => pieces.push(Piece::hidden(real, format!("# {MASK}"))),
        }
        text = rest;
    }
    pieces
}

/// `None` if the whole line must go.
fn shown(line: &[u8], secret_head: Option<&[u8]>) -> Option<Vec<u8>> {
    SECRET_HEAD.as_ref()?;
    let mut line = line.to_vec();
    if let Some(head) = secret_head
        && let Some(value) = line.get(head.len()..).filter(|value| !holds_no_secret(value))
    {
        line = [head, &stand_in_for(value)].concat();
    }
    let line = USER_INFO.as_ref()?.replace_all(&line, format!("${{1}}${{2}}{MASK}@").as_bytes());
    let inline = |found: &Captures<'_>| {
        let (_, [head, value]) = found.extract();
        if holds_no_secret(value) {
            [head, value].concat()
        } else {
            [head, &stand_in_for(value)].concat()
        }
    };
    let line = INLINE.as_ref()?.replace_all(&line, inline);
    let line = ELSEWHERE
        .as_ref()?
        .replace_all(&line, format!("${{1}}${{3}}{MASK}${{2}}${{4}}").as_bytes());
    (!values::has_a_known_secret(&line)).then(|| line.into_owned())
}

fn stand_in_for(value: &[u8]) -> Vec<u8> {
    let quote = value.get(..1).filter(|first| matches!(first, [b'"' | b'\''])).unwrap_or_default();
    [quote, MASK.as_bytes(), quote].concat()
}

/// Whether the value is empty, a boolean, or only the name of a variable as in `${NPM_TOKEN}`.
fn holds_no_secret(value: &[u8]) -> bool {
    let value = value.trim_ascii();
    let value = value.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(value);
    let variable = value.strip_prefix(b"${").and_then(|name| name.strip_suffix(b"}"));
    matches!(value, b"" | b"true" | b"false")
        || variable
            .is_some_and(|name| name.iter().all(|it| it.is_ascii_alphanumeric() || *it == b'_'))
}

/// The lines as one, without their ends and the backslashes before those.
fn joined(text: &[u8]) -> Vec<u8> {
    let parts = lines(text).map(without_line_end);
    parts.flat_map(|part| part.strip_suffix(b"\\").unwrap_or(part)).copied().collect()
}

fn indentation(text: &[u8]) -> usize {
    text.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count()
}
