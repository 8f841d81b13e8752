//! Looks through a folder before it is mounted natively and after, for what the policy cannot say of it.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_checkpoint::text::as_text;
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;

use crate::disk::{self, FileInfo, Identity};
use crate::hard_links::{HardLinks, SearchError};
use crate::lock;
use crate::pinned_file::PinnedFile;

/// The folder's first use waits for one survey, and the end of the run for the other.
const TIME_LIMIT: Duration = Duration::from_secs(5);
const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;

/// Why a folder stays in the view.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Obstacle {
    #[error("{} is a socket or a pipe, which would lead out of the box", as_text(.0))]
    Special(PathBuf),
    #[error("{} cannot be listed", as_text(.0))]
    Closed(PathBuf),
    #[error("one of its files is also {}", as_text(.0))]
    Linked(PathBuf),
    #[error("its files have other hard links, and {0}")]
    Search(#[from] SearchError),
    #[error("it cannot be looked through in {} s", TIME_LIMIT.as_secs())]
    TooLarge,
    #[error("its volume ignores case")]
    IgnoresCase,
    #[error("it has a masked file or a held change")]
    Substitutes,
}

/// Returns the other folders in which its files have hard links. `folder_of` gives the one around such a link that could
/// be decided ahead too.
pub(crate) fn before_mount(
    top: &Path,
    links: &Mutex<HardLinks>,
    mut folder_of: impl FnMut(&Path) -> Option<PathBuf>,
) -> Result<BTreeSet<PathBuf>, Obstacle> {
    let deadline = Instant::now() + TIME_LIMIT;
    let check_time = || if Instant::now() < deadline { Ok(()) } else { Err(Obstacle::TooLarge) };
    // Each file that has several names, with one of them and how many have been seen.
    let mut shared: HashMap<Identity, (PathBuf, FileInfo, u64)> = HashMap::new();
    walk(top, |path, stat| {
        let info = FileInfo::of(stat.ok_or_else(|| Obstacle::Closed(path.into()))?);
        match info.kind() {
            FileType::Socket | FileType::Fifo => return Err(Obstacle::Special(path.into())),
            FileType::Directory => check_time()?,
            _ if info.has_other_names() => {
                shared.entry(info.identity).or_insert((path.into(), info, 0)).2 += 1
            }
            _ => {}
        }
        Ok(())
    })?;
    let mut linked = BTreeSet::new();
    for (path, info, _) in shared.into_values().filter(|(_, info, seen)| *seen < info.link_count) {
        check_time()?;
        let names = lock(links).other_names(&path, info, &|_| false)?;
        for name in names {
            if !name.starts_with(top) && !name.ancestors().any(|above| linked.contains(above)) {
                linked.insert(folder_of(&name).ok_or(Obstacle::Linked(name))?);
            }
        }
    }
    Ok(linked)
}

/// Returns whether anything in the folder has changed since this time, in nanoseconds. It drops the setuid and setgid
/// bits of the files that have, as the view would have done. What is not seen in time counts as changed.
pub(crate) fn after_mount(top: &Path, since: i64, start: Instant) -> bool {
    let mut has_changed = false;
    let walked = walk(top, |path, stat| {
        if start.elapsed() > TIME_LIMIT {
            return Err(Obstacle::TooLarge);
        }
        let changed_at = |stat: &Stat| {
            i128::from(stat.st_ctime) * 1_000_000_000 + i128::from(stat.st_ctime_nsec)
        };
        let Some(stat) = stat.filter(|stat| changed_at(stat) >= since.into()) else {
            return Ok(());
        };
        has_changed = true;
        if stat.st_mode & SET_ID != 0
            && let Ok(pinned) = PinnedFile::at(path)
            && pinned.metadata.is_file()
        {
            // It fails for another user's file, which the box has not made.
            let _ = rustix::fs::chmod(pinned.handle_path(), disk::safe_mode(stat.st_mode, false));
        }
        Ok(())
    });
    has_changed || walked.is_err()
}

/// Visits a folder and all that is below it. What cannot be listed or looked at is visited without attributes.
fn walk<E>(
    top: &Path,
    mut visit: impl FnMut(&Path, Option<&Stat>) -> Result<(), E>,
) -> Result<(), E> {
    visit(top, disk::stat(top).ok().as_ref())?;
    let mut folders = vec![top.to_path_buf()];
    while let Some(mut path) = folders.pop() {
        let (folder, entries) = match disk::children(&path) {
            Ok(listed) => listed,
            Err(failure) if failure.is_absence() => continue,
            Err(_) => {
                visit(&path, None)?;
                continue;
            }
        };
        for (name, kind) in entries {
            path.push(&name);
            match disk::stat_in(&folder, &name) {
                Err(Errno::NOENT) => {}
                stat => visit(&path, stat.ok().as_ref())?,
            }
            if kind.is_dir() {
                folders.push(path.clone());
            }
            path.pop();
        }
    }
    Ok(())
}
