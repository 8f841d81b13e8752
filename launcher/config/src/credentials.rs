//! The operator's secrets, and the placeholders that stand for them in the box.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;

use bulkhead_wire::text::random_hex;

use crate::error::{ConfigError, Problem};
use crate::model::{Config, Route, Target, TargetSecret};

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
    /// One credential for each route, in order, from this process's environment. Routes that share
    /// a variable share a placeholder, since the variable can hold only one.
    pub fn read_secrets(&self) -> Result<Vec<Credential>, ConfigError> {
        self.secrets_from(|name| std::env::var_os(name))
    }

    /// For each telemetry target, in order, the value of the header that carries its secret.
    pub fn read_target_secrets(&self) -> Result<Vec<Option<String>>, ConfigError> {
        let read = |target: &Target| {
            let Some((_, Some(TargetSecret { variable, prefix, .. }))) = target.otlp() else {
                return Ok(None);
            };
            let secret =
                secret(variable, &format!("telemetry.{}", target.name), std::env::var_os(variable));
            Ok(Some(format!(
                "{prefix}{}",
                secret.map_err(|problem| problem.in_file(&self.source.as_typed, ""))?
            )))
        };
        self.targets.iter().map(read).collect()
    }

    pub(crate) fn secrets_from(
        &self,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Vec<Credential>, ConfigError> {
        let mut by_variable = BTreeMap::<&str, Credential>::new();
        let mut credentials = Vec::new();
        for route in &self.routes {
            let credential = match by_variable.get(&*route.variable) {
                Some(shared) => shared.clone(),
                None => credential(route, variable(&route.variable))
                    .map_err(|problem| problem.in_file(&self.source.as_typed, ""))?,
            };
            by_variable.insert(&route.variable, credential.clone());
            credentials.push(credential);
        }
        Ok(credentials)
    }
}

fn credential(route: &Route, value: Option<OsString>) -> Result<Credential, Problem> {
    let secret = secret(&route.variable, &format!("egress.{}", route.name), value)?;
    let random = random_hex::<32>()
        .map_err(|error| Problem::plain(format!("credential setup failed: {error}")))?;
    Ok(Credential { secret, placeholder: format!("{}{random}", route.phantom_prefix) })
}

fn secret(variable: &str, table: &str, value: Option<OsString>) -> Result<String, Problem> {
    let refuse = |reason: &str| {
        Problem::new(
            format!("credential setup failed: credential variable {variable} {reason}"),
            format!("export {variable} with the secret for `[{table}]`, on one line"),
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
