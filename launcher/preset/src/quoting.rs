//! Quotes text for TOML, a glob or a git config, and expands `${NAME}` in the presets'
//! data.

use std::path::Path;

use bulkhead_proto::text::as_text;

pub(crate) fn toml(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// A label's pattern that matches this path alone.
pub(crate) fn glob(path: &Path) -> String {
    globset::escape(&as_text(path)).replace('\\', r"\\")
}

pub(crate) fn git(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

/// Expands each `${NAME}`, each `${NAME: -N}` to the value's last N characters and `${NAME: +N}` to its first N.
/// Returns `None` if a variable is not set. A value is never searched for further names.
pub(crate) fn expand(text: &str, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let mut pieces = text.split("${");
    let mut expanded = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}')?;
        let (name, part) = name.split_once(": ").unwrap_or((name, ""));
        let value = variable(name)?;
        let count = |sign| part.strip_prefix(sign).and_then(|count| count.parse::<usize>().ok());
        let skipped = count('-').map_or(0, |last| value.chars().count().saturating_sub(last));
        expanded.extend(
            value.chars().skip(skipped).take(count('+').unwrap_or(usize::MAX)).chain(rest.chars()),
        );
    }
    Some(expanded)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn awkward_texts() -> impl Iterator<Item = String> {
        let mut random = fastrand::Rng::with_seed(7);
        let alphabet: Vec<char> = "ab é'\"\\$*?[]{},#;=\n\t`".chars().collect();
        (0..60).map(move |_| {
            (0..random.usize(1..12)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        })
    }

    #[test]
    fn each_reader_gets_the_text_back() {
        let folder = tempfile::tempdir().unwrap();
        let output = |program: &str, args: &[&str]| {
            let ran = Command::new(program).args(args).current_dir(&folder).output().unwrap();
            String::from_utf8(ran.stdout).unwrap()
        };
        for text in awkward_texts() {
            let table: toml::Table = format!("key = {}", toml(&text)).parse().unwrap();
            assert_eq!(table["key"].as_str(), Some(&*text));
            std::fs::write(folder.path().join("config"), format!("[a]\nb = {}\n", git(&text)))
                .unwrap();
            assert_eq!(output("git", &["config", "-f", "config", "a.b"]), format!("{text}\n"));
            let matcher = globset::Glob::new(&glob(text.as_ref())).unwrap().compile_matcher();
            assert!(matcher.is_match(&text) && !matcher.is_match(format!("{text}a")), "{text:?}");
        }
    }

    #[test]
    fn variables_expand_once() {
        let variable = |name: &str| (name == "A").then(|| "é${A}z".to_owned());
        assert_eq!(expand("<${A}|${A: -2}|${A: -99}>", variable).unwrap(), "<é${A}z|}z|é${A}z>");
        assert_eq!(expand("${A: +2}|${A: +99}", variable).unwrap(), "é$|é${A}z");
        assert_eq!(expand("${A}${B}", variable), None);
    }
}
