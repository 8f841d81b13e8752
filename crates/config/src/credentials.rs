//! The operator's secrets, and the placeholders that stand for them in the box.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use bulkhead_proto::text::{hex, random_hex};
use ring::digest::{SHA256, digest};

use crate::error::{ConfigError, Diagnostic};
use crate::model::{Config, Route, SecretSource, Target, TargetSecret};
use crate::source::read_text;

const AWS_KEY_ID_VARIABLE: &str = "AWS_ACCESS_KEY_ID";
pub(crate) const AWS_SECRET_KEY_VARIABLE: &str = "AWS_SECRET_ACCESS_KEY";
/// The fake key id that the box gets, since an SDK sends no request without one. The gateway
/// replaces every signature that is made with it.
const AWS_PLACEHOLDER_KEY_ID: &str = "BULKHEADPLACEHOLDER0";

#[derive(Clone)]
pub struct Credential {
    pub secret: String,
    /// The route's prefix and 64 random hexadecimal digits, new in every run.
    pub placeholder: String,
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Credential").finish_non_exhaustive()
    }
}

impl Config {
    /// Returns one credential for each route, in order. Routes that share a variable share a
    /// placeholder, since the variable can hold only one. `fetch` gives a secret for which a program must run.
    pub fn read_secrets(
        &self,
        fetch: impl FnMut(&Route) -> Result<String, String>,
    ) -> Result<Vec<Credential>, ConfigError> {
        self.secrets_from(|name| std::env::var_os(name), fetch)
    }

    /// Returns, for each telemetry target in order, the value of the header that carries its
    /// secret.
    pub fn read_target_secrets(&self) -> Result<Vec<Option<String>>, ConfigError> {
        let read = |target: &Target| {
            let Some((_, Some(TargetSecret { variable, prefix, .. }))) = target.otlp() else {
                return Ok(None);
            };
            let secret =
                secret(variable, &format!("telemetry.{}", target.name), std::env::var_os(variable));
            Ok(Some(format!(
                "{prefix}{}",
                secret.map_err(|diagnostic| diagnostic.in_file(&self.source.as_typed, ""))?
            )))
        };
        self.targets.iter().map(read).collect()
    }

    pub(crate) fn secrets_from(
        &self,
        variable: impl Fn(&str) -> Option<OsString>,
        mut fetch: impl FnMut(&Route) -> Result<String, String>,
    ) -> Result<Vec<Credential>, ConfigError> {
        let mut placeholders = BTreeMap::<&str, String>::new();
        let mut credentials = Vec::new();
        for route in &self.routes {
            let secret = match &route.source {
                SecretSource::Variable => {
                    secret(&route.variable, &route.name, variable(&route.variable))
                }
                SecretSource::File(path) => route.read_file(path),
                SecretSource::Found(secret) => Ok(secret.0.clone()),
                // A log-in is read when it is first used, so that no start waits for a renewal.
                SecretSource::Login(_) => Ok("unread".into()),
                SecretSource::Aws { .. } | SecretSource::Command(_) => {
                    fetch(route).map_err(|cause| {
                        Diagnostic::plain(format!("credential setup failed: {cause}"))
                    })
                }
            };
            let located = |diagnostic: Diagnostic| diagnostic.in_file(&self.source.as_typed, "");
            let random =
                random_hex::<32>().map_err(|error| located(setup_failed(error, "try again")))?;
            let placeholder = placeholders
                .entry(&route.variable)
                .or_insert(format!("{}{random}", route.phantom_prefix));
            credentials.push(Credential {
                secret: secret.map_err(located)?,
                placeholder: placeholder.clone(),
            });
        }
        Ok(credentials)
    }

    /// Replaces each random placeholder with one that follows from `seed`. Runs that share an agent's settings need the
    /// same ones, since those settings may hold a placeholder.
    pub fn derive_placeholders(&self, credentials: &mut [Credential], seed: &str) {
        for (route, credential) in self.routes.iter().zip(credentials) {
            let digits = hex(digest(&SHA256, format!("{seed} {}", route.variable).as_bytes()));
            let prefix = credential.placeholder.len().saturating_sub(digits.len());
            credential.placeholder.replace_range(prefix.., &digits);
        }
    }

    /// Returns the environment variables that the box gets in place of `credentials`.
    pub fn placeholders(&self, credentials: &[Credential]) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        for (route, credential) in self.routes.iter().zip(credentials) {
            variables.push((route.variable.clone(), credential.placeholder.clone()));
            if let SecretSource::Aws { .. } = route.source {
                variables.push((AWS_KEY_ID_VARIABLE.into(), AWS_PLACEHOLDER_KEY_ID.into()));
            }
        }
        variables
    }

    /// Reads a route's secret from its file again, since another program may renew it while the
    /// box runs. Returns `None` if it has no file.
    pub fn reread_secret_file(&self, route: &str) -> Option<Result<String, ConfigError>> {
        let route = self.routes.iter().find(|known| known.name == route)?;
        let SecretSource::File(path) = &route.source else { return None };
        Some(route.read_file(path).map_err(ConfigError::from))
    }
}

impl Route {
    /// Whether a program may have to give its secret while the box runs.
    pub fn is_fetched(&self) -> bool {
        match &self.source {
            SecretSource::Aws { .. } | SecretSource::Login(_) => true,
            SecretSource::Command(command) => command.lasts.is_some(),
            _ => false,
        }
    }

    fn read_file(&self, path: &Path) -> Result<String, Diagnostic> {
        let text = read_text("secret file", path)?.trim().to_owned();
        if text.is_empty() || text.contains(char::is_control) {
            let cause = format!("{} is empty, or has several lines", path.display());
            let fix = format!("write the secret for `[{}]` on one line", self.name);
            return Err(setup_failed(cause, &fix));
        }
        Ok(text)
    }
}

fn setup_failed(cause: impl fmt::Display, fix: &str) -> Diagnostic {
    Diagnostic::new(format!("credential setup failed: {cause}"), fix)
}

fn secret(variable: &str, table: &str, value: Option<OsString>) -> Result<String, Diagnostic> {
    let refuse = |reason: &str| {
        setup_failed(
            format!("credential variable {variable} {reason}"),
            &format!("export {variable} with the secret for `[{table}]`, on one line"),
        )
    };
    let secret = value.unwrap_or_default().into_string().map_err(|_| refuse("is not UTF-8"))?;
    if secret.trim().is_empty() {
        return Err(refuse("is not set, or holds only whitespace"));
    }
    if secret.contains(char::is_control) {
        return Err(refuse("holds a control character, such as a line ending"));
    }
    Ok(secret)
}
