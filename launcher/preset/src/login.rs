//! Keeps an agent's subscription log-in in step between the operator and the box. The box gets a copy
//! of the operator's file of OAuth tokens. Renewing the tokens voids the old ones, so a renewal on
//! either side must reach the other.
//!
//! The box never writes the operator's file itself, and its copy is checked before anything is taken
//! from it: an agent whose renewal fails blanks its tokens, and one that is killed may leave half a file.

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::Value;

use crate::catalog::LoginFormat;
use crate::folder::Folder;
use crate::host_files::read_text;
use crate::stamp::stamp_of;
use crate::{Result, project};

/// A log-in of the operator's, of which the box has a copy.
///
/// In its methods, `folder` is the box's folder with that copy. `stamps` holds the stamp (a digest) of the text
/// that the copy had after the last start or sync.
pub(crate) struct SharedLogin {
    pub format: LoginFormat,
    /// The operator's real file.
    pub path: PathBuf,
}

impl SharedLogin {
    /// Gives the box `host_text`, the content of the operator's file, at the start of a run. If that is
    /// damaged and the box's copy still has tokens, the copy is kept.
    pub fn copy_into_box(
        &self,
        folder: &Folder,
        stamps: &Folder,
        host_text: &str,
    ) -> std::io::Result<()> {
        let name = &self.format.file;
        let box_text = folder.read(name).unwrap_or_default();
        if self.format.is_damaged(host_text) && self.format.is_logged_in(&parse(&box_text)) {
            return stamps.write(name, &stamp_of(&box_text));
        }
        folder.write(name, host_text)?;
        stamps.write(name, &stamp_of(host_text))
    }

    /// Copies a renewal from the box to the operator, or from the operator to the box. Returns whether
    /// the box's copy is left with a change that the operator was not given.
    pub fn sync(&self, folder: &Folder, stamps: &Folder) -> Result<bool> {
        let name = &self.format.file;
        let Some(last_stamp) = stamps.read(name) else { return Ok(false) };
        // If the operator has logged out by removing the file, the box must not bring it back.
        let Some(mut host_text) = read_text(&self.path) else { return Ok(false) };
        let box_text = folder.read(name).unwrap_or_default();
        let box_changed = stamp_of(&box_text) != last_stamp;
        if box_changed && let Some(merged) = self.format.merge_renewal(&host_text, &box_text) {
            project::replace(&self.path, &merged)?;
            host_text = merged;
        }
        // INVARIANT: a damaged copy is overwritten only when the operator's file has changed. The
        // agent may be in the middle of writing a renewal to it.
        if stamp_of(&host_text) != last_stamp && self.format.is_logged_in(&parse(&host_text)) {
            // The same text is not written back, since the agent may have renewed again after it was read.
            if host_text != box_text {
                folder.write(name, &host_text)?;
            }
            stamps.write(name, &stamp_of(&host_text))?;
            return Ok(false);
        }
        Ok(box_changed)
    }
}

impl LoginFormat {
    /// Returns the operator's file with the box's renewal merged in, or `None` if the box's copy holds no
    /// valid renewal.
    fn merge_renewal(&self, host_text: &str, box_text: &str) -> Option<String> {
        let on_host = parse(host_text);
        let in_box = parse(box_text);
        // If the operator has logged out, the box must not log them in again.
        if !self.is_logged_in(&on_host) && !self.is_damaged(host_text) {
            return None;
        }
        if !self.by_provider {
            if !self.may_replace(&in_box, &on_host) {
                return None;
            }
            // Every entry of the box's copy is taken, and not only the tokens. Entries that only the operator
            // has, such as the tokens of MCP servers, are kept.
            let mut entries = on_host.as_object().cloned().unwrap_or_default();
            entries.extend(in_box.as_object()?.clone());
            let merged = Value::Object(entries);
            return Some(if merged == in_box { box_text.into() } else { format!("{merged:#}\n") });
        }
        // Only the tokens and the time are taken, and only for providers that the operator has.
        let mut merged = on_host.clone();
        for (provider, entry) in merged.as_object_mut()? {
            let Some(renewal) = in_box.get(provider) else { continue };
            if !self.may_replace(renewal, entry) {
                continue;
            }
            for pointer in self.tokens.iter().chain([&self.time]) {
                if let Some((old, new)) = entry.pointer_mut(pointer).zip(renewal.pointer(pointer)) {
                    *old = new.clone();
                }
            }
        }
        (merged != on_host).then(|| format!("{merged:#}\n"))
    }

    /// Whether `new` has every token that `old` has, and is not older.
    fn may_replace(&self, new: &Value, old: &Value) -> bool {
        let is_lost = |pointer: &String| has_text(old, pointer) && !has_text(new, pointer);
        self.has_token(new)
            && !self.tokens.iter().any(is_lost)
            && (!self.has_token(old) || self.time_of(new) >= self.time_of(old))
    }

    /// Whether the file is not JSON, or has blank tokens and no others. A file from which the tokens have
    /// been removed is not damaged: that is how an agent logs out.
    fn is_damaged(&self, text: &str) -> bool {
        let Ok(file) = serde_json::from_str::<Value>(text) else { return true };
        let has_token_field = |login: &Value| {
            self.tokens.iter().any(|pointer| login.pointer(pointer).is_some_and(Value::is_string))
        };
        let mut entries = file.as_object().into_iter().flat_map(|all| all.values());
        !self.is_logged_in(&file) && (has_token_field(&file) || entries.any(has_token_field))
    }

    fn has_token(&self, login: &Value) -> bool {
        self.tokens.iter().any(|pointer| has_text(login, pointer))
    }

    fn is_logged_in(&self, file: &Value) -> bool {
        if self.by_provider {
            file.as_object().is_some_and(|all| all.values().any(|entry| self.has_token(entry)))
        } else {
            self.has_token(file)
        }
    }

    /// The time that a renewal advances, in milliseconds since 1970.
    fn time_of(&self, login: &Value) -> Option<u128> {
        match login.pointer(&self.time)? {
            Value::String(date) => {
                let time = humantime::parse_rfc3339_weak(date).ok()?;
                Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis())
            }
            number => Some(number.as_f64()? as u128),
        }
    }
}

fn has_text(login: &Value, pointer: &str) -> bool {
    login.pointer(pointer).and_then(Value::as_str).is_some_and(|text| !text.trim().is_empty())
}

/// A text that is not JSON gives `null`, which holds no token.
fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}
