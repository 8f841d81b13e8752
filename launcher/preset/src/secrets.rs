//! Notices a secret that is written out in an agent's settings, and so would reach the box.

use serde_json::Value;

const ENDINGS: [&str; 6] = ["authorization", "key", "pass", "password", "secret", "token"];
/// Shorter ones are dummies, such as `ollama`, or the names of keys on a keyboard.
const SHORTEST: usize = 16;

/// The dotted keys of such values.
pub(crate) fn keys_in(settings: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for (key, value) in settings.as_object().into_iter().flatten() {
        let is_named_so = ENDINGS.iter().any(|ending| key.to_ascii_lowercase().ends_with(ending));
        match value.as_str() {
            Some(text) if is_named_so && is_literal(text) => found.push(key.clone()),
            _ => found.extend(keys_in(value).iter().map(|inner| format!("{key}.{inner}"))),
        }
    }
    found
}

fn is_literal(text: &str) -> bool {
    text.len() >= SHORTEST
        && !names_a_variable(text)
        && !text.starts_with(['!', '/', '~'])
        && !text.contains("${")
}

pub(crate) fn names_a_variable(text: &str) -> bool {
    text.starts_with('$')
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
        });
        assert_eq!(keys_in(&settings), ["env.GITHUB_TOKEN"]);
    }
}
