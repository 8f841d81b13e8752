//! Writes an agent's settings into the box's folders, once the launcher holds the box's lock.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::folder::{Folder, split};
use crate::host_files::parse_settings;
use crate::quoting;
use crate::stamp::stamp_of;

/// The stamp that lists the files which the last start copied. A folder without it may hold a real log-in.
const COPIED: &str = "copied";

/// A name is relative to the agent's folder, or starts with `~/`.
#[derive(Default)]
pub(crate) struct Contents {
    /// The text of each of the operator's files.
    pub copies: BTreeMap<String, String>,
    /// The files that are copied if the operator has them.
    pub usual_copies: Vec<String>,
    pub extracts: Vec<Entry>,
    pub links: Vec<(String, PathBuf)>,
    /// Names whose link to the operator's folder, from an earlier run, would lead nowhere.
    pub unlinked: Vec<String>,
    pub login_files: Vec<String>,
    pub substitutions: Substitutions,
    pub seeds: Vec<(String, Value)>,
}

/// One value for one place in a file of the box's. `None` takes away what an earlier start put there.
pub(crate) struct Entry {
    pub file: String,
    pub keys: Vec<String>,
    pub value: Option<Value>,
}

/// What the box's files hold in place of the operator's secrets. Each may name the box's variables, as `${NAME}`.
#[derive(Default)]
pub(crate) struct Substitutions {
    /// A text in the copies, and what replaces it.
    pub texts: Vec<(String, String)>,
    pub stand_ins: Vec<Entry>,
}

/// The box's folders, and the record of what they were given.
pub(crate) struct Places<'a> {
    pub home: &'a Folder,
    pub agent: &'a Folder,
    /// The box cannot reach it. It holds a digest of what each file last took from the operator, so that only changes
    /// are copied again.
    pub stamps: &'a Folder,
}

impl Substitutions {
    pub fn apply(&self, text: &str, variable: impl Fn(&str) -> Option<String>) -> String {
        let replace = |text: String, (old, new): &(String, String)| {
            text.replace(old, &quoting::expand(new, &variable).unwrap_or_default())
        };
        self.texts.iter().fold(text.into(), replace)
    }
}

impl Entry {
    /// Puts the value in its place, or takes away what is there.
    pub fn apply(&self, whole: &mut Value) {
        let Some((last, above)) = self.keys.split_last() else { return };
        merge(whole, above.iter().rev().fold(json!({}), |inner, key| json!({ key: inner })));
        let parent = above.iter().try_fold(whole, |value, key| value.get_mut(key));
        let Some(parent) = parent.and_then(Value::as_object_mut) else { return };
        match &self.value {
            Some(value) => parent.insert(last.clone(), value.clone()),
            None => parent.remove(last),
        };
    }

    fn stamp_name(&self) -> String {
        stamp_of(&format!("{}{:?}", self.file, self.keys))
    }
}

impl Contents {
    /// `variables` is the environment that the agent will have.
    pub fn put(
        &self,
        places: &Places<'_>,
        variables: &BTreeMap<String, String>,
        is_alone: bool,
    ) -> io::Result<()> {
        let copied = places.stamps.read(COPIED);
        if copied.is_none() {
            self.login_files.iter().try_for_each(|name| places.write(name, None))?;
        }
        for name in &self.unlinked {
            if let Ok((folder, name)) = places.open(name)
                && folder.is_link(name)
            {
                folder.remove(name)?;
            }
        }
        for (name, target) in &self.links {
            let (folder, name) = places.open(name)?;
            folder.link(name, target)?;
        }

        let copied: Vec<String> =
            serde_json::from_str(&copied.unwrap_or_default()).unwrap_or_default();
        for name in copied.iter().chain(&self.usual_copies).chain(self.copies.keys()) {
            let text = self
                .copies
                .get(name)
                .map(|text| self.substitutions.apply(text, |it| variables.get(it).cloned()));
            let text = text.as_deref();
            places.import(&name.replace('/', "%2F"), name, text, || places.write(name, text))?;
        }
        places.stamps.write(COPIED, &Value::from_iter(self.copies.keys().cloned()).to_string())?;

        self.extracts.iter().try_for_each(|entry| places.import_entry(entry))?;
        // Another run may be using a stand-in that this one has no use for.
        for Entry { file, keys, value } in
            self.substitutions.stand_ins.iter().filter(|it| is_alone || it.value.is_some())
        {
            let entry = Entry {
                file: file.clone(),
                keys: keys.clone(),
                value: value.as_ref().and_then(|it| expand(it, variables)),
            };
            if entry.value.is_some() {
                // It is written at every start, since an agent that takes itself for logged out erases it.
                places.stamps.remove(&entry.stamp_name())?;
            }
            places.import_entry(&entry)?;
        }
        for (name, values) in &self.seeds {
            if let Some(values) = expand(values, variables) {
                places.update(name, |whole| merge(whole, values))?;
            }
        }
        Ok(())
    }
}

impl Places<'_> {
    /// Returns the folder that holds the file, and the file's name in it.
    fn open<'n>(&self, name: &'n str) -> io::Result<(Folder, &'n str)> {
        let (top, path) =
            name.strip_prefix("~/").map_or((self.agent, name), |path| (self.home, path));
        let (above, last) = split(path);
        Ok((top.enter(above)?, last))
    }

    fn read(&self, name: &str) -> Option<String> {
        let (folder, name) = self.open(name).ok()?;
        folder.read(name)
    }

    /// `None` removes the file.
    fn write(&self, name: &str, text: Option<&str>) -> io::Result<()> {
        let (folder, name) = self.open(name)?;
        text.map_or_else(|| folder.remove(name), |text| folder.write(name, text))
    }

    /// A file that is left with no entry is removed.
    fn update(&self, name: &str, change: impl FnOnce(&mut Value)) -> io::Result<()> {
        let old = self
            .read(name)
            .and_then(|text| parse_settings(name.as_ref(), &text))
            .unwrap_or_default();
        let mut whole = old.clone();
        change(&mut whole);
        if whole == old {
            return Ok(());
        }
        self.write(name, (whole != json!({})).then(|| format!("{whole:#}\n")).as_deref())
    }

    /// Calls `put` if `text` is not what the file last took. What the operator no longer has is taken away again, since
    /// it may have been a secret.
    fn import(
        &self,
        stamp: &str,
        file: &str,
        text: Option<&str>,
        put: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let wanted = text.map(stamp_of);
        if self.stamps.read(stamp) == wanted && (text.is_none() || self.read(file).is_some()) {
            return Ok(());
        }
        put()?;
        match wanted {
            Some(wanted) => self.stamps.write(stamp, &wanted),
            None => self.stamps.remove(stamp),
        }
    }

    fn import_entry(&self, entry: &Entry) -> io::Result<()> {
        let text = entry.value.as_ref().map(Value::to_string);
        self.import(&entry.stamp_name(), &entry.file, text.as_deref(), || {
            self.update(&entry.file, |whole| entry.apply(whole))
        })
    }
}

pub(crate) fn merge(into: &mut Value, from: Value) {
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
