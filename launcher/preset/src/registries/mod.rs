//! Carries the operator's package settings into the box, and permits downloads from the registries that they name.
//! Without that, a private package's name would go to the public registry, where anyone can publish under it.
//!
//! A registry's password stays outside. The gateway adds it to the downloads from that registry, and to nothing else.

mod authorities;
mod copy;
mod downloads;
mod formats;
mod gradle;
mod logins;
mod sources;

use std::collections::BTreeMap;
use std::path::Path;

use bulkhead_audit_log::{Lack, allow_command};
use bulkhead_proto::MASK;
use serde_json::Value;

use crate::host_files::{TrustedPaths, children, shown, variable};
use crate::overlay::PresetOverlay;
use crate::tool_settings::{Setting, ToolSettings};
use crate::variables::Variables;
use crate::{Result, quoting};
use copy::{Copier, Found};
use formats::Table;
use logins::Settings;
use sources::{File, Format, Protocol, Source, Sources};

/// Stands for a file that is not valid. No tool takes it, so none turns to a public registry.
const NOT_VALID: &str =
    "[ Bulkhead cannot read the user's own file, and has said so at the start.\n";

struct Reader<'a> {
    overlay: &'a mut PresetOverlay,
    trusted_paths: &'a TrustedPaths<'a>,
    /// What `data/registries.toml` can name beside the operator's variables.
    places: &'a BTreeMap<&'a str, String>,
    found: Found,
}

/// Returns the files for the box's home.
pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    places: &BTreeMap<&str, String>,
) -> Result<ToolSettings> {
    let sources: Sources = toml::from_str(include_str!("../../data/registries.toml"))?;
    let variables = Variables::new(Vec::new(), Vec::new());
    let all = Table::from_iter(
        variables.named(&["*".into()]).into_iter().map(|(name, value)| (name, value.into())),
    );
    let authorities = variables.named(&sources.authorities).into_iter().map(|(_, path)| path);
    let found = Found { authorities: authorities.collect(), ..Found::default() };
    let mut reader = Reader { overlay, trusted_paths, places, found };

    let mut copies = BTreeMap::new();
    for source in &sources.source {
        for file in &source.files {
            copies.extend(reader.copy_files(source, file));
        }
    }
    // A variable wins over a file, so its password is found last.
    for source in sources.source.iter().filter(|it| it.format == Format::Variables) {
        for (name, value) in reader.copy_table(source, &all, None) {
            reader.overlay.env.extend(value.as_str().map(|value| (name, value.into())));
        }
        reader.warn_of_withheld("your variables");
    }

    let Reader { overlay, found, .. } = reader;
    let netrc = trusted_paths.path(&variable("NETRC").unwrap_or_else(|| "~/.netrc".into()));
    downloads::add_to_overlay(overlay, &found, &trusted_paths.read(&netrc).unwrap_or_default());
    authorities::add_to_overlay(overlay, trusted_paths, &found.authorities);
    // Such a folder may hold more than packages, so it is not granted unasked.
    let folders = found.folders.iter().filter_map(|folder| trusted_paths.real_if_trusted(folder));
    for folder in folders.filter(|folder| !folder.starts_with("/usr")) {
        let folder = shown(&folder, trusted_paths.host_env);
        let command = allow_command(Lack::Permit, "fs:read", &folder, None);
        overlay.warnings.extend(command.map(|command| {
            format!("your settings take packages from {folder}, which the box cannot see; to allow it: {command}")
        }));
    }
    Ok(copies)
}

impl Reader<'_> {
    fn copy_files(&mut self, source: &Source, file: &File) -> Vec<(String, Setting)> {
        let place = |name: &str| self.places.get(name).cloned();
        let elsewhere = file
            .from
            .iter()
            .filter_map(|it| quoting::expand(it, |name| place(name).or_else(|| variable(name))));
        let mut paths = elsewhere.chain([file.name.clone()]).map(|it| self.trusted_paths.path(&it));
        let added = file
            .add
            .iter()
            .filter_map(|(key, value)| Some((key.clone(), quoting::expand(value, place)?.into())));
        let added = Table::from_iter(added);
        let originals = match paths.find(|path| path.exists()) {
            Some(folder) if folder.is_dir() => {
                let name =
                    |path: &Path| Some(format!("{}/{}", file.name, path.file_name()?.to_str()?));
                let files = children(&folder).into_iter().filter(|path| path.is_file());
                files.filter_map(|path| Some((name(&path)?, path))).collect()
            }
            Some(path) => vec![(file.name.clone(), path)],
            None => Vec::new(),
        };

        let mut copies = Vec::new();
        for (name, path) in originals {
            let place = shown(&path, self.trusted_paths.host_env);
            let setting = if self.trusted_paths.real_if_trusted(&path).is_none() {
                self.overlay.warnings.push(format!(
                    "the box may be able to change {place}, so its registries get no permit and no password"
                ));
                // The box follows it with its own rights.
                let real =
                    path.canonicalize().ok().filter(|real| self.trusted_paths.is_writable(real));
                Setting::Link(real.unwrap_or(path))
            } else if let Some(text) = self.copy_file(source, &path, &added) {
                Setting::Text(text)
            } else {
                self.overlay.warnings.push(format!(
                    "{place} is not valid, so its tool fails in the box; correct that file"
                ));
                Setting::Text(NOT_VALID.into())
            };
            copies.push((name, setting));
            self.warn_of_withheld(&place);
        }
        if copies.is_empty() && !added.is_empty() {
            let text = formats::write(source.format, &added);
            copies.extend(text.map(|text| (file.name.clone(), Setting::Text(text))));
        }
        copies.retain(|(name, setting)| {
            name.starts_with("~/") && !matches!(setting, Setting::Text(text) if text.is_empty())
        });
        copies
    }

    /// The caller has checked that the box cannot change the file.
    fn copy_file(&mut self, source: &Source, path: &Path, added: &Table) -> Option<String> {
        // It may be a device, as with `npm --userconfig /dev/null`.
        let bytes = if path.is_file() { std::fs::read(path).ok()? } else { Vec::new() };
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}');
        if source.format == Format::Gradle {
            if !text.to_lowercase().contains("repositor") {
                return Some(String::new());
            }
            let mut copier = Copier { source, found: &mut self.found, expand: &|_| None };
            let copy = gradle::copy(&mut copier, text)?;
            if copy.contains(MASK) {
                self.overlay.warnings.push(format!(
                    "the box's copy of {} has its other texts masked, and may fail; keep only repositories in that script",
                    shown(path, self.trusted_paths.host_env)
                ));
            }
            return Some(copy);
        }
        let table = formats::parse(source.format, text)?;
        let mut copy = self.copy_table(source, &table, Some(path));
        copy.extend(added.clone());
        if copy.is_empty() { Some(String::new()) } else { formats::write(source.format, &copy) }
    }

    /// `file` is where the table comes from, unless it holds variables.
    fn copy_table(&mut self, source: &Source, table: &Table, file: Option<&Path>) -> Table {
        let properties =
            Settings { table, expand: &|_| None }.below(&["profiles", "profile", "properties"]);
        let properties: Vec<_> = properties.into_iter().map(|it| it.table.clone()).collect();
        let expand = |text: &str| {
            // Bun writes `$NAME`.
            let whole = text.strip_prefix('$').and_then(variable);
            whole.or_else(|| quoting::expand(text, |name| value_of(name, &properties)))
        };
        let settings = Settings { table, expand: &expand };
        self.found.logins.extend(match source.protocol {
            Protocol::Cargo => {
                let text = file
                    .and_then(|it| self.trusted_paths.read(&it.with_file_name("credentials.toml")));
                let credentials = text.and_then(|text| formats::parse(Format::Toml, &text));
                settings.cargo(&credentials.unwrap_or_default(), &mut self.overlay.env)
            }
            Protocol::Files | Protocol::Go => Vec::new(),
            Protocol::Maven => settings.maven(),
            Protocol::Npm => settings.npm(),
            Protocol::Python => settings.uv(),
        });
        Copier { source, found: &mut self.found, expand: &expand }.table(table, &[])
    }

    fn warn_of_withheld(&mut self, place: &str) {
        if std::mem::take(&mut self.found.has_withheld) {
            self.overlay.warnings.push(format!(
                "a registry's URL in {place} may hold a secret or cannot be read, so the box cannot use it; write it as https://USER:PASSWORD@HOST/PATH"
            ));
        }
    }
}

/// The value of `${NAME}`, as npm, Yarn and Maven write it. Maven's may be one of the `properties` of its profiles.
fn value_of(name: &str, properties: &[Table]) -> Option<String> {
    let (name, fallback) =
        name.split_once(":-").map_or((name, None), |(name, it)| (name, Some(it)));
    let property =
        || properties.iter().find_map(|table| table.get(name)?.get(0).and_then(Value::as_str));
    variable(name.trim_start_matches("env.").trim_end_matches('?'))
        .or_else(|| property().or(fallback).map(String::from))
}
