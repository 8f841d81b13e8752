//! Notices a secret that would reach the box: one in an agent's settings, or a file in a granted folder.

use std::collections::BTreeMap;
use std::path::PathBuf;

use globset::{Glob, GlobSet, GlobSetBuilder};
use serde_json::Value;

use crate::host_files::entries_below;

const SECRET_KEY_SUFFIXES: [&str; 6] =
    ["authorization", "key", "pass", "password", "secret", "token"];
/// A shorter value is a dummy, such as `ollama`, or the name of a key on a keyboard.
pub(crate) const MIN_SECRET_BYTES: usize = 16;

/// Returns the dotted key of each value in `settings` that looks like a secret.
pub(crate) fn keys_in(settings: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for (key, value) in settings.as_object().into_iter().flatten() {
        match value {
            Value::String(text) if is_secret_name(key) && is_literal(text) => {
                found.push(key.clone())
            }
            Value::Array(words) if has_a_secret_option(words) => found.push(key.clone()),
            _ => found.extend(keys_in(value).iter().map(|inner| format!("{key}.{inner}"))),
        }
    }
    found
}

/// Finds the files that match `names`, which are patterns as in `.gitignore`. Each folder is
/// searched to its own depth.
pub(crate) fn files_in(folders: &BTreeMap<PathBuf, usize>, names: &[String]) -> Vec<PathBuf> {
    let glob_set = |negated: bool| -> GlobSet {
        let mut globs = GlobSetBuilder::new();
        for name in names.iter().filter(|name| name.starts_with('!') == negated) {
            if let Ok(glob) = Glob::new(name.trim_start_matches('!')) {
                globs.add(glob);
            }
        }
        globs.build().unwrap_or_default()
    };
    let secret = glob_set(false);
    let harmless = glob_set(true);
    let is_secret = |path: &PathBuf| {
        path.file_name().is_some_and(|name| secret.is_match(name) && !harmless.is_match(name))
    };
    let real =
        folders.iter().filter_map(|(folder, depth)| Some((folder.canonicalize().ok()?, *depth)));
    let found = real.flat_map(|(folder, depth)| entries_below(folder, depth)).filter(is_secret);
    found.filter_map(|path| path.canonicalize().ok().filter(|real| real.is_file())).collect()
}

fn is_secret_name(key: &str) -> bool {
    SECRET_KEY_SUFFIXES.iter().any(|ending| key.to_ascii_lowercase().ends_with(ending))
}

/// Whether a command line holds a secret, as in `--api-key VALUE` or `--api-key=VALUE`.
fn has_a_secret_option(words: &[Value]) -> bool {
    let words: Vec<_> =
        words.iter().filter_map(Value::as_str).flat_map(|word| word.splitn(2, '=')).collect();
    words.array_windows().any(|[name, value]| is_secret_name(name) && is_literal(value))
}

pub(crate) fn is_literal(text: &str) -> bool {
    text.len() >= MIN_SECRET_BYTES
        && !names_a_variable(text)
        && !text.starts_with(['!', '/', '~'])
        && !text.contains('{')
}

pub(crate) fn names_a_variable(text: &str) -> bool {
    text.starts_with('$')
        || text.starts_with("{env:")
        || text.contains('_') && text.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_written_out_secret_is_found() {
        let settings = json!({
            "env": { "GITHUB_TOKEN": "ghp_0123456789abcdef", "MODEL": "a-model-with-a-long-name" },
            "providers": { "a": { "apiKey": "$A_VERY_LONG_VARIABLE" }, "b": { "apiKey": "ollama" }, "c": { "env_key": "A_VERY_LONG_VARIABLE" } },
            "headers": { "Authorization": "Bearer ${A_VERY_LONG_VARIABLE}" },
            "servers": { "a": { "args": ["--api-key=0123456789abcdef"] }, "b": { "args": ["--name", "0123456789abcdef"] } },
        });
        assert_eq!(keys_in(&settings), ["env.GITHUB_TOKEN", "servers.a.args"]);
    }
}
