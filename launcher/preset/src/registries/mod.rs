//! Carries the operator's package settings into the box, and permits downloads from the registries that they name.
//! Without that, a private package's name would go to the public registry, where anyone can publish under it.
//!
//! A registry's password stays outside. The gateway adds it to the downloads from that registry, and to nothing else.

mod copy;
mod downloads;
mod formats;
mod gradle;
mod logins;
mod sources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_proto::text::as_text;
use serde_json::Value;

use crate::host_files::{TrustedPaths, children, shown, variable};
use crate::overlay::PresetOverlay;
use crate::variables::Variables;
use crate::{Result, quoting};
use copy::{Copier, Found};
use formats::Table;
use logins::Settings;
use sources::{File, Format, Protocol, Source, Sources};

/// The gateway trusts the bundles there anyway.
const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/pki/ca-trust", "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

struct Reader<'a> {
    overlay: &'a mut PresetOverlay,
    trusted_paths: &'a TrustedPaths<'a>,
    /// What `data/registries.toml` can name beside the operator's variables.
    places: &'a BTreeMap<&'a str, String>,
    found: Found,
}

/// Returns the files for the box's home, by their names.
pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    places: &BTreeMap<&str, String>,
) -> Result<BTreeMap<String, String>> {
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
        for (name, value) in reader.copy_table(source, &all, &Table::new()) {
            reader.overlay.env.extend(value.as_str().map(|value| (name, value.into())));
        }
        reader.warn_of_withheld("your variables");
    }

    let Reader { overlay, found, .. } = reader;
    let netrc = trusted_paths.path(&variable("NETRC").unwrap_or_else(|| "~/.netrc".into()));
    downloads::add_to_overlay(overlay, &found, &trusted_paths.read(&netrc).unwrap_or_default());
    let files = found.authorities.iter().map(|path| trusted_paths.path(path));
    // The box gets the whole file.
    let has_only_certificates = |text: String| {
        text.contains("-----BEGIN CERTIFICATE-----") && !text.contains("PRIVATE KEY")
    };
    let is_a_companys = |path: &PathBuf| {
        !SYSTEM_ROOTS.iter().any(|system| path.starts_with(system))
            && trusted_paths.read(path).is_some_and(has_only_certificates)
    };
    let files = files.filter_map(|path| trusted_paths.real_if_trusted(&path));
    overlay.ca_files.extend(files.filter(is_a_companys).map(as_text));
    Ok(copies)
}

impl Reader<'_> {
    fn copy_files(&mut self, source: &Source, file: &File) -> Vec<(String, String)> {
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
            match self.copy_file(source, &path, &added) {
                Some(text) => copies.push((name, text)),
                None => self.overlay.warnings.push(format!(
                    "{place} is not valid, or the box can write it, so the box has none of its settings or registries"
                )),
            }
            self.warn_of_withheld(&place);
        }
        if copies.is_empty() {
            copies.extend(
                formats::write(source.format, &added)
                    .filter(|_| !added.is_empty())
                    .map(|text| (file.name.clone(), text)),
            );
        }
        copies.retain(|(name, text)| name.starts_with("~/") && !text.is_empty());
        copies
    }

    fn copy_file(&mut self, source: &Source, path: &Path, added: &Table) -> Option<String> {
        // As with `npm --userconfig /dev/null`.
        let text = if path.is_file() { self.trusted_paths.read(path)? } else { String::new() };
        if source.format == Format::Gradle {
            if !text.to_lowercase().contains("repositor") {
                return Some(String::new());
            }
            let mut copier = Copier { source, found: &mut self.found, expand: &|_| None };
            return gradle::copy(&mut copier, &text);
        }
        let credentials = self.trusted_paths.read(&path.with_file_name("credentials.toml"));
        let credentials = credentials.and_then(|text| formats::parse(Format::Toml, &text));
        let table = formats::parse(source.format, &text)?;
        let mut copy = self.copy_table(source, &table, &credentials.unwrap_or_default());
        copy.extend(added.clone());
        formats::write(source.format, &copy)
    }

    /// `credentials` is the file in which Cargo keeps its tokens.
    fn copy_table(&mut self, source: &Source, table: &Table, credentials: &Table) -> Table {
        let properties =
            Settings { table, expand: &|_| None }.below(&["profiles", "profile", "properties"]);
        let properties: Vec<_> = properties.into_iter().map(|it| it.table.clone()).collect();
        let expand = |text: &str| quoting::expand(text, |name| value_of(name, &properties));
        let settings = Settings { table, expand: &expand };
        self.found.logins.extend(match source.protocol {
            Protocol::Cargo => settings.cargo(credentials, &mut self.overlay.env),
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
