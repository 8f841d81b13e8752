//! Copies what the host's `diff` will compare. Of two folders, only the files that it would open are read.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use globset::GlobSet;

use super::join_path;
use super::staging::{Staging, make_folders};
use super::streams::is_input;
use crate::escape;
use crate::files::is_folder;
use crate::job::{Job, base_name};
use crate::notice;
use crate::options::Options;

/// The status with which `diff` reports an error.
pub const TROUBLE: i32 = 2;

/// A file or a folder on one side, as it is typed and as the program is given it.
#[derive(Clone)]
struct Side {
    word: String,
    staged: String,
}

impl Side {
    fn child(&self, name: &str) -> Self {
        Self { word: join_path(&self.word, name), staged: join_path(&self.staged, name) }
    }
}

struct Walk<'a, 'b> {
    job: &'a Job,
    staging: &'a mut Staging<'b>,
    is_recursive: bool,
    /// Whether a file that only one side has is compared with an empty one.
    reads_new_files: bool,
    excluded: GlobSet,
    /// The real folders that are being walked, by which a loop of links shows.
    above: Vec<[Option<PathBuf>; 2]>,
    status: i32,
}

/// Returns the words for the two operands and the least status of the command, or `None` if one of them cannot be
/// read. The program must not simply find that one missing, since `-N` would take it for empty.
pub fn stage(
    job: &Job,
    staging: &mut Staging<'_>,
    operands: &[String],
    options: &[(String, String)],
) -> io::Result<Option<(Vec<String>, i32)>> {
    let has = |any: [&str; 2]| options.iter().any(|(option, _)| any.contains(&option.as_str()));
    let patterns = options.iter().filter(|(option, _)| option == "-x" || option == "--exclude");
    let patterns = patterns.map(|(_, pattern)| ("x".to_owned(), pattern.clone())).collect();
    let side = |word: &String| {
        let is_unstaged = word.is_empty() || is_input(word);
        Side {
            word: word.clone(),
            staged: if is_unstaged { word.clone() } else { staging.prefixed(word) },
        }
    };
    let sides: Vec<Side> = operands.iter().map(side).collect();
    let [old, new] = &sides[..] else { return Ok(None) };
    let mut walk = Walk {
        job,
        staging,
        is_recursive: has(["-r", "--recursive"]),
        reads_new_files: has(["-N", "--new-file"]),
        excluded: Options { options: patterns, operands: Vec::new() }.globs("x")?,
        above: Vec::new(),
        status: 0,
    };
    let is_complete = match [old, new].map(|side| walk.is_folder(side)) {
        [Some(true), Some(true)] => walk.folders([old, new])?,
        [Some(true), None] | [None, Some(true)] if walk.reads_new_files => {
            walk.folders([old, new])?
        }
        [Some(true), _] => walk.files(&[old, &old.child(base_name(&new.word)), new])?,
        [_, Some(true)] => walk.files(&[old, new, &new.child(base_name(&old.word))])?,
        _ => walk.files(&[old, new])?,
    };
    let status = walk.status;
    Ok(is_complete.then(|| (sides.into_iter().map(|side| side.staged).collect(), status)))
}

impl Walk<'_, '_> {
    fn is_folder(&self, side: &Side) -> Option<bool> {
        let found = self.job.files().quietly().stat(&self.job.path(&side.word), true);
        found.ok().map(|found| is_folder(&found))
    }

    /// Reports an error other than absence, which the program finds for itself. Returns whether there was none.
    fn check(&mut self, side: &Side, result: io::Result<()>) -> bool {
        let Some(error) = result.err().filter(|it| it.kind() != io::ErrorKind::NotFound) else {
            return true;
        };
        self.job.print_error(&format!("diff: {}: {}", side.word, notice::reason(&error)));
        self.status = TROUBLE;
        false
    }

    /// Copies all of the files, or else none.
    fn files(&mut self, sides: &[&Side]) -> io::Result<bool> {
        let mut is_complete = true;
        let staged = || sides.iter().filter(|side| side.staged != side.word);
        for side in staged() {
            let copied = self.staging.copy_in(&side.word, &escape::path(&side.staged))?;
            is_complete &= self.check(side, copied);
        }
        if !is_complete {
            staged().for_each(|side| drop(std::fs::remove_file(escape::path(&side.staged))));
        }
        Ok(is_complete)
    }

    fn folders(&mut self, sides: [&Side; 2]) -> io::Result<bool> {
        let files = self.job.files().quietly();
        let real = sides.map(|side| Some(files.find(&self.job.path(&side.word), true).ok()?.0));
        if self.above.contains(&real) {
            return Ok(self.check(sides[0], Err(io::Error::other("recursive directory loop"))));
        }
        self.above.push(real);
        let is_complete = self.entries(sides);
        self.above.pop();
        is_complete
    }

    fn entries(&mut self, sides: [&Side; 2]) -> io::Result<bool> {
        let mut lists = [None, None];
        for (side, list) in sides.iter().zip(&mut lists) {
            self.job.stop.check()?;
            let listed = self.job.files().list(&self.job.path(&side.word)).map(|entries| {
                *list =
                    Some(entries.into_iter().map(|it| escape::word(it.0)).collect::<BTreeSet<_>>());
            });
            if !self.check(side, listed) {
                return Ok(false);
            }
        }
        for (side, _) in sides.iter().zip(&lists).filter(|(_, list)| list.is_some()) {
            make_folders(&escape::path(&side.staged))?;
        }
        let [olds, news] = lists.map(Option::unwrap_or_default);
        for name in olds.union(&news) {
            let [old, new] = sides.map(|side| side.child(name));
            let present =
                [(&old, &olds), (&new, &news)].into_iter().filter(|it| it.1.contains(name));
            let present: Vec<&Side> = present.map(|(side, _)| side).collect();
            let mut places = present.iter().map(|side| escape::path(&side.staged));
            if self.excluded.is_match(name) {
                // Should the program read the pattern otherwise, it fails on this link.
                places.try_for_each(|place| symlink(name, place))?;
            } else if present.len() == 1 && !self.reads_new_files {
                places.try_for_each(|place| File::create_new(place).map(drop))?;
            } else if self.is_recursive
                && present.iter().all(|side| self.is_folder(side) == Some(true))
            {
                self.folders([&old, &new])?;
            } else if self.files(&present)? {
                // Nothing was copied for a link that leads nowhere.
                places
                    .filter(|place| !place.exists())
                    .try_for_each(|place| symlink("/nonexistent", place))?;
            }
        }
        Ok(true)
    }
}
