//! Which paths carry a label.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

/// Compiles a label's patterns. A label on a folder covers all that is in it, and `folder/**` covers
/// the folder.
pub fn label_globs<'a>(
    patterns: impl IntoIterator<Item = &'a String>,
) -> Result<GlobSet, globset::Error> {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        let folder = pattern.strip_suffix("/**").unwrap_or(pattern);
        for glob in [folder, &format!("{folder}/**")] {
            set.add(GlobBuilder::new(glob).literal_separator(true).build()?);
        }
    }
    set.build()
}
