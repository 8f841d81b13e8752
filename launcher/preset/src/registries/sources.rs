//! The types of `data/registries.toml`.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sources {
    pub authorities: Vec<String>,
    pub source: Vec<Source>,
}

/// Where a tool has its settings, and which of them the box gets.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Source {
    #[serde(default)]
    pub protocol: Protocol,
    pub format: Format,
    #[serde(default)]
    pub files: Vec<File>,
    /// The settings that name registries.
    #[serde(default)]
    pub urls: Vec<String>,
    /// The settings that are copied as they are.
    #[serde(default)]
    pub keep: Vec<String>,
    /// The settings of which only the name is copied.
    #[serde(default)]
    pub mask: Vec<String>,
    /// The settings that name the file of a company's authority.
    #[serde(default)]
    pub authorities: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    /// A file, or a folder of them, in the operator's home and in the box's. The box reads one outside the home itself.
    pub name: String,
    /// Other places where the operator may have it. The first that exists counts.
    #[serde(default)]
    pub from: Vec<String>,
    /// Settings that only the box's copy has.
    #[serde(default)]
    pub add: BTreeMap<String, String>,
}

/// How a registry lays out its downloads.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Protocol {
    Cargo,
    /// Plain files below one URL.
    #[default]
    Files,
    Go,
    Maven,
    Npm,
    Python,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    Gradle,
    Ini,
    Maven,
    Toml,
    Variables,
    /// Lines of a tool and its versions.
    Versions,
    Yaml,
    /// Lines of a quoted name and value, as Yarn 1 has them.
    Yarn,
}

/// Whether one of the patterns names the setting to which these keys lead.
pub(super) fn is_named(patterns: &[String], keys: &[&str]) -> bool {
    let plain = |text: &str| text.to_lowercase().replace('_', "-");
    let keys: Vec<_> = keys.iter().map(|key| plain(key)).collect();
    patterns.iter().any(|pattern| {
        pattern.split(' ').count() == keys.len()
            && plain(pattern).split(' ').zip(&keys).all(|(pattern, key)| fits(pattern, key))
    })
}

fn fits(pattern: &str, key: &str) -> bool {
    let Some((start, after)) = pattern.split_once('*') else { return pattern == key };
    key.strip_prefix(start).is_some_and(|rest| {
        (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|end| fits(after, end))
    })
}
