//! An agent's settings and sessions. The box has a folder of its own, filled from the operator's. So
//! nothing that it writes there is read outside, and it sees no other project's sessions.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_proto::text::as_text;
use serde_json::{Value, json};

use crate::catalog::{Extract, State};
use crate::folder::Folder;
use crate::host_files::{TrustedPaths, links_in, read_text, variable};
use crate::login::SharedLogin;
use crate::overlay::PresetOverlay;
use crate::stamp::stamp_of;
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
}

/// What is put into the box's folder, once the launcher holds the box's lock.
#[derive(Default)]
pub(crate) struct Contents {
    folder: PathBuf,
    /// The name of each file to copy, with its text if the operator has that file.
    copies: Vec<(String, Option<String>)>,
    extracts: Vec<Extracted>,
    links: Vec<(String, PathBuf)>,
    /// Names whose link to the operator's folder, from an earlier run, would lead nowhere.
    unlinked: Vec<String>,
    /// The name of a log-in file that this run does not use, and so removes from the box's
    /// folder.
    unused_login: Option<String>,
    /// The operator's log-in. It is set even for a run that does not use it, since a killed run
    /// may have left a renewal.
    login: Option<SharedLogin>,
    seeds: Vec<(String, Value)>,
}

/// One value of the operator's, for one place in a file of the box's.
struct Extracted {
    file: String,
    keys: Vec<String>,
    value: Option<Value>,
}

impl State {
    pub fn outside(&self, trusted_paths: &TrustedPaths<'_>) -> PathBuf {
        variable(&self.variable).map_or_else(
            || trusted_paths.path(&self.folder),
            |named| trusted_paths.host_env.cwd.join(named),
        )
    }
}

impl AgentState<'_> {
    pub fn url_of(&self, trusted_paths: &TrustedPaths<'_>, provider: &str) -> Option<String> {
        let setting = self.data.url.as_ref().filter(|setting| setting.provider == provider)?;
        Some(
            trusted_paths
                .settings(&self.outside.join(&setting.file))?
                .pointer(&setting.pointer)?
                .as_str()?
                .into(),
        )
    }

    /// The operator's log-in file and its content, if that holds anything.
    pub fn login(&self, trusted_paths: &TrustedPaths<'_>) -> Option<(PathBuf, Value)> {
        let path = self.outside.join(&self.data.login.as_ref()?.file);
        let content = trusted_paths
            .settings(&path)
            .filter(|content| content.as_object().is_some_and(|all| !all.is_empty()))?;
        Some((path, content))
    }

    pub fn add_to_overlay(
        &self,
        overlay: &mut PresetOverlay,
        trusted_paths: &TrustedPaths<'_>,
        uses_login: bool,
    ) -> Contents {
        overlay.env.insert(self.data.variable.clone(), as_text(&self.inside));
        let seeds =
            self.data.seed.iter().map(|seed| (seed.file.clone(), seed.json.clone())).collect();
        let mut contents = Contents { folder: self.inside.clone(), seeds, ..Contents::default() };
        for name in &self.data.copy {
            let path = self.outside.join(name);
            contents.copies.push((name.clone(), trusted_paths.read(&path)));
            warn_of_secrets(
                overlay,
                trusted_paths,
                &path,
                &trusted_paths.settings(&path).unwrap_or_default(),
            );
        }
        for extract in &self.data.extract {
            let (path, parts) = self.extract(trusted_paths, extract);
            let mut values = json!({});
            for part in &parts {
                part.apply(&mut values);
            }
            warn_of_secrets(overlay, trusted_paths, &path, &values);
            contents.extracts.extend(parts);
        }
        for name in &self.data.share {
            let path = self.outside.join(name);
            if !overlay.grant(trusted_paths, &path) {
                contents.unlinked.push(name.clone());
                continue;
            }
            // Dotfile managers link single skills and commands too.
            overlay.grant_links_in(trusted_paths, &path);
            let folders = links_in(&path).into_iter().chain([path.clone()]);
            overlay.searched.extend(folders.map(|folder| (folder, SHARED_DEPTH)));
            contents.links.push((name.clone(), path));
        }
        if let Some(login) = &self.data.login {
            let path = trusted_paths.real_if_trusted(&self.outside.join(&login.file));
            contents.login = path.map(|path| SharedLogin { format: login.clone(), path });
            contents.unused_login = (!uses_login).then(|| login.file.clone());
        }
        contents
    }

    /// Returns the path of the operator's file, and the values that `extract` selects from it.
    fn extract(
        &self,
        trusted_paths: &TrustedPaths<'_>,
        extract: &Extract,
    ) -> (PathBuf, Vec<Extracted>) {
        let path = Some(self.outside.join(&extract.file)).filter(|path| path.exists());
        let path = path.unwrap_or_else(|| trusted_paths.path(&extract.otherwise));
        let whole = trusted_paths.settings(&path).unwrap_or_default();
        let take = |keys: &Vec<String>| {
            let expand =
                |key: &String| quoting::expand(key, |_| Some(as_text(trusted_paths.workspace)));
            let keys: Vec<_> = keys.iter().filter_map(expand).collect();
            let value = keys.iter().try_fold(&whole, |value, key| value.get(key)).cloned();
            Extracted { file: extract.file.clone(), keys, value }
        };
        (path, extract.keys.iter().map(take).collect())
    }
}

impl Extracted {
    /// Puts the value in its place, or takes away what is there.
    fn apply(&self, whole: &mut Value) {
        let Some((last, above)) = self.keys.split_last() else { return };
        merge(whole, above.iter().rev().fold(json!({}), |inner, key| json!({ key: inner })));
        let parent = above.iter().try_fold(whole, |value, key| value.get_mut(key));
        let Some(parent) = parent.and_then(Value::as_object_mut) else { return };
        match &self.value {
            Some(value) => parent.insert(last.clone(), value.clone()),
            None => parent.remove(last),
        };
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

impl Contents {
    /// Fills the box's folder. `stamps` is a folder that the box cannot reach. It holds a digest
    /// of what each file last took from the operator, so that only changes are copied again.
    pub fn put(
        &self,
        stamps: &Folder,
        variables: &BTreeMap<String, String>,
        is_alone: bool,
    ) -> io::Result<()> {
        let folder = Folder::open(&self.folder)?;
        // What the operator no longer has is taken away again, since it may have been a secret.
        let import =
            |stamp: &str, file: &str, text: Option<&str>, put: &dyn Fn() -> io::Result<()>| {
                let wanted = text.map(stamp_of);
                if stamps.read(stamp) == wanted && (text.is_none() || folder.read(file).is_some()) {
                    return Ok(());
                }
                put()?;
                match wanted {
                    Some(wanted) => stamps.write(stamp, &wanted),
                    None => stamps.remove(stamp),
                }
            };
        let update = |name: &str, change: &dyn Fn(&mut Value)| {
            let mut whole = folder
                .read(name)
                .and_then(|text| serde_json::from_str(&text).ok())
                .unwrap_or_default();
            change(&mut whole);
            folder.write(name, &format!("{whole:#}\n"))
        };
        let dangling = self.unlinked.iter().filter(|name| folder.is_link(name));
        // Another run may be using the log-in.
        let unused_login = self.unused_login.as_ref().filter(|_| is_alone);
        for name in dangling.chain(unused_login) {
            folder.remove(name)?;
        }
        for (name, target) in &self.links {
            folder.link(name, target)?;
        }
        if let Some(name) = unused_login {
            stamps.remove(name)?;
        } else if let Some(login) = self.login.as_ref().filter(|_| self.lends_login()) {
            login.copy_into_box(&folder, stamps, &read_text(&login.path).unwrap_or_default())?;
        }
        for (name, text) in &self.copies {
            let put = || match text {
                Some(text) => folder.write(name, text),
                None => folder.remove(name),
            };
            import(name, name, text.as_deref(), &put)?;
        }
        for part in &self.extracts {
            let stamp = stamp_of(&format!("{}{:?}", part.file, part.keys));
            let text = part.value.as_ref().map(Value::to_string);
            import(&stamp, &part.file, text.as_deref(), &|| {
                update(&part.file, &|whole| part.apply(whole))
            })?;
        }
        for (name, values) in &self.seeds {
            if let Some(values) = expand(values, variables) {
                update(name, &|whole| merge(whole, values.clone()))?;
            }
        }
        Ok(())
    }

    pub fn lends_login(&self) -> bool {
        self.login.is_some() && self.unused_login.is_none()
    }

    /// Gives a warning if the box has changed its copy, and the operator's was kept.
    pub fn exchange_login(&self, stamps: &Folder) -> crate::Result<Option<String>> {
        let Some(login) = &self.login else { return Ok(None) };
        let is_refused = login.sync(&Folder::open(&self.folder)?, stamps)?;
        Ok(is_refused.then(|| {
            format!(
                "the box changed its copy of {}, and that was no complete renewal, so yours is kept. If the agent asks you to log in, do so outside the box",
                login.path.display()
            )
        }))
    }
}

fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            for (key, value) in from {
                merge(into.entry(key).or_insert(Value::Null), value);
            }
        }
        (into, from) => *into = from,
    }
}

fn expand(value: &Value, variables: &BTreeMap<String, String>) -> Option<Value> {
    match value {
        Value::String(text) => {
            quoting::expand(text, |name| variables.get(name).cloned()).map(Value::from)
        }
        Value::Array(items) => items.iter().map(|item| expand(item, variables)).collect(),
        Value::Object(all) => {
            all.iter().map(|(key, value)| Some((key.clone(), expand(value, variables)?))).collect()
        }
        other => Some(other.clone()),
    }
}
