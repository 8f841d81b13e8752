//! Copies one of Gradle's init scripts. A script is code and may have a secret in any text, so each text is masked
//! unless it is a repository's URL, or stands where only a name can.

use bulkhead_proto::MASK;
use regex::bytes::Regex;

use super::copy::Copier;

/// A comment, or a text in any of the quotes of Groovy and Kotlin.
const TOKEN: &str = r#"(?s-u)//[^\n]*|/\*.*?\*/|""".*?"""|'''.*?'''|\$/.*?/\$|"(?:\\.|\$\{[^}]*\}|[^"\\])*"|'(?:\\.|[^'\\])*'|/[^/\n]+/"#;
/// The end of the code before a name.
const BEFORE_A_NAME: &str = r#"(?-u)\b(?:(?:in|ex)clude(?:Group|Module|Version)\w*[ (]*(?:["'][^"']*["'], *)*|(?:name|classpath|id|plugin:|withId|named|register)[ =(]*|(?:getenv|(?:find|get|gradle|has)Property)\()$"#;
const BEFORE_A_URL: &str = r"(?-u)\bur[il][ =(]*$";
/// Any other URL is taken for a repository's if it, or the code before it, has one of these words.
const OF_A_REPOSITORY: &str = r"(?i-u)artifact|gradle|jcenter|maven|mirror|nexus|repo(?:[^r]|$)";
/// The gateway adds the password, and Gradle stops at one that is missing.
const CREDENTIALS: &str = r"(?-u)\b(?:credentials|authentication)\s*(?:\([^)]*\)\s*\{[^{}]*\}|\([^)]*\)|\{(?:[^{}]|\{[^{}]*\})*\})";

pub(super) fn copy(copier: &mut Copier<'_>, script: &str) -> Option<String> {
    let regex = |pattern: &str| Regex::new(pattern).ok();
    let before_a_name = regex(BEFORE_A_NAME)?;
    let before_a_url = regex(BEFORE_A_URL)?;
    let of_a_repository = regex(OF_A_REPOSITORY)?;
    let mut copy = String::new();
    let mut copied_to = 0;
    for token in regex(TOKEN)?.find_iter(script.as_bytes()) {
        copy += script.get(copied_to..token.start())?;
        copied_to = token.end();
        let token = script.get(token.range())?;
        if token.starts_with("//") || token.starts_with("/*") {
            continue;
        }
        let line = copy.rsplit('\n').next()?.as_bytes();
        let text = token.trim_matches(['"', '\'']);
        let is_a_url = text.starts_with("http") && text.contains("://");
        let is_a_repository =
            is_a_url && [line, text.as_bytes()].iter().any(|it| of_a_repository.is_match(it));
        if before_a_name.is_match(line) && !text.contains("://") {
            copy += token;
        } else if is_a_repository || before_a_url.is_match(line) {
            copy += &format!("\"{}\"", copier.urls(text));
        } else {
            copy += &format!("\"{MASK}\"");
        }
    }
    copy += script.get(copied_to..)?;
    String::from_utf8(regex(CREDENTIALS)?.replace_all(copy.as_bytes(), b"").into()).ok()
}

#[cfg(test)]
mod tests {
    use super::super::copy::Found;
    use super::*;

    #[test]
    fn only_repositories_and_names_survive() {
        let script = r#"// hush
            ext.sonarLogin = 'hush'; def hookUrl = "https://hooks.test/hush"; def other = /hush/ /* hush */
            System.setProperty("hush", """hush "a" hush"""); def quoted = "${['a': "hush"]}hush\"hush"
            repositories { maven {
                name = "corp"
                url = uri("https://me:hush@corp.test/maven")
                credentials { username = "hush"; password = System.getenv("TOKEN") ?: 'hush' }
                content { includeModule("com.corp", 'tides') }
            } }"#;
        let source = toml::from_str("protocol = 'maven'\nformat = 'gradle'").unwrap();
        let mut found = Found::default();
        let copier = &mut Copier { source: &source, found: &mut found, expand: &|_| None };
        let copy = copy(copier, script).unwrap();
        assert!(!copy.contains("hush") && !copy.contains("credentials"), "{copy}");
        for kept in
            [r#"name = "corp""#, r#"uri("https://corp.test/maven")"#, r#"("com.corp", 'tides')"#]
        {
            assert!(copy.contains(kept), "{copy}");
        }
        assert_eq!(found.registries.len(), 1);
    }
}
