//! Resolves a path as the config writes it to the real path that the kernel checks.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use crate::checkout::Checkout;
use crate::error::Diagnostic;

/// The kernel's own limit on links in one path.
const MAX_LINKS: usize = 40;

/// The folders that a relative path and a `~/` path start from. Both are canonical.
pub(crate) struct PathBases<'a> {
    pub config_folder: &'a Path,
    pub home: &'a Path,
    pub checkout: Option<&'a Checkout>,
}

/// A path with its links followed. It need not exist.
#[derive(Debug, Clone)]
pub(crate) struct Resolved {
    /// The absolute path, before any link is followed.
    pub written: PathBuf,
    pub path: PathBuf,
    /// Where each link on the way sits. Whoever can replace one decides what `path` is.
    pub links: Vec<PathBuf>,
}

impl PathBases<'_> {
    pub fn absolute(&self, text: &str) -> Result<PathBuf, Diagnostic> {
        if text.is_empty() {
            return Err(Diagnostic::new(
                "the path is empty",
                "write \".\" for the config's directory",
            ));
        }
        if text.contains(char::is_control) {
            let fix = "remove it; in double quotes, a backslash starts an escape";
            return Err(Diagnostic::new("the path holds a control character", fix));
        }
        let (base, rest) = match text.split_once('/').unwrap_or((text, "")) {
            ("~", rest) => (self.home, rest.trim_start_matches('/')),
            (first, _) if first.starts_with(['~', '$']) => {
                let fix = "write an absolute path, or one that starts with `~/` or `./`";
                return Err(Diagnostic::new(format!("`{first}` is not expanded"), fix));
            }
            _ => (self.config_folder, text),
        };
        // The base holds no link, so a leading `..` can be resolved by dropping its last name.
        let mut path = base.to_owned();
        let mut components = Path::new(rest).components().peekable();
        while let Some(step) = components.next_if(|step| is_dots(*step)) {
            if step == Component::ParentDir {
                path.pop();
            }
        }
        path.extend(components);
        Ok(self.mapped(path))
    }

    /// The path in this run's checkout, if it names another of the project's.
    pub fn mapped(&self, path: PathBuf) -> PathBuf {
        self.checkout.map(|checkout| checkout.map(&path)).unwrap_or(path)
    }

    pub fn resolve(&self, text: &str) -> Result<Resolved, Diagnostic> {
        Resolved::new(self.absolute(text)?)
    }
}

fn is_dots(component: Component<'_>) -> bool {
    matches!(component, Component::CurDir | Component::ParentDir)
}

impl Resolved {
    /// Follows the links in an absolute path. Unlike `canonicalize`, it goes on past an absent name
    /// and remembers the links.
    pub fn new(written: PathBuf) -> Result<Self, Diagnostic> {
        let reversed = |path: &Path| -> Vec<OsString> {
            path.components().rev().map(|step| step.as_os_str().to_owned()).collect()
        };
        let unresolved = |error: io::Error| {
            let cause = format!("{} cannot be resolved: {error}", written.display());
            Diagnostic::new(cause, "name a path that you can reach")
        };
        let mut pending = reversed(&written);
        let mut path = PathBuf::new();
        let mut links = Vec::new();
        while let Some(step) = pending.pop() {
            if step == ".." {
                path.pop();
            } else if step != "." {
                path.push(step);
                let Some(target) = link_target(&path).map_err(unresolved)? else { continue };
                if links.len() == MAX_LINKS {
                    return Err(unresolved(rustix::io::Errno::LOOP.into()));
                }
                links.push(path.clone());
                path.pop();
                pending.extend(reversed(&target));
            }
        }
        Ok(Self { written, path, links })
    }

    /// The metadata of a path that must exist.
    pub fn metadata(&self) -> Result<Metadata, Diagnostic> {
        fs::symlink_metadata(&self.path).map_err(|error| {
            let cause = format!("{} is not there: {error}", self.path.display());
            Diagnostic::new(
                cause,
                "create it or correct the path; a relative one starts at the config",
            )
        })
    }

    pub fn through_link(&self) -> Option<&Path> {
        (!self.links.is_empty()).then_some(&self.written)
    }
}

/// Where an absolute path leads, or will once it exists.
pub fn resolve(path: &Path) -> Option<PathBuf> {
    Some(Resolved::new(path.into()).ok()?.path)
}

fn link_target(path: &Path) -> io::Result<Option<PathBuf>> {
    use ErrorKind::{InvalidInput, NotADirectory, NotFound};
    match fs::read_link(path) {
        Ok(target) => Ok(Some(target)),
        Err(error) if matches!(error.kind(), InvalidInput | NotFound | NotADirectory) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether `inner` lies in `outer` and is not `outer` itself.
pub(crate) fn strictly_inside(inner: &Path, outer: &Path) -> bool {
    inner != outer && inner.starts_with(outer)
}

/// Whether one of the two is, or lies in, the other.
pub(crate) fn overlap(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}
