//! Which paths have their changes saved.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bulkhead_policy_schema::label_globs;
use bulkhead_proto::text::as_text;
use globset::GlobSet;

pub struct Scope {
    roots: Vec<PathBuf>,
    left_out: Vec<String>,
    /// Compiled at the first change, so that a box's start does not wait for it.
    globs: OnceLock<GlobSet>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place<'a> {
    Saved,
    /// It is this folder, or lies in it.
    LeftOut(&'a Path),
    /// It lies in no root.
    Outside,
}

impl Scope {
    /// `left_out` has the patterns of labels. They apply only to folders.
    pub fn new(roots: Vec<PathBuf>, left_out: Vec<String>) -> Self {
        Self { roots, left_out, globs: OnceLock::new() }
    }

    pub fn roots(&self) -> &[PathBuf] {
        &self.roots
    }

    pub fn place<'a>(&self, path: &'a Path, is_folder: bool) -> Place<'a> {
        if !self.roots.iter().any(|root| path.starts_with(root)) {
            return Place::Outside;
        }
        // The config has checked the patterns. If one failed here, more would be saved and not less.
        let globs = self.globs.get_or_init(|| label_globs(&self.left_out).unwrap_or_default());
        let folders = path.ancestors().skip(usize::from(!is_folder));
        let outermost = folders.take_while(|folder| globs.is_match(as_text(folder))).last();
        outermost.map_or(Place::Saved, Place::LeftOut)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_are_left_out_and_the_outermost_is_named() {
        let scope = Scope::new(vec!["/p".into()], vec!["/p/**/node_modules".into()]);
        let place = |path: &'static str, is_folder| scope.place(Path::new(path), is_folder);
        let left_out = Place::LeftOut(Path::new("/p/a/node_modules"));
        assert_eq!(place("/p/a/node_modules/b/node_modules/c", false), left_out);
        assert_eq!(place("/p/a/node_modules", true), left_out);
        assert_eq!(place("/p/a/node_modules", false), Place::Saved);
        assert_eq!(place("/p2/a", false), Place::Outside);
    }
}
