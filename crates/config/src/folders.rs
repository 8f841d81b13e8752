//! Resolves and checks a box's main folders: the box directory, the workspace and the roots.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bulkhead_policy_schema::label_globs;
use ring::digest::{SHA256, digest};

use crate::checkout::Checkout;
use crate::context::LoadContext;
use crate::defaults::is_a_guarding_label;
use crate::document::{Text, refusing};
use crate::error::{ConfigError, Diagnostic};
use crate::forbidden::{self, CredentialStores};
use crate::labels;
use crate::model::{Config, HostEnv};
use crate::paths::{PathBases, Resolved, overlap, resolve};

/// Where the box keeps its state. Two configs with one name get different folders by default.
pub(crate) fn box_dir(
    written: Option<&Text<'_>>,
    name: &str,
    config: &Path,
    path_bases: &PathBases<'_>,
    host_env: &HostEnv,
) -> Result<Resolved, Diagnostic> {
    let Some(text) = written else {
        return Resolved::new(host_env.state_home.join(folder_name(name, config)));
    };
    path_bases.resolve(text.value).map_err(|diagnostic| refusing("`box_dir`", text, diagnostic))
}

/// Returns `name` with a digest of `path`: a folder name that a person can recognise, and
/// that is unique to `path`.
pub fn folder_name(name: &str, path: &Path) -> String {
    let key = bulkhead_proto::text::hex(digest(&SHA256, path.as_os_str().as_bytes()));
    format!("{name}-{key:.16}")
}

/// Checks that the current folder can be a workspace, for a run without a config file. The
/// error has no fix, since there is no key to correct.
pub fn check_current_folder(host_env: &HostEnv, box_dir: &Path) -> Result<(), ConfigError> {
    if host_env.cwd.to_str().is_none_or(|text| text.contains(char::is_control)) {
        let cause = "this folder's path holds a control character, or is not UTF-8";
        return Err(Diagnostic::plain(cause).into());
    }
    let check = || {
        let folder = Resolved::new(host_env.cwd.clone())?;
        let box_dir = Resolved::new(box_dir.into())?;
        let stores = CredentialStores::under(&host_env.home);
        check_workspace(
            &ProtectedPaths { home: &host_env.home, stores: &stores, box_dir: &box_dir.path },
            &folder,
        )?;
        let mut own = host_env.own_folders().into_iter().filter_map(resolve);
        if box_dir.path.starts_with(&folder.path) || own.any(|it| folder.path.starts_with(it)) {
            return Err(Diagnostic::plain(format!(
                "{} holds Bulkhead's own state",
                folder.path.display()
            )));
        }
        Ok(())
    };
    check().map_err(|diagnostic| Diagnostic::plain(diagnostic.into_cause()).into())
}

/// The paths that a workspace or a root is checked against.
struct ProtectedPaths<'a> {
    home: &'a Path,
    stores: &'a CredentialStores,
    box_dir: &'a Path,
}

impl LoadContext<'_> {
    fn protected_paths(&self) -> ProtectedPaths<'_> {
        ProtectedPaths { home: &self.host_env.home, stores: &self.stores, box_dir: self.box_dir }
    }
}

/// Checks where the box directory is. `BoxDir::open` checks what it holds.
pub(crate) fn check_box_dir(
    box_dir: &Resolved,
    is_default: bool,
    sources: &[&Path],
    workspace: &Path,
) -> Result<(), Diagnostic> {
    let path = &box_dir.path;
    let refuse = |reason: String, fix: &str| {
        Err(Diagnostic::new(format!("box directory {} is refused: {reason}", path.display()), fix))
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

/// Resolves and checks the `workspace` key of `table`.
pub(crate) fn workspace(
    context: &mut LoadContext<'_>,
    table: &str,
    text: &Text<'_>,
) -> Result<PathBuf, Diagnostic> {
    let key = format!("`{table}` workspace");
    let resolved = (context.stack.bases(&text.span).resolve(text.value))
        .and_then(|resolved| {
            check_workspace(&context.protected_paths(), &resolved).map(|()| resolved)
        })
        .map_err(|diagnostic| refusing(&key, text, diagnostic))?;
    context.note_links(&key, text, &resolved);
    Ok(resolved.path)
}

pub(crate) fn current_folder_as_workspace(
    context: &LoadContext<'_>,
) -> Result<PathBuf, Diagnostic> {
    let cwd = &context.host_env.cwd;
    Resolved::new(cwd.clone())
        .and_then(|resolved| {
            check_workspace(&context.protected_paths(), &resolved).map(|()| resolved.path)
        })
        .map_err(|diagnostic| diagnostic.refusing("the current directory as the workspace"))
}

fn check_workspace(
    protected_paths: &ProtectedPaths<'_>,
    resolved: &Resolved,
) -> Result<(), Diagnostic> {
    let path = &resolved.path;
    let refuse = |reason: &str| {
        let fix = "set `workspace` to a project's directory, or leave it out and run from there";
        Err(Diagnostic::new(format!("{} {reason}", path.display()), fix))
    };
    if path == protected_paths.home {
        return refuse("is your home directory");
    }
    if protected_paths.home.starts_with(path) {
        return refuse("contains your home directory");
    }
    check_governed(protected_paths, resolved)?;
    if !resolved.metadata()?.is_dir() {
        return refuse("is not a directory");
    }
    if path.to_str().is_none() {
        return refuse("is not UTF-8, so no policy could name it");
    }
    Ok(())
}

/// Resolves and checks an entry of `[files] roots`. A root may contain the box directory or a
/// credential store, since the governed view has a hard deny for each.
pub(crate) fn root(context: &mut LoadContext<'_>, text: &Text<'_>) -> Result<PathBuf, Diagnostic> {
    let key = "`[files] roots` entry";
    let check = |resolved: Resolved| {
        check_governed(&context.protected_paths(), &resolved)?;
        check_file_or_folder(&resolved)?;
        Ok(resolved)
    };
    let resolved = context.stack.bases(&text.span).resolve(text.value).and_then(check);
    let resolved = resolved.map_err(|diagnostic| refusing(key, text, diagnostic))?;
    context.note_links(key, text, &resolved);
    Ok(resolved.path)
}

/// Refuses a folder in which a hard deny would refuse everything, since naming one is a
/// mistake.
fn check_governed(
    protected_paths: &ProtectedPaths<'_>,
    resolved: &Resolved,
) -> Result<(), Diagnostic> {
    forbidden::check_system(resolved, None)?;
    let path = resolved.path.display();
    if let Some(store) = protected_paths.stores.holding(&resolved.path) {
        let cause = format!("{path} is at or inside the credential store {}", store.display());
        return Err(Diagnostic::new(cause, "name it in the `filesystem` table that needs it"));
    }
    if resolved.path.starts_with(protected_paths.box_dir) {
        let cause = format!(
            "{path} is at or inside the box directory {}",
            protected_paths.box_dir.display()
        );
        return Err(Diagnostic::new(cause, "keep `box_dir` apart from what the box works on"));
    }
    Ok(())
}

/// Resolves a path that the operator grants on a command line, and refuses one that nobody means to grant there.
pub fn grantable(path: &Path, host_env: &HostEnv) -> Result<PathBuf, ConfigError> {
    let resolved = Resolved::new(path.into())?;
    let real = &resolved.path;
    let refuse = |what: &str| {
        let cause = format!("{} {what}", real.display());
        Err(Diagnostic::new(cause, "name only the folder or the file that is needed").into())
    };
    if host_env.home.starts_with(real) {
        return refuse("is, or contains, your home directory");
    }
    forbidden::check_system(&resolved, None)?;
    let logins = forbidden::LOGINS.iter().filter_map(|name| resolve(&host_env.home.join(name)));
    let mut stores = CredentialStores::under(&host_env.home).paths().into_iter().chain(logins);
    if let Some(store) = stores.find(|store| overlap(store, real)) {
        return refuse(&format!("reaches the credential store {}", store.display()));
    }
    if host_env.own_folders().into_iter().filter_map(resolve).any(|own| overlap(&own, real)) {
        return refuse("reaches Bulkhead's own rules or state");
    }
    if real.to_str().is_none_or(|text| text.contains(char::is_control)) {
        return refuse("holds a control character, or is not UTF-8");
    }
    if real.exists() {
        check_file_or_folder(&resolved)?;
    }
    Ok(resolved.path)
}

impl Config {
    /// Gives the files in a worktree that lies inside this one the labels that they have here.
    pub(crate) fn label_inner_worktrees(&mut self) {
        let Some(Checkout { top, others, .. }) = &self.checkout else { return };
        let start = format!("{}/", labels::escape(top));
        for label in &mut self.labels {
            let rests = label.patterns.iter().filter_map(|pattern| pattern.strip_prefix(&start));
            let rests: Vec<_> =
                rests.filter(|it| !it.starts_with("**")).map(String::from).collect();
            for inner in others.iter().filter(|other| other.starts_with(top)) {
                label
                    .patterns
                    .extend(rests.iter().map(|rest| format!("{}/{rest}", labels::escape(inner))));
            }
        }
    }

    /// Puts a further file or folder under the policy, with the labels that guard the project's own files.
    pub fn add_root(&mut self, root: &Path) {
        if self.roots.iter().chain([&self.workspace]).all(|known| !root.starts_with(known)) {
            self.roots.push(root.into());
        }
        if root.starts_with(&self.top) || !root.is_dir() {
            return;
        }
        let top = &self.top;
        let anywhere = format!("{}/**/", labels::escape(top));
        // A project that lies in a folder called `vendor` must not become a dependency.
        let labels_the_project = |pattern: &String| {
            top.starts_with(root) && label_globs([pattern]).is_ok_and(|globs| globs.is_match(top))
        };
        // The labels know a git folder by its name, and a root may be one under any name.
        let is_a_git_folder = root.join("HEAD").is_file();
        let escaped = labels::escape(root);
        let repeat = |patterns: &mut Vec<String>| {
            let rests = patterns.iter().filter_map(|pattern| pattern.strip_prefix(&anywhere));
            let mut new = Vec::new();
            for rest in rests {
                new.push(format!("{escaped}/**/{rest}"));
                if is_a_git_folder && let Some(inside) = rest.strip_prefix("*.git") {
                    new.push(format!("{escaped}{inside}"));
                }
            }
            new.retain(|pattern| !patterns.contains(pattern) && !labels_the_project(pattern));
            patterns.extend(new);
        };
        let guarding = self.labels.iter_mut().filter(|it| is_a_guarding_label(&it.name));
        guarding.for_each(|label| repeat(&mut label.patterns));
        repeat(&mut self.undo.left_out);
    }

    /// Whether a path that the policy names may become a root.
    pub fn may_govern(&self, path: &Path, host_env: &HostEnv) -> bool {
        let as_it_is = Resolved { written: path.into(), path: path.into(), links: Vec::new() };
        let mut closed = self.credential_stores.iter().chain([&self.box_dir]);
        // The home of root is a system folder too.
        let is_home = *path == host_env.home && path.parent().is_some();
        (is_home || forbidden::check_system(&as_it_is, None).is_ok())
            && !closed.any(|folder| path.starts_with(folder))
    }
}

/// Returns whether the path is a folder. Refuses a socket, a pipe or a device, since each is
/// a way out of the box.
pub(crate) fn check_file_or_folder(resolved: &Resolved) -> Result<bool, Diagnostic> {
    let metadata = resolved.metadata()?;
    if !metadata.is_dir() && !metadata.is_file() {
        let cause =
            format!("{} is neither a regular file nor a directory", resolved.path.display());
        return Err(Diagnostic::new(cause, "remove the entry"));
    }
    Ok(metadata.is_dir())
}
