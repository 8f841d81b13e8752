//! Corrects the globs of bashkit's `rg`, which matches them only against files, and takes `/` for the root.

use std::io;
use std::path::Path;

use globset::GlobBuilder;

use crate::files::is_folder;
use crate::job::Job;
use crate::notice::unsupported;
use crate::options::Options;

/// Returns the same command line, with its globs repeated in a corrected form, and one more for all that
/// is in each excluded folder.
pub fn arguments(
    job: &Job,
    args: &[String],
    parsed: &Options,
    paths: &[&str],
) -> io::Result<Vec<String>> {
    let mut globs = Vec::new();
    let mut folders = Vec::new();
    for (name, value) in parsed.options.iter().filter(|(name, _)| name == "g" || name == "--iglob")
    {
        let option = if name == "g" { "--glob" } else { "--iglob" };
        let (sign, glob) = value.strip_prefix('!').map_or(("", value.as_str()), |glob| ("!", glob));
        // bashkit matches a glob against the whole relative path only if it has a slash. No path is `//`.
        globs.push(match glob.strip_prefix('/') {
            Some(name) if !name.contains('/') => format!("{option}={sign}{{{name},//}}"),
            relative => format!("{option}={sign}{}", relative.unwrap_or(glob)),
        });
        if sign == "!" {
            let folder = glob.trim_end_matches('/');
            let folder =
                folder.strip_suffix("/**").map_or(folder.into(), |above| format!("{above}/*"));
            let folder = if folder.contains('/') { folder } else { format!("**/{folder}") };
            // The real `rg` searches a path that it is given, even in an excluded folder.
            if paths.iter().any(|path| lies_in(job, path, &folder)) {
                return Err(unsupported(&format!("searching a folder that `{value}` excludes")));
            }
            folders.push(format!("{option}=!{}/**", folder.trim_start_matches('/')));
        }
    }
    // The last glob that matches counts. No glob leads the real `rg` into a folder that it has skipped.
    let (options, operands) =
        args.split_at(args.iter().position(|word| word == "--").unwrap_or(args.len()));
    Ok([options, &globs, &folders, operands].concat())
}

/// bashkit's `rg` searches the files that it is given before the folders, even if it is asked to sort.
pub fn check_order(job: &Job, parsed: &Options, paths: &[&str]) -> io::Result<()> {
    let is_folder = |path: &&str| {
        job.files().quietly().stat(&job.path(path), true).is_ok_and(|it| is_folder(&it))
    };
    if parsed.has("--sort --sort-files --sortr") && !paths.iter().map(is_folder).is_sorted() {
        return Err(unsupported("sorting with a folder named before a file"));
    }
    Ok(())
}

fn lies_in(job: &Job, path: &str, glob: &str) -> bool {
    let glob = GlobBuilder::new(glob.trim_start_matches('/')).literal_separator(true).build();
    let Ok(glob) = glob else { return false };
    let matcher = glob.compile_matcher();
    let path = bashkit::normalize_path(&job.path(path));
    let is_named = |folder: &&Path| {
        let shown = folder.strip_prefix(&job.cwd).or(folder.strip_prefix("/")).unwrap_or(folder);
        !shown.as_os_str().is_empty() && matcher.is_match(shown)
    };
    let folders = path.ancestors().take_while(|folder| *folder != job.cwd).filter(is_named);
    let is_searched =
        || job.files().quietly().stat(&path, true).is_ok_and(|found| is_folder(&found));
    folders.count() > 0 && is_searched()
}
