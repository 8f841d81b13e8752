//! Generalises the files that a run has used to the places that a person would name: each folder at
//! the top of a root, and the files beside those.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bulkhead_policy::action::Action;
use bulkhead_policy::home::Home;
use bulkhead_policy::policy::Text;
use bulkhead_policy::request::Request;
use bulkhead_proto::text::as_text;

use super::{Permit, one_of, text_of};

/// Beyond these, a rule names all of a root's files, or all of the root.
const MAX_FILES: usize = 12;
const MAX_FOLDERS: usize = 40;
/// What `mkstemp` and its like put at the end of a name.
const RANDOM_CHARACTERS: usize = 6;
/// Other makers of temporary files put a number of at least this length anywhere in the name.
const HEX_CHARACTERS: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    Look,
    List,
    Read,
    Write,
    Delete,
}

#[derive(Default)]
pub struct Needs(BTreeMap<Use, BTreeMap<String, Places>>);

/// The places that were used in one root.
#[derive(Default, Clone)]
struct Places {
    has_root: bool,
    files: BTreeSet<String>,
    folders: BTreeSet<String>,
}

impl Needs {
    pub fn add(&mut self, request: &Request, roots: &[String]) {
        let (Some(path), Some(operation)) =
            (text_of(request, "path"), text_of(request, "operation"))
        else {
            return;
        };
        let used = match (request.action, operation.as_str()) {
            (_, "enumerate") => Use::List,
            (_, "read_content") => Use::Read,
            (Action::FsRead, _) => Use::Look,
            (Action::FsDelete, _) => Use::Delete,
            _ => Use::Write,
        };
        let within = roots.iter().filter_map(|root| {
            Some((root.as_str(), Path::new(path).strip_prefix(root).ok()?.to_str()?))
        });
        // Outside the roots, only what was used is named.
        let Some((root, below)) = within.max_by_key(|(root, _)| root.len()) else {
            self.0.entry(used).or_default().entry(path.clone()).or_default().has_root = true;
            return;
        };
        let places = self.0.entry(used).or_default().entry(root.into()).or_default();
        match below.split_once('/') {
            Some((folder, _)) => _ = places.folders.insert(folder.into()),
            None if below.is_empty() => places.has_root = true,
            None if matches!(operation.as_str(), "enumerate" | "create_dir" | "remove_dir") => {
                _ = places.folders.insert(below.into())
            }
            None => _ = places.files.insert(below.into()),
        }
    }

    pub fn permits(&self, home: &Home) -> Vec<Permit> {
        let operation =
            |name: &str| format!("context.input.operation == Box::FsReadOperation::\"{name}\"");
        let permit = |(used, roots): (&Use, &BTreeMap<String, Places>)| {
            let places = roots.iter().flat_map(|(root, places)| match used {
                Use::Look if !places.files.is_empty() || !places.folders.is_empty() => {
                    vec![tree(root)]
                }
                Use::List => {
                    self.unread(root, places).conditions(root, home, &self.of(Use::Write, root))
                }
                _ => places.conditions(root, home, &self.of(Use::Write, root)),
            });
            let places: Vec<_> = places.collect();
            let (name, description, actions, operations): (_, _, &[Action], &[&str]) = match used {
                Use::Look => (
                    "look",
                    "Names can be looked up here, and folders entered.",
                    &[Action::FsRead],
                    &["read_metadata", "change_dir", "read_link", "exec"],
                ),
                Use::List => {
                    ("list", "These folders can be listed.", &[Action::FsRead], &["enumerate"])
                }
                Use::Read => ("read", "These can be read.", &[Action::FsRead], &[]),
                Use::Write => (
                    "write",
                    "These can be written and renamed.",
                    &[Action::FsWrite, Action::FsMove],
                    &[],
                ),
                Use::Delete => ("delete", "These can be deleted.", &[Action::FsDelete], &[]),
            };
            let mut permit =
                (!places.is_empty()).then(|| Permit::new(name, description, actions, places))?;
            permit.conditions.extend(
                Some(operations.iter().map(|name| operation(name)).collect::<Vec<_>>())
                    .filter(|it| !it.is_empty()),
            );
            Some(permit)
        };
        self.0.iter().filter_map(permit).collect()
    }

    /// The places without the folders that can be read, and so listed.
    fn unread(&self, root: &str, places: &Places) -> Places {
        Places { folders: &places.folders - &self.of(Use::Read, root).folders, ..places.clone() }
    }

    fn of(&self, used: Use, root: &str) -> Places {
        self.0.get(&used).and_then(|roots| roots.get(root)).cloned().unwrap_or_default()
    }
}

impl Places {
    fn has(&self, name: &str) -> bool {
        self.files.contains(name) || self.folders.contains(name)
    }

    fn conditions(&self, root: &str, home: &Home, written: &Self) -> Vec<String> {
        if self.folders.len() > MAX_FOLDERS {
            return vec![tree(root)];
        }
        let path = |name: &str| format!("{root}/{name}");
        let entries = home.expand(root).and_then(|root| Path::new(&root).read_dir().ok());
        let present: Vec<_> = entries
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| as_text(entry.file_name()))
            .collect();
        // The run made it and removed it, and its pattern takes in nothing else that is there.
        let stem = |name: &String| {
            let is_own = |stem: &&str| {
                present
                    .iter()
                    .all(|other| !other.starts_with(stem) || self.has(other) || written.has(other))
            };
            stem_of(name, written)
                .filter(|_| written.has(name) && !present.contains(name))
                .filter(is_own)
                .map(path)
        };
        let folder_stems: BTreeSet<_> = self.folders.iter().filter_map(stem).collect();
        let file_stems =
            &self.files.iter().filter_map(stem).collect::<BTreeSet<_>>() - &folder_stems;
        let lasting = |names: &BTreeSet<String>, stems: &BTreeSet<String>| -> Vec<String> {
            names
                .iter()
                .map(|name| path(name))
                .filter(|path| !stems.iter().any(|stem| path.starts_with(stem)))
                .collect()
        };
        let mut conditions: Vec<_> =
            lasting(&self.folders, &folder_stems).iter().map(|folder| tree(folder)).collect();
        let mut exact = lasting(&(&self.files - &self.folders), &(&file_stems | &folder_stems));
        if exact.len() > MAX_FILES {
            exact.clear();
            conditions.push(files_beginning(&path("")));
        }
        exact.extend(self.has_root.then(|| root.into()));
        conditions.extend((!exact.is_empty()).then(|| one_of("path", &exact)));
        conditions.extend(file_stems.iter().map(|stem| files_beginning(stem)));
        conditions.extend(folder_stems.iter().map(|stem| like(&[stem, ""])));
        conditions
    }
}

/// A condition for the files whose path begins with `stem`, and for nothing below them.
fn files_beginning(stem: &str) -> String {
    format!("{} && !({})", like(&[stem, ""]), like(&[stem, "/", ""]))
}

fn tree(folder: &str) -> String {
    format!(
        "context.input.path == {} || {}",
        Text::literal(folder),
        like(&[&format!("{folder}/"), ""])
    )
}

/// The pieces have a wildcard between each two.
fn like(pieces: &[&str]) -> String {
    format!(
        "context.input.path like {}",
        Text { pieces: pieces.iter().map(|piece| piece.to_string()).collect() }
    )
}

/// For a name that looks made up for one use, the part that the next such name will share.
fn stem_of<'a>(name: &'a str, written: &Places) -> Option<&'a str> {
    let (stem, end) = name.split_at_checked(name.len().checked_sub(RANDOM_CHARACTERS)?)?;
    let kinds = [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit];
    let is_mixed =
        kinds.iter().filter(|is_kind| end.bytes().any(|byte| is_kind(&byte))).count() > 1;
    // One random ending in a hundred has a single kind. Cargo puts it after the name that the folder will have.
    let is_expected = stem == "sed" || written.has(stem);
    let without_number = name.trim_end_matches(|it: char| it.is_ascii_digit());
    let is_long_hex = |part: &&str| {
        part.len() >= HEX_CHARACTERS && part.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let before_hex =
        name.split(['.', '-', '_']).find(is_long_hex).and_then(|part| name.split_once(part));
    match name.strip_prefix("tmp") {
        _ if before_hex.is_some() => before_hex.map(|(stem, _)| stem),
        // Python's are longer, and may have an extension.
        Some(rest) if rest.len() > RANDOM_CHARACTERS => Some("tmp"),
        _ if without_number.len() < name.len() && without_number.ends_with(['.', '-', '_']) => {
            Some(without_number)
        }
        _ => ((is_mixed || is_expected) && end.bytes().all(|byte| byte.is_ascii_alphanumeric()))
            .then_some(stem),
    }
    .filter(|stem| stem.len() >= 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_looks_random_has_a_stem() {
        let written = Places { folders: ["target".into()].into(), ..Places::default() };
        for (name, stem) in [
            ("targetqzkabc", "target"),
            ("sedQZKABC", "sed"),
            ("sedAb12Cd", "sed"),
            ("targetq7Zk0a", "target"),
            ("tmpab_12xyz.txt", "tmp"),
            ("out.tmp.41", "out.tmp."),
            (".sed-9aadbfd3cc1f3e8a.tmp", ".sed-"),
        ] {
            assert_eq!(stem_of(name, &written), Some(stem));
        }
        for name in
            ["results", "Makefile", "CHANGELOG", "test01.o", "a1B2c3", "xa1B2c3", "tmp", "ééééa"]
        {
            assert_eq!(stem_of(name, &written), None, "{name}");
        }
    }
}
