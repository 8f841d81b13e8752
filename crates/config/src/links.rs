//! Refuses a config in which the box could choose, by what it writes, what its next run is given.

use std::path::PathBuf;

use crate::error::{ConfigError, Diagnostic};
use crate::model::{Config, LinkedPath};
use crate::paths::strictly_inside;
use crate::{checkpoints, secret_sources};

impl Config {
    /// Repeats the checks on links, replacement checkpoints and secret sources, with the further roots that
    /// the policy names.
    pub fn check_links_under<'a>(
        &'a self,
        roots: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<(), ConfigError> {
        check_links(self, roots)
            .map_err(|diagnostic| diagnostic.in_file(&self.source.as_typed, &self.source.text))
    }
}

/// Refuses a link that sits in a writable folder and leads out of it. The box could have made
/// that link, and so one run could choose what the next is granted.
pub(crate) fn check_links<'a>(
    config: &'a Config,
    roots: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<(), Diagnostic> {
    let grants = config.tables().flat_map(|table| &table.grants);
    let granted = grants.filter(|grant| grant.writes()).map(|grant| &grant.path);
    let writable: Vec<_> =
        granted.chain(&config.roots).chain([&config.workspace]).chain(roots).collect();
    checkpoints::check_not_writable(config, &writable)?;
    secret_sources::check_not_writable(&config.routes, &writable)?;
    for LinkedPath { subject, span, resolved } in &config.linked {
        for link in &resolved.links {
            let mut around =
                writable.iter().filter(|place| strictly_inside(link, place)).peekable();
            let Some(place) = around.peek().map(|place| place.display()) else { continue };
            if !around.any(|place| resolved.path.starts_with(place)) {
                let link = link.display();
                let cause = format!(
                    "{link} is a symbolic link that leads out of {place}, where the box may have \
                     made it"
                );
                let fix = format!("if you mean {}, write that path", resolved.path.display());
                return Err(Diagnostic::new(cause, fix).refusing(subject).at(span));
            }
        }
    }
    Ok(())
}
