//! Says where a path that git's settings name leads, and whether git's files there are reviewed.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_preset::plumbing::Repository;
use bulkhead_substitutes::unreviewed::leads_in;

pub(crate) struct Places {
    roots: Vec<PathBuf>,
    /// The git folder of the project, which may have any name.
    common: Option<PathBuf>,
}

/// A file named `.git`, or one that lies in a git folder.
pub(crate) struct GitFile<'a> {
    pub path: &'a Path,
    /// The outermost git folder, which may be `path` itself.
    pub folder: &'a Path,
    /// The names below that. One that is not UTF-8 is empty.
    pub names: Vec<&'a str>,
}

impl Places {
    pub fn of(config: &Config) -> Self {
        let roots = config.roots.iter().chain([&config.workspace]).cloned().collect();
        Self { roots, common: Repository::around(&config.workspace).map(|it| it.common) }
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
    }

    /// Whether it may lie among packages or cargo's output, where git's files may be unreviewed in this run or a later one.
    pub fn is_unreviewed(&self, path: &Path) -> bool {
        // The project itself may lie in a folder of such a name.
        let below = self.roots.iter().filter_map(|root| path.strip_prefix(root).ok());
        let longest = below.max_by_key(|it| it.as_os_str().len()).unwrap_or(path);
        leads_in(longest.as_os_str().as_encoded_bytes())
    }

    pub fn is_a_root(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| root == path)
    }

    pub fn git_file<'a>(&self, path: &'a Path) -> Option<GitFile<'a>> {
        let is_a_git_folder = |folder: &&Path| {
            let is_below_a_root = folder.parent().is_some_and(|parent| self.contains(parent));
            self.common.as_deref() == Some(folder)
                || is_below_a_root && folder.file_name().is_some_and(is_git_name)
        };
        let folder = path.ancestors().filter(is_a_git_folder).last()?;
        let names =
            path.strip_prefix(folder).ok()?.iter().map(|name| name.to_str().unwrap_or_default());
        Some(GitFile { path, folder, names: names.collect() })
    }

    /// Resolves a path from `base`, if it stays in the project's reviewed folders and leads through no link. It may go up
    /// only at its start, where no link can be put in its way, and no higher than `ceiling`.
    pub fn resolve(&self, base: &Path, text: &str, ceiling: &Path) -> Option<PathBuf> {
        let mut path = base.to_path_buf();
        let mut has_descended = false;
        for component in Path::new(text).components() {
            match component {
                Component::CurDir => continue,
                Component::ParentDir
                    if !has_descended && path != ceiling && path.starts_with(ceiling) =>
                {
                    _ = path.pop()
                }
                Component::ParentDir | Component::Prefix(_) => return None,
                Component::RootDir | Component::Normal(_) => {
                    path.push(component);
                    has_descended = true;
                }
            }
        }
        let is_plain =
            !text.is_empty() && !text.starts_with(['~', '%']) && !text.contains(char::is_control);
        let is_reviewed = self.contains(&path) && !self.is_unreviewed(&path);
        (is_plain && is_reviewed && !path.ancestors().any(Path::is_symlink)).then_some(path)
    }
}

/// Some volumes ignore case.
pub(crate) fn is_git_name(name: &OsStr) -> bool {
    name.as_encoded_bytes().to_ascii_lowercase().ends_with(b".git")
}
