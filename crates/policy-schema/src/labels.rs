//! Which paths carry a label.

use globset::{Glob, GlobBuilder, GlobSet};

/// Compiles a label's patterns. A label on a folder covers all that is in it, and `folder/**` covers
/// the folder.
pub fn label_globs<'a>(
    patterns: impl IntoIterator<Item = &'a String>,
) -> Result<GlobSet, globset::Error> {
    GlobSet::new(globs_of(patterns)?)
}

/// The same globs before they are compiled.
pub fn globs_of<'a>(
    patterns: impl IntoIterator<Item = &'a String>,
) -> Result<Vec<Glob>, globset::Error> {
    let mut globs = Vec::new();
    for pattern in patterns {
        let folder = pattern.strip_suffix("/**").unwrap_or(pattern);
        for glob in [folder, &format!("{folder}/**")] {
            globs.push(GlobBuilder::new(glob).literal_separator(true).build()?);
        }
    }
    Ok(globs)
}
