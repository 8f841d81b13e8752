//! The state that the readers of all tables share while a config loads.

use std::path::Path;

use crate::document::Text;
use crate::error::{Diagnostic, Span};
use crate::forbidden::CredentialStores;
use crate::layer::LayerStack;
use crate::model::{HostEnv, LinkedPath};
use crate::paths::Resolved;

pub(crate) struct LoadContext<'a> {
    pub host_env: &'a HostEnv,
    pub stack: &'a LayerStack<'a>,
    pub box_dir: &'a Path,
    pub config: &'a Resolved,
    pub policy: Option<&'a Resolved>,
    pub stores: CredentialStores,
    pub secret_files: Vec<Resolved>,
    pub warnings: Vec<String>,
    pub linked: Vec<LinkedPath>,
}

impl LoadContext<'_> {
    /// If the path leads through a symbolic link, warns of that and keeps the path for
    /// `check_links`.
    pub fn note_links(&mut self, key: &str, text: &Text<'_>, resolved: &Resolved) {
        if resolved.through_link().is_some() {
            let subject = self.warn_of_link(key, text, resolved);
            self.linked.push(LinkedPath {
                subject,
                span: text.span.clone(),
                resolved: resolved.clone(),
            });
        }
    }

    /// Turns an error into `None` if the value came from an optional layer. Any other error is
    /// passed on.
    pub fn skip_if_optional<T>(
        &self,
        span: &Span,
        checked: Result<T, Diagnostic>,
    ) -> Result<Option<T>, Diagnostic> {
        match checked {
            Err(_) if self.stack.is_optional(span) => Ok(None),
            checked => checked.map(Some),
        }
    }

    /// Warns of a link, unless the entry came from a layer. Returns the words that name the
    /// entry.
    pub fn warn_of_link(&mut self, key: &str, text: &Text<'_>, resolved: &Resolved) -> String {
        let subject = format!("{key} \"{}\"", text.value);
        let target = resolved.path.display();
        if self.stack.layer_at(&text.span).is_none() {
            self.warnings.push(format!("{subject} leads through a symbolic link to {target}"));
        }
        subject
    }
}
