//! What one run adds to `box.toml`. It is merged before any check, so it passes the same ones.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::document;
use crate::error::{ConfigError, Problem, Span};

#[derive(Debug, Clone, Default)]
pub struct Layer {
    /// Names it in a refusal, as in `--publish 80`.
    pub origin: String,
    /// TOML in the format of `box.toml`. An array adds to the file's, except that `command` replaces it.
    pub tables: String,
    /// For the end of the policy.
    pub rules: String,
    /// The file's own values win, and a grant, a root or a credential that cannot be had is left out.
    pub is_offer: bool,
}

/// The file and its layers. Each layer's text is padded to start where the one before it ends, so a
/// span tells where its value came from.
pub(crate) struct Stack<'a> {
    file: &'a str,
    layers: Vec<(&'a Layer, String)>,
}

impl<'a> Stack<'a> {
    pub fn new(file: &'a str, layers: &'a [Layer]) -> Self {
        let mut end = file.len();
        let pad = |layer: &'a Layer| {
            let padded = " ".repeat(end + 1) + &layer.tables;
            end = padded.len();
            (layer, padded)
        };
        Self { file, layers: layers.iter().map(pad).collect() }
    }

    pub fn parse(&self) -> Result<Spanned<DeTable<'_>>, Problem> {
        let mut merged = document::parse(self.file)?;
        for (layer, text) in &self.layers {
            merge(merged.get_mut(), document::parse(text)?.into_inner(), layer.is_offer);
        }
        Ok(merged)
    }

    /// `None` for the file itself.
    pub fn layer_at(&self, span: &Span) -> Option<&'a Layer> {
        let found = self.layers.iter().find(|(_, text)| span.start <= text.len());
        found.filter(|_| span.start > self.file.len()).map(|(layer, _)| *layer)
    }

    pub fn is_offer(&self, span: &Span) -> bool {
        self.layer_at(span).is_some_and(|layer| layer.is_offer)
    }

    pub fn locate(&self, problem: Problem, file: &Path) -> ConfigError {
        match problem.span().and_then(|span| self.layer_at(span)) {
            Some(layer) => problem.in_one_line(&layer.origin),
            None => problem.in_file(file, self.file),
        }
    }
}

fn merge<'a>(into: &mut DeTable<'a>, from: DeTable<'a>, is_offer: bool) {
    for (key, value) in from {
        let Some(earlier) = into.get_mut(&key) else {
            into.insert(key, value);
            continue;
        };
        let span = value.span();
        match (earlier.get_mut(), value.into_inner()) {
            (DeValue::Table(earlier), DeValue::Table(later)) => merge(earlier, later, is_offer),
            (DeValue::Array(earlier), DeValue::Array(later)) if key.get_ref() != "command" => {
                for item in later {
                    if !earlier.iter().any(|known| word(known) == word(&item)) {
                        earlier.push(item);
                    }
                }
            }
            // A value of the wrong type stays, to be reported.
            (old, new) if !is_offer && old.same_type(&new) => *earlier = Spanned::new(span, new),
            _ => {}
        }
    }
}

fn word<'a>(item: &'a Spanned<DeValue<'_>>) -> Option<&'a str> {
    item.get_ref().as_str().or_else(|| Some(item.get_ref().as_integer()?.as_str()))
}
