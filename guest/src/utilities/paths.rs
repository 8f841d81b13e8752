//! `realpath` and `readlink`. bashkit's take `..` out before they follow a link, if they follow it.

use std::io;
use std::path::{Path, PathBuf};

use super::{file_path, for_each_operand};
use crate::escape;
use crate::job::Job;
use crate::options::Options;

const MAX_STEPS: usize = 256;

/// Resolves every link in a path, of which the last `missing` components need not exist.
fn canonical(job: &Job, path: &Path, missing: usize, steps: usize) -> io::Result<PathBuf> {
    // Where nothing need exist, a file may also stand in the place of a folder.
    let is_absent = |error: &io::Error| {
        error.kind() == io::ErrorKind::NotFound
            || (missing > 1 && error.kind() == io::ErrorKind::NotADirectory)
    };
    match (job.files().find(path, true), path.parent(), path.components().next_back()) {
        (Err(error), Some(parent), Some(last))
            if is_absent(&error) && missing > 0 && steps < MAX_STEPS =>
        {
            let parent = canonical(job, parent, missing - 1, steps + 1)?;
            let path = bashkit::normalize_path(&parent.join(last));
            match job.files().quietly().read_link(&path) {
                Ok(target) => canonical(job, &parent.join(target), missing, steps + 1),
                Err(_) => Ok(path),
            }
        }
        (found, ..) => Ok(found?.0),
    }
}

fn resolve(job: &Job, parsed: &Options, word: &str) -> io::Result<PathBuf> {
    match parsed.last("efm") {
        _ if word.is_empty() => Err(rustix::io::Errno::NOENT.into()),
        last if parsed.has("s") => {
            match job.files().stat(&job.path(word), true) {
                Ok(_) => {}
                Err(_) if matches!(last, Some(("m", _))) => {}
                Err(error)
                    if last.is_none()
                        && error.kind() == io::ErrorKind::NotFound
                        && !word.contains("/..") => {}
                Err(error) => return Err(error),
            }
            Ok(bashkit::normalize_path(&job.path(word)))
        }
        Some(("e", _)) => canonical(job, &job.path(word), 0, 0),
        Some(("m", _)) => canonical(job, &job.path(word), usize::MAX, 0),
        _ => canonical(job, &job.path(word), 1, 0),
    }
}

pub fn realpath(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "", &["--relative-to="])?.allow_only("ems --relative-to")?;
    if parsed.operands.is_empty() {
        return Err(io::Error::other("missing operand"));
    }
    let base = parsed.value("--relative-to").map(|base| resolve(job, &parsed, base)).transpose()?;
    for_each_operand(job, "realpath:", &parsed.operands, |word| {
        let mut path = resolve(job, &parsed, word)?;
        if let Some(base) = &base {
            let shared = base.iter().zip(&path).take_while(|(one, other)| one == other).count();
            let up = base.iter().skip(shared).map(|_| "..".as_ref());
            path = up.chain(path.iter().skip(shared)).collect();
        }
        let shown = escape::word(path);
        job.print(&format!("{}\n", if shown.is_empty() { "." } else { &shown }))
    })
}

pub fn readlink(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "", &["--canonicalize:f"])?.allow_only("efmn")?;
    let is_bare = parsed.has("n") && parsed.operands.len() == 1;
    let mut status = i32::from(parsed.operands.is_empty());
    for word in &parsed.operands {
        let found = if parsed.has("efm") {
            resolve(job, &parsed, word)
        } else {
            file_path(job, word).and_then(|path| job.files().read_link(&path))
        };
        match found.map(escape::word) {
            Ok(path) => job.print(&(path + if is_bare { "" } else { "\n" }))?,
            Err(_) => status = 1,
        }
    }
    Ok(status)
}
