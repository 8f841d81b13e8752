//! The operator's secrets, and the placeholders that stand for them in the box.

pub(crate) mod aws;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;

use bulkhead_proto::text::{hex, random_hex};
use bulkhead_proto::v1::Secret;
use ring::digest::{SHA256, digest};

use crate::error::{ConfigError, Diagnostic};
use crate::model::{Config, Route, SecretSource, Target, TargetSecret};
use crate::source::read_text;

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
    /// placeholder, since the variable can hold only one.
    pub fn read_secrets(&self) -> Result<Vec<Credential>, ConfigError> {
        self.secrets_from(|name| std::env::var_os(name))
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
    ) -> Result<Vec<Credential>, ConfigError> {
        let mut placeholders = BTreeMap::<&str, String>::new();
        let mut credentials = Vec::new();
        for route in &self.routes {
            let secret = match route.source {
                SecretSource::Variable => {
                    secret(&route.variable, &route.name, variable(&route.variable))
                }
                _ => route.stored_secret().map(|secret| secret.text),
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
                variables.push((aws::KEY_ID_VARIABLE.into(), aws::PLACEHOLDER_KEY_ID.into()));
            }
        }
        variables
    }

    /// Reads a route's secret from its file again, since another program may renew it while the
    /// box runs.
    pub fn renewed_secret(&self, route: &str) -> Secret {
        let route = self.routes.iter().find(|known| known.name == route);
        let route = route.ok_or_else(|| Diagnostic::plain("the config has no such route"));
        route.and_then(Route::stored_secret).unwrap_or_else(|diagnostic| Secret {
            refused: Some(ConfigError::from(diagnostic).to_string()),
            ..Secret::default()
        })
    }
}

impl Route {
    fn stored_secret(&self) -> Result<Secret, Diagnostic> {
        match &self.source {
            SecretSource::Variable => {
                Err(Diagnostic::plain("a variable is read only at the start"))
            }
            SecretSource::Aws { profile, folder } => aws::read_profile(folder, profile),
            SecretSource::File(path) => {
                let text = read_text("secret file", path)?.trim().to_owned();
                if text.is_empty() || text.contains(char::is_control) {
                    let cause = format!("{} is empty, or has several lines", path.display());
                    let fix = format!("write the secret for `[{}]` on one line", self.name);
                    return Err(setup_failed(cause, &fix));
                }
                Ok(Secret { text, ..Secret::default() })
            }
        }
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
