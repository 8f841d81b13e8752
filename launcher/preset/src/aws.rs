//! The operator's AWS settings.

use std::path::PathBuf;

use bulkhead_config::HostEnv;
use ini::{Ini, ParseOption, Properties};

use crate::host_files::{TrustedPaths, read_text, variable};

/// With one of these, a profile makes the SDK run a program, or send a token that it finds in a file.
const POWERFUL_KEYS: [&str; 3] = ["credential_process", "role_arn", "sso_"];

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

/// The profile's sections, in either file.
pub(crate) fn sections(host_env: &HostEnv, profile: &str) -> Vec<Properties> {
    let options =
        || ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
    let parsed =
        files(host_env).map(|path| Ini::load_from_str_opt(&read_text(&path)?, options()).ok());
    let is_its =
        |heading: &str| heading.strip_prefix("profile ").unwrap_or(heading).trim() == profile;
    let sections = parsed.into_iter().flatten().flatten();
    sections
        .filter(|(heading, _)| heading.as_deref().is_some_and(is_its))
        .map(|(_, section)| section)
        .collect()
}
