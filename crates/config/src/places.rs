//! The folders that a box is built around: its own, its workspace and its roots.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};

use crate::document::Text;
use crate::error::Problem;
use crate::forbidden::{self, CredentialStores};
use crate::load::Context;
use crate::model::{Config, HostEnv};
use crate::paths::{Anchors, Resolved, overlap};

/// Where the box keeps its state. Two configs with one name get different folders by default.
pub(crate) fn box_dir(
    written: Option<&Text<'_>>,
    name: &str,
    config: &Path,
    anchors: &Anchors<'_>,
    operator: &HostEnv,
) -> Result<Resolved, Problem> {
    let Some(text) = written else {
        return Resolved::new(operator.state_home.join(folder_name(name, config)));
    };
    anchors.resolve(text.value).map_err(|problem| refusing("`box_dir`", text, problem))
}

/// A name that a person can recognise, and that no other `path` has.
pub fn folder_name(name: &str, path: &Path) -> String {
    let key = bulkhead_proto::text::hex(digest(&SHA256, path.as_os_str().as_bytes()));
    format!("{name}-{key:.16}")
}

/// Why the current folder cannot be a workspace, for a run that has no config to point at.
pub fn check_current_folder(operator: &HostEnv, box_dir: &Path) -> Result<(), String> {
    if operator.cwd.to_str().is_none_or(|text| text.contains(char::is_control)) {
        return Err("this folder's path holds a control character, or is not UTF-8".into());
    }
    let check = || {
        let (folder, box_dir) =
            (Resolved::new(operator.cwd.clone())?, Resolved::new(box_dir.into())?);
        let stores = CredentialStores::under(&operator.home);
        check_workspace(
            &Bounds { home: &operator.home, stores: &stores, box_dir: &box_dir.path },
            &folder,
        )?;
        if box_dir.path.starts_with(&folder.path) {
            return Err(Problem::plain(format!(
                "{} holds Bulkhead's own state",
                folder.path.display()
            )));
        }
        Ok(())
    };
    check().map_err(Problem::into_cause)
}

/// What a governed folder must keep clear of.
struct Bounds<'a> {
    home: &'a Path,
    stores: &'a CredentialStores,
    box_dir: &'a Path,
}

impl Context<'_> {
    fn bounds(&self) -> Bounds<'_> {
        Bounds { home: &self.operator.home, stores: &self.stores, box_dir: self.box_dir }
    }
}

/// The checks that need no look inside the folder.
pub(crate) fn check_box_dir(
    box_dir: &Resolved,
    is_default: bool,
    sources: &[&Path],
    workspace: &Path,
) -> Result<(), Problem> {
    let path = &box_dir.path;
    let refuse = |reason: String, fix: &str| {
        Err(Problem::new(format!("box directory {} is refused: {reason}", path.display()), fix))
    };
    let elsewhere = "set `box_dir` to a directory of its own, outside the workspace";
    if box_dir.written.is_symlink() {
        let reason = format!("{} is a symbolic link", box_dir.written.display());
        return refuse(reason, "set `box_dir` to the directory itself");
    }
    if path.to_str().is_none_or(|text| text.contains(':')) {
        return refuse("a path that holds ':' or is not UTF-8 cannot be on PATH".into(), elsewhere);
    }
    if let Some(parent) = path.parent().filter(|parent| !is_default && !parent.is_dir()) {
        let reason = format!("its parent {} is not there", parent.display());
        return refuse(reason, "create the parent, or remove `box_dir` to use the default");
    }
    if let Some(source) = sources.iter().find(|source| source.starts_with(path)) {
        return refuse(format!("it contains {}", source.display()), elsewhere);
    }
    if overlap(path, workspace) {
        let relation = if path.starts_with(workspace) { "lies at or below" } else { "contains" };
        return refuse(format!("it {relation} the workspace {}", workspace.display()), elsewhere);
    }
    Ok(())
}

/// The `workspace` key of `table`.
pub(crate) fn workspace(
    context: &mut Context<'_>,
    table: &str,
    text: &Text<'_>,
) -> Result<PathBuf, Problem> {
    let key = format!("`{table}` workspace");
    let resolved = (context.anchors.resolve(text.value))
        .and_then(|resolved| check_workspace(&context.bounds(), &resolved).map(|()| resolved))
        .map_err(|problem| refusing(&key, text, problem))?;
    context.note_links(&key, text, &resolved);
    Ok(resolved.path)
}

pub(crate) fn current_folder_as_workspace(context: &Context<'_>) -> Result<PathBuf, Problem> {
    let cwd = &context.operator.cwd;
    Resolved::new(cwd.clone())
        .and_then(|resolved| check_workspace(&context.bounds(), &resolved).map(|()| resolved.path))
        .map_err(|problem| problem.refusing("the current directory as the workspace"))
}

fn check_workspace(bounds: &Bounds<'_>, resolved: &Resolved) -> Result<(), Problem> {
    let path = &resolved.path;
    let refuse = |reason: &str| {
        let fix = "set `workspace` to a project's directory, or leave it out and run from there";
        Err(Problem::new(format!("{} {reason}", path.display()), fix))
    };
    if path == bounds.home {
        return refuse("is your home directory");
    }
    if bounds.home.starts_with(path) {
        return refuse("contains your home directory");
    }
    check_governed(bounds, resolved)?;
    if !resolved.metadata()?.is_dir() {
        return refuse("is not a directory");
    }
    if path.to_str().is_none() {
        return refuse("is not UTF-8, so no policy could name it");
    }
    Ok(())
}

/// An entry of `[files] roots`. It may lie around the box folder or a credential store, since the
/// governed view has a floor for each.
pub(crate) fn root(context: &mut Context<'_>, text: &Text<'_>) -> Result<PathBuf, Problem> {
    let key = "`[files] roots` entry";
    let check = |resolved: Resolved| {
        check_governed(&context.bounds(), &resolved)?;
        check_file_or_folder(&resolved)?;
        Ok(resolved)
    };
    let resolved = context.anchors.resolve(text.value).and_then(check);
    let resolved = resolved.map_err(|problem| refusing(key, text, problem))?;
    context.note_links(key, text, &resolved);
    Ok(resolved.path)
}

/// A folder in which a floor would refuse everything is a mistake.
fn check_governed(bounds: &Bounds<'_>, resolved: &Resolved) -> Result<(), Problem> {
    forbidden::check_system(resolved, None)?;
    let path = resolved.path.display();
    if let Some(store) = bounds.stores.holding(&resolved.path) {
        let cause = format!("{path} is at or inside the credential store {}", store.display());
        return Err(Problem::new(cause, "name it in the `filesystem` table that needs it"));
    }
    if resolved.path.starts_with(bounds.box_dir) {
        let cause =
            format!("{path} is at or inside the box directory {}", bounds.box_dir.display());
        return Err(Problem::new(cause, "keep `box_dir` apart from what the box works on"));
    }
    Ok(())
}

impl Config {
    /// Whether a path that the policy names may become a root.
    pub fn may_govern(&self, path: &Path, operator: &HostEnv) -> bool {
        let as_it_is = Resolved { written: path.into(), path: path.into(), links: Vec::new() };
        let mut closed = self.credential_stores.iter().chain([&self.box_dir]);
        // The home of root is a system folder too.
        let is_home = *path == operator.home && path.parent().is_some();
        (is_home || forbidden::check_system(&as_it_is, None).is_ok())
            && !closed.any(|folder| path.starts_with(folder))
    }
}

/// Whether the path is a folder. A socket, a pipe or a device is a way out of the box.
pub(crate) fn check_file_or_folder(resolved: &Resolved) -> Result<bool, Problem> {
    let metadata = resolved.metadata()?;
    if !metadata.is_dir() && !metadata.is_file() {
        let cause =
            format!("{} is neither a regular file nor a directory", resolved.path.display());
        return Err(Problem::new(cause, "remove the entry"));
    }
    Ok(metadata.is_dir())
}

/// Names the key and its value in front of the reason, and points at the value.
pub(crate) fn refusing(key: &str, text: &Text<'_>, problem: Problem) -> Problem {
    problem.refusing(&format!("{key} \"{}\"", text.value)).at(&text.span)
}
