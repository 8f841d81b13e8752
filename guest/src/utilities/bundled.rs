//! Runs bashkit's utilities. These walk folders, or their programs name files and commands, so the host's cannot be
//! fed. What bashkit would get wrong is rewritten or refused first.

use std::io;

use rustix::fs::FileType;

use super::streams::is_input;
use super::{find, rg};
use crate::escape;
use crate::files::read_whole;
use crate::job::Job;
use crate::notice::{self, unsupported};
use crate::options::Options;
use crate::shell::{Feed, run_bundled};
use crate::view::Contents;

/// The status for a path that leads nowhere. To `grep`, 1 would mean that nothing matched.
const TROUBLE: i32 = 2;

/// Each row has the utilities' names, the letters and the long options that take a value, and the options to refuse.
#[rustfmt::skip]
const TABLE: &[(&str, &str, &[&str], &str)] = &[
    ("awk gawk mawk nawk", "Fefv", &["--assign:v", "--field-separator:F", "--file:f", "--source:e"],
        "MSbn --bignum --characters-as-bytes --non-decimal-data --sandbox"),
    ("du", "Bdt", &["--exclude=", "--max-depth:d"], ""),
    ("find", "", &[], ""),
    ("grep egrep fgrep", "ABCDdefm", &[
        "--after-context:A", "--before-context:B", "--binary-files=", "--context:C", "--devices:D", "--directories:d",
        "--exclude=", "--exclude-dir=", "--exclude-from=", "--file:f", "--group-separator=", "--include=", "--label=",
        "--max-count:m", "--regexp:e",
    ], "T --initial-tab"),
    ("pwd", "", &[], "L"),
    ("rg", "ABCEMTdefgjmrt", &[
        "--after-context:A", "--before-context:B", "--color=", "--colors=", "--context:C", "--context-separator=",
        "--dfa-size-limit=", "--encoding:E", "--engine=", "--field-context-separator=", "--field-match-separator=",
        "--file:f", "--glob:g", "--iglob=", "--ignore-file=", "--max-columns:M", "--max-count:m", "--max-depth:d",
        "--max-filesize=", "--maxdepth:d", "--path-separator=", "--regex-size-limit=", "--regexp:e", "--replace:r",
        "--sort=", "--sortr=", "--threads:j", "--type:t", "--type-add=", "--type-clear=", "--type-not:T",
    ], "--pre"),
    ("tree", "IL", &[], ""),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    TABLE.iter().flat_map(|(names, ..)| names.split(' '))
}

pub fn run(job: &Job, name: &str, typed: &[String]) -> io::Result<i32> {
    let row = TABLE.iter().find(|(names, ..)| names.split(' ').any(|it| it == name));
    let &(_, valued, longs, refused) = row.ok_or_else(|| unsupported(name))?;
    let with = |option: &str| [&[option.to_owned()], typed].concat();
    let mut args = match name {
        "egrep" => return run(job, "grep", &with("-E")),
        "fgrep" => return run(job, "grep", &with("-F")),
        _ => typed.to_vec(),
    };
    let parsed = Options::parse(&args, valued, longs).unwrap_or_default().refuse_any(refused)?;
    let is_awk = name.ends_with("awk");
    let has_program = is_awk || matches!(name, "grep" | "rg");
    let mut files: Vec<&str> = parsed.operands.iter().map(String::as_str).collect();
    let mut program = parsed.value("e").unwrap_or_default();
    if name == "find" {
        find::check(typed)?;
        files = find::starting_points(typed);
    } else if has_program && !parsed.has("ef --files") && !files.is_empty() {
        program = files.remove(0);
    }
    files.retain(|word| !is_awk || !is_ignored_by_awk(word));
    for word in files.iter().copied().chain(parsed.value("f").filter(|_| has_program)) {
        if let Err(error) = check_path(job, word, name == "rg" && parsed.has("--files"))? {
            job.print_error(&format!("{name}: {word}: {}", notice::reason(&error)));
            return Ok(TROUBLE);
        }
    }
    let reads_input = has_program && reads_input(job, name, &parsed, program, &files);
    let counts_bytes = name != "rg" && matches!(job.variable("LC_ALL"), Some("C" | "POSIX"));
    refuse_combinations(name, &parsed, reads_input, counts_bytes)?;

    if name == "rg" {
        args = rg::arguments(job, &args, &parsed, &files)?;
        rg::check_order(job, &parsed, &files)?;
    }
    let mut job = job.clone();
    let has_times = if is_awk {
        program.contains("strftime") || program.contains("mktime")
    } else {
        name == "find" && find::has_local_times(&args)
    };
    let is_utc = job
        .variable("TZ")
        .map_or(chrono::Local::now().offset().local_minus_utc() == 0, |zone| zone == "UTC");
    if has_times && !is_utc {
        notice::say(&format!("{name}: dates and times are in UTC under the portable engine"));
        job.env.insert("TZ".into(), "UTC".into());
    } else if name == "du" {
        notice::say(
            "du: the portable engine adds up the lengths of files, and cannot count their blocks",
        );
    }
    let contents = if has_program && counts_bytes { Contents::EachByte } else { Contents::Escaped };
    if contents == Contents::EachByte {
        let is_perl = name == "grep" && parsed.has("P --perl-regexp");
        args = args.iter().map(|word| as_bytes(word, is_perl)).collect();
    }
    let feed = match (reads_input, name) {
        (false, _) => Feed::Nothing,
        (true, "grep") => Feed::Stream,
        (true, _) => Feed::Whole(read_whole(job.input())?),
    };
    run_bundled(&job, name, &args, contents, feed)
}

fn refuse_combinations(
    name: &str,
    parsed: &Options,
    reads_input: bool,
    counts_bytes: bool,
) -> io::Result<()> {
    let names_its_files =
        "Hl --files-with-matches --files-without-match --json --vimgrep --with-filename";
    let summaries = ["L --files-without-match", "c --count", "l --files-with-matches"];
    Err(unsupported(match name {
        "grep" if matches!(parsed.value("--color --colour"), Some("always" | "force" | "yes")) => {
            "colour"
        }
        "grep" if summaries.iter().filter(|it| parsed.has(it)).count() > 1 => {
            "more than one of -L, -c and -l"
        }
        "rg" if parsed.has("--files") && parsed.has("cl --count --files-with-matches") => {
            "--files with -c or -l"
        }
        // bashkit would count the bytes of an escape.
        "grep" if parsed.has("b --byte-offset") && (counts_bytes || parsed.has("a --text")) => {
            "-b on binary data"
        }
        "rg" if reads_input && parsed.has(names_its_files) => "naming standard input in the output",
        "rg" if parsed.has("--column --vimgrep") && parsed.has("N --no-line-number") => {
            "a column without its line"
        }
        _ => return Ok(()),
    }))
}

/// Rewrites a word for data in which each byte is a character. A Perl pattern may name such a byte as `\xe9`.
fn as_bytes(word: &str, is_perl: bool) -> String {
    let mut pieces = word.split("\\x");
    let mut bytes = escape::decode(pieces.next().unwrap_or_default());
    for piece in pieces {
        let byte = piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        match (byte, piece.get(2..)) {
            (Some(byte @ 0x80..), Some(rest)) if is_perl => {
                bytes.extend([vec![byte], escape::decode(rest)].concat())
            }
            _ => bytes.extend(escape::decode(format!("\\x{piece}"))),
        }
    }
    escape::encode_each(&bytes)
}

/// bashkit simplifies a path as text. So it takes `''` for the working folder and `file/` for the file, and it takes
/// out `..` before it follows a link. The inner error is why the path leads nowhere.
fn check_path(job: &Job, word: &str, must_exist: bool) -> io::Result<io::Result<()>> {
    let is_simplified =
        word.is_empty() || word.ends_with('/') || word.ends_with("/.") || word.contains("/..");
    if !is_simplified && !must_exist {
        return Ok(Ok(()));
    }
    let find =
        |path: &std::path::Path| job.files().quietly().find(path, true).map(|(path, _)| path);
    let simplified = bashkit::normalize_path(&job.cwd.join(escape::path(word)));
    match (find(&job.path(word)), find(&simplified).ok()) {
        (Ok(real), taken) if Some(&real) != taken.as_ref() => Err(unsupported("`..` after a link")),
        (Err(error), taken)
            if taken.is_some() || (must_exist && error.kind() == io::ErrorKind::NotFound) =>
        {
            Ok(Err(error))
        }
        _ => Ok(Ok(())),
    }
}

/// Whether an operand of `awk` is empty or sets a variable.
fn is_ignored_by_awk(word: &str) -> bool {
    let is_name = |name: &str| name.chars().all(|it| it == '_' || it.is_ascii_alphanumeric());
    word.is_empty() || word.split_once('=').is_some_and(|(name, _)| is_name(name))
}

/// Whether the utility will read standard input. bashkit must be given that beforehand, and reading
/// it in vain could block.
fn reads_input(job: &Job, name: &str, parsed: &Options, program: &str, files: &[&str]) -> bool {
    let values =
        parsed.options.iter().filter(|(name, _)| name == "f").map(|(_, value)| value.as_str());
    let is_named = files.iter().copied().chain(values).any(is_input);
    match name {
        _ if parsed.has("--help --version") => false,
        _ if is_named => true,
        "grep" => files.is_empty() && !parsed.has("Rr --dereference-recursive --recursive"),
        "rg" => files.is_empty() && !parsed.has("--files --type-list") && is_searchable(job),
        _ if program.contains("/dev/stdin") => true,
        _ if program.contains("getline") && program.contains("\"-\"") => true,
        _ => files.is_empty() && !is_only_begin_block(program),
    }
}

/// Whether an awk program is one `BEGIN` block that reads nothing.
fn is_only_begin_block(program: &str) -> bool {
    let Some(block) = program.trim().strip_prefix("BEGIN") else { return false };
    let mut open = 0isize;
    let end = block.find(|c| {
        open += isize::from(c == '{') - isize::from(c == '}');
        c == '}' && open == 0
    });
    end.is_some_and(|end| end + 1 == block.len()) && !block.contains("getline")
}

/// `rg` searches its folder if its input is a device, such as `/dev/null` or a terminal.
fn is_searchable(job: &Job) -> bool {
    let found = rustix::fs::fstat(&*job.stdin);
    found.is_ok_and(|found| FileType::from_raw_mode(found.st_mode) != FileType::CharacterDevice)
}
