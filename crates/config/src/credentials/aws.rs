//! Reads the static keys of an AWS profile. The files hold secrets, so no error quotes them.

use std::path::Path;

use bulkhead_proto::v1::Secret;
use ini::{Ini, ParseOption};

use super::setup_failed;
use crate::error::Diagnostic;
use crate::source::read_text;

pub(crate) const KEY_ID_VARIABLE: &str = "AWS_ACCESS_KEY_ID";
pub(crate) const SECRET_KEY_VARIABLE: &str = "AWS_SECRET_ACCESS_KEY";
/// The fake key id that the box gets, since an SDK sends no request without one. The gateway
/// replaces every signature that is made with it.
pub(crate) const PLACEHOLDER_KEY_ID: &str = "BULKHEADPLACEHOLDER0";

/// With any of these, the SDKs would use other keys than the profile's static ones.
const INDIRECT_KEYS: [&str; 4] = ["credential_process", "role_arn", "sso_session", "sso_start_url"];

/// `folder` is `~/.aws`.
pub(crate) fn read_profile(folder: &Path, profile: &str) -> Result<Secret, Diagnostic> {
    let credentials = settings(&folder.join("credentials"), &[profile])?;
    let heading = format!("profile {profile}");
    let headings = if profile == "default" { vec![&heading, profile] } else { vec![&*heading] };
    let config = settings(&folder.join("config"), &headings)?;
    let refuse = |reason: String| {
        let fix = format!(
            "put `aws_access_key_id` and `aws_secret_access_key` under [{profile}] in {}",
            folder.join("credentials").display()
        );
        setup_failed(format!("the AWS profile {profile} {reason}"), &fix)
    };
    let mut keys = credentials.iter().chain(&config).map(|(key, _)| key.as_str());
    if let Some(key) = keys.find(|key| INDIRECT_KEYS.contains(key)) {
        return Err(refuse(format!("has `{key}`, and only static keys are supported")));
    }
    let keys_in = |settings: &Vec<(String, String)>| {
        let value = |name| Some(settings.iter().rfind(|(key, _)| key == name)?.1.clone());
        Some(Secret {
            aws_key_id: value("aws_access_key_id")?,
            text: value("aws_secret_access_key")?,
            aws_session_token: value("aws_session_token"),
            refused: None,
        })
    };
    [credentials, config].iter().find_map(keys_in).ok_or_else(|| refuse("has no keys".into()))
}

/// Returns the keys and values under any of `headings`. A missing file counts as empty.
fn settings(path: &Path, headings: &[&str]) -> Result<Vec<(String, String)>, Diagnostic> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let options = ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
    let file = Ini::load_from_str_opt(&read_text("AWS file", path)?, options).map_err(|error| {
        setup_failed(
            format!("{} is not valid near line {}", path.display(), error.line),
            "correct it",
        )
    })?;
    let is_wanted = |heading: &str| {
        headings.iter().any(|wanted| wanted.split_whitespace().eq(heading.split_whitespace()))
    };
    let sections = file.iter().filter(|(heading, _)| heading.is_some_and(is_wanted));
    let pairs =
        sections.flat_map(|(_, section)| section.iter()).filter(|(_, value)| !value.is_empty());
    Ok(pairs.map(|(key, value)| (key.to_ascii_lowercase(), value.into())).collect())
}
