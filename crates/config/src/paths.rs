//! From a path as it is written to the path that the kernel checks.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use crate::error::Problem;

/// The kernel's own limit on links in one path.
const MAX_LINKS: usize = 40;

/// What a written path is relative to. Both are canonical.
pub(crate) struct Anchors<'a> {
    pub config_folder: &'a Path,
    pub home: &'a Path,
}

/// A path with its links followed. It need not exist.
#[derive(Debug, Clone)]
pub(crate) struct Resolved {
    /// Absolute, before any link is followed.
    pub written: PathBuf,
    pub path: PathBuf,
    /// Where each link on the way sits. Whoever can replace one decides what `path` is.
    pub links: Vec<PathBuf>,
}

impl Anchors<'_> {
    pub fn absolute(&self, text: &str) -> Result<PathBuf, Problem> {
        if text.is_empty() {
            return Err(Problem::new(
                "the path is empty",
                "write \".\" for the config's directory",
            ));
        }
        if text.contains(char::is_control) {
            let fix = "remove it; in double quotes, a backslash starts an escape";
            return Err(Problem::new("the path holds a control character", fix));
        }
        let (anchor, rest) = match text.split_once('/').unwrap_or((text, "")) {
            ("~", rest) => (self.home, rest.trim_start_matches('/')),
            (first, _) if first.starts_with(['~', '$']) => {
                let fix = "write an absolute path, or one that starts with `~/` or `./`";
                return Err(Problem::new(format!("`{first}` is not expanded"), fix));
            }
            _ => (self.config_folder, text),
        };
        // The anchor holds no link, so a leading `..` can be taken by name.
        let mut path = anchor.to_owned();
        let mut components = Path::new(rest).components().peekable();
        while let Some(step) = components.next_if(|step| is_dots(*step)) {
            if step == Component::ParentDir {
                path.pop();
            }
        }
        path.extend(components);
        Ok(path)
    }

    pub fn resolve(&self, text: &str) -> Result<Resolved, Problem> {
        Resolved::new(self.absolute(text)?)
    }
}

fn is_dots(component: Component<'_>) -> bool {
    matches!(component, Component::CurDir | Component::ParentDir)
}

impl Resolved {
    /// Follows the links in an absolute path. Unlike `canonicalize`, it goes on past an absent name
    /// and remembers the links.
    pub fn new(written: PathBuf) -> Result<Self, Problem> {
        let reversed = |path: &Path| -> Vec<OsString> {
            path.components().rev().map(|step| step.as_os_str().to_owned()).collect()
        };
        let unresolved = |error: io::Error| {
            let cause = format!("{} cannot be resolved: {error}", written.display());
            Problem::new(cause, "name a path that you can reach")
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
    pub fn metadata(&self) -> Result<Metadata, Problem> {
        fs::symlink_metadata(&self.path).map_err(|error| {
            let cause = format!("{} is not there: {error}", self.path.display());
            Problem::new(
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
