//! Runs bashkit's utilities. A table says of each whether it takes text or bytes, whether it will
//! read standard input, and which options it would ignore.

use std::io;

use rustix::fs::FileType;

use crate::escape;
use crate::files::read_whole;
use crate::job::Job;
use crate::notice::unsupported;
use crate::options::Options;
use crate::shell::{Feed, run_bundled};
use crate::view::Contents::{self, Bytes, EachByte, Escaped};
use crate::view::stream;

/// When standard input is read, besides when an operand names it.
#[derive(Clone, Copy)]
enum Reads {
    Never,
    WithoutFiles,
    /// The first operand is a program or a pattern, unless one of these options gives that.
    AfterProgram(&'static str),
}
use Reads::{AfterProgram, Never, WithoutFiles};

/// Each row has the utilities' names, how their data is encoded, when they read standard input, the
/// letters that take a value, and the options to refuse.
#[rustfmt::skip]
const TABLE: &[(&str, Contents, Reads, &str, &str)] = &[
    ("[ basename dirname echo expr false printf pwd test true", Escaped, Never, "", ""),
    ("find rmdir tree unlink", Escaped, Never, "", ""),
    ("du", Escaped, Never, "Bdt", ""),
    ("touch", Bytes, Never, "drt", "ah"),
    ("truncate", Bytes, Never, "rs", ""),
    ("install", Bytes, Never, "gmot", "gops --group --owner --preserve-timestamps --strip"),
    ("awk gawk mawk nawk", Escaped, AfterProgram("f"), "Ffv", ""),
    ("grep egrep fgrep", Escaped, AfterProgram("ef"), "ABCDdefm", ""),
    ("rg", Escaped, AfterProgram("ef --files"), "ABCEMTdefgjmrt", "--pre"),
    ("sed", Escaped, AfterProgram("ef"), "efl", ""),
    ("jq", Escaped, AfterProgram(""), "L", ""),
    ("comm join", EachByte, Never, "", ""),
    ("cmp", Bytes, Never, "in", ""),
    ("column", Escaped, WithoutFiles, "Ncos", ""),
    ("cut", Escaped, WithoutFiles, "bcdf", ""),
    ("expand unexpand", Escaped, WithoutFiles, "t", ""),
    ("fmt fold", Escaped, WithoutFiles, "gpw", ""),
    ("nl", EachByte, WithoutFiles, "bdfhilnsvw", ""),
    ("numfmt", Escaped, WithoutFiles, "d", ""),
    ("paste", Escaped, WithoutFiles, "d", ""),
    ("tsort", EachByte, WithoutFiles, "", ""),
    ("factor rev", Escaped, WithoutFiles, "", ""),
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
    ("xxd", Bytes, WithoutFiles, "cglos", "r"),
    ("strings", Bytes, WithoutFiles, "nt", ""),
    ("split", EachByte, WithoutFiles, "Cablnt", "Cbn --bytes --number"),
    ("dd", Bytes, Never, "", ""),
];

/// The long options whose value may be the next word, which must not be mistaken for a file.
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
        "find" => args.iter().try_for_each(|word| refuse_invented_fields(word, args))?,
        _ => {}
    }
    let args = &if name == "sed" { super::sed::arguments(job, args)? } else { args.to_vec() };
    let parsed = Options::parse(&without_variables(name, args), valued, LONGS).unwrap_or_default();
    let parsed = parsed.refuse_any(refused)?;
    let feed = match (reads_input(job, name, reads, &parsed), name) {
        (false, _) => Feed::Nothing,
        (true, "grep") => Feed::Stream,
        (true, _) => Feed::Whole(read_whole(job.input())?),
    };
    let contents = match name {
        "cut" if parsed.has("b --bytes") => EachByte,
        _ => contents,
    };
    let as_data = |word: &String| match contents {
        EachByte => escape::encode_each(&escape::decode(word)),
        _ => word.clone(),
    };
    run_bundled(job, name, &args.iter().map(as_data).collect::<Vec<_>>(), contents, feed)
}

/// bashkit's `find` makes up owners, inodes, blocks and all times but that of modification.
fn refuse_invented_fields(word: &str, args: &[String]) -> io::Result<()> {
    #[rustfmt::skip]
    let invented = [
        "-amin", "-anewer", "-atime", "-cmin", "-cnewer", "-ctime", "-fls", "-gid", "-group", "-inum",
        "-ls", "-nogroup", "-nouser", "-samefile", "-uid", "-user",
    ];
    let is_format = args.windows(2).any(|pair| pair == ["-printf", word]);
    let mut fields = word.split("%%").flat_map(|part| part.split('%').skip(1));
    let is_invented = |field: &str| {
        let field = field.trim_start_matches(|c: char| c.is_ascii_digit() || "-+#. ".contains(c));
        field.starts_with(|letter| "ABCDFGSUabcgiknu".contains(letter))
    };
    if invented.contains(&word) || (is_format && fields.any(is_invented)) {
        Err(unsupported(&format!("`{word}`")))
    } else {
        Ok(())
    }
}

/// Drops `jq`'s options that take two values, which `Options` cannot parse.
fn without_variables(name: &str, args: &[String]) -> Vec<String> {
    let mut kept = Vec::new();
    let mut words = args.iter();
    while let Some(word) = words.next() {
        match (name, word.as_str()) {
            ("jq", "--arg" | "--argjson" | "--rawfile" | "--slurpfile") => _ = words.nth(1),
            _ => kept.push(word.clone()),
        }
    }
    kept
}

/// Whether the utility will read standard input. bashkit must be given that beforehand, and reading
/// it in vain could block.
fn reads_input(job: &Job, name: &str, reads: Reads, parsed: &Options) -> bool {
    let is_input = |word: &String| word == "-" || stream(word.as_ref()) == Some(0);
    let values = parsed.options.iter().filter(|(name, _)| name == "f").map(|(_, value)| value);
    let is_named = parsed.operands.iter().chain(values).any(is_input);
    let mut files = parsed.operands.iter();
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
        _ if is_named => true,
        ("awk" | "gawk" | "mawk" | "nawk", _) => {
            files.all(|word| word.contains('=')) && !is_only_begin_block(program)
        }
        ("grep", _) if parsed.has("Rr --recursive") => false,
        ("jq", _) if parsed.has("n --null-input") && !program.contains("input") => false,
        ("jq", _) if parsed.has("--args --jsonargs") => true,
        ("rg", _) => files.len() == 0 && !parsed.has("--files --type-list") && is_searchable(job),
        ("shuf", _) if parsed.has("ei --echo --input-range") => false,
        (_, Never) => false,
        (_, WithoutFiles | AfterProgram(_)) => files.len() == 0,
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
