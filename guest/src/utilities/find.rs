//! Checks the arguments of bashkit's `find`.

use std::io;

use crate::notice::unsupported;

/// bashkit makes up owners, inodes, blocks and all times but that of modification.
#[rustfmt::skip]
const INVENTED: &[&str] = &[
    "-amin", "-anewer", "-atime", "-cmin", "-cnewer", "-ctime", "-fls", "-gid", "-group", "-inum",
    "-ls", "-nogroup", "-nouser", "-samefile", "-uid", "-user",
];
const INVENTED_FIELDS: &str = "ABCDFGSUabcgiknu";
/// bashkit answers these from a link's own mode, and not from its target's.
const ACCESS_TESTS: &[&str] = &["-executable", "-readable", "-writable"];

pub fn check(args: &[String]) -> io::Result<()> {
    let is_other_time =
        |word: &str| word.strip_prefix("-newer").is_some_and(|it| !matches!(it, "" | "mm" | "mt"));
    if let Some(word) =
        args.iter().find(|word| INVENTED.contains(&word.as_str()) || is_other_time(word))
    {
        return Err(unsupported(&format!("`{word}`")));
    }
    if let Some(field) =
        fields(args).find(|field| field.starts_with(|it| INVENTED_FIELDS.contains(it)))
    {
        return Err(unsupported(&format!("the field `%{}`", field.get(..1).unwrap_or_default())));
    }
    for branch in args.split(|word| word == "-o" || word == "-or") {
        let excludes_links =
            branch.windows(2).any(|pair| pair == ["-type", "f"] || pair == ["-type", "d"]);
        if let Some(word) = branch.iter().find(|word| ACCESS_TESTS.contains(&word.as_str()))
            && !excludes_links
        {
            return Err(unsupported(&format!("`{word}` without `-type f` or `-type d`")));
        }
    }
    Ok(())
}

/// Yields what follows each `%` and its width in the formats.
fn fields(args: &[String]) -> impl Iterator<Item = &str> {
    let formats = args.iter().zip(args.iter().skip(1)).filter(|(option, _)| *option == "-printf");
    let fields =
        formats.flat_map(|(_, format)| format.split("%%")).flat_map(|part| part.split('%').skip(1));
    fields
        .map(|field| field.trim_start_matches(|c: char| c.is_ascii_digit() || "-+#. ".contains(c)))
}

/// Whether a date or a time of day is read or printed.
pub fn has_local_times(args: &[String]) -> bool {
    args.iter().any(|word| word == "-newermt" || word == "-daystart")
        || fields(args).any(|field| field.starts_with(['T', 't']) && !field.starts_with("T@"))
}

pub fn starting_points(args: &[String]) -> Vec<&str> {
    let words =
        args.iter().map(String::as_str).skip_while(|word| matches!(*word, "-H" | "-L" | "-P"));
    words.take_while(|word| !word.starts_with('-') && !matches!(*word, "(" | "!")).collect()
}
