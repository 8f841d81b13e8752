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
        let top = top_of(pattern);
        globs.extend([glob(top)?, glob(&format!("{top}/**"))?]);
    }
    Ok(globs)
}

/// Matches what the patterns name, and not what lies in that.
pub fn label_tops(patterns: &[String]) -> Result<GlobSet, globset::Error> {
    let globs: Result<Vec<_>, _> = patterns.iter().map(|pattern| glob(top_of(pattern))).collect();
    GlobSet::new(globs?)
}

fn top_of(pattern: &str) -> &str {
    pattern.strip_suffix("/**").unwrap_or(pattern)
}

fn glob(pattern: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(pattern).literal_separator(true).build()
}
