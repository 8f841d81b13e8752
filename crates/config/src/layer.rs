//! What lies beneath and above a `box.toml`. Beneath are the defaults, the machine's config and the user's. Above is
//! what flags and presets add for one run. All are merged before any check, so they pass the same checks.

use std::path::{Path, PathBuf};

use bulkhead_policy_schema::Origin;
use bulkhead_proto::text::as_text;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::checkout::Checkout;
use crate::defaults::{self, DEFAULT_CONFIG};
use crate::document::{self, Table};
use crate::error::{ConfigError, Diagnostic, Span};
use crate::model::HostEnv;
use crate::paths::{PathBases, Resolved};
use crate::source::{Source, read_text};

pub const CONFIG_NAME: &str = "box.toml";
pub const POLICY_NAME: &str = "policy.dw";
pub const GRANTS_NAME: &str = "grants.dw";
/// In the user's config folder and in the state folder, this has a folder for each project.
pub const PROJECTS: &str = "projects";
/// These say which box it is, and so mean nothing for all boxes at once.
const KEYS_OF_ONE_BOX: [&str; 5] = ["box_dir", "defaults", "name", "policy", "skip_defaults"];

/// A box's own config, and how it was found.
#[derive(Debug, Clone)]
pub struct ConfigFile {
    pub path: PathBuf,
    /// Set for a project's box, and not for one that `--config` names.
    pub checkout: Option<Checkout>,
    /// The number and the box directory of a run that does not have the config's own.
    pub slot: Option<(u32, PathBuf)>,
}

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
    pub file: &'a ConfigFile,
    pub own: &'a Source,
    host_env: &'a HostEnv,
    /// The nearest comes first.
    beneath: Vec<(Source, String)>,
    above: Vec<(&'a Layer, String)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Precedence {
    Beneath,
    Optional,
    Above,
}

impl ConfigFile {
    pub fn named(path: &Path) -> Self {
        Self { path: path.into(), checkout: None, slot: None }
    }

    /// The folders whose config and policy this box takes, the machine's first.
    pub(crate) fn shared_folders<'e>(&self, host_env: &'e HostEnv) -> Vec<&'e PathBuf> {
        let users = self.checkout.as_ref().map(|_| &host_env.config_home);
        // A container has one box, and mounts that box's own files at the machine's folder.
        let is_own = |folder: &PathBuf| {
            let own = self.path.canonicalize().ok().filter(|_| self.checkout.is_none());
            own.is_some() && own == folder.join(CONFIG_NAME).canonicalize().ok()
        };
        [&host_env.machine_home].into_iter().chain(users).filter(|it| !is_own(it)).collect()
    }

    /// A policy's text, with the project's paths as this run has them.
    pub(crate) fn mapped(&self, policy: Source, host_env: &HostEnv) -> Result<Source, ConfigError> {
        let Some(checkout) = &self.checkout else { return Ok(policy) };
        Ok(Source { text: checkout.map_rules(&policy, &host_env.home)?, ..policy })
    }
}

impl<'a> LayerStack<'a> {
    pub fn new(
        file: &'a ConfigFile,
        own: &'a Source,
        host_env: &'a HostEnv,
        above: &'a [Layer],
    ) -> Result<Self, ConfigError> {
        let has_defaults = || Table::top(&document::parse(&own.text)?).flag("defaults");
        let has_defaults = has_defaults().map_err(|it| it.in_file(&own.as_typed, &own.text))?;
        let mut beneath = Vec::new();
        for folder in file.shared_folders(host_env).into_iter().rev() {
            let Some(layer) = read_shared("config file", folder, CONFIG_NAME)? else { continue };
            check_shared(&layer.text).map_err(|it| it.in_file(&layer.as_typed, &layer.text))?;
            beneath.push(layer);
        }
        if has_defaults == Some(true) {
            let name = PathBuf::from(defaults::NAME);
            beneath.push(Source {
                as_typed: name.clone(),
                path: name,
                text: DEFAULT_CONFIG.into(),
            });
        }
        let mut end = own.text.len();
        let mut pad = |text: &str| {
            let padded = " ".repeat(end + 1) + text;
            end = padded.len();
            padded
        };
        let texts: Vec<_> = beneath.iter().map(|source| pad(&source.text)).collect();
        let beneath = beneath.into_iter().zip(texts).collect();
        let above = above.iter().map(|layer| (layer, pad(&layer.tables))).collect();
        Ok(Self { file, own, host_env, beneath, above })
    }

    pub fn parse(&self) -> Result<Spanned<DeTable<'_>>, Diagnostic> {
        let mut merged = document::parse(&self.own.text)?;
        let beneath = self.beneath.iter().map(|(_, text)| (Precedence::Beneath, text));
        let above = self.above.iter().map(|(layer, text)| {
            (if layer.is_optional { Precedence::Optional } else { Precedence::Above }, text)
        });
        for (precedence, text) in beneath.chain(above) {
            merge(merged.get_mut(), document::parse(text)?.into_inner(), precedence)?;
        }
        Ok(merged)
    }

    /// The machine's, the user's and the default rules, each as a part to append to the box's own.
    pub fn shared_rules(&self, top: &Table<'_>) -> Result<String, ConfigError> {
        let mut rules = String::new();
        for folder in self.file.shared_folders(self.host_env) {
            if let Some(policy) = read_shared("policy file", folder, POLICY_NAME)? {
                let policy = self.file.mapped(policy, self.host_env)?;
                rules += &Origin::Binding.part(&as_text(&policy.as_typed), &policy.text);
            }
        }
        let defaults = defaults::rules(top).map_err(|diagnostic| self.locate(diagnostic))?;
        Ok(rules + &Origin::Defaults.part(defaults::NAME, &defaults))
    }

    /// Where the paths of the value at this span start.
    pub fn bases(&self, span: &Span) -> PathBases<'_> {
        let source = self.beneath_at(span).map_or(self.own, |(source, _)| source);
        PathBases {
            config_folder: source.path.parent().unwrap_or(&source.path),
            home: &self.host_env.home,
            checkout: self.file.checkout.as_ref().filter(|_| self.layer_at(span).is_none()),
        }
    }

    /// Where else a label's pattern at this span starts. A box can make a folder of its project a repository, and so
    /// a project, and the machine's and the user's labels must still cover what they covered there.
    pub fn enclosing_projects(&self, span: &Span) -> &[PathBuf] {
        let is_shared = self
            .beneath_at(span)
            .is_some_and(|(source, _)| source.path != Path::new(defaults::NAME));
        self.file.checkout.as_ref().filter(|_| is_shared).map_or(&[], |it| &it.enclosing)
    }

    /// Returns the run's layer that a span lies in, or `None` if it lies in a file.
    pub fn layer_at(&self, span: &Span) -> Option<&'a Layer> {
        let lies_in = |(layer, text): &&(&Layer, String)| {
            (text.len() - layer.tables.len()..=text.len()).contains(&span.start)
        };
        self.above.iter().find(lies_in).map(|(layer, _)| *layer)
    }

    pub fn is_optional(&self, span: &Span) -> bool {
        self.layer_at(span).is_some_and(|layer| layer.is_optional)
    }

    pub fn locate(&self, diagnostic: Diagnostic) -> ConfigError {
        let span = diagnostic.span().cloned().unwrap_or_default();
        match (self.layer_at(&span), self.beneath_at(&span)) {
            (Some(layer), _) => diagnostic.in_one_line(&layer.origin),
            (_, Some((source, start))) => diagnostic
                .at(&(span.start - start..span.end - start))
                .in_file(&source.as_typed, &source.text),
            _ => diagnostic.in_file(&self.own.as_typed, &self.own.text),
        }
    }

    /// The file beneath that a span lies in, and where its text starts.
    fn beneath_at(&self, span: &Span) -> Option<(&Source, usize)> {
        self.beneath.iter().find_map(|(source, text)| {
            let start = text.len() - source.text.len();
            (start..=text.len()).contains(&span.start).then_some((source, start))
        })
    }
}

/// `None` if there is no such file. A link that leads nowhere is an error, so that lost rules are noticed.
fn read_shared(kind: &str, folder: &Path, name: &str) -> Result<Option<Source>, Diagnostic> {
    let as_typed = folder.join(name);
    if as_typed.symlink_metadata().is_err_and(|it| it.kind() == std::io::ErrorKind::NotFound) {
        return Ok(None);
    }
    let text = read_text(kind, &as_typed)?;
    Ok(Some(Source { path: Resolved::new(as_typed.clone())?.path, as_typed, text }))
}

fn check_shared(text: &str) -> Result<(), Diagnostic> {
    let document = document::parse(text)?;
    let top = Table::top(&document);
    let agent = top.table("agent")?;
    let mut own =
        KEYS_OF_ONE_BOX.iter().filter_map(|key| top.get(key)).chain(agent.get("workspace"));
    let Some(entry) = own.next() else { return Ok(()) };
    let cause = format!("`{}` is for one box, and this file is for all", entry.full_key);
    Err(Diagnostic::new(cause, "move it to the project's box.toml").at(&entry.key.span))
}

fn merge<'a>(
    into: &mut DeTable<'a>,
    from: DeTable<'a>,
    precedence: Precedence,
) -> Result<(), Diagnostic> {
    for (key, value) in from {
        let Some(earlier) = into.get_mut(&key) else {
            into.insert(key, value);
            continue;
        };
        let span = value.span();
        let earlier_span = earlier.span();
        match (earlier.get_mut(), value.into_inner()) {
            (DeValue::Table(earlier), DeValue::Table(later)) => merge(earlier, later, precedence)?,
            (DeValue::Array(earlier), DeValue::Array(later)) if key.get_ref() != "command" => {
                for item in later {
                    if !earlier.iter().any(|known| word(known) == word(&item)) {
                        earlier.push(item);
                    }
                }
            }
            (old, new) if precedence == Precedence::Above && old.same_type(&new) => {
                *earlier = Spanned::new(span, new)
            }
            // A list or a table of one file would be lost behind the other file's mistake.
            (old, new) if precedence == Precedence::Beneath && is_plain(old) != is_plain(&new) => {
                let cause = format!("`{}` is a list or a table in another config", key.get_ref());
                let span = if is_plain(old) { earlier_span } else { span };
                return Err(Diagnostic::new(cause, "write it so here too").at(&span));
            }
            // If the file's value has the wrong type it stays, so that the checks report it.
            _ => {}
        }
    }
    Ok(())
}

fn is_plain(value: &DeValue<'_>) -> bool {
    !value.is_table() && !value.is_array()
}

fn word<'a>(item: &'a Spanned<DeValue<'_>>) -> Option<&'a str> {
    item.get_ref().as_str().or_else(|| Some(item.get_ref().as_integer()?.as_str()))
}
