//! Feeds the host's `sed`. Its script can name files and commands, and `-i` replaces its operands.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_proto::v1::file_call::Purpose;
use rustix::fs::FileType;

use super::staging::Staging;
use super::streams::source;
use super::{for_each_operand, host};
use crate::escape;
use crate::files::{kind, read_whole};
use crate::job::Job;
use crate::notice::{self, unsupported};
use crate::options::Options;

#[rustfmt::skip]
const LONGS: &[&str] = &[
    "--expression:e", "--file:f", "--line-length:l", "--null-data:z", "--quiet:n", "--regexp-extended:E",
    "--separate:s", "--silent:n", "--unbuffered:u",
];
const KNOWN: &str =
    "Eeflnrsuz --debug --follow-symlinks --help --in-place --posix --sandbox --version";
/// The program keeps each copy that it has edited under this suffix, which shows how far it came.
const EDITED: &str = ".old";
/// GNU's statuses for a file that cannot be read, and for one that cannot be replaced.
const UNREADABLE: i32 = 2;
const UNWRITABLE: i32 = 4;

pub fn sed(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(&with_long_in_place(args), "efl", LONGS)?.allow_only(KNOWN)?;
    let mut options = Vec::new();
    let mut scripts = Vec::new();
    for (name, value) in &parsed.options {
        match name.as_str() {
            "e" => scripts.push(value.clone()),
            "f" => scripts.push(script_file(job, value)?),
            "l" => options.push(format!("-l{value}")),
            "--follow-symlinks" | "--in-place" => {}
            long if long.starts_with("--") => options.push(long.into()),
            letter => options.push(format!("-{letter}")),
        }
    }
    let mut files = parsed.operands.iter();
    if scripts.is_empty() {
        let Some(script) = files.next() else {
            return host::run(job, "sed", &options, Path::new("/"));
        };
        scripts.push(script.clone());
    }
    let command = Command { job, options, script: scripts.join("\n") };
    match parsed.value("--in-place") {
        Some(suffix) if suffix.contains(['*', '/']) => {
            Err(unsupported("`*` or `/` in the suffix of a backup"))
        }
        Some(_) if files.len() == 0 => Err(io::Error::other("no input files")),
        Some(suffix) => command.edit(files.as_slice(), suffix, parsed.has("--follow-symlinks")),
        None => {
            let mut staging = Staging::new(job)?;
            let files = files.map(|word| staging.input(word)).collect::<io::Result<Vec<_>>>()?;
            command.run(&mut staging, &[], &files)
        }
    }
}

/// Rewrites `-i` as `--in-place=SUFFIX`. Both GNU's `-i` and BSD's `-i ''` are understood on any host.
fn with_long_in_place(args: &[String]) -> Vec<String> {
    let mut all = Vec::new();
    let mut words = args.iter().peekable();
    while let Some(word) = words.next() {
        let letters =
            word.strip_prefix('-').map(|it| it.trim_start_matches(['n', 'r', 'E', 's', 'u', 'z']));
        if let Some(attached) = letters.and_then(|letters| letters.strip_prefix('i')) {
            let flags = word.get(..word.len() - attached.len() - 1).filter(|flags| *flags != "-");
            let is_suffix = |next: &&String| {
                attached.is_empty()
                    && (next.is_empty() || (cfg!(target_os = "macos") && next.starts_with('.')))
            };
            all.extend(flags.map(str::to_owned));
            all.push(format!(
                "--in-place={}",
                words.next_if(is_suffix).map_or(attached, String::as_str)
            ));
            continue;
        }
        all.push(word.clone());
        if word == "--" {
            all.extend(words.by_ref().cloned());
        } else if matches!(letters, Some("e" | "f" | "l")) {
            all.extend(words.next().cloned());
        }
    }
    all
}

fn script_file(job: &Job, name: &str) -> io::Result<String> {
    let bytes = source(job, name).and_then(read_whole).map_err(|error| {
        io::Error::other(format!("couldn't open file {name}: {}", notice::reason(&error)))
    })?;
    Ok(escape::encode(bytes.strip_suffix(b"\n").unwrap_or(&bytes)))
}

struct Command<'a> {
    job: &'a Job,
    options: Vec<String>,
    script: String,
}

/// A file that is edited in place.
struct Edit {
    /// The name that is replaced.
    path: PathBuf,
    mode: u32,
    staged: String,
}

impl Command<'_> {
    fn run(
        &self,
        staging: &mut Staging<'_>,
        more_options: &[String],
        files: &[String],
    ) -> io::Result<i32> {
        let mut script = Script {
            rest: &self.script,
            written: String::new(),
            prints_names: false,
            files: BTreeMap::new(),
        };
        script.rewrite(staging)?;
        // The name of a copy is corrected only on the standard streams.
        if script.prints_names && !more_options.is_empty() {
            return Err(unsupported("`F` with -i"));
        }
        let mut args = [&self.options, more_options].concat();
        // GNU's then refuses any file or command that the scan has missed. BSD's runs no commands.
        if cfg!(target_os = "linux") && script.files.is_empty() {
            args.push("--sandbox".into());
        }
        args.extend(["-e".into(), script.written, "--".into()]);
        staging.run("sed", &[&args, files].concat())
    }

    fn edit(&self, words: &[String], suffix: &str, follows_links: bool) -> io::Result<i32> {
        let job = self.job;
        let mut staging = Staging::new(job)?;
        let mut edits = Vec::new();
        let mut seen = BTreeSet::new();
        let mut repeated = Vec::new();
        let unreadable = for_each_operand(job, "sed: can't read", words, |word| {
            let (real, found) = job.files().find(&job.path(word), true)?;
            if kind(&found) != FileType::RegularFile {
                return Err(io::Error::other("not a regular file"));
            } else if !seen.insert(real.clone()) {
                repeated.push(word.to_owned());
                return Ok(());
            }
            let staged = staging.substitute(word, &job.files().read(&real)?)?;
            edits.push(Edit {
                path: if follows_links { real } else { job.path(word) },
                mode: found.mode,
                staged,
            });
            Ok(())
        })?;
        let mut status = UNREADABLE * unreadable;
        if !edits.is_empty() {
            let staged: Vec<String> = edits.iter().map(|edit| edit.staged.clone()).collect();
            status = status.max(self.run(&mut staging, &[format!("-i{EDITED}")], &staged)?);
        }
        for edit in edits.iter().filter(|edit| escape::path(edit.staged.clone() + EDITED).exists())
        {
            if let Err(error) = self.replace(edit, suffix) {
                let name = escape::word(edit.path.strip_prefix(&job.cwd).unwrap_or(&edit.path));
                job.print_error(&format!("sed: couldn't edit {name}: {}", notice::reason(&error)));
                return Ok(UNWRITABLE);
            }
        }
        // A file that is named twice is edited again, as it is now.
        Ok(if repeated.is_empty() {
            status
        } else {
            status.max(self.edit(&repeated, suffix, follows_links)?)
        })
    }

    /// Writes the new content beside the file and renames it, as `sed` itself does.
    fn replace(&self, edit: &Edit, suffix: &str) -> io::Result<()> {
        let files = self.job.files().with_umask(0);
        let mut content =
            io::BufReader::with_capacity(1 << 20, File::open(escape::path(&edit.staged))?);
        let beside =
            edit.path.with_file_name(format!("sed{}", bulkhead_proto::text::random_hex::<6>()?));
        let copied =
            io::copy(&mut content, &mut files.open(&beside, Purpose::Replace, edit.mode & 0o777)?);
        let replaced = copied.and_then(|_| {
            if files.stat(&beside, false)?.mode != edit.mode {
                files.set_mode(&beside, edit.mode)?;
            }
            if !suffix.is_empty() {
                files.rename(&edit.path, &escape::path(escape::word(&edit.path) + suffix))?;
            }
            files.rename(&beside, &edit.path)
        });
        replaced.inspect_err(|_| drop(files.quietly().remove_file(&beside)))
    }
}

/// Copies a sed script, and parses just enough of it to find its files and commands.
struct Script<'a> {
    rest: &'a str,
    written: String,
    prints_names: bool,
    /// The word for each file's copy, by its name and whether it is written.
    files: BTreeMap<(&'a str, bool), String>,
}

impl Script<'_> {
    fn rewrite(&mut self, staging: &mut Staging<'_>) -> io::Result<()> {
        while let Some(next) = self.copy() {
            match next {
                '/' => self.delimited('/', true),
                '\\' | 's' | 'y' => {
                    let Some(end) = self.copy() else { break };
                    self.delimited(end, next != 'y');
                    if next != '\\' {
                        self.delimited(end, false);
                        self.copy_until(|c| !c.is_ascii_digit() && !"IMgimp \t\r".contains(c));
                    }
                }
                '#' => self.copy_until(|c| c == '\n'),
                ':' | 'b' | 't' | 'T' => {
                    self.copy_until(|c| c != ' ' && c != '\t');
                    self.copy_until(|c| c.is_ascii_whitespace() || ";}#".contains(c));
                }
                'a' | 'i' | 'c' => self.delimited('\n', false),
                'r' | 'R' => self.file(staging, false)?,
                'w' | 'W' => self.file(staging, true)?,
                'F' => self.prints_names = true,
                'e' => return Err(unsupported("running a command with `e`")),
                _ => {}
            }
        }
        Ok(())
    }

    fn file(&mut self, staging: &mut Staging<'_>, is_written: bool) -> io::Result<()> {
        let line = self.rest.trim_start_matches([' ', '\t']);
        let (name, rest) = line.split_at(line.find('\n').unwrap_or(line.len()));
        self.rest = rest;
        let staged = match self.files.get(&(name, is_written)) {
            Some(staged) => staged.clone(),
            None if is_written => staging.output(name)?,
            None => staging.input(name)?,
        };
        self.written += &format!(" {staged}");
        self.files.insert((name, is_written), staged);
        Ok(())
    }

    fn copy(&mut self) -> Option<char> {
        let mut rest = self.rest.chars();
        let next = rest.next()?;
        self.rest = rest.as_str();
        self.written.push(next);
        Some(next)
    }

    fn copy_until(&mut self, is_end: impl Fn(char) -> bool) {
        while !self.rest.starts_with(&is_end) && self.copy().is_some() {}
    }

    fn delimited(&mut self, end: char, has_classes: bool) {
        while let Some(next) = self.copy().filter(|next| *next != end) {
            match next {
                '\\' => drop(self.copy()),
                '[' if has_classes => self.class(),
                _ => {}
            }
        }
    }

    fn class(&mut self) {
        for literal in ['^', ']'] {
            if self.rest.starts_with(literal) {
                self.copy();
            }
        }
        while let Some(next) = self.copy().filter(|next| *next != ']') {
            if next == '[' && self.rest.starts_with([':', '.', '=']) {
                self.copy_until(|c| c == ']');
                self.copy();
            }
        }
    }
}
