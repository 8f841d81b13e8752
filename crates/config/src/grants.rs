//! The eight lists of a `filesystem` table.

use std::path::{Component, Path, PathBuf};

use crate::document::{Table, Text};
use crate::error::Problem;
use crate::load::Context;
use crate::model::{Grant, List};
use crate::paths::{Anchors, Resolved, overlap, strictly_inside};
use crate::process::AGENT;
use crate::{forbidden, places, program};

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

pub(crate) struct Lists {
    pub grants: Vec<Grant>,
    pub deny: Vec<PathBuf>,
    pub cut_out: Vec<PathBuf>,
}

impl Grant {
    pub fn writes(&self) -> bool {
        self.operation() == List::Write
    }

    /// A program cannot be run without being read.
    pub fn reads(&self) -> bool {
        matches!(self.operation(), List::Read | List::Exec)
    }

    /// Whether a service of the host's might listen in it. Installed software is like a system folder in that.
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
    context: &mut Context<'_>,
    label: &str,
    filesystem: &Table<'_>,
    workspace: &Path,
) -> Result<Lists, Problem> {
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
    let mut offers = Vec::new();
    for list in LISTS {
        for (text, resolved) in entries(context, &key, filesystem, list.name())? {
            if label != AGENT && matches!(list, List::Metadata | List::Exec) {
                let cause = format!("`filesystem.{}` is for `[agent]` only", list.name());
                return Err(places::refusing(&key, &text, Problem::new(cause, "use `read`")));
            }
            if forbidden::adds_nothing(list, &resolved.path) {
                let warning = format!("{key} \"{}\" adds nothing: a box has its own", text.value);
                context.warnings.push(warning);
                continue;
            }
            let grant = grant(context, list, &text, &resolved);
            if context.stack.is_offer(&text.span) {
                let harmless = grant.ok().filter(|grant| grant.credential_store.is_none());
                offers.extend(harmless.map(|grant| (grant, text, resolved)));
                continue;
            }
            let grant = grant
                .and_then(|grant| check_not_nested(&grant, &grants).map(|()| grant))
                .map_err(|problem| places::refusing(&key, &text, problem))?;
            context.note_links(&key, &text, &resolved);
            grants.push(grant);
            texts.push(text);
        }
    }

    let cut_out = cut_out(context, &grants);
    for (grant, text) in grants.iter().zip(&texts) {
        check_reach(context, grant, &deny, &cut_out)
            .map_err(|problem| places::refusing(&key, text, problem))?;
    }
    // One that lies in another stays if it brings a link that a program will look for.
    for (grant, text, resolved) in offers {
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
    Ok(Lists { grants, deny, cut_out })
}

/// One list, resolved, with no path twice.
fn entries<'a>(
    context: &Context<'_>,
    key: &str,
    filesystem: &Table<'a>,
    list: &str,
) -> Result<Vec<(Text<'a>, Resolved)>, Problem> {
    let mut entries: Vec<(Text<'a>, Resolved)> = Vec::new();
    for text in filesystem.texts(list)? {
        let refuse = |problem| places::refusing(key, &text, problem);
        let resolved = exact_path(&context.anchors, list, text.value).map_err(refuse);
        let Some(resolved) = context.unless_offered(&text.span, resolved)? else { continue };
        let is_repeated = entries.iter().any(|(_, earlier)| earlier.written == resolved.written);
        if is_repeated && !context.stack.is_offer(&text.span) {
            let cause =
                format!("`filesystem.{list}` path {} is duplicated", resolved.written.display());
            return Err(refuse(Problem::new(cause, "remove one of the two")));
        }
        entries.push((text, resolved));
    }
    Ok(entries)
}

fn exact_path(anchors: &Anchors<'_>, list: &str, text: &str) -> Result<Resolved, Problem> {
    let subject = format!("`filesystem.{list}` path \"{text}\"");
    let not_exact = || {
        let cause = format!("{subject} must be exact and contain no pattern or control character");
        Problem::new(cause, "name the directory, or match the pattern with a rule of the policy")
    };
    if text.contains(char::is_control) {
        return Err(not_exact());
    }
    let written = anchors.absolute(text)?;
    if written.components().any(|step| step == Component::ParentDir) {
        return Err(Problem::plain(format!("{subject} carries `..`; name the path it means")));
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

/// The checks of one entry by itself.
fn grant(
    context: &Context<'_>,
    list: List,
    text: &Text<'_>,
    resolved: &Resolved,
) -> Result<Grant, Problem> {
    let path = &resolved.path;
    forbidden::check_system(resolved, Some(list))?;
    context.stores.check_not_enclosed_by(path)?;
    if overlap(path, context.box_dir) {
        let (path, box_dir) = (path.display(), context.box_dir.display());
        let cause = format!("{path} is in or around the box directory {box_dir}");
        return Err(Problem::new(cause, "name a path beside it, or move `box_dir`"));
    }
    let is_folder = places::check_file_or_folder(resolved)?;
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

fn check_kind(list: List, path: &Path, is_folder: bool) -> Result<(), Problem> {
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
    Err(Problem::new(format!("{} is {reason}", path.display()), fix))
}

fn check_not_nested(grant: &Grant, earlier: &[Grant]) -> Result<(), Problem> {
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
    Err(Problem::new(cause, "keep one of the two entries"))
}

/// The folders of the config and the policy that a grant encloses. None lies in another.
fn cut_out(context: &Context<'_>, grants: &[Grant]) -> Vec<PathBuf> {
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

/// A grant must give something, and must not let one run rewrite the rules of the next.
fn check_reach(
    context: &Context<'_>,
    grant: &Grant,
    deny: &[PathBuf],
    cut_out: &[PathBuf],
) -> Result<(), Problem> {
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
        if let Some(reached) = reached.filter(|_| grant.writes()) {
            let (list, reached) = (grant.list.name(), reached.display());
            let cause = format!("`{list}` reaches this box's {kind} file, {reached}");
            let fix = format!("move the {kind} file, or let the policy decide the writes here");
            return Err(Problem::new(cause, fix));
        }
    }
    Ok(())
}

pub(crate) fn out_of_reach(path: &Path, closed: &Path, fix: &str) -> Problem {
    let (path, closed) = (path.display(), closed.display());
    Problem::new(format!("{path} is at or inside {closed}, which no grant reaches"), fix)
}
