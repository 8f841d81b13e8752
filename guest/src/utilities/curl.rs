//! Runs the host's curl, which cannot see the project. Each file that it is to read is copied to a
//! temporary folder first, and each that it writes is copied back when it ends.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::host;
use super::staging::{copy_out, private_folder};
use crate::escape;
use crate::job::{Job, base_name};
use crate::notice::{self, unsupported};
use crate::view::stream;

const READ_ERROR: i32 = 26;
const WRITE_ERROR: i32 = 23;
/// The letters that take a value.
const VALUED: &str = "ACDEFHKPQTUXYbcdemortuwxyz";

/// What an option's value is.
#[derive(PartialEq)]
enum Value {
    Read,
    Written,
    /// A file to read if it begins with `@`.
    AtFile,
    /// `name=@file;type=…`, `name=<file` or `name@file`.
    Field,
    Cookies,
    Refused,
    Other,
}

fn value_of(option: &str) -> Value {
    match option {
        "-T" | "--upload-file" | "--cacert" | "-E" | "--cert" | "--key" | "--netrc-file"
        | "--etag-compare" | "--proxy-cacert" | "--crlfile" => Value::Read,
        "-o" | "--output" | "-D" | "--dump-header" | "-c" | "--cookie-jar" | "--stderr"
        | "--trace" | "--trace-ascii" | "--etag-save" | "--libcurl" => Value::Written,
        "-d" | "--data" | "--data-ascii" | "--data-binary" | "--json" | "-H" | "--header"
        | "-w" | "--write-out" | "--proxy-header" => Value::AtFile,
        "-F" | "--form" | "--data-urlencode" | "--url-query" => Value::Field,
        "-b" | "--cookie" => Value::Cookies,
        "-K" | "--config" | "-C" | "--continue-at" | "-z" | "--time-cond" | "-R"
        | "--remote-time" | "--output-dir" | "--capath" | "--alt-svc" | "--hsts"
        | "--no-clobber" | "--skip-existing" | "--variable" | "--xattr" | "--create-file-mode" => {
            Value::Refused
        }
        _ => Value::Other,
    }
}

/// Swaps the files on curl's command line for copies in a temporary folder.
struct Staging<'a> {
    job: &'a Job,
    folder: &'a Path,
    count: usize,
    /// Each staged file, and the word that named it.
    written: Vec<(PathBuf, String)>,
}

impl Staging<'_> {
    /// Returns a new temporary path with the same base name, since curl sends that name.
    fn place(&mut self, word: &str) -> io::Result<PathBuf> {
        self.count += 1;
        let folder = self.folder.join(self.count.to_string());
        fs::create_dir(&folder)?;
        Ok(folder.join(escape::path(base_name(word))))
    }

    /// Copies a file that curl will read, and returns the path of the copy.
    fn read(&mut self, word: &str) -> io::Result<String> {
        if matches!(word, "-" | "." | "") || stream(word.as_ref()).is_some() {
            return Ok(word.into());
        }
        let bytes = self.job.files().read(&self.job.path(word)).map_err(|error| {
            io::Error::other(format!("cannot read '{word}': {}", notice::reason(&error)))
        })?;
        let place = self.place(word)?;
        fs::write(&place, bytes).map(|()| escape::word(place))
    }

    /// Returns an option's value, with a temporary path in the place of any file that it names.
    fn stage_value(&mut self, kind: &Value, value: &str) -> io::Result<String> {
        Ok(match kind {
            Value::Read => self.read(value)?,
            Value::Cookies if !value.contains('=') => self.read(value).unwrap_or_default(),
            Value::AtFile => match value.strip_prefix('@') {
                Some(file) => format!("@{}", self.read(file)?),
                None => value.into(),
            },
            Value::Field => {
                let (name, rest) = value.split_at(value.find(['=', '@']).unwrap_or(value.len()));
                let marks = ["=@", "=<", "@"].into_iter();
                match marks.filter_map(|mark| Some((mark, rest.strip_prefix(mark)?))).next() {
                    Some((mark, rest)) => {
                        let (file, after) = rest.split_at(rest.find(';').unwrap_or(rest.len()));
                        format!("{name}{mark}{}{after}", self.read(file.trim_matches('"'))?)
                    }
                    None => value.into(),
                }
            }
            Value::Written if value.contains('#') => {
                return Err(unsupported("`#` in a file's name"));
            }
            Value::Written
                if !matches!(value, "-" | "/dev/null") && stream(value.as_ref()).is_none() =>
            {
                let place = self.place(value)?;
                self.written.push((place.clone(), value.into()));
                escape::word(place)
            }
            _ => value.into(),
        })
    }

    fn arguments(&mut self, args: &[String]) -> io::Result<Vec<String>> {
        let mut staged = Vec::new();
        let mut words = args.iter();
        while let Some(word) = words.next() {
            // Of a group such as `-sSLofile`, only the last letter can have a value.
            let mut option = word.clone();
            let mut attached = "";
            if let Some(letters) = word.strip_prefix('-').filter(|rest| !rest.starts_with('-')) {
                let at = letters.find(|c| VALUED.contains(c) || c == 'R').unwrap_or(letters.len());
                let (flags, rest) = letters.split_at(at);
                staged.extend(flags.chars().map(|flag| format!("-{flag}")));
                let Some((letter, rest)) = rest.split_at_checked(1) else { continue };
                option = format!("-{letter}");
                attached = rest;
            }
            let kind = value_of(&option);
            let is_text = matches!(&*option, "--data-raw" | "--form-string" | "--user-agent");
            if kind == Value::Refused
                || option.get(..5).is_some_and(|it| it.eq_ignore_ascii_case("file:"))
            {
                return Err(unsupported(&option));
            }
            let has_value =
                kind != Value::Other || is_text || (option.len() == 2 && word.starts_with('-'));
            let has_value = has_value && option != "--";
            let value = match attached {
                "" if has_value => words.next().map(String::as_str),
                attached => has_value.then_some(attached),
            };
            // In this one option, `name=@text` is text.
            let is_literal = kind == Value::Field
                && !matches!(&*option, "-F" | "--form")
                && value.is_some_and(|value| value.contains('='));
            staged.push(option);
            if let Some(value) = value {
                staged
                    .push(self.stage_value(if is_literal { &Value::Other } else { &kind }, value)?);
            }
        }
        Ok(staged)
    }
}

pub fn curl(job: &Job, args: &[String]) -> io::Result<i32> {
    let folder = private_folder()?;
    // The files that `-O` names are written here.
    let cwd = folder.path().join("cwd");
    fs::create_dir(&cwd)?;
    let mut staging = Staging { job, folder: folder.path(), count: 0, written: Vec::new() };
    let staged = match staging.arguments(args) {
        Err(error) if error.kind() == io::ErrorKind::Other => {
            return Ok(job.failure("curl", &error).max(READ_ERROR));
        }
        staged => staged?,
    };
    let mut status = host::run(job, "curl", &staged, &cwd)?;
    for entry in cwd.read_dir()? {
        let entry = entry?;
        staging.written.push((entry.path(), escape::word(entry.file_name())));
    }
    for (place, word) in staging.written.into_iter().filter(|(place, _)| place.exists()) {
        let path = job.path(&word);
        let folders =
            if args.iter().any(|it| it == "--create-dirs") { path.parent() } else { None };
        let made = folders.map_or(Ok(()), |it| job.files().make_folders(it));
        let copied = made.and_then(|()| copy_out(job, &place, &word));
        if let Err(error) = copied {
            job.print_error(&format!("curl: ({WRITE_ERROR}) {word}: {}", notice::reason(&error)));
            status = WRITE_ERROR;
        }
    }
    Ok(status)
}
