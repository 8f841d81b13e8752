//! Copies one of Gradle's init scripts. A script is code and may have a secret in any text, so each text is masked
//! unless it is a URL, or stands where only a name can.

use bulkhead_proto::MASK;
use regex::bytes::Regex;

use super::copy::Copier;

/// A comment, or a text in any of the quotes of Groovy and Kotlin.
const TOKEN: &str = r#"(?s-u)//[^\n]*|/\*.*?\*/|""".*?"""|'''.*?'''|\$/.*?/\$|"(?:\\.|\$\{[^}]*\}|[^"\\])*"|'(?:\\.|[^'\\])*'|/[^/\n]+/"#;
/// The end of the code before a name.
const BEFORE_A_NAME: &str = r#"(?-u)\b(?:(?:in|ex)clude(?:Group|Module|Version)\w*[ (]*(?:["'][^"']*["'], *)*|(?:name|classpath|plugin:)[ =(]*|(?:getenv|(?:find|get|gradle|has)Property)\()$"#;
const BEFORE_A_URL: &str = r"(?-u)\bur[il][ =(]*$";
/// The gateway adds the password, and Gradle stops at one that is missing.
const CREDENTIALS: &str = r"(?-u)\b(?:credentials|authentication)\s*(?:\([^)]*\)\s*\{[^{}]*\}|\([^)]*\)|\{(?:[^{}]|\{[^{}]*\})*\})";

pub(super) fn copy(copier: &mut Copier<'_>, script: &str) -> Option<String> {
    let [token, before_a_name, before_a_url, credentials] =
        [TOKEN, BEFORE_A_NAME, BEFORE_A_URL, CREDENTIALS].map(|it| Regex::new(it).ok());
    let (before_a_name, before_a_url) = before_a_name.zip(before_a_url)?;
    let mut copy = String::new();
    let mut copied_to = 0;
    for token in token?.find_iter(script.as_bytes()) {
        copy += script.get(copied_to..token.start())?;
        copied_to = token.end();
        let token = script.get(token.range())?;
        if token.starts_with("//") || token.starts_with("/*") {
            continue;
        }
        let line = copy.rsplit('\n').next()?.as_bytes();
        let text = token.trim_matches(['"', '\'']);
        if before_a_name.is_match(line) && !text.contains("://") {
            copy += token;
        } else if text.starts_with("http") && text.contains("://") || before_a_url.is_match(line) {
            copy += &format!("\"{}\"", copier.urls(text));
        } else {
            copy += &format!("\"{MASK}\"");
        }
    }
    copy += script.get(copied_to..)?;
    String::from_utf8(credentials?.replace_all(copy.as_bytes(), b"").into()).ok()
}

#[cfg(test)]
mod tests {
    use super::super::copy::Found;
    use super::*;

    #[test]
    fn only_repositories_and_names_survive() {
        let script = r#"// hush
            ext.sonarLogin = 'hush'; def hookUrl = "https://hooks.test/hush1234567890abc"; def other = /hush/ /* hush */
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
