//! Makes the box's copy of a tool's settings. It takes only what `data/registries.toml` lists, since any other setting
//! may be a secret, or name a proxy or a folder that the box does not have.

use std::collections::BTreeSet;
use std::path::PathBuf;

use bulkhead_proto::MASK;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::formats::Table;
use super::logins::{self, Login};
use super::sources::{Protocol, Source, is_named};
use crate::rules::Server;

/// Stands for a registry that the box cannot have. Without it, the tool would turn to the public one.
const NO_REGISTRY: &str = "https://withheld-by-bulkhead.invalid/";
/// A segment of a URL's path with this many letters and digits in a row, and with both, is taken for a token.
const MIN_TOKEN_CHARACTERS: usize = 16;

/// What the operator's settings name.
#[derive(Default)]
pub(super) struct Found {
    pub registries: Vec<(Protocol, String)>,
    pub logins: Vec<Login>,
    pub authorities: Vec<String>,
    /// Local folders of packages, as pip's `find-links` names them.
    pub folders: BTreeSet<PathBuf>,
    /// Whether a URL has been withheld since this was last reset.
    pub has_withheld: bool,
}

/// One source of settings, as it is being copied.
pub(super) struct Copier<'a> {
    pub source: &'a Source,
    pub found: &'a mut Found,
    /// Puts the operator's variables into a value.
    pub expand: &'a dyn Fn(&str) -> Option<String>,
}

impl Copier<'_> {
    pub fn table(&mut self, table: &Table, above: &[&str]) -> Table {
        let copy = |(key, value): (&String, &Value)| {
            Some((key.clone(), self.value(value, &[above, &[key]].concat())?))
        };
        table.iter().filter_map(copy).collect()
    }

    fn value(&mut self, value: &Value, keys: &[&str]) -> Option<Value> {
        let source = self.source;
        match value {
            Value::Object(table) => {
                Some(self.table(table, keys)).filter(|it| !it.is_empty()).map(Value::from)
            }
            Value::Array(items) => {
                let items: Vec<_> = items.iter().filter_map(|it| self.value(it, keys)).collect();
                (!items.is_empty()).then(|| items.into())
            }
            Value::String(text) if is_named(&source.urls, keys) => {
                let Some(text) = (self.expand)(text) else { return Some(self.withhold().into()) };
                Some(self.urls(&text).into())
            }
            Value::String(text) if is_named(&source.authorities, keys) => {
                self.found.authorities.extend((self.expand)(text));
                None
            }
            // The box does not have the variable, and its value may be a secret.
            Value::String(text) if text.contains("${") => None,
            _ if is_named(&source.keep, keys) => Some(value.clone()),
            _ => is_named(&source.mask, keys).then(|| MASK.into()),
        }
    }

    /// Notes each URL of a list, and returns the list without their users and passwords.
    pub fn urls(&mut self, list: &str) -> String {
        let is_go = self.source.protocol == Protocol::Go;
        let is_a_separator = |it: char| it.is_whitespace() || is_go && [',', '|'].contains(&it);
        let copy = |piece: &str| {
            let word = piece.trim_end_matches(is_a_separator);
            self.url(word).unwrap_or_else(|| self.withhold()) + piece.split_at(word.len()).1
        };
        list.split_inclusive(is_a_separator).map(copy).collect()
    }

    /// Returns `None` for a word that may still hold a secret.
    fn url(&mut self, word: &str) -> Option<String> {
        let local = word.trim_start_matches("file://");
        if local.starts_with('/') {
            self.found.folders.insert(local.into());
            return Some(word.into());
        }
        let Some((start, rest)) = word.split_once("://") else {
            // Go takes a bare host for HTTPS. A checksum database has its key after a `+`.
            if self.source.protocol == Protocol::Go && word.contains('.') && !word.contains('+') {
                return Some(self.url(&format!("https://{word}"))?.replacen("https://", "", 1));
            }
            // Go also has `direct`, `off` and the name of a checksum database.
            return (!word.contains('@')).then(|| word.into());
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (user_info, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        // uv may put a name before the scheme, and Cargo puts `sparse+`.
        let scheme = start.rsplit(['=', '+']).next()?;
        if !["http", "https"].contains(&scheme) {
            return (!authority.contains(':') || user_info == "git").then(|| word.into());
        }
        let url = format!("{scheme}://{host}{path}");
        // A slash in a password ends the authority early. Only Azure's feeds have an `@` in their path.
        let is_cut =
            authority.contains(':') && path.contains('@') && !path.contains("/_packaging/");
        if is_cut || Server::of(&url).is_none() || path.contains(['?', '#']) || has_a_token(path) {
            return None;
        }
        let protocol = self.source.protocol;
        // Any other index of Cargo's is a git repository, which the git checkpoint decides.
        if protocol != Protocol::Cargo || start.starts_with("sparse+") {
            if !user_info.is_empty() {
                let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
                let [user, password] =
                    [user, password].map(|part| percent_decode_str(part).decode_utf8_lossy());
                self.found.logins.push(logins::basic(protocol, &url, &user, &password));
            }
            self.found.registries.push((protocol, url));
        }
        Some(format!("{start}://{host}{path}"))
    }

    fn withhold(&mut self) -> String {
        self.found.has_withheld = true;
        NO_REGISTRY.into()
    }
}

/// Some hosted registries take their token as a part of the path.
fn has_a_token(path: &str) -> bool {
    path.split(|it: char| !it.is_ascii_alphanumeric()).any(|run| {
        let capitals = run.matches(char::is_uppercase).count();
        let is_mixed = run.contains(char::is_numeric) || (4..run.len()).contains(&capitals);
        run.len() >= MIN_TOKEN_CHARACTERS && is_mixed
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy_of(protocol: &str, list: &str) -> String {
        let source = toml::from_str(&format!("protocol = '{protocol}'\nformat = 'ini'")).unwrap();
        Copier { source: &source, found: &mut Found::default(), expand: &|_| None }.urls(list)
    }

    #[test]
    fn a_url_loses_only_its_password() {
        for (protocol, list, copy) in [
            (
                "go",
                "https://me:a@corp.test,https://b.test|direct",
                "https://corp.test,https://b.test|direct",
            ),
            (
                "python",
                "corp=https://me:a,b@c@corp.test/simple file:///w",
                "corp=https://corp.test/simple file:///w",
            ),
            (
                "npm",
                "https://corp.test/_packaging/feed@Local/npm/",
                "https://corp.test/_packaging/feed@Local/npm/",
            ),
            ("cargo", "ssh://git@corp.test:22/index", "ssh://git@corp.test:22/index"),
            ("python", "https://corp.test/aB3dE6gH9jK2mN5p/simple", NO_REGISTRY),
            ("go", "me:a@corp.test/go,off", "corp.test/go,off"),
            ("python", "https://corp.test/simple?key=1", NO_REGISTRY),
        ] {
            assert_eq!(copy_of(protocol, list), copy);
        }
    }

    #[test]
    fn no_password_survives_however_it_is_written() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces = ["hush", "/", "@", ":", "?", "#", "%2F", "é", "8", "://", "\"", "="];
        for _ in 0..3000 {
            let password: String =
                (0..random.usize(1..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            for scheme in ["https", "sparse+https", "s3"] {
                let url = format!("{scheme}://me:{password}hush@corp.test/simple");
                assert!(!copy_of("python", &url).contains("hush"), "{url}");
            }
        }
    }
}
