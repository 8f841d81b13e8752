//! Names this process's working folder.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Returns `None` if the folder has been deleted, or nothing names it.
pub(crate) fn find() -> Option<PathBuf> {
    or_by_variable(std::env::current_dir(), std::env::var_os("PWD").map(PathBuf::from))
}

/// Apple's `getcwd` opens the folder, and so fails in one that the sandbox may enter and not list.
fn or_by_variable(found: io::Result<PathBuf>, variable: Option<PathBuf>) -> Option<PathBuf> {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    found.ok().or_else(|| {
        let named = variable.filter(|path| path.is_absolute())?.canonicalize().ok()?;
        (identity(&named)? == identity(Path::new("."))?).then_some(named)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_counts_only_if_it_names_this_very_folder() {
        let here = std::env::current_dir().unwrap();
        let refused_with = |path: &Path| {
            or_by_variable(Err(io::ErrorKind::PermissionDenied.into()), Some(path.into()))
        };
        assert_eq!(refused_with(&here.join(".")), Some(here.clone()));
        for stale in [here.parent().unwrap(), &here.join("absent"), Path::new(".")] {
            assert_eq!(refused_with(stale), None);
        }
    }
}
