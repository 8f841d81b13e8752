//! `grants.dw`: the remembered grants, as rules. Each follows a comment with the words that made it.

use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use bulkhead_config::HostEnv;

use super::Grant;
use crate::Result;

const HEADER: &str =
    "// Bulkhead's grants, format 1. `bulkhead allow` and `bulkhead revoke` keep this file.";
const GRANT: &str = "// allow ";
const UNTIL: &str = "// until ";
/// Far more than a person makes, and well within what a policy may have.
pub(super) const MAX_GRANTS: usize = 500;

#[derive(Clone)]
pub(crate) struct Entry {
    pub grant: Grant,
    pub until: Option<SystemTime>,
    /// Its lines in the file, up to the next grant's.
    pub text: String,
}

impl Entry {
    pub fn new(
        grant: Grant,
        until: Option<SystemTime>,
        is_a_file: bool,
        host_env: &HostEnv,
    ) -> Self {
        let limit = until.map(|it| format!("{UNTIL}{}\n", humantime::format_rfc3339_seconds(it)));
        let rule = grant.rule(is_a_file, host_env);
        let text =
            format!("{GRANT}{}\n{}{rule}\n", grant.typed(host_env), limit.unwrap_or_default());
        Self { grant, until, text }
    }

    pub fn has_expired(&self) -> bool {
        self.until.is_some_and(|until| until <= SystemTime::now())
    }
}

/// Also returns how many lines come before the first entry.
pub(super) fn read(path: &Path, host_env: &HostEnv) -> Result<(usize, Vec<Entry>)> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((0, Vec::new())),
        text => {
            text.map_err(|error| format!("cannot read the grants in {}: {error}", path.display()))?
        }
    };
    let mut entries = Vec::<Entry>::new();
    let mut preamble = 0;
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let refuse = |cause: &dyn ToString| {
            let cause = cause.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            format!(
                "{}:{number}: {cause}\n  fix: correct or remove those lines, or remove the file",
                path.display()
            )
        };
        if number == 1
            && !HEADER.split('.').next().is_some_and(|start| line.starts_with(&format!("{start}.")))
        {
            return Err(refuse(&"this is no file of grants that this release can read").into());
        }
        if let Some(typed) = line.strip_prefix(GRANT) {
            let words = shlex::split(typed).unwrap_or_default();
            let grant =
                Grant::parse(&words.iter().map(String::as_str).collect::<Vec<_>>(), host_env);
            entries.push(Entry {
                grant: grant.map_err(|it| refuse(&it))?,
                until: None,
                text: String::new(),
            });
        }
        match entries.last_mut() {
            Some(entry) => {
                if let Some(time) = line.strip_prefix(UNTIL) {
                    entry.until =
                        Some(humantime::parse_rfc3339(time.trim()).map_err(|it| refuse(&it))?);
                }
                entry.text += &format!("{line}\n");
            }
            None if line.trim().is_empty() || line.starts_with("//") => preamble += 1,
            None => {
                return Err(
                    refuse(&"this belongs to no grant; your own rules go in policy.dw").into()
                );
            }
        }
    }
    Ok((preamble, entries))
}

/// Changes the entries that have not expired, while no other command can.
pub(super) fn edit(
    path: &Path,
    host_env: &HostEnv,
    change: impl FnOnce(&mut Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    bulkhead_preset::make_folder(folder)?;
    let lock = fs::File::open(folder)?;
    lock.lock()?;
    let (_, mut entries) = read(path, host_env)?;
    entries.retain(|entry| !entry.has_expired());
    change(&mut entries)?;
    let texts: String = entries.iter().map(|entry| entry.text.as_str()).collect();
    // The file may be a link into a folder of dotfiles.
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    bulkhead_preset::replace(&real, &format!("{HEADER}\n\n{texts}"))
}
