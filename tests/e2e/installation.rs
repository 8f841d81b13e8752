//! What surrounds a box: `doctor`, completions, the manual page and the release archive.
