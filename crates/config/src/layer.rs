//! The settings that flags and presets add to `box.toml` for one run. They are merged in before any
//! check, so they pass the same checks as the file.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::document;
use crate::error::{ConfigError, Diagnostic, Span};

#[derive(Debug, Clone, Default)]
pub struct Layer {
    /// What an error calls this layer, such as `--publish 80`.
    pub origin: String,
    /// TOML in the format of `box.toml`. An array adds to the file's, except that `command` replaces it.
    pub tables: String,
    /// Rules to append to the policy.
    pub rules: String,
    /// An optional layer never overrides the file. A grant, a root or a credential of it that
    /// fails a check is left out, and is not an error.
    pub is_optional: bool,
}

/// The file and its layers. Each layer's text is padded to start where the one before it ends, so a
/// span tells where its value came from.
pub(crate) struct LayerStack<'a> {
    file: &'a str,
    layers: Vec<(&'a Layer, String)>,
}

impl<'a> LayerStack<'a> {
    pub fn new(file: &'a str, layers: &'a [Layer]) -> Self {
        let mut end = file.len();
        let pad = |layer: &'a Layer| {
            let padded = " ".repeat(end + 1) + &layer.tables;
            end = padded.len();
            (layer, padded)
        };
        Self { file, layers: layers.iter().map(pad).collect() }
    }

    pub fn parse(&self) -> Result<Spanned<DeTable<'_>>, Diagnostic> {
        let mut merged = document::parse(self.file)?;
        for (layer, text) in &self.layers {
            merge(merged.get_mut(), document::parse(text)?.into_inner(), layer.is_optional);
        }
        Ok(merged)
    }

    /// Returns the layer that a span lies in, or `None` if it lies in the file itself.
    pub fn layer_at(&self, span: &Span) -> Option<&'a Layer> {
        if span.start <= self.file.len() {
            return None;
        }
        self.layers.iter().find(|(_, text)| span.start <= text.len()).map(|(layer, _)| *layer)
    }

    pub fn is_optional(&self, span: &Span) -> bool {
        self.layer_at(span).is_some_and(|layer| layer.is_optional)
    }

    pub fn locate(&self, diagnostic: Diagnostic, file: &Path) -> ConfigError {
        match diagnostic.span().and_then(|span| self.layer_at(span)) {
            Some(layer) => diagnostic.in_one_line(&layer.origin),
            None => diagnostic.in_file(file, self.file),
        }
    }
}

fn merge<'a>(into: &mut DeTable<'a>, from: DeTable<'a>, is_optional: bool) {
    for (key, value) in from {
        let Some(earlier) = into.get_mut(&key) else {
            into.insert(key, value);
            continue;
        };
        let span = value.span();
        match (earlier.get_mut(), value.into_inner()) {
            (DeValue::Table(earlier), DeValue::Table(later)) => merge(earlier, later, is_optional),
            (DeValue::Array(earlier), DeValue::Array(later)) if key.get_ref() != "command" => {
                for item in later {
                    if !earlier.iter().any(|known| word(known) == word(&item)) {
                        earlier.push(item);
                    }
                }
            }
            // If the file's value has the wrong type it stays, so that the checks report it.
            (old, new) if !is_optional && old.same_type(&new) => *earlier = Spanned::new(span, new),
            _ => {}
        }
    }
}

fn word<'a>(item: &'a Spanned<DeValue<'_>>) -> Option<&'a str> {
    item.get_ref().as_str().or_else(|| Some(item.get_ref().as_integer()?.as_str()))
}
