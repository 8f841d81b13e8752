//! The operator's AWS settings.

use std::path::PathBuf;

use bulkhead_config::HostEnv;
use ini::{Ini, ParseOption, Properties};

use crate::host_files::{TrustedPaths, read_text, variable};

/// With one of these, a profile makes the SDK run a program, or send a token that it finds in a file.
const POWERFUL_KEYS: [&str; 3] = ["credential_process", "role_arn", "sso_"];
/// The SDK refuses a chain that is a circle.
const MAX_SOURCE_PROFILES: usize = 16;

/// The config file and the credentials file.
pub fn files(host_env: &HostEnv) -> [PathBuf; 2] {
    [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")].map(
        |(name, usual)| {
            variable(name).map_or_else(
                || host_env.home.join(".aws").join(usual),
                |path| host_env.cwd.join(path),
            )
        },
    )
}

/// Their texts. A file that the box can write may hold only static keys.
pub fn read_files(trusted_paths: &TrustedPaths<'_>) -> Result<[String; 2], String> {
    let [config, credentials] = files(trusted_paths.host_env).map(|path| {
        let text = read_text(&path).unwrap_or_default();
        let key = POWERFUL_KEYS.iter().find(|key| text.to_lowercase().contains(*key));
        match key.filter(|_| trusted_paths.real_if_trusted(&path).is_none()) {
            Some(key) => Err(format!(
                "{} has `{key}`, and the box can write it; grant it only for reading",
                path.display()
            )),
            None => Ok(text),
        }
    });
    Ok([config?, credentials?])
}

/// The `credential_process` of the profile, and of those that it takes its keys from.
pub fn processes(trusted_paths: &TrustedPaths<'_>, profile: Option<&str>) -> Vec<String> {
    let first = profile
        .map(Into::into)
        .or_else(|| variable("AWS_PROFILE"))
        .unwrap_or_else(|| "default".into());
    let sources = std::iter::successors(Some(first), |profile| {
        setting(trusted_paths, profile, "source_profile")
    });
    sources
        .take(MAX_SOURCE_PROFILES)
        .filter_map(|profile| setting(trusted_paths, &profile, "credential_process"))
        .collect()
}

/// It is never taken from a file that the box can write.
pub(crate) fn setting(
    trusted_paths: &TrustedPaths<'_>,
    profile: &str,
    key: &str,
) -> Option<String> {
    let sections =
        sections(files(trusted_paths.host_env).map(|path| trusted_paths.read(&path)), profile);
    let entries = sections.iter().flat_map(Properties::iter);
    entries
        .filter(|(name, _)| name.eq_ignore_ascii_case(key))
        .map(|(_, value)| value.into())
        .next_back()
}

pub(crate) fn has_profile(host_env: &HostEnv, profile: &str) -> bool {
    !sections(files(host_env).map(|path| read_text(&path)), profile).is_empty()
}

fn sections(texts: [Option<String>; 2], profile: &str) -> Vec<Properties> {
    let options =
        || ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
    let parsed = texts.map(|text| Ini::load_from_str_opt(&text?, options()).ok());
    let is_its =
        |heading: &str| heading.strip_prefix("profile ").unwrap_or(heading).trim() == profile;
    let sections = parsed.into_iter().flatten().flatten();
    sections
        .filter(|(heading, _)| heading.as_deref().is_some_and(is_its))
        .map(|(_, section)| section)
        .collect()
}
