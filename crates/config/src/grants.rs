//! Reads and checks the lists of a `filesystem` table: the seven kinds of grant, and `deny`.

use std::path::{Component, Path, PathBuf};

use crate::context::LoadContext;
use crate::document::{Table, Text, refusing};
use crate::error::Diagnostic;
use crate::model::{AGENT, Grant, List};
use crate::paths::{PathBases, Resolved, overlap, strictly_inside};
use crate::{folders, forbidden, program};

const DENY: &str = "deny";
const LISTS: [List; 7] = [
    List::Read,
    List::Write,
    List::ReadFile,
    List::WriteFile,
    List::List,
    List::Metadata,
    List::Exec,
];

pub(crate) struct FilesystemLists {
    pub grants: Vec<Grant>,
    pub deny: Vec<PathBuf>,
    pub cut_out: Vec<PathBuf>,
}

impl Grant {
    pub fn writes(&self) -> bool {
        self.operation() == List::Write
    }

    /// An `exec` grant counts, since a program cannot be run without being read.
    pub fn reads(&self) -> bool {
        matches!(self.operation(), List::Read | List::Exec)
    }

    /// Whether a service on the host might have a socket in this folder. A preset grants
    /// installed software, which like a system folder is taken to have none.
    pub fn may_hold_sockets(&self) -> bool {
        self.is_folder && !self.from_preset
    }

    fn operation(&self) -> List {
        match self.list {
            List::ReadFile => List::Read,
            List::WriteFile => List::Write,
            list => list,
        }
    }
}

/// `label` is the table that `filesystem` belongs to.
pub(crate) fn read(
    context: &mut LoadContext<'_>,
    label: &str,
    filesystem: &Table<'_>,
    workspace: &Path,
) -> Result<FilesystemLists, Diagnostic> {
    let keys: Vec<_> = LISTS.iter().map(|list| list.name()).chain([DENY]).collect();
    filesystem.allow_only(&keys)?;
    let key = format!("`{label}` filesystem entry");

    let mut deny = Vec::new();
    for (text, resolved) in entries(context, &key, filesystem, DENY)? {
        if resolved.through_link().is_some() {
            context.warn_of_link(&key, &text, &resolved);
        }
        if !resolved.path.exists() && workspace.join(text.value).exists() {
            context.warnings.push(format!(
                "{key} \"{}\" denies {}, not the file in the workspace: a relative path starts at \
                 the config",
                text.value,
                resolved.path.display()
            ));
        }
        deny.push(resolved.path);
    }

    let mut grants: Vec<Grant> = Vec::new();
    let mut texts = Vec::new();
    let mut optional_grants = Vec::new();
    for list in LISTS {
        for (text, resolved) in entries(context, &key, filesystem, list.name())? {
            if label != AGENT && matches!(list, List::Metadata | List::Exec) {
                let cause = format!("`filesystem.{}` is for `[agent]` only", list.name());
                return Err(refusing(&key, &text, Diagnostic::new(cause, "use `read`")));
            }
            if forbidden::adds_nothing(list, &resolved.path) {
                let warning = format!("{key} \"{}\" adds nothing: a box has its own", text.value);
                context.warnings.push(warning);
                continue;
            }
            let grant = grant(context, list, &text, &resolved);
            if context.stack.is_optional(&text.span) {
                let harmless = grant.ok().filter(|grant| grant.credential_store.is_none());
                optional_grants.extend(harmless.map(|grant| (grant, text, resolved)));
                continue;
            }
            let grant = grant
                .and_then(|grant| check_not_nested(&grant, &grants).map(|()| grant))
                .map_err(|diagnostic| refusing(&key, &text, diagnostic))?;
            context.note_links(&key, &text, &resolved);
            grants.push(grant);
            texts.push(text);
        }
    }

    let cut_out = cut_out(context, &grants);
    for (grant, text) in grants.iter().zip(&texts) {
        check_reach(context, grant, &deny, &cut_out)
            .map_err(|diagnostic| refusing(&key, text, diagnostic))?;
    }
    // A preset's grants are optional: one that is redundant or unsafe is dropped. One that lies
    // inside another is kept if it is reached through a link, since a program will look for that
    // link.
    for (grant, text, resolved) in optional_grants {
        let is_covered = grant.through_link.is_none()
            && grants.iter().any(|other| {
                other.operation() == grant.operation() && grant.path.starts_with(&other.path)
            });
        let encloses_a_source = !self::cut_out(context, std::slice::from_ref(&grant)).is_empty();
        if !is_covered
            && !encloses_a_source
            && check_reach(context, &grant, &deny, &cut_out).is_ok()
        {
            context.note_links(&key, &text, &resolved);
            grants.push(grant);
        }
    }
    Ok(FilesystemLists { grants, deny, cut_out })
}

/// Resolves the paths of one list, and refuses a path that the config repeats.
fn entries<'a>(
    context: &LoadContext<'_>,
    key: &str,
    filesystem: &Table<'a>,
    list: &str,
) -> Result<Vec<(Text<'a>, Resolved)>, Diagnostic> {
    let mut entries: Vec<(Text<'a>, Resolved)> = Vec::new();
    for text in filesystem.texts(list)? {
        let refuse = |diagnostic| refusing(key, &text, diagnostic);
        let resolved =
            exact_path(&context.stack.bases(&text.span), list, text.value).map_err(refuse);
        let Some(resolved) = context.skip_if_optional(&text.span, resolved)? else { continue };
        let is_repeated = entries.iter().any(|(_, earlier)| earlier.written == resolved.written);
        if is_repeated && !context.stack.is_optional(&text.span) {
            let cause =
                format!("`filesystem.{list}` path {} is duplicated", resolved.written.display());
            return Err(refuse(Diagnostic::new(cause, "remove one of the two")));
        }
        entries.push((text, resolved));
    }
    Ok(entries)
}

fn exact_path(path_bases: &PathBases<'_>, list: &str, text: &str) -> Result<Resolved, Diagnostic> {
    let subject = format!("`filesystem.{list}` path \"{text}\"");
    let not_exact = || {
        let cause = format!("{subject} must be exact and contain no pattern or control character");
        Diagnostic::new(cause, "name the directory, or match the pattern with a rule of the policy")
    };
    if text.contains(char::is_control) {
        return Err(not_exact());
    }
    let written = path_bases.absolute(text)?;
    if written.components().any(|step| step == Component::ParentDir) {
        return Err(Diagnostic::plain(format!("{subject} carries `..`; name the path it means")));
    }
    // Real projects have folders such as `[id]`, so these are a pattern only in an absent name.
    const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];
    let absent = written.ancestors().take_while(|path| !path.exists());
    let mut absent_names = absent.filter_map(Path::file_name).map(|name| name.to_string_lossy());
    if text.contains(WILDCARDS) && absent_names.any(|name| name.contains(WILDCARDS)) {
        return Err(not_exact());
    }
    Resolved::new(written)
}

/// Makes the grant for one entry, with the checks that do not depend on other entries.
fn grant(
    context: &LoadContext<'_>,
    list: List,
    text: &Text<'_>,
    resolved: &Resolved,
) -> Result<Grant, Diagnostic> {
    let path = &resolved.path;
    forbidden::check_system(resolved, Some(list))?;
    context.stores.check_not_enclosed_by(path)?;
    if overlap(path, context.box_dir) {
        let path = path.display();
        let box_dir = context.box_dir.display();
        let cause = format!("{path} is in or around the box directory {box_dir}");
        return Err(Diagnostic::new(cause, "name a path beside it, or move `box_dir`"));
    }
    let is_folder = folders::check_file_or_folder(resolved)?;
    check_kind(list, path, is_folder)?;
    Ok(Grant {
        list,
        path: path.clone(),
        through_link: resolved.through_link().map(Path::to_owned),
        is_folder,
        credential_store: context.stores.holding(path).map(Path::to_owned),
        from_preset: context.stack.layer_at(&text.span).is_some(),
    })
}

fn check_kind(list: List, path: &Path, is_folder: bool) -> Result<(), Diagnostic> {
    let (reason, fix) = match (list, is_folder) {
        (List::ReadFile, true) => ("a directory; `read_file` names one file", "use `read`"),
        (List::WriteFile, true) => ("a directory; `write_file` names one file", "use `write`"),
        (List::List, false) => {
            ("a file, and `list` enumerates a directory tree", "name its directory")
        }
        (List::Metadata, false) => {
            ("a file, and a file's metadata comes with any grant of it", "name its directory")
        }
        (List::Exec, false) => return program::check_runnable(path),
        _ => return Ok(()),
    };
    Err(Diagnostic::new(format!("{} is {reason}", path.display()), fix))
}

fn check_not_nested(grant: &Grant, earlier: &[Grant]) -> Result<(), Diagnostic> {
    let mut alike = earlier.iter().filter(|other| other.operation() == grant.operation());
    let Some(other) = alike.find(|other| overlap(&other.path, &grant.path)) else { return Ok(()) };
    let (inner, outer) =
        if grant.path.starts_with(&other.path) { (grant, other) } else { (other, grant) };
    let cause = format!(
        "{} lies inside {}, granted by `{}`",
        inner.path.display(),
        outer.path.display(),
        outer.list.name()
    );
    Err(Diagnostic::new(cause, "keep one of the two entries"))
}

/// Returns the folders of the config and the policy that lie inside a grant, and so must be
/// cut out of it. None of them lies in another.
fn cut_out(context: &LoadContext<'_>, grants: &[Grant]) -> Vec<PathBuf> {
    let sources = [context.config].into_iter().chain(context.policy);
    let mut folders: Vec<_> = sources
        .filter_map(|source| source.path.parent())
        .filter(|folder| grants.iter().any(|grant| strictly_inside(folder, &grant.path)))
        .map(Path::to_owned)
        .collect();
    folders.sort();
    folders.dedup_by(|later, earlier| later.starts_with(earlier));
    folders
}

/// Refuses a grant that `deny` or a cut-out folder cancels, and one that would let a run
/// rewrite the config or the policy of the next.
fn check_reach(
    context: &LoadContext<'_>,
    grant: &Grant,
    deny: &[PathBuf],
    cut_out: &[PathBuf],
) -> Result<(), Diagnostic> {
    if let Some(denied) = deny.iter().find(|denied| grant.path.starts_with(denied)) {
        return Err(out_of_reach(&grant.path, denied, "remove this entry or the one in `deny`"));
    }
    if let Some(folder) = cut_out.iter().find(|folder| grant.path.starts_with(folder)) {
        let fix = "that directory holds the config or the policy, and is cut out of a grant above \
                   it: move those files, or narrow that grant";
        return Err(out_of_reach(&grant.path, folder, fix));
    }
    let policy = context.policy.map(|file| ("policy", file));
    for (kind, file) in policy.into_iter().chain([("config", context.config)]) {
        let reached = [&file.path].into_iter().chain(&file.links).find(|part| {
            part.starts_with(&grant.path) && !cut_out.iter().any(|folder| part.starts_with(folder))
        });
        if let Some(reached) = reached
            && grant.writes()
        {
            let list = grant.list.name();
            let reached = reached.display();
            let cause = format!("`{list}` reaches this box's {kind} file, {reached}");
            let fix = format!("move the {kind} file, or let the policy decide the writes here");
            return Err(Diagnostic::new(cause, fix));
        }
    }
    Ok(())
}

pub(crate) fn out_of_reach(path: &Path, closed: &Path, fix: &str) -> Diagnostic {
    let path = path.display();
    let closed = closed.display();
    Diagnostic::new(format!("{path} is at or inside {closed}, which no grant reaches"), fix)
}
