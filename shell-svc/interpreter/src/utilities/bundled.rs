//! bashkit's utilities, and what must be known to run each: whether it takes text or bytes, whether
//! it will read standard input, and which options it would ignore.

use std::io;

use rustix::fs::FileType;

use super::Options;
use crate::files::read_whole;
use crate::job::{Job, unsupported};
use crate::shell::{Feed, run_bundled};
use crate::view::Contents::{self, Bytes, Escaped};
use crate::view::stream;

/// When standard input is read, besides when an operand names it.
#[derive(Clone, Copy)]
enum Reads {
    Never,
    Always,
    WithoutFiles,
    /// The first operand is a program or a pattern, unless one of these options gives that.
    AfterProgram(&'static str),
}
use Reads::{AfterProgram, Always, Never, WithoutFiles};

/// Names, then the letters that take a value, then the options to refuse.
#[rustfmt::skip]
const TABLE: &[(&str, Contents, Reads, &str, &str)] = &[
    ("[ basename dirname echo expr false printf pwd test true", Escaped, Never, "", ""),
    ("chmod find rmdir tree unlink", Escaped, Never, "", ""),
    ("du", Escaped, Never, "Bdt", ""),
    ("touch", Bytes, Never, "drt", "ah"),
    ("truncate", Bytes, Never, "rs", ""),
    ("install", Bytes, Never, "gmot", "gops --group --owner --preserve-timestamps --strip"),
    ("awk gawk mawk nawk", Escaped, AfterProgram("f"), "Ffv", ""),
    ("grep egrep fgrep", Escaped, AfterProgram("ef"), "ABCDdefm", ""),
    ("rg", Escaped, AfterProgram("ef --files"), "ABCEMTdefgjmrt", "--pre"),
    ("sed", Escaped, AfterProgram("ef"), "efl", ""),
    ("jq", Escaped, AfterProgram(""), "L", ""),
    ("tr", Escaped, Always, "", ""),
    ("xargs", Escaped, Always, "EILPadns", "p --interactive"),
    ("bc", Escaped, Always, "", ""),
    ("comm join", Escaped, Never, "", ""),
    ("cmp", Bytes, Never, "in", ""),
    ("column", Escaped, WithoutFiles, "Ncos", ""),
    ("cut", Escaped, WithoutFiles, "bcdf", ""),
    ("expand unexpand", Escaped, WithoutFiles, "t", ""),
    ("fmt fold", Escaped, WithoutFiles, "gpw", ""),
    ("nl", Escaped, WithoutFiles, "bdfhilnsvw", ""),
    ("numfmt", Escaped, WithoutFiles, "d", ""),
    ("paste", Escaped, WithoutFiles, "d", ""),
    ("factor rev tsort", Escaped, WithoutFiles, "", ""),
    ("shuf", Escaped, WithoutFiles, "ino", ""),
    ("sort", Escaped, WithoutFiles, "STkot", ""),
    ("tac", Escaped, WithoutFiles, "s", ""),
    ("uniq", Escaped, WithoutFiles, "fsw", ""),
    ("tail", Bytes, WithoutFiles, "cns", "Ff --follow"),
    ("wc", Bytes, WithoutFiles, "", ""),
    ("b2sum cksum md5sum sha1sum sha224sum sha256sum sha384sum sha512sum", Bytes, WithoutFiles, "al", ""),
    ("shasum sum", Bytes, WithoutFiles, "a", ""),
    ("base32 base64 basenc", Bytes, WithoutFiles, "w", ""),
    ("od", Bytes, WithoutFiles, "ANSjt", ""),
    ("hexdump", Bytes, WithoutFiles, "efns", ""),
    ("xxd", Bytes, WithoutFiles, "cglos", ""),
    ("strings", Bytes, WithoutFiles, "nt", ""),
    ("split", Bytes, WithoutFiles, "Cablnt", ""),
    ("gunzip gzip zcat", Bytes, WithoutFiles, "S", ""),
    ("dd tar", Bytes, Never, "", ""),
];

/// The long options whose value may be the next word. Only `jq`'s can be mistaken for a file often.
#[rustfmt::skip]
const LONGS: &[&str] = &[
    "--after-context=", "--before-context=", "--bytes=", "--characters=", "--context=",
    "--delimiter=", "--exclude=", "--exclude-dir=", "--expression:e", "--field-separator=",
    "--fields=", "--file:f", "--glob=", "--include=", "--indent=", "--key=", "--lines=",
    "--max-count=", "--max-depth=", "--regexp:e", "--replace=", "--sort=", "--type=", "--width=",
];

pub fn names() -> impl Iterator<Item = &'static str> {
    TABLE.iter().flat_map(|(names, ..)| names.split(' '))
}

pub fn run(job: &Job, name: &str, args: &[String]) -> io::Result<i32> {
    let row = TABLE.iter().find(|(names, ..)| names.split(' ').any(|it| it == name));
    let &(_, contents, reads, valued, refused) = row.ok_or_else(|| unsupported(name))?;
    let with = |option: &str| [&[option.to_owned()], args].concat();
    match name {
        "egrep" => return run(job, "grep", &with("-E")),
        "fgrep" => return run(job, "grep", &with("-F")),
        "zcat" => return run(job, "gunzip", &with("-c")),
        _ => {}
    }
    let parsed = Options::parse(&without_variables(name, args), valued, LONGS).unwrap_or_default();
    let parsed = parsed.without(refused)?;
    let feed = match (reads_input(job, name, reads, &parsed), name) {
        (false, _) => Feed::Nothing,
        (true, "grep" | "tr") => Feed::Stream,
        (true, _) => Feed::Whole(read_whole(job.input())?),
    };
    run_bundled(job, name, args, contents, feed)
}

fn without_variables(name: &str, args: &[String]) -> Vec<String> {
    let (mut kept, mut words) = (Vec::new(), args.iter());
    while let Some(word) = words.next() {
        match (name, word.as_str()) {
            ("jq", "--arg" | "--argjson" | "--rawfile" | "--slurpfile") => _ = words.nth(1),
            _ => kept.push(word.clone()),
        }
    }
    kept
}

fn reads_input(job: &Job, name: &str, reads: Reads, parsed: &Options) -> bool {
    let is_input = |word: &String| word == "-" || stream(word.as_ref()) == Some(0);
    let values = parsed.options.iter().filter(|(name, _)| name == "f").map(|(_, value)| value);
    let is_named = parsed.operands.iter().chain(values).any(is_input);
    let (first, mut files) = (parsed.operands.first(), parsed.operands.iter());
    let program = match reads {
        AfterProgram(options) if !parsed.has(options) => files.next().map_or("", String::as_str),
        _ => "",
    };
    if parsed.has("--help --version") {
        return false;
    }
    match (name, reads) {
        ("[" | "basename" | "dirname" | "echo" | "expr" | "printf" | "test", _) => false,
        ("dd", _) => !files.any(|word| word.starts_with("if=") && word != "if=/dev/stdin"),
        ("tar", _) => {
            let keys = first.filter(|_| parsed.options.is_empty()).map_or("", String::as_str);
            let has = |key| parsed.has(key) || keys.contains(key);
            !has("c") && !has("--create") && (is_named || !has("f"))
        }
        _ if is_named => true,
        ("awk" | "gawk" | "mawk" | "nawk", _) => {
            files.all(|word| word.contains('=')) && !only_begins(program)
        }
        ("grep", _) if parsed.has("Rr --recursive") => false,
        ("jq", _) if parsed.has("n --null-input") && !program.contains("input") => false,
        ("jq", _) if parsed.has("--args --jsonargs") => true,
        ("rg", _) => files.len() == 0 && !parsed.has("--files --type-list") && is_searchable(job),
        ("shuf", _) if parsed.has("ei --echo --input-range") => false,
        ("xargs", _) => !parsed.options.first().is_some_and(|(name, _)| name == "a"),
        (_, Never) => false,
        (_, Always) => true,
        (_, WithoutFiles | AfterProgram(_)) => files.len() == 0,
    }
}

/// Whether an awk program is one `BEGIN` block that reads nothing.
fn only_begins(program: &str) -> bool {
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
