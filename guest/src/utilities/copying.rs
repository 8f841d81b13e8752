//! Utilities that make, copy and remove files.

use std::io;

use bulkhead_proto::v1::file_call::Purpose;
use bulkhead_proto::v1::file_reply::Attributes;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::chmod::apply_mode;
use super::{file_path, for_each_operand, join_path};
use crate::escape;
use crate::files::{is_folder, kind};
use crate::job::{Job, base_name};
use crate::notice::unsupported;
use crate::options::Options;

#[rustfmt::skip]
const LONGS: &[&str] = &[
    "--archive:a", "--dereference:L", "--dir:d", "--directory:d", "--force:f", "--no-clobber:n",
    "--no-target-directory:T", "--recursive:r", "--symbolic:s",
    "--target-directory:t", "--update:u", "--verbose:v",
];

/// Examines a file without showing a denial.
fn probe(job: &Job, word: &str, follow: bool) -> Option<Attributes> {
    job.files().quietly().stat(&job.path(word), follow).ok()
}

/// Whether a word such as `link/` names a link's folder. The file calls would act on the link.
fn is_link_with_slash(job: &Job, word: &str) -> bool {
    let is_link = |found: Attributes| kind(&found) == FileType::Symlink;
    word.ends_with('/') && probe(job, word.trim_end_matches('/'), false).is_some_and(is_link)
}

fn operands(parsed: &Options) -> io::Result<&[String]> {
    if parsed.operands.is_empty() {
        return Err(io::Error::other("missing operand"));
    }
    Ok(&parsed.operands)
}

/// Calls `work` with each source and the name that it is to have.
fn for_each_source(
    job: &Job,
    error_prefix: &str,
    parsed: &Options,
    follow: bool,
    mut work: impl FnMut(&str, &str) -> io::Result<()>,
) -> io::Result<i32> {
    let (target, sources) = match (parsed.value("t"), parsed.operands.split_last()) {
        (Some(folder), _) => (folder, operands(parsed)?),
        (None, Some((last, sources))) if !sources.is_empty() => (last.as_str(), sources),
        _ => return Err(io::Error::other("missing destination file operand")),
    };
    let is_into = !parsed.has("T") && probe(job, target, follow).is_some_and(|it| is_folder(&it));
    if !is_into && (sources.len() > 1 || parsed.has("t")) {
        return Err(io::Error::other(format!("target '{target}' is not a directory")));
    }
    for_each_operand(job, error_prefix, sources, |source| {
        if is_into {
            work(source, &join_path(target, base_name(source.trim_end_matches('/'))))
        } else if target.ends_with('/')
            && !probe(job, source, true).is_some_and(|it| is_folder(&it))
        {
            Err(Errno::NOTDIR.into())
        } else {
            work(source, target)
        }
    })
}

/// Whether `-n` or `-u` keeps what is there.
fn is_kept(parsed: &Options, new: &Attributes, old: Option<Attributes>) -> bool {
    let time = |it: &Attributes| (it.modified_seconds, it.modified_nanoseconds);
    old.is_some_and(|old| parsed.has("n") || (parsed.has("u") && time(&old) >= time(new)))
}

fn print_if_verbose(job: &Job, parsed: &Options, line: String) -> io::Result<()> {
    if parsed.has("v") { job.print(&(line + "\n")) } else { Ok(()) }
}

pub fn cp(job: &Job, args: &[String]) -> io::Result<i32> {
    let longs = [LONGS, &["--preserve:p"]].concat();
    let parsed = Options::parse(args, "t", &longs)?.allow_only("LPRTadfnprtuv")?;
    let mut status = 0;
    let copied = for_each_source(job, "cp: cannot copy", &parsed, true, |from, to| {
        copy(job, &parsed, from, to).map(|inner| status |= inner)
    })?;
    Ok(status | copied)
}

fn copy(job: &Job, parsed: &Options, from: &str, to: &str) -> io::Result<i32> {
    let files = job.files();
    let target = job.path(to);
    if crate::view::stream(from.as_ref()).or(crate::view::stream(to.as_ref())).is_some() {
        return Err(unsupported("copying a standard stream other than with `cat`"));
    }
    let (source, found) = files.find(&job.path(from), parsed.has("L") || !parsed.has("PRadr"))?;
    let old = files.quietly().find(&target, kind(&found) != FileType::Symlink).ok();
    if old.as_ref().is_some_and(|(path, _)| *path == source) {
        return Err(io::Error::other(format!("it and '{to}' are the same file")));
    }
    let old = old.map(|(_, old)| old);
    let mut status = 0;
    match kind(&found) {
        FileType::Directory if !parsed.has("Rar") => {
            return Err(io::Error::other("-r not specified"));
        }
        FileType::Directory => {
            let within = files.quietly().find(&target, true);
            if within
                .or_else(|_| files.find(target.parent().unwrap_or(&target), true))?
                .0
                .starts_with(&source)
            {
                return Err(io::Error::other("a directory cannot be copied into itself"));
            }
            let names: Vec<_> =
                files.list(&source)?.into_iter().map(|it| escape::word(it.0)).collect();
            if !old.is_some_and(|old| is_folder(&old)) {
                files.make_folder(&target, found.mode & 0o777 | 0o700)?;
                print_if_verbose(job, parsed, format!("'{from}' -> '{to}'"))?;
            }
            let children: Vec<_> = names.iter().map(|name| join_path(from, name)).collect();
            let failed = for_each_operand(job, "cp: cannot copy", &children, |child| {
                copy(job, parsed, child, &join_path(to, base_name(child))).map(|it| status |= it)
            })?;
            status |= failed;
        }
        _ if is_kept(parsed, &found, old) => return Ok(0),
        FileType::Symlink => {
            if old.is_some() {
                files.remove_file(&target)?;
            }
            return files.symlink(&files.read_link(&source)?, &target).map(|()| 0);
        }
        special if special != FileType::RegularFile && from != "/dev/null" => {
            return Err(unsupported("copying a special file"));
        }
        _ => {
            if parsed.has("f") && old.is_some_and(|old| old.mode & 0o200 == 0) {
                files.remove_file(&target)?;
            }
            files.copy_file(&source, &target, found.mode)?;
            print_if_verbose(job, parsed, format!("'{from}' -> '{to}'"))?;
        }
    }
    if parsed.has("ap") {
        files.copy_attributes(&found, &target)?;
    }
    Ok(status)
}

pub fn mv(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "t", LONGS)?.allow_only("Tfntuv")?;
    for_each_source(job, "mv: cannot move", &parsed, true, |from, to| {
        let (source, found) = job.files().find(&job.path(from), false)?;
        let old = job.files().quietly().find(&job.path(to), false).ok();
        let followed = job.files().quietly().find(&source, true).map_or(source.clone(), |it| it.0);
        if parsed.has("n") && old.is_some() {
            return Ok(());
        } else if old.as_ref().is_some_and(|(path, _)| *path == source || *path == followed) {
            return Err(io::Error::other(format!("it and '{to}' are the same file")));
        } else if is_link_with_slash(job, from)
            || is_link_with_slash(job, to)
            || (to.ends_with('/') && !is_folder(&found))
        {
            return Err(Errno::NOTDIR.into());
        } else if !is_folder(&found) && is_kept(&parsed, &found, old.map(|(_, old)| old)) {
            return Ok(());
        }
        job.files().rename(&job.path(from), &job.path(to))?;
        print_if_verbose(job, &parsed, format!("renamed '{from}' -> '{to}'"))
    })
}

pub fn ln(job: &Job, args: &[String]) -> io::Result<i32> {
    let mut parsed = Options::parse(args, "t", LONGS)?.allow_only("Tfnstv")?;
    if parsed.operands.len() == 1 && !parsed.has("t") {
        parsed.operands.push(".".into());
    }
    for_each_source(job, "ln: failed to link to", &parsed, !parsed.has("n"), |from, to| {
        let files = job.files();
        let link = file_path(job, to)?;
        let make = |link: &std::path::Path| {
            if parsed.has("s") {
                files.symlink(&escape::path(from), link)
            } else {
                files.hard_link(&file_path(job, from)?, link)
            }
        };
        if parsed.has("f")
            && let Ok((old, _)) = files.quietly().find(&link, false)
        {
            if files.quietly().find(&job.path(from), false).is_ok_and(|(source, _)| source == old) {
                return Err(io::Error::other(format!("it and '{to}' are the same file")));
            }
            // If either step is refused, the old file stays.
            let beside =
                link.with_file_name(format!(".ln-{}", bulkhead_proto::text::random_hex::<6>()?));
            make(&beside)?;
            files
                .rename(&beside, &link)
                .inspect_err(|_| drop(files.quietly().remove_file(&beside)))?;
        } else {
            make(&link)?;
        }
        print_if_verbose(
            job,
            &parsed,
            format!("'{to}' {}> '{from}'", if parsed.has("s") { '-' } else { '=' }),
        )
    })
}

pub fn link(job: &Job, args: &[String]) -> io::Result<i32> {
    let [from, to] = &Options::parse(args, "", &[])?.allow_only("")?.operands[..] else {
        return Err(io::Error::other("two operands are needed"));
    };
    job.files().hard_link(&file_path(job, from)?, &file_path(job, to)?).map(|()| 0)
}

pub fn install(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed =
        Options::parse(args, "mt", &[LONGS, &["--mode:m"]].concat())?.allow_only("DTcdmtv")?;
    if parsed.has("v") && parsed.has("Dd") {
        return Err(unsupported("-v with -D or -d"));
    } else if parsed.has("d")
        && parsed.value("m").is_some_and(|mode| u32::from_str_radix(mode, 8).is_err())
    {
        return Err(unsupported("-d with a mode that is not octal"));
    }
    let mode = apply_mode(parsed.value("m").unwrap_or("755"), 0, parsed.has("d"), 0);
    let mode = mode.ok_or_else(|| io::Error::other("invalid mode"))?;
    let files = job.files().with_umask(0o022);
    if parsed.has("d") {
        return for_each_operand(
            job,
            "install: cannot create directory",
            operands(&parsed)?,
            |word| {
                files.make_folders(&job.path(word))?;
                files.set_mode(&job.path(word), mode)
            },
        );
    } else if let Some(folder) = parsed.value("t").filter(|_| parsed.has("D")) {
        files.make_folders(&job.path(folder))?;
    }
    for_each_source(job, "install: cannot install", &parsed, true, |from, to| {
        let (source, found) = files.find(&job.path(from), true)?;
        let target = job.path(to);
        if is_folder(&found) {
            return Err(Errno::ISDIR.into());
        }
        // The source is opened first, so that the old file stays if that is refused.
        let mut content =
            io::BufReader::with_capacity(1 << 20, files.open(&source, Purpose::Read, 0)?);
        match files.quietly().find(&target, false) {
            Ok((old, _)) if old == source => {
                return Err(io::Error::other(format!("it and '{to}' are the same file")));
            }
            Ok(_) => {
                files.remove_file(&target)?;
                print_if_verbose(job, &parsed, format!("removed '{to}'"))?;
            }
            Err(_) if parsed.has("D") => files.make_folders(target.parent().unwrap_or(&target))?,
            Err(_) => {}
        }
        io::copy(&mut content, &mut files.open(&target, Purpose::Replace, 0o600)?)?;
        files.set_mode(&target, mode)?;
        print_if_verbose(job, &parsed, format!("'{from}' -> '{to}'"))
    })
}

pub fn unlink(job: &Job, args: &[String]) -> io::Result<i32> {
    let operands = Options::parse(args, "", &[])?.allow_only("")?.operands;
    if operands.len() != 1 {
        return Err(io::Error::other("one operand is needed"));
    }
    for_each_operand(job, "unlink: cannot unlink", &operands, |word| {
        job.files().remove_file(&file_path(job, word)?)
    })
}

pub fn rmdir(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "", &["--parents:p", "--verbose:v"])?;
    let parsed = parsed.allow_only("pv --ignore-fail-on-non-empty")?;
    for_each_operand(job, "rmdir: failed to remove", operands(&parsed)?, |mut word| {
        loop {
            print_if_verbose(job, &parsed, format!("rmdir: removing directory, '{word}'"))?;
            let trimmed = word.trim_end_matches('/');
            if base_name(trimmed) == "." {
                return Err(Errno::INVAL.into());
            }
            match job.files().remove_folder(&job.path(word)) {
                Err(error)
                    if error.kind() == io::ErrorKind::DirectoryNotEmpty
                        && parsed.has("--ignore-fail-on-non-empty") =>
                {
                    return Ok(());
                }
                removed => removed?,
            }
            match trimmed.rsplit_once('/') {
                Some((parent, _)) if parsed.has("p") && !parent.is_empty() => word = parent,
                _ => return Ok(()),
            }
        }
    })
}

pub fn rm(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "", LONGS)?.allow_only("Rdfrv")?;
    remove(job, &parsed, if parsed.has("f") { &parsed.operands } else { operands(&parsed)? })
}

/// Removes each file. After a refusal it goes on, but leaves the folders above the refused file.
fn remove(job: &Job, parsed: &Options, words: &[String]) -> io::Result<i32> {
    let files = job.files();
    let mut status = 0;
    let failed = for_each_operand(job, "rm: cannot remove", words, |word| {
        let path = job.path(word);
        let found = match files.stat(&path, false) {
            Err(error)
                if parsed.has("f")
                    && matches!(
                        error.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                    ) =>
            {
                return Ok(());
            }
            found => found?,
        };
        if !is_folder(&found) {
            files.remove_file(&path)?;
            return print_if_verbose(job, parsed, format!("removed '{word}'"));
        } else if matches!(base_name(word.trim_end_matches('/')), "" | "." | "..") {
            return Err(Errno::INVAL.into());
        } else if parsed.has("Rr") {
            let entries = files.list(&path)?.into_iter();
            let children: Vec<_> = entries.map(|it| join_path(word, &escape::word(it.0))).collect();
            if remove(job, parsed, &children)? != 0 {
                status = 1;
                return Ok(());
            }
        } else if !parsed.has("d") {
            return Err(Errno::ISDIR.into());
        }
        files.remove_folder(&path)?;
        print_if_verbose(job, parsed, format!("removed directory '{word}'"))
    })?;
    Ok(status | failed)
}

pub fn mkdir(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "m", &[LONGS, &["--mode:m", "--parents:p"]].concat())?
        .allow_only("mpv")?;
    let mode = parsed.value("m").map(|mode| apply_mode(mode, 0o777, true, job.umask));
    let mode = mode.map(|mode| mode.ok_or_else(|| io::Error::other("invalid mode"))).transpose()?;
    let is_there = |word: &str| probe(job, word, true).is_some_and(|found| is_folder(&found));
    for_each_operand(job, "mkdir: cannot create directory", operands(&parsed)?, |word| {
        let path = job.path(word);
        if parsed.has("p") {
            let parents =
                word.trim_end_matches('/').match_indices('/').filter_map(|(at, _)| word.get(..at));
            for parent in
                parents.filter(|parent| parsed.has("v") && !parent.is_empty() && !is_there(parent))
            {
                job.files().make_folder(&job.path(parent), 0o777)?;
                print_if_verbose(job, &parsed, format!("mkdir: created directory '{parent}'"))?;
            }
            job.files().make_folders(path.parent().unwrap_or(&path))?;
            if is_there(word) {
                return Ok(());
            }
        }
        let files = job.files().with_umask(if mode.is_some() { 0 } else { job.umask });
        files.make_folder(&path, mode.unwrap_or(0o777) & 0o7777)?;
        print_if_verbose(job, &parsed, format!("mkdir: created directory '{word}'"))
    })
}

pub fn mktemp(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "p", &["--directory:d", "--dry-run:u", "--suffix="])?;
    let parsed = parsed.allow_only("dpqtu --suffix --tmpdir")?;
    let template = parsed.operands.first().map_or("tmp.XXXXXXXXXX", String::as_str);
    let end = template.rfind("XXX").map(|at| at + 3);
    let (start, tail) = template.split_at(end.ok_or_else(|| io::Error::other("too few X's"))?);
    if parsed.operands.len() > 1 || (parsed.has("--suffix") && !tail.is_empty()) {
        return Err(io::Error::other("one template is needed, which with --suffix must end in X"));
    }
    let stem = start.trim_end_matches('X');
    let folder = parsed.value("p --tmpdir").filter(|folder| !folder.is_empty());
    let folder = folder.or(job.variable("TMPDIR")).unwrap_or("/tmp");
    let suffix = parsed.value("--suffix").unwrap_or_default();
    for _ in 0..64 {
        let random = bulkhead_proto::text::random_hex::<32>()?;
        let random: String = random.chars().cycle().take(start.len() - stem.len()).collect();
        let mut name = format!("{stem}{random}{tail}{suffix}");
        if parsed.operands.is_empty() || parsed.has("pt --tmpdir") {
            name = join_path(folder, &name);
        }
        if probe(job, &name, false).is_none() {
            if parsed.has("u") {
                // A dry run only prints the name.
            } else if parsed.has("d") {
                job.files().make_folder(&job.path(&name), 0o700)?;
            } else {
                job.files().open(&job.path(&name), Purpose::Append, 0o600)?;
            }
            return job.print(&(name + "\n")).map(|()| 0);
        }
    }
    Err(Errno::EXIST.into())
}
