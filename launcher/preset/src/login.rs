//! An agent's subscription log-in. The box gets a copy of the operator's file, and each side is given
//! the other's renewals, since a renewal voids the old tokens.
//!
//! The box never writes the operator's file itself. An agent whose renewal fails blanks its file, and
//! one that is killed may leave half of it.

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::Value;

use crate::catalog::Login;
use crate::folder::Folder;
use crate::host_files::read_text;
use crate::state::stamp_of;
use crate::{Result, project};

/// A log-in that the operator has.
pub(crate) struct LentLogin {
    pub shape: Login,
    /// The operator's real file.
    pub path: PathBuf,
}

impl LentLogin {
    /// Gives the box a new copy, unless its own is the only one that still works. The stamp is of the text
    /// that the box was last left with.
    pub fn lend(&self, folder: &Folder, stamps: &Folder, text: &str) -> std::io::Result<()> {
        let copy = folder.read(&self.shape.file).unwrap_or_default();
        if self.shape.is_damaged(text) && self.shape.is_logged_in(&parse(&copy)) {
            return stamps.write(&self.shape.file, &stamp_of(&copy));
        }
        folder.write(&self.shape.file, text)?;
        stamps.write(&self.shape.file, &stamp_of(text))
    }

    /// Passes a renewal on, in either direction. Says whether the box is left with a change that
    /// the operator has not been given.
    pub fn exchange(&self, folder: &Folder, stamps: &Folder) -> Result<bool> {
        let Some(lent) = stamps.read(&self.shape.file) else { return Ok(false) };
        // An operator who has logged out stays so.
        let Some(mut own) = read_text(&self.path) else { return Ok(false) };
        let copy = folder.read(&self.shape.file).unwrap_or_default();
        let is_changed = stamp_of(&copy) != lent;
        if is_changed && let Some(renewed) = self.shape.renewed(&own, &copy) {
            project::replace(&self.path, &renewed)?;
            own = renewed;
        }
        // INVARIANT: a damaged copy is replaced only by news. The agent may be in the middle of
        // writing a renewal to it.
        if stamp_of(&own) != lent && self.shape.is_logged_in(&parse(&own)) {
            // A copy that has just been taken may have been renewed again meanwhile.
            if own != copy {
                folder.write(&self.shape.file, &own)?;
            }
            stamps.write(&self.shape.file, &stamp_of(&own))?;
            return Ok(false);
        }
        Ok(is_changed)
    }
}

impl Login {
    /// The operator's text with what the box's copy renews, if that is anything.
    fn renewed(&self, own: &str, copy: &str) -> Option<String> {
        let before = parse(own);
        let offered = parse(copy);
        // An operator who has logged out stays so.
        if !self.is_logged_in(&before) && !self.is_damaged(own) {
            return None;
        }
        if !self.by_provider {
            if !self.is_no_worse(&offered, &before) {
                return None;
            }
            // What the copy lacks, such as the tokens of MCP servers, stays.
            let mut entries = before.as_object().cloned().unwrap_or_default();
            entries.extend(offered.as_object()?.clone());
            let merged = Value::Object(entries);
            return Some(if merged == offered { copy.into() } else { format!("{merged:#}\n") });
        }
        let mut after = before.clone();
        for (provider, entry) in after.as_object_mut()? {
            let Some(offered) = offered.get(provider) else { continue };
            if !self.is_no_worse(offered, entry) {
                continue;
            }
            for pointer in self.tokens.iter().chain([&self.time]) {
                if let Some((place, value)) =
                    entry.pointer_mut(pointer).zip(offered.pointer(pointer))
                {
                    *place = value.clone();
                }
            }
        }
        (after != before).then(|| format!("{after:#}\n"))
    }

    /// It has each token that the other has, and is not older.
    fn is_no_worse(&self, offered: &Value, kept: &Value) -> bool {
        let is_lost = |pointer: &String| has_text(kept, pointer) && !has_text(offered, pointer);
        self.has_token(offered)
            && !self.tokens.iter().any(is_lost)
            && (!self.has_token(kept) || self.time_of(offered) >= self.time_of(kept))
    }

    /// An agent that fails to renew leaves its tokens blank, and one that is killed leaves half a file. One that
    /// logs out removes them.
    fn is_damaged(&self, text: &str) -> bool {
        let Ok(file) = serde_json::from_str::<Value>(text) else { return true };
        let has_a_blank = |login: &Value| {
            self.tokens.iter().any(|pointer| login.pointer(pointer).is_some_and(Value::is_string))
        };
        let mut entries = file.as_object().into_iter().flat_map(|all| all.values());
        !self.is_logged_in(&file) && (has_a_blank(&file) || entries.any(has_a_blank))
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

    /// In milliseconds since 1970.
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

/// What is not JSON holds no token.
fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}
