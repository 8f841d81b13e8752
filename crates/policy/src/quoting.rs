//! Writes words and paths as they would be typed into a shell.

use std::borrow::Cow;

/// Quotes a word only if a shell would otherwise read it differently.
pub fn quote(word: &str) -> Cow<'_, str> {
    let plain = |character: char| character.is_alphanumeric() || "%+,-./:=@^_".contains(character);
    if !word.is_empty() && word.chars().all(plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''")).into()
    }
}

/// Quotes a path in canonical form. A leading `~` stays outside the quotes.
pub fn quote_path(path: &str) -> String {
    match path.strip_prefix("~/") {
        Some(rest) => format!("~/{}", quote(rest)),
        None if path == "~" => path.into(),
        None => quote(path).into(),
    }
}
