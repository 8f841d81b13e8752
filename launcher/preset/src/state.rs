//! An agent's settings and sessions. The box has a folder of its own, filled from the operator's. So
//! nothing that it writes there is read outside, and it sees no other project's sessions.

use std::path::{Path, PathBuf};

use bulkhead_proto::text::as_text;
use globset::Glob;
use ini::Ini;
use serde_json::{Value, json};

use crate::catalog::{Extract, State};
use crate::contents::{Contents, Entry, Substitutions, merge};
use crate::host_files::{TrustedPaths, children, links_in, parse_settings, read_text, variable};
use crate::overlay::PresetOverlay;
use crate::variables::Variables;
use crate::{quoting, secrets, shown};

/// How deep a shared folder is searched for secret files, since a skill may have a `.env` of
/// its own.
const SHARED_DEPTH: usize = 4;

pub(crate) struct AgentState<'a> {
    pub data: &'a State,
    /// The operator's folder.
    pub outside: PathBuf,
    /// The box's folder.
    pub inside: PathBuf,
    /// The files that `State::settings` names, merged.
    pub settings: Value,
    /// Those that are left out, since the box can write them.
    pub untrusted: Vec<(PathBuf, Value)>,
}

impl State {
    pub fn outside(&self, trusted_paths: &TrustedPaths<'_>) -> PathBuf {
        match self.variable.as_deref().and_then(variable) {
            Some(named) => trusted_paths.host_env.cwd.join(named),
            None => self.path_of(trusted_paths, &self.folder),
        }
    }

    /// The operator's file of that name.
    pub fn path_of(&self, trusted_paths: &TrustedPaths<'_>, name: &str) -> PathBuf {
        if !name.starts_with("~/") {
            return self.outside(trusted_paths).join(name);
        }
        let moved = self.moved.iter().find_map(|(usual, place)| {
            Some(quoting::expand(place, variable)? + name.strip_prefix(usual)?)
        });
        trusted_paths.path(moved.as_deref().unwrap_or(name))
    }

    /// Replaces each name that has a `*` with the operator's files that match it, unless they are hidden.
    pub fn expand_names(&self, trusted_paths: &TrustedPaths<'_>, names: &[String]) -> Vec<String> {
        let expand = |name: &String| {
            let (folder, last) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
            let Some(glob) = Glob::new(last).ok().filter(|_| last.contains('*')) else {
                return vec![name.clone()];
            };
            let glob = glob.compile_matcher();
            let found = children(&self.path_of(trusted_paths, folder));
            let found = found.iter().filter_map(|path| path.file_name()?.to_str());
            found
                .filter(|it| glob.is_match(it) && !it.starts_with('.'))
                .map(|it| format!("{folder}{it}"))
                .collect()
        };
        names.iter().flat_map(expand).collect()
    }
}

/// The word that follows one of `flags`, or its `=`.
pub(crate) fn flag_value(words: &[String], flags: &[String]) -> Option<String> {
    let parts: Vec<_> = words.iter().flat_map(|word| word.splitn(2, '=')).collect();
    let pair = parts.array_windows().find(|[flag, _]| flags.iter().any(|it| it == flag));
    pair.map(|[_, value]| (*value).into())
}

impl<'a> AgentState<'a> {
    /// `words` is the agent's command.
    pub fn new(
        data: &'a State,
        trusted_paths: &TrustedPaths<'_>,
        inside: PathBuf,
        words: &[String],
    ) -> Self {
        let profile = flag_value(words, &data.profile_flags);
        let mut settings = json!({});
        let mut untrusted = Vec::new();
        for name in
            data.settings.iter().filter_map(|name| quoting::expand(name, |_| profile.clone()))
        {
            let path = data.path_of(trusted_paths, &name);
            let Some(found) = read_text(&path)
                .and_then(|text| parse_settings(&path, &text))
                .filter(Value::is_object)
            else {
                continue;
            };
            if trusted_paths.real_if_trusted(&path).is_some() {
                merge(&mut settings, found);
            } else {
                untrusted.push((path, found));
            }
        }
        Self { data, outside: data.outside(trusted_paths), inside, settings, untrusted }
    }

    pub fn variables(&self, trusted_paths: &TrustedPaths<'_>) -> Variables {
        let text =
            self.data.dotenv.as_ref().and_then(|name| trusted_paths.read(&self.outside.join(name)));
        let file = Ini::load_from_str(&text.unwrap_or_default()).unwrap_or_default();
        let in_file = file
            .general_section()
            .iter()
            .map(|(name, value)| (name.trim_start_matches("export ").into(), value.into()));
        let table =
            self.data.env.as_ref().and_then(|pointer| self.settings.pointer(pointer)?.as_object());
        let as_string =
            |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let in_settings =
            table.into_iter().flatten().map(|(name, value)| (name.clone(), as_string(value)));
        Variables::new(in_file.collect(), in_settings.collect())
    }

    pub fn url_of(&self, provider: &str) -> Option<String> {
        let setting = self.data.url.as_ref().filter(|setting| setting.provider == provider)?;
        Some(self.settings.pointer(&setting.pointer)?.as_str()?.into())
    }

    pub fn add_to_overlay(
        &self,
        overlay: &mut PresetOverlay,
        trusted_paths: &TrustedPaths<'_>,
        substitutions: Substitutions,
    ) -> Contents {
        overlay.env.extend(self.data.variable.clone().map(|name| (name, as_text(&self.inside))));
        let mut contents = Contents {
            seeds: self
                .data
                .seed
                .iter()
                .map(|seed| (seed.file.clone(), seed.json.clone()))
                .collect(),
            login_files: self
                .data
                .secret
                .iter()
                .filter(|it| it.login.is_some())
                .map(|it| it.file.clone())
                .collect(),
            ..Contents::default()
        };
        for name in self.data.expand_names(trusted_paths, &self.data.copy) {
            let path = self.data.path_of(trusted_paths, &name);
            let Some(text) = trusted_paths.read(&path) else { continue };
            let seen = substitutions.apply(&text, |_| Some("masked".into()));
            warn_of_secrets(
                overlay,
                trusted_paths,
                &path,
                &parse_settings(&path, &seen).unwrap_or_default(),
            );
            contents.copies.insert(name, text);
        }
        contents.usual_copies =
            self.data.copy.iter().filter(|name| !name.contains('*')).cloned().collect();
        for extract in &self.data.extract {
            let (path, entries) = self.extract(trusted_paths, extract);
            let mut values = json!({});
            for entry in &entries {
                entry.apply(&mut values);
            }
            warn_of_secrets(overlay, trusted_paths, &path, &values);
            contents.extracts.extend(entries);
        }
        for name in self.data.expand_names(trusted_paths, &self.data.share) {
            let path = self.data.path_of(trusted_paths, &name);
            if !overlay.grant(trusted_paths, &path) {
                contents.unlinked.push(name);
                continue;
            }
            // Dotfile managers link single skills and commands too.
            overlay.grant_links_in(trusted_paths, &path);
            let folders = links_in(&path).into_iter().chain([path.clone()]);
            overlay.searched.extend(folders.map(|folder| (folder, SHARED_DEPTH)));
            contents.links.push((name, path));
        }
        Contents { substitutions, ..contents }
    }

    /// The operator's file of that name, or the one at `otherwise` if there is none.
    pub fn find_file(
        &self,
        trusted_paths: &TrustedPaths<'_>,
        name: &str,
        otherwise: Option<&str>,
    ) -> PathBuf {
        let path = self.data.path_of(trusted_paths, name);
        otherwise.filter(|_| !path.exists()).map_or(path.clone(), |other| trusted_paths.path(other))
    }

    /// Returns the path of the operator's file, and the values that `extract` selects from it.
    fn extract(
        &self,
        trusted_paths: &TrustedPaths<'_>,
        extract: &Extract,
    ) -> (PathBuf, Vec<Entry>) {
        let path = self.find_file(trusted_paths, &extract.file, Some(&extract.otherwise));
        let whole = trusted_paths.settings(&path).unwrap_or_default();
        let take = |keys: &Vec<String>| {
            let expand =
                |key: &String| quoting::expand(key, |_| Some(as_text(trusted_paths.workspace)));
            let keys: Vec<_> = keys.iter().filter_map(expand).collect();
            let value = keys.iter().try_fold(&whole, |value, key| value.get(key)).cloned();
            Entry { file: extract.file.clone(), keys, value }
        };
        (path, extract.keys.iter().map(take).collect())
    }
}

fn warn_of_secrets(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    path: &Path,
    settings: &Value,
) {
    let keys = secrets::keys_in(settings);
    if !keys.is_empty() {
        let keys = keys.join(", ");
        let path = shown(path, trusted_paths.host_env);
        overlay.warnings.push(format!(
            "the box can read what looks like a real secret in its copy of {path}: {keys}"
        ));
    }
}
