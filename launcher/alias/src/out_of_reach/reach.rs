//! Finds where a path ends in this sandbox. It looks up no name in the view, since that would be a decision.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_proto::v1::Surroundings;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fstatfs, fstatvfs, open, readlinkat};
use rustix::io::Errno;

use super::operands::{Operand, Use};

const FUSE_SUPER_MAGIC: rustix::fs::FsWord = 0x6573_5546;
const MAX_LINKS: usize = 40;
const MAX_PATH_BYTES: usize = 1024;
/// A word such as `/api/users` is seldom a file. So a path must start with one of these, or with a folder that the box
/// has.
#[rustfmt::skip]
const USUAL_TOPS: &[&str] = &[
    "/Users", "/data", "/home", "/media", "/mnt", "/nfs", "/nix", "/opt", "/root", "/run", "/scratch",
    "/snap", "/srv", "/var", "/work", "/workspace", "/workspaces",
];
const KERNEL_TREES: [&str; 3] = ["/dev", "/proc", "/sys"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    Outside,
    OwnHome,
    OwnTmp,
    ReadOnly,
}

pub(super) struct Unreached {
    /// The path as the host would name it.
    pub path: PathBuf,
    pub obstacle: Obstacle,
    /// On a read-only mount: the path itself, or the nearest folder above it that exists.
    pub existing: Option<PathBuf>,
}

/// How far a path leads.
struct Walk {
    reached: PathBuf,
    file: OwnedFd,
    /// The names after `reached`, of which the first does not exist.
    missing: Vec<OsString>,
}

pub(super) fn find(
    operand: &Operand,
    cwd: &Path,
    surroundings: &Surroundings,
) -> Option<Unreached> {
    if operand.path.len() > MAX_PATH_BYTES || operand.path.contains(char::is_control) {
        return None;
    }
    let Walk { reached, file, missing } = walk(&cwd.join(&operand.path), surroundings)?;
    let path: PathBuf = reached.iter().chain(missing.iter().map(AsRef::as_ref)).collect();
    if KERNEL_TREES.iter().any(|tree| path.starts_with(tree)) || missing.iter().any(|it| it == "..")
    {
        return None;
    }
    let outside = |path, obstacle| Some(Unreached { path, obstacle, existing: None });
    if fstatvfs(&file).ok()?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        // Any other read-only folder only leads to mounts.
        if !surroundings.read_only.iter().any(|mount| reached.starts_with(text::path(mount))) {
            if missing.is_empty() && !operand.used.writes() {
                return None;
            }
            let is_a_file =
                reached.parent().is_some() || USUAL_TOPS.iter().any(|top| path.starts_with(top));
            return if is_a_file { outside(path, Obstacle::Outside) } else { None };
        }
        let is_refused =
            operand.used == Use::Create || operand.used == Use::Change && missing.is_empty();
        return is_refused.then_some(Unreached {
            path,
            obstacle: Obstacle::ReadOnly,
            existing: Some(reached),
        });
    }
    // The box can make files in its own folders, so only a missing folder keeps one from being made there.
    let is_made_here =
        operand.used == Use::Create && missing.len() == 1 && !operand.path.ends_with('/');
    if missing.is_empty() || is_made_here {
        return None;
    }
    if let Ok(rest) = path.strip_prefix(text::path(&surroundings.own_home)) {
        // The box can make the missing folders itself.
        if operand.used == Use::Create {
            return None;
        }
        return outside(text::path(&surroundings.operator_home).join(rest), Obstacle::OwnHome);
    }
    // A build that has failed has not made its output in /tmp, which is no news.
    let is_scratch =
        missing.first().is_some_and(|name| name.as_encoded_bytes().starts_with(b"tmp"));
    let is_in_own_tmp = reached == Path::new("/tmp") && operand.used == Use::Read && !is_scratch;
    // The box's /var/tmp is a link to its /tmp, and the host's is not.
    let path = if operand.path.starts_with("/var/tmp/") {
        Path::new("/var").join(path.strip_prefix("/").ok()?)
    } else {
        path
    };
    if is_in_own_tmp { outside(path, Obstacle::OwnTmp) } else { None }
}

/// Follows an absolute path. Returns `None` if it ends in the view or in the workspace, where a checkpoint explains each
/// refusal, or if it fails for another cause than absence.
fn walk(path: &Path, surroundings: &Surroundings) -> Option<Walk> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let workspace = text::path(&surroundings.workspace);
    let mut pending = reversed(path);
    let mut reached = PathBuf::new();
    let mut links = 0;
    while let Some(name) = pending.pop() {
        if name == ".." {
            reached.pop();
            continue;
        } else if name == "." {
            continue;
        }
        let next = reached.join(&name);
        let target = if next.starts_with(workspace) {
            let link = surroundings.links.iter().find(|link| text::path(&link.path) == next);
            link.map(|link| text::path(&link.target).to_owned())
        } else if workspace.starts_with(&next) {
            None
        } else {
            let opened = open_outside_view(&reached).and_then(|_| open_outside_view(&next));
            match opened {
                Ok(file) => {
                    let target = readlinkat(file, "", Vec::new()).ok();
                    target.map(|target| text::path(target.as_bytes()).to_owned())
                }
                Err(Errno::NOENT) => {
                    let missing = pending.into_iter().chain([name]).rev().collect();
                    return Some(Walk {
                        file: open_outside_view(&reached).ok()?,
                        reached,
                        missing,
                    });
                }
                Err(_) => return None,
            }
        };
        match target {
            // A link there means something else to init than it did to the command.
            Some(_) if links == MAX_LINKS || next.starts_with("/proc") => return None,
            Some(target) => {
                links += 1;
                pending.extend(reversed(&target));
            }
            None => reached = next,
        }
    }
    if reached.starts_with(workspace) {
        return None;
    }
    Some(Walk { file: open_outside_view(&reached).ok()?, reached, missing: Vec::new() })
}

fn open_outside_view(path: &Path) -> Result<OwnedFd, Errno> {
    let file = open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if fstatfs(&file)?.f_type == FUSE_SUPER_MAGIC { Err(Errno::XDEV) } else { Ok(file) }
}
