//! An agent's settings and sessions. The box has a folder of its own, filled from the operator's. So
//! nothing that it writes there is read outside, and it sees no other project's sessions.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_wire::text::lossy;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::catalog::{Extract, State};
use crate::folder::Folder;
use crate::ground::{Ground, variable};
use crate::offer::Offer;
use crate::{quoting, secrets, shown};

pub(crate) struct AgentState<'a> {
    pub data: &'a State,
    /// The operator's folder.
    pub outside: PathBuf,
    /// The box's.
    pub inside: PathBuf,
}

/// What goes into the box's folder, once the box is ours alone.
#[derive(Default)]
pub(crate) struct Contents {
    folder: PathBuf,
    copies: Vec<(String, String)>,
    extracts: Vec<(String, Value)>,
    links: Vec<(String, PathBuf)>,
    /// Names whose link to the operator's folder, from an earlier run, would lead nowhere.
    unlinked: Vec<String>,
    /// A log-in that this run does not use.
    withdrawn: Option<String>,
    seeds: Vec<(String, Value)>,
}

impl State {
    pub fn outside(&self, ground: &Ground<'_>) -> PathBuf {
        variable(&self.variable)
            .map_or_else(|| ground.path(&self.folder), |named| ground.operator.cwd.join(named))
    }
}

impl AgentState<'_> {
    pub fn url_of(&self, ground: &Ground<'_>, provider: &str) -> Option<String> {
        let setting = self.data.url.as_ref().filter(|setting| setting.provider == provider)?;
        Some(
            ground
                .settings(&self.outside.join(&setting.file))?
                .pointer(&setting.pointer)?
                .as_str()?
                .into(),
        )
    }

    /// The operator's log-in file and its content, if that holds anything.
    pub fn login(&self, ground: &Ground<'_>) -> Option<(PathBuf, Value)> {
        let path = self.outside.join(&self.data.login.as_ref()?.file);
        let content = ground
            .settings(&path)
            .filter(|content| content.as_object().is_some_and(|all| !all.is_empty()))?;
        Some((path, content))
    }

    pub fn offer(&self, offer: &mut Offer, ground: &Ground<'_>, uses_login: bool) -> Contents {
        offer.env.insert(self.data.variable.clone(), lossy(&self.inside));
        let seeds =
            self.data.seed.iter().map(|seed| (seed.file.clone(), seed.json.clone())).collect();
        let mut contents = Contents { folder: self.inside.clone(), seeds, ..Contents::default() };
        for name in &self.data.copy {
            let path = self.outside.join(name);
            contents.copies.extend(ground.read(&path).map(|text| (name.clone(), text)));
            warn_of_secrets(offer, ground, &path, &ground.settings(&path).unwrap_or_default());
        }
        for extract in &self.data.extract {
            let (path, values) = self.extract(ground, extract);
            warn_of_secrets(offer, ground, &path, &values);
            contents.extracts.push((extract.file.clone(), values));
        }
        for name in &self.data.share {
            let path = self.outside.join(name);
            if !offer.grant(ground, &path) {
                contents.unlinked.push(name.clone());
                continue;
            }
            // Dotfile managers link single skills and commands too.
            offer.grant_links_in(ground, &path);
            contents.links.push((name.clone(), path));
        }
        if let Some(login) = &self.data.login {
            let (name, path) = (login.file.clone(), self.outside.join(&login.file));
            match (uses_login, login.shared) {
                (true, true) => {
                    offer.write.extend(offer.read.insert(path.clone()).then(|| path.clone()));
                    contents.links.push((name, path));
                }
                (true, false) => {
                    contents.copies.extend(ground.read(&path).map(|text| (name, text)))
                }
                (false, _) => contents.withdrawn = Some(name),
            }
        }
        contents
    }

    fn extract(&self, ground: &Ground<'_>, extract: &Extract) -> (PathBuf, Value) {
        let path = Some(self.outside.join(&extract.file)).filter(|path| path.exists());
        let path = path.unwrap_or_else(|| ground.path(&extract.otherwise));
        let (whole, mut values) = (ground.settings(&path).unwrap_or_default(), json!({}));
        for keys in &extract.keys {
            let keys: Vec<_> = keys
                .iter()
                .filter_map(|key| quoting::expand(key, |_| Some(lossy(ground.workspace))))
                .collect();
            if let Some(value) = keys.iter().try_fold(&whole, |value, key| value.get(key)) {
                merge(
                    &mut values,
                    keys.iter().rev().fold(value.clone(), |value, key| json!({ key: value })),
                );
            }
        }
        (path, values)
    }
}

fn warn_of_secrets(offer: &mut Offer, ground: &Ground<'_>, path: &Path, settings: &Value) {
    let keys = secrets::keys_in(settings);
    if !keys.is_empty() {
        let (keys, path) = (keys.join(", "), shown(path, ground.operator));
        offer.warnings.push(format!(
            "the box can read what looks like a real secret in its copy of {path}: {keys}"
        ));
    }
}

impl Contents {
    /// `stamps` is out of the box's reach. It has a digest of what each file last took from the operator.
    pub fn put(&self, stamps: &Folder, variables: &BTreeMap<String, String>) -> io::Result<()> {
        let folder = Folder::open(&self.folder)?;
        let import = |name: &str, text: &str, write: &dyn Fn() -> io::Result<()>| {
            let stamp = format!("{:?}", digest(&SHA256, text.as_bytes()));
            if stamps.read(name).as_ref() == Some(&stamp) && folder.read(name).is_some() {
                return Ok(());
            }
            write().and_then(|()| stamps.write(name, &stamp))
        };
        let update = |name: &str, values: Value| {
            let mut whole = folder
                .read(name)
                .and_then(|text| serde_json::from_str(&text).ok())
                .unwrap_or_default();
            merge(&mut whole, values);
            folder.write(name, &format!("{whole:#}\n"))
        };
        let dangling = self.unlinked.iter().filter(|name| folder.is_link(name));
        dangling.chain(&self.withdrawn).try_for_each(|name| folder.remove(name))?;
        self.links.iter().try_for_each(|(name, target)| folder.link(name, target))?;
        for (name, text) in &self.copies {
            import(name, text, &|| folder.write(name, text))?;
        }
        for (name, values) in &self.extracts {
            import(name, &values.to_string(), &|| update(name, values.clone()))?;
        }
        let mut seeds =
            self.seeds.iter().filter_map(|(name, values)| Some((name, expand(values, variables)?)));
        seeds.try_for_each(|(name, values)| update(name, values))
    }
}

fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            from.into_iter()
                .for_each(|(key, value)| merge(into.entry(key).or_insert(Value::Null), value));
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
