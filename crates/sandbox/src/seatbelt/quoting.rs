//! The only two ways in which a path is written into a profile. Neither lets a path inject profile syntax.

use std::path::Path;

use super::Result;
use crate::SandboxError;

pub(super) fn quoted(path: &Path) -> Result<String> {
    let refusal = |cause| SandboxError::UnrepresentablePath { path: path.into(), cause };
    let text = path.to_str().ok_or_else(|| refusal("it is not UTF-8"))?;
    if !path.is_absolute() || text.contains(char::is_control) {
        return Err(refusal("it is relative, or holds a control character"));
    }
    Ok(format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"")))
}

/// A pattern for `path` and all below it, with any case below `top`. It matches a little more: whatever is not
/// a letter, a digit or one of a few marks stands for any text in that name. So it needs no escape, and an
/// accent matches whether or not it is composed.
pub(super) fn any_case(path: &Path, top: &Path) -> String {
    const ANY: &str = "[^/]*";
    let mut pattern = format!("^{}", "/[^/]+".repeat(top.iter().count().saturating_sub(1)));
    for name in path.strip_prefix(top).unwrap_or(path) {
        pattern.push('/');
        for character in name.to_string_lossy().chars() {
            match character {
                'a'..='z' | 'A'..='Z' => pattern.extend([
                    '[',
                    character.to_ascii_lowercase(),
                    character.to_ascii_uppercase(),
                    ']',
                ]),
                '0'..='9' | '_' | '-' => pattern.push(character),
                '.' => pattern += "[.]",
                _ if pattern.ends_with(ANY) => {}
                _ => pattern += ANY,
            }
        }
    }
    pattern + "(/|$)"
}
