//! An agent's log-in: where the agent keeps it on the host, and how it is renewed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, Deserialize, Serialize)]
pub struct Login {
    /// The command with which the user logs in.
    pub program: String,
    pub store: Store,
    /// The locks that the agent holds while it renews, in its order.
    pub locks: Vec<Lock>,
    pub format: LoginFormat,
}

/// What holds the log-in, as a JSON document.
#[derive(Debug, Clone, Deserialize, Serialize)]
pub enum Store {
    File(PathBuf),
    /// An item of the macOS keychain.
    Keychain {
        service: String,
        account: String,
    },
}

#[derive(Debug, Clone, Deserialize, Serialize)]
pub enum Lock {
    /// Whoever creates the folder has the lock, and keeps its time fresh.
    Folder(PathBuf),
    /// `flock(2)` on the file.
    File(PathBuf),
}

/// The first five are JSON pointers into the store.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct LoginFormat {
    pub access: String,
    pub refresh: String,
    /// The OpenID token.
    pub identity: Option<String>,
    /// Milliseconds since 1970. Without it, the access token is a JWT that says when it expires.
    pub expires: Option<String>,
    /// An RFC 3339 date.
    pub renewed: Option<String>,
    pub token_url: String,
    /// The token server takes a form, and not JSON.
    #[serde(default)]
    pub takes_a_form: bool,
    /// What a renewal sends beside the grant. A value that starts with `/` is a pointer into the store.
    pub parameters: BTreeMap<String, String>,
}

impl Store {
    /// The arguments with which `security` prints a keychain item.
    pub fn find_in_keychain<'a>(service: &'a str, account: &'a str) -> [&'a str; 6] {
        ["find-generic-password", "-w", "-s", service, "-a", account]
    }
}

impl LoginFormat {
    pub fn expiry(&self, store: &Value) -> Option<SystemTime> {
        let since_1970 = match &self.expires {
            Some(pointer) => Duration::from_millis(store.pointer(pointer)?.as_f64()? as u64),
            None => {
                Duration::from_secs(claims(text_at(store, &self.access)?)?.get("exp")?.as_u64()?)
            }
        };
        SystemTime::UNIX_EPOCH.checked_add(since_1970)
    }
}

/// The string at a JSON pointer, unless it is blank.
pub fn text_at<'a>(document: &'a Value, pointer: &str) -> Option<&'a str> {
    document.pointer(pointer)?.as_str().filter(|text| !text.trim().is_empty())
}

/// What a JWT says. The signature is not checked, since the token comes from the user's own store.
pub fn claims(token: &str) -> Option<Value> {
    let encoded = token.split('.').nth(1)?.trim_end_matches('=');
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
}
